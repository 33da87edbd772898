"""Where evidence is written. Needs neither PyTorch nor NumPy."""

import json
import os
from contextlib import suppress
from pathlib import Path

from unmask.errors import InputError

METADATA_FILENAME = "evidence.json"
MASK_FILENAME = "mask.npy"
OTHER_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".gif", ".bmp", ".tif", ".tiff", ".webp", ".avif", ".pdf")


def get_png_directory(path: str | Path) -> Path | None:
    """Return the directory for PNG files that `path` names, or None if it names an `.npz` file.

    `adv.png` names the directory `adv`, since every example needs its own file.
    """
    has_final_separator, path = str(path).endswith(("/", os.sep)), Path(path).expanduser()
    if has_final_separator or path.is_dir():
        return path
    if path.suffix.lower() in OTHER_IMAGE_SUFFIXES:
        raise InputError(f"{path}: adversarial examples can be saved only as .npz or .png")
    return path.with_suffix("") if path.suffix.lower() == ".png" else None


def get_png_path(directory: Path, index: int, label: int) -> Path:
    return directory / str(label) / f"{index:05}.png"


def validate_png_directory(directory: Path) -> None:
    """Require a new or empty directory, or one that has only the files of an earlier export."""
    if not directory.exists():
        return
    own_paths: set[Path] = set()
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        stored = json.loads((directory / METADATA_FILENAME).read_bytes())
        images = [get_png_path(directory, i, stored["labels"][i]) for i in stored["indices"]]
        own_paths = {directory / METADATA_FILENAME, *images, *(path.parent for path in images)}
        own_paths |= {directory / MASK_FILENAME} if stored["mask_digest"] else set()
    if not directory.is_dir() or any(path not in own_paths for path in directory.rglob("*")):
        raise InputError(
            f"{directory} exists, and is neither an empty directory nor an earlier export of PNG "
            "files; delete it or choose another path"
        )
    if directory.samefile(Path.cwd()):
        raise InputError(f"{directory} is the working directory; name a new directory in it")
