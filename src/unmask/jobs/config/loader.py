"""Read `params.yaml` as DVC does, and say in one line what is wrong with it."""

from itertools import chain
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from unmask.errors import InputError
from unmask.jobs.config.schema import Params
from unmask.jobs.privacy import redact_credentials

MAX_BYTES, MAX_DEPTH, MAX_VALUES = 2**20, 32, 100_000
DEPTH_MESSAGE = f"values are nested deeper than the limit of {MAX_DEPTH} levels"
HINTS = {
    "\xa0": "the file has no-break spaces, which YAML does not take for spaces",
    "\n\t": "indent with spaces, not tabs",
    "```": "remove the Markdown fence",
}


def read_params(path: Path) -> Params:
    if not path.is_file():
        raise InputError(f"there is no {path.name} here; run this in a workspace")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path.name} passes the limit of 1 MiB")
    try:
        text = path.read_text("utf-8-sig")
        data = parse_yaml(text)
    except UnicodeDecodeError as error:
        raise InputError(f"{path.name} is not UTF-8, which DVC needs; save it as such") from error
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        cause = getattr(error, "problem", None) or str(error).splitlines()[0]
        cause += "".join(f"; {hint}" for mark, hint in HINTS.items() if mark in text)
        location = f"{path.name}, line {mark.line + 1}" if mark else path.name
        raise InputError(f"{location}: {redact_credentials(cause)}") from error
    return validate_params(data)


def parse_yaml(text: str) -> Any:
    """Raises YAMLError, also beyond the limits on depth and on size with aliases expanded."""
    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth = MAX_DEPTH
    try:
        if (root := yaml.compose(text)) is None:
            return None
    except MaxDepthExceededError as error:
        error.problem = DEPTH_MESSAGE
        raise
    _check_expanded_size(root)
    try:
        return yaml.constructor.construct_document(root)
    except (ValueError, TypeError, KeyError) as error:  # such as the date 2025-13-01
        raise YAMLError(f"a key or value is invalid ({error})") from error


def _check_expanded_size(root: Node) -> None:
    """Visit each alias as a copy of its anchor, as every later reader of the data does."""
    stack, value_count, character_count = [(root, 1)], 1, 0
    while stack:
        node, depth = stack.pop()
        if depth > MAX_DEPTH:
            raise YAMLError(f"with aliases expanded, {DEPTH_MESSAGE}")
        if isinstance(node, ScalarNode):
            character_count += len(node.value)
        else:
            is_mapping = isinstance(node, MappingNode)
            children = list(chain.from_iterable(node.value)) if is_mapping else node.value
            value_count += len(children)
            stack += [(child, depth + 1) for child in children]
        if value_count > MAX_VALUES or character_count > MAX_BYTES:
            raise YAMLError(
                f"with aliases expanded, it exceeds the limit of {MAX_VALUES:,} values or 1 MiB"
            )


def create_round_trip_yaml() -> YAML:
    """Writes back what it read, with its comments, quotes and nulls."""
    yaml = YAML()
    yaml.width, yaml.preserve_quotes = 4096, True
    yaml.representer.add_representer(
        type(None), lambda dumper, _: dumper.represent_scalar("tag:yaml.org,2002:null", "null")
    )
    return yaml


def validate_params(given: Any) -> Params:
    if given is None:
        raise InputError("params.yaml is empty; unmask init writes one to start from")
    try:
        return Params.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"])) or "params.yaml"
        cause = first["msg"].removeprefix("Value error, ")
        if first["type"] == "missing":
            cause = "this key is missing"
        elif first["type"] != "value_error":
            found = redact_credentials(repr(first["input"]))
            cause = f"{cause[0].lower()}{cause[1:]}, not {found:.60}"
        raise InputError(f"{key}: {cause}") from error
