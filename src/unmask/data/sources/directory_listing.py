"""List a directory tree of images, with at most one `scandir` per directory."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from unmask.errors import InputError

IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".jpe", ".apng", ".avif", ".webp", ".gif", ".bmp", ".dib"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm", ".pfm", ".jp2", ".j2k", ".jpx", ".tga"),
    *(".pcx", ".qoi"),
)
UNSUPPORTED_IMAGE_SUFFIXES = (
    *(".heic", ".heif", ".jxl", ".svg", ".eps", ".psd", ".ico", ".exr", ".dcm", ".dng", ".cr2"),
    *(".nef", ".arw"),
)


class Entries(NamedTuple):
    """The contents of one directory, each sorted by name."""

    directories: list["Directory"]
    images: list[str]
    other_files: list[str]
    hidden: list[str]  # directories and image files only


class Directory:
    """A directory that is scanned on first use. Symbolic links are followed."""

    def __init__(self, path: Path, parent: "Directory | None" = None) -> None:
        self.path, self.name, self.parent = path, path.name, parent
        # Relative to the source, so that descriptions do not depend on where the data is stored.
        self.relative_path: str = f"{parent.relative_path}{self.name}/" if parent else ""

    @cached_property
    def entries(self) -> Entries:
        entries = Entries([], [], [], [])
        try:
            self._check_no_cycle()
            with os.scandir(self.path) as scan:
                for entry in scan:
                    name, is_directory = entry.name, entry.is_dir()
                    is_image = name.lower().endswith(IMAGE_SUFFIXES)
                    if name[0] == ".":
                        if is_directory or is_image:
                            entries.hidden.append(name)
                    elif is_directory:
                        entries.directories.append(Directory(self.path / name, self))
                    elif is_image:
                        entries.images.append(name)
                    else:
                        entries.other_files.append(name)
        except OSError as error:
            raise InputError(f"cannot list the directory {self.path}: {error.strerror}") from error
        entries.directories.sort(key=lambda directory: directory.name)
        for names in (entries.images, entries.other_files, entries.hidden):
            names.sort()
        return entries

    @cached_property
    def has_images(self) -> bool:
        entries = self.entries
        return bool(entries.images) or any(child.has_images for child in entries.directories)

    @property
    def is_empty(self) -> bool:
        return not (self.entries.directories or self.entries.images or self.entries.other_files)

    @property
    def image_directories(self) -> list["Directory"]:
        return [child for child in self.entries.directories if child.has_images]

    def walk(self) -> Iterator["Directory"]:
        yield self
        for child in self.entries.directories:
            yield from child.walk()

    def list_images(self) -> list[str]:
        """Return the paths of all images in the tree, ordered by path component."""
        prefix = os.path.join(self.path, "")  # noqa: PTH118 - Path is too slow for a million files
        paths = [prefix + name for name in self.entries.images]
        if self.entries.directories:
            paths += [path for child in self.entries.directories for path in child.list_images()]
            paths.sort(key=lambda path: path.replace(os.sep, "\0"))
        return paths

    @cached_property
    def _inode(self) -> tuple[int, int]:
        status = self.path.stat()
        return status.st_dev, status.st_ino

    def _check_no_cycle(self) -> None:
        ancestor = self.parent if self.path.is_symlink() else None
        while ancestor:
            if ancestor._inode == self._inode:
                raise InputError(f"{self.path} is a symbolic link to a directory that contains it")
            ancestor = ancestor.parent


def describe_skipped_files(directories: Iterable[Directory]) -> list[str]:
    """Summarize the hidden entries and the non-image files directly in `directories`."""
    hidden: list[str] = []
    suffix_counts: Counter[str] = Counter()
    examples: dict[str, str] = {}
    for directory in directories:
        hidden += [directory.relative_path + name for name in directory.entries.hidden]
        for name in directory.entries.other_files:
            suffix = name.rpartition(".")[2].lower() if "." in name else ""
            suffix_counts[suffix] += 1
            examples.setdefault(suffix, directory.relative_path + name)
    summaries = [
        examples[suffix] if count == 1 else f"{count:,} files like {examples[suffix]}"
        for suffix, count in suffix_counts.most_common()
    ]
    return [
        *describe_ignored(hidden, "hidden"),
        *describe_ignored(summaries, "not a supported image format"),
    ]


def describe_ignored(names: Sequence[str], reason: str) -> list[str]:
    """Return one line for a dataset's description, or none if `names` is empty."""
    return [f"Ignored ({reason}): {join_names(names)}"] if names else []


def join_names(names: Sequence[str], limit: int = 5) -> str:
    remainder = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + remainder
