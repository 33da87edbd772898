"""Edit YAML as text, so that comments, indentation and untouched values stay byte for byte."""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ruamel.yaml import YAML, events

from unmask.jobs.config.loader import parse_yaml

MERGE_KEY = "<<"
_ANCHOR = re.compile(r"&[^\s\[\]{},]+[ \t]*")
_COMMENT = re.compile(r"#[^\r\n]*")
_COLON = re.compile(r"\s*:")
_REST_OF_LINE = re.compile(r"[^\r\n]*")


@dataclass
class _Node:
    """A node's span in the text. ruamel's own node graph has no positions for aliases."""

    event: Any
    start: int
    end: int
    children: list[_Node] = field(default_factory=list)

    @property
    def is_alias(self) -> bool:
        return isinstance(self.event, events.AliasEvent)

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.event, events.MappingStartEvent)

    def iter_pairs(self) -> Iterator[tuple[_Node, _Node]]:
        return zip(self.children[::2], self.children[1::2], strict=True)

    def iter_nodes(self) -> Iterator[_Node]:
        yield self
        for child in self.children:
            yield from child.iter_nodes()


def update_yaml(text: str, new_data: Any) -> str:
    """Return `text` edited to load as `new_data`, which may change and add keys but remove none.

    An alias of a changed anchor is replaced by its value, so that the change does not spread.
    """
    editor = _Editor(text)
    editor.update_node(editor.root, parse_yaml(text), new_data)
    return editor.apply_edits()


def expand_aliases(text: str) -> str:
    """Return `text` without anchors, and with each alias replaced by its value."""
    editor = _Editor(text)
    editor.expand_node(editor.root, parse_yaml(text))
    return editor.apply_edits()


