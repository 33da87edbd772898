"""Digests of values and files. Digests of large files are cached until the files change."""

import hashlib
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

MIN_CACHED_BYTES = 2**17

type FileSignature = tuple[int, int, int]  # size, mtime and ctime


def compute_value_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def get_file_signature(path: str | Path) -> FileSignature | None:
    """Return what changes with every write to `path`, or None if it does not exist."""
    try:
        status = os.stat(path)  # noqa: PTH116 (called for every file of a data set)
    except OSError, ValueError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def compute_path_digest(path: Path, cache_directory: Path) -> str:
    """Digest a file's bytes, or the names and bytes of all that is visible in a directory."""
    if not path.is_file():
        return compute_files_digest(path, _list_leaves(path), cache_directory)
    if path.stat().st_size < MIN_CACHED_BYTES:
        return compute_file_digest(path)
    return compute_files_digest(path, [path], cache_directory)


def compute_files_digest(root: Path, paths: Sequence[Path], cache_directory: Path) -> str:
    """Digest `paths`, which are files or empty directories under `root`, or `root` itself."""
    signatures = [(str(path), get_file_signature(path)) for path in paths]
    cache_file = cache_directory / compute_value_digest(
        [str(root.resolve(strict=True)), signatures]
    )
    if cache_file.exists() and len(digest := cache_file.read_text()) == 64:  # not truncated
        return digest
    digests = {
        path.relative_to(root).as_posix(): compute_file_digest(path) if path.is_file() else ""
        for path in paths
    }
    digest = digests["."] if root.is_file() else compute_value_digest(digests)
    with suppress(OSError):  # a full disk must not make a result look corrupt
        cache_directory.mkdir(parents=True, exist_ok=True)
        cache_file.write_text(digest)
    return digest


def _list_leaves(root: Path) -> list[Path]:
    """List files and empty directories; an empty directory may be a class."""
    leaves = []
    for directory, subdirectories, names in os.walk(root, followlinks=True):
        subdirectories[:] = [name for name in subdirectories if not name.startswith(".")]
        files = [Path(directory, name) for name in names if not name.startswith(".")]
        leaves += files if files or subdirectories else [Path(directory)]
    return sorted(leaves)
