"""The step size of an iterative attack: in pixel units, or as a fraction of eps."""

from collections.abc import Mapping
from typing import Any

from unmask.epsilon import parse_number
from unmask.errors import InputError

ABSOLUTE_STEP_SIZE, RELATIVE_STEP_SIZE = "absolute_step_size", "relative_step_size"


def parse_step_size_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options of a built-in attack or diagnostic, with its step size as a number.

    Raises:
        InputError: The step size is ambiguous, given twice, or not a positive number.
    """
    if "step_size" in options:
        value = options["step_size"]
        raise InputError(
            f"step_size {value} is ambiguous; write {ABSOLUTE_STEP_SIZE} for pixel units as in most papers "
            f"(2/255), or {RELATIVE_STEP_SIZE} for a fraction of eps, which step_size meant up to 0.5.0"
        )
    given = [
        name for name in (ABSOLUTE_STEP_SIZE, RELATIVE_STEP_SIZE) if options.get(name) is not None
    ]
    if len(given) == 2:
        raise InputError(f"give either {ABSOLUTE_STEP_SIZE} or {RELATIVE_STEP_SIZE}, not both")
    parsed = {
        name: value
        for name, value in options.items()
        if name not in (ABSOLUTE_STEP_SIZE, RELATIVE_STEP_SIZE)
    }
    for name in given:
        parsed[name] = parse_number(options[name])
        if parsed[name] <= 0:
            raise InputError(f"{name} {options[name]} must be positive")
    return parsed


def get_relative_step_size(eps: float, relative: float, absolute: float | None) -> float:
    """Return the step size as a fraction of `eps`; `absolute` overrides `relative`."""
    if absolute is None or eps == 0:
        return relative
    return absolute / eps
