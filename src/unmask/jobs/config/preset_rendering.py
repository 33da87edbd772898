"""Render a preset as the `params.yaml` of a new workspace."""

import io
from collections.abc import MutableMapping
from typing import Any

from unmask.errors import InputError, format_suggestion
from unmask.jobs.config.loader import create_round_trip_yaml
from unmask.jobs.config.yaml_editing import expand_aliases
from unmask.presets import PRESETS_DIRECTORY, list_preset_names


def render_preset(name: str) -> str:
    """The result has no anchors: `dvc exp run -S` would write through them into every alias."""
    # Expanded last, so that a preset that overrides an anchored value changes its aliases too.
    return expand_aliases(_resolve_extends(name))


def _resolve_extends(name: str) -> str:
    """A preset that `extends` another gives only the values that differ; null removes one."""
    if name not in list_preset_names():
        raise InputError(f"unknown preset '{name}'; {format_suggestion(name, list_preset_names())}")
    yaml, text = create_round_trip_yaml(), (PRESETS_DIRECTORY / f"{name}.yaml").read_text("utf-8")
    overrides = yaml.load(text)
    if "extends" not in overrides:
        return text
    heading, _, _ = text.partition("\n\n")
    _, _, body = _resolve_extends(overrides.pop("extends")).partition("\n\n")
    _merge_overrides(params := yaml.load(body), overrides)
    yaml.dump(params, stream := io.StringIO())
    return f"{heading}\n\n{stream.getvalue()}"


def _merge_overrides(params: MutableMapping[str, Any], overrides: MutableMapping[str, Any]) -> None:
    for key, value in overrides.items():
        if value is None:
            del params[key]
        elif isinstance(value, MutableMapping) and key in params:
            _merge_overrides(params[key], value)
        else:
            params[key] = value
