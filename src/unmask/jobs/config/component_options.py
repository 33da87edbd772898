"""Validate the options of a recipe, architecture or other component against its signature."""

from typing import Any

from unmask import registry
from unmask.errors import InputError
from unmask.jobs.config.signatures import read_signature
from unmask.options import check_removed_options, validate_option_values
from unmask.step_size import ABSOLUTE_STEP_SIZE, RELATIVE_STEP_SIZE, parse_step_size_options


def validate_options(kind: str, name: str, options: dict[str, Any], key: str) -> dict[str, Any]:
    """Return `options`, converted to the types of their defaults.

    Literal defaults are filled in, so that setting an option to its default changes no job key.

    Args:
        kind: The kind of component in the registry.
        name: The component's built-in name, or a reference to the user's code.
        key: The location of `options` in params.yaml, for error messages.
    """
    check_removed_options(name, options, key)
    try:
        reference = registry.get_reference(kind, name)
        signature = read_signature(reference)
        is_built_in = name != reference
        if is_built_in and kind in ("attack", "diagnostic"):
            options = parse_step_size_options(options)
    except InputError as error:
        raise InputError(f"{key}: {error}") from error
    if signature is None:
        return options

    validated_options = validate_option_values(signature, options, key, is_built_in=is_built_in)
    scalar_defaults = {
        option: default
        for option, default in signature.option_defaults.items()
        if isinstance(default, int | float | str)
    }
    if is_built_in and ABSOLUTE_STEP_SIZE in validated_options:
        scalar_defaults.pop(RELATIVE_STEP_SIZE, None)
    return scalar_defaults | validated_options
