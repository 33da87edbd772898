"""Detect a text file that a failed download saved instead of a checkpoint."""

from pathlib import Path

from unmask.errors import InputError

HEADER_SIZE = 64  # bytes; every checkpoint format has a control character among them


def check_is_binary(path: Path) -> None:
    """Raise an `InputError` that names the file's actual type if it contains text."""
    try:
        with path.open("rb") as file:
            header = file.read(HEADER_SIZE).removeprefix(b"\xef\xbb\xbf")
    except OSError as error:
        raise InputError(f"cannot read the weights in {path}: {error.strerror}") from error
    if not header or any(byte < 32 and byte not in b"\t\n\r" for byte in header):
        return
    if header.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not a checkpoint; run git lfs pull")
    file_type = "a web page" if header.lstrip().startswith(b"<") else "text"
    raise InputError(
        f"{path} is {file_type}, not a checkpoint; download the file itself, from its raw link"
    )
