"""Name the key of `params.yaml` in the errors of a check that does not know it."""

from collections.abc import Iterator
from contextlib import contextmanager

from unmask.errors import InputError


@contextmanager
def prefix_errors(key: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{key}: {error}") from error