class _Editor:
    def __init__(self, text: str) -> None:
        self._text, self.root = text, _parse_tree(text)
        self._newline = "\r\n" if "\r\n" in text else "\n"
        self._edits: list[tuple[int, int, str]] = []
        self._changed_anchors: dict[str, Any] = {}  # the old value of each

    def apply_edits(self) -> str:
        parts, position = [], 0
        for start, end, replacement in sorted(self._edits, key=lambda edit: edit[0]):
            parts += [self._text[position:start], replacement]
            position = end
        return "".join(parts) + self._text[position:]

    def expand_node(self, node: _Node, value: Any) -> None:
        if node.is_alias:
            self._replace_node(node, value)
            return
        if anchor := _ANCHOR.match(self._text, node.start) if node.event.anchor else None:
            self._edits.append((*anchor.span(), ""))
        if node.is_mapping:
            for key, child in node.iter_pairs():
                self.expand_node(child, value[self._parse_key(key)])
        else:
            for index, child in enumerate(node.children):
                self.expand_node(child, value[index])

    def update_node(self, node: _Node, old: Any, new: Any) -> None:
        anchor, is_changed = node.event.anchor, repr(old) != repr(new)  # 1 == True, nan != nan
        if node.is_alias:
            if is_changed or anchor in self._changed_anchors:
                self._replace_node(node, new)
            return
        self._changed_anchors.pop(anchor, None)  # a name may be defined again
        if anchor and is_changed:
            self._changed_anchors[anchor] = old
        if node.is_mapping and isinstance(new, dict):
            self._update_mapping(node, old, new)
        elif isinstance(old, list) and isinstance(new, list) and self._can_keep(node, old, new):
            self._update_sequence(node, old, new)
        elif is_changed:
            self._replace_node(node, new)

    def _update_mapping(self, node: _Node, old: dict[Any, Any], new: dict[Any, Any]) -> None:
        missing = {key: value for key, value in new.items() if key not in old or old[key] != value}
        for key_node, child in node.iter_pairs():
            if (key := self._parse_key(key_node)) != MERGE_KEY:
                missing.pop(key, None)
                self.update_node(child, old[key], new[key])
                continue
            for merged in child.iter_nodes():
                if merged.is_alias and merged.event.anchor in self._changed_anchors:
                    self._replace_node(merged, self._changed_anchors[merged.event.anchor])
        if not missing:
            return
        entries = [f"{_format_flow(key)}: {_format_flow(value)}" for key, value in missing.items()]
        if not node.children:
            position, addition = node.end - 1, ", ".join(entries)
        elif node.event.flow_style:
            position, addition = node.children[-1].end, "".join(f", {entry}" for entry in entries)
        else:
            separator = self._newline + " " * node.children[0].event.start_mark.column
            position = self._find_line_end(node.end)
            addition = "".join(separator + entry for entry in entries)
        self._edits.append((position, position, addition))

    def _can_keep(self, node: _Node, old: list[Any], new: list[Any]) -> bool:
        """Whether the sequence can be edited item by item."""
        return len(new) == len(old) or (len(new) == 1 and not node.event.flow_style)

    def _update_sequence(self, node: _Node, old: list[Any], new: list[Any]) -> None:
        new_items = dict(enumerate(new))
        if len(new) < len(old) and new[0] in old:
            new_items = {old.index(new[0]): new[0]}
        for index, child in enumerate(node.children):
            if index in new_items:
                self.update_node(child, old[index], new_items[index])
            else:
                self._remove_block_item(child)

    def _remove_block_item(self, node: _Node) -> None:
        self._forget_anchors(node)
        start, line_end = self._text.rindex("-", 0, node.start), self._find_line_end(node.end)
        if comment := self._text[node.end : line_end].lstrip():
            self._edits.append((start, line_end, comment))
        else:
            previous_line_end = len(self._text[: self._text.rindex("\n", 0, start)].rstrip("\r"))
            self._edits.append((previous_line_end, line_end, ""))

    def _replace_node(self, node: _Node, value: Any) -> None:
        self._forget_anchors(node)
        prefix = ""
        if node.start == node.end:
            prefix = " " if self._text[node.start - 1] == ":" else ": "
        elif node.children and not node.event.flow_style:
            prefix = "  "  # a block sequence may be level with its key, and a flow value may not
        self._edits.append((node.start, node.end, prefix + _format_flow(value)))
        line_end = self._find_line_end(node.end)
        for comment in self._iter_comments(node):  # moved below the new value
            indent = " " * node.event.start_mark.column
            self._edits.append((line_end, line_end, self._newline + indent + comment))

    def _iter_comments(self, node: _Node) -> Iterator[str]:
        position = node.start
        for leaf in node.iter_nodes():
            if not leaf.children:
                yield from _COMMENT.findall(self._text, position, leaf.start)
                position = leaf.end
        yield from _COMMENT.findall(self._text, position, node.end)

    def _forget_anchors(self, node: _Node) -> None:
        for removed in node.iter_nodes():
            if removed.event.anchor and not removed.is_alias:
                self._changed_anchors.setdefault(removed.event.anchor, None)

    def _parse_key(self, node: _Node) -> Any:
        source = self._text[node.start : node.end]
        return source if source == MERGE_KEY else parse_yaml(source)

    def _find_line_end(self, position: int) -> int:
        match = _REST_OF_LINE.match(self._text, position)
        assert match is not None
        return match.end()


def _parse_tree(text: str) -> _Node:
    stack = [_Node(None, 0, len(text))]
    for event in YAML(typ="safe", pure=True).parse(text):
        parent = stack[-1]
        if isinstance(event, events.CollectionEndEvent):
            is_flow = stack.pop().event.flow_style
            parent.end = event.end_mark.index if is_flow else parent.children[-1].end
        elif isinstance(event, events.NodeEvent):
            start = event.start_mark.index
            end = start + len(text[start : event.end_mark.index].rstrip())
            is_empty = isinstance(event, events.ScalarEvent) and start == end
            if is_empty and parent.is_mapping and len(parent.children) % 2:
                key_end = parent.children[-1].end  # ruamel marks it at the next token
                start = end = colon.end() if (colon := _COLON.match(text, key_end)) else key_end
            parent.children.append(node := _Node(event, start, end))
            if isinstance(event, events.CollectionStartEvent):
                stack.append(node)
    return stack[0].children[0]


def _format_flow(value: Any) -> str:
    yaml, stream = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style, yaml.width = True, 2**30
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.representer.ignore_aliases = lambda _: True
    yaml.dump({"k": value}, stream)  # in a flow mapping, scalars are quoted as any context requires
    return stream.getvalue().strip().removeprefix("{k: ").removesuffix("}")
