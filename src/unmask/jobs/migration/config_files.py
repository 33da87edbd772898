"""Rewrite the configuration files of a workspace from before 0.7.0, keeping the user's edits."""

import io
import re
from collections.abc import Iterator
from typing import Any

from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, ScalarNode

from unmask import registry
from unmask.errors import InputError
from unmask.jobs.config.loader import create_round_trip_yaml
from unmask.jobs.config.yaml_editing import expand_aliases
from unmask.jobs.template import TEMPLATE
from unmask.step_size import RELATIVE_STEP_SIZE

# The sections in which `step_size` was a built-in option, and a fraction of epsilon.
STEP_SIZE_KEY = re.compile(
    r"(sweep\.space\.)?(interpolate\.i_fgs|evaluate\.(attacks|diagnostics)\..+)\.step_size"
)


def upgrade_gitignore(text: str) -> str:
    return re.sub(r"(?m)^/data(?=\r?$)", "/data/prepared", text)


def upgrade_dvc_yaml(text: str) -> str:
    """Give the built-in stages the template's dependencies and outputs, beside the user's own."""
    if "data/prepared" in text:
        return text
    yaml, output = create_round_trip_yaml(), io.StringIO()
    yaml.indent(mapping=2, sequence=4, offset=2)
    try:
        stages = (document := yaml.load(text))["stages"]
    except (YAMLError, LookupError, TypeError) as error:
        raise InputError(f"cannot read the stages in dvc.yaml: {error}") from error
    for name, template in yaml.load(TEMPLATE / "dvc.yaml")["stages"].items():
        for field in template.keys() & {"deps", "outs", "metrics"} if name in stages else ():
            known = {"data", *map(_get_path, template[field])}
            added = [
                entry
                for entry in stages[name].get(field, ())
                if _get_path(entry) not in known and not _get_path(entry).startswith(".unmask/")
            ]
            stages[name][field] = template[field]
            stages[name][field].extend(added)
    yaml.dump(document, output)
    return output.getvalue()


def upgrade_params(text: str) -> str:
    """Expand anchors, which `dvc exp run -S` writes through, and rename `step_size` in place."""
    try:
        root = create_round_trip_yaml().compose(text := expand_aliases(text))
    except YAMLError:
        return text  # `read_params` reports the error
    lines = text.splitlines(keepends=True)
    keys = {(key.start_mark.line, key.start_mark.column) for key in _iter_step_size_keys(root, "")}
    for row, column in sorted(keys, reverse=True):
        lines[row] = lines[row][:column] + lines[row][column:].replace(
            "step_size", RELATIVE_STEP_SIZE, 1
        )
    return "".join(lines)


def _iter_step_size_keys(node: Any, prefix: str) -> Iterator[ScalarNode]:
    if not isinstance(node, MappingNode):
        return
    names = [str(value.value) for key, value in node.value if key.value == "attack"]
    if any(map(registry.is_reference, [*names, prefix.removesuffix(".")])):
        return  # the user's own attack keeps its options
    for key, value in node.value:
        if STEP_SIZE_KEY.fullmatch(f"{prefix}{key.value}"):
            yield key
        yield from _iter_step_size_keys(value, f"{prefix}{key.value}.")


def _get_path(entry: str | dict[str, Any]) -> str:
    return entry if isinstance(entry, str) else next(iter(entry))
