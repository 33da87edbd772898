"""Validate the options of a recipe, attack or other component, for Python and params.yaml alike."""

import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args, get_origin

from unmask.epsilon import parse_number
from unmask.errors import InputError, format_suggestion
from unmask.registry import is_reference

REQUIRED = ...  # the default of an option that has none
# The lower bounds of the built-in components' options.
MIN_VALUES = {
    **dict.fromkeys(("steps", "restarts", "queries", "runs", "width", "hidden", "ranks"), 1),
    **dict.fromkeys(("count", "fgs_steps", "cw_steps", "rounds"), 1),
    **dict.fromkeys(("confidence", "cw_images", "fgs_size", "weight", "blocks"), 0),
    "tail": 2,
    **dict.fromkeys(
        ("beta", "eta", "delta", "warmup", "gamma", "vertex_delta", "strength", "std", "noise"), 0
    ),
}
# The upgrade step of each removed option, by component and option.
REMOVED_OPTIONS = {
    ("robust-dustbin", "weight"): "it now runs one attack instead of two; delete the option, and "
    "double steps to keep the training cost",
}


@dataclass(frozen=True)
class Signature:
    inputs: list[str]  # the positional parameters
    option_defaults: dict[str, Any]  # None where a default is unknown
    accepts_any_keyword: bool
    option_choices: dict[str, tuple[Any, ...]]  # of options annotated with `Literal`


def validate_option_values(
    signature: Signature,
    options: Mapping[str, Any],
    location: str,
    *,
    is_built_in: bool,
    converts: bool = True,
) -> dict[str, Any]:
    """Return `options`, with `converts` as the types of their defaults.

    Raises:
        InputError: An option is unknown, missing, of another type, not among its choices, or below
            a built-in component's bound. The message starts with `location`.
    """
    defaults, validated_options = signature.option_defaults, {}
    for option, value in options.items():
        if option not in defaults and not signature.accepts_any_keyword:
            hint = "options are keyword-only parameters"
            if defaults:
                hint = format_suggestion(option, defaults)
            raise InputError(f"{location}: unknown option '{option}'; {hint}")
        try:
            converted = _convert_to_type_of(defaults.get(option), value) if converts else value
            _check_choice(converted, signature.option_choices.get(option))
            if is_built_in and option in MIN_VALUES and parse_number(value) < MIN_VALUES[option]:
                raise InputError(f"{value} is below {MIN_VALUES[option]}")
        except InputError as error:
            raise InputError(f"{location}.{option}: {error}") from error
        validated_options[option] = converted
    for option, default in defaults.items():
        if default is REQUIRED and option not in options:
            raise InputError(f"{location}: the option '{option}' is required")
    return validated_options


def check_removed_options(name: str, options: Mapping[str, Any], location: str) -> None:
    for option in options:
        if upgrade_step := REMOVED_OPTIONS.get((name, option)):
            raise InputError(f"{location}.{option}: removed from {name}, as {upgrade_step}")


def validate_call_options(
    name: str, function: Callable[..., Any], options: Mapping[str, Any]
) -> dict[str, Any]:
    """Validate a Python caller's options. A user's function gets the objects unconverted."""
    check_removed_options(name, options, name)
    is_built_in = not is_reference(name)
    signature = _inspect_signature(function)
    return validate_option_values(
        signature, options, name, is_built_in=is_built_in, converts=is_built_in
    )


def get_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Return the parameters of `function`, even if annotations use `TYPE_CHECKING` imports."""
    signature_options: dict[str, Any] = {}
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        signature_options["annotation_format"] = Format.FORWARDREF
    return list(inspect.signature(function, **signature_options).parameters.values())


def get_input_names(function: Callable[..., Any]) -> list[str]:
    """Return the names of the positional-or-keyword parameters of `function`."""
    return [
        parameter.name
        for parameter in get_parameters(function)
        if parameter.kind == parameter.POSITIONAL_OR_KEYWORD
    ]


def _inspect_signature(function: Callable[..., Any]) -> Signature:
    parameters = get_parameters(function)
    options = [
        parameter
        for parameter in parameters
        if parameter.default is not parameter.empty or parameter.kind == parameter.KEYWORD_ONLY
    ]
    return Signature(
        inputs=get_input_names(function),
        option_defaults={
            option.name: REQUIRED if option.default is option.empty else option.default
            for option in options
        },
        accepts_any_keyword=any(item.kind == item.VAR_KEYWORD for item in parameters),
        option_choices={
            option.name: get_args(option.annotation)
            for option in options
            if get_origin(option.annotation) is Literal
        },
    )


def _check_choice(value: Any, choices: tuple[Any, ...] | None) -> None:
    if choices is not None and value not in choices:
        hint = format_suggestion(str(value), map(str, choices))
        raise InputError(f"'{value}' is not a valid choice; {hint}")


def _convert_to_type_of(default: Any, value: Any) -> Any:
    if isinstance(default, bool | str):
        if not isinstance(value, type(default)):
            expected = "true or false" if isinstance(default, bool) else "a string"
            raise InputError(f"{value!r} must be {expected}")
    elif isinstance(default, float):
        return parse_number(value)
    elif isinstance(default, int):
        number = parse_number(value)
        if not number.is_integer():
            raise InputError(f"{value} is not an integer")
        return int(number)
    return value
