"""Import a package that one of Unmask's extras installs."""

import importlib
from typing import Any

from unmask.errors import InputError


def import_optional(module_name: str, extra: str) -> Any:
    """Return the module, or raise an `InputError` that names the `extra` to install."""
    try:
        return importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise InputError(
            f"this model requires the package {error.name}; install Unmask with its `{extra}` "
            f"extra: pip install 'PATH[{extra}]'"
        ) from error
