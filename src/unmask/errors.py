"""User-facing exceptions, which the command line prints without a traceback."""

import difflib
import os
from collections.abc import Iterable

MAX_LISTED_NAMES = 24
INTERRUPTION_LINE = "error: interrupted; finished jobs are kept"


class UnmaskError(Exception):
    """The base class of Unmask's exceptions: an operation failed, and the message says why."""


class InputError(UnmaskError, ValueError):
    """An argument, option or input file is invalid. The message says how to correct it."""


class VerificationError(UnmaskError):
    """Saved evidence makes a false claim, or belongs to another model or other data."""


def format_suggestion(name: str, valid_names: Iterable[str]) -> str:
    """Return a hint for the unknown `name`: its closest match, or else the first valid names."""
    valid_names = list(valid_names)
    matches = [valid_name for valid_name in valid_names if valid_name.lower() == name.lower()]
    if not matches:
        matches = difflib.get_close_matches(name, valid_names, n=1)
    if matches:
        return f"did you mean '{matches[0]}'?"
    choices = ", ".join(valid_names[:MAX_LISTED_NAMES])
    if len(valid_names) > MAX_LISTED_NAMES:
        choices += ", …"
    return f"choose from {choices or 'none'}"


def format_error_line(error: UnmaskError | OSError) -> str:
    if isinstance(error, OSError) and error.errno:
        line = f"error: {os.strerror(error.errno)}"
        return f"{line}: {error.filename}" if error.filename else line
    return f"error: {error}"


def check_format_version(version: int, supported_version: int, subject: str) -> None:
    if version > supported_version:
        raise UnmaskError(
            f"{subject} (format {version}) was written by a newer Unmask; upgrade to use it"
        )
