"""Images in one directory per class, or in one flat directory."""

import os
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, compress

import numpy as np

from unmask.data.arrays import MAX_CLASSES
from unmask.data.image_dataset import ImageStream, Labels
from unmask.data.sources.decoding import Decoder, is_gray_file
from unmask.data.sources.directory_listing import (
    IMAGE_SUFFIXES,
    UNSUPPORTED_IMAGE_SUFFIXES,
    Directory,
    describe_ignored,
    describe_skipped_files,
)
from unmask.errors import InputError


@dataclass(frozen=True)
class LabeledFiles:
    paths: list[str]
    labels: Labels
    classes: tuple[str, ...]
    is_numbered: bool
    ignored: list[str]

    def open(self, decoder: Decoder) -> ImageStream:
        stream = stream_files(self.paths, self.labels, self.classes, decoder)
        return replace(stream, is_numbered=self.is_numbered).mark_empty_classes()


def list_labeled_files(root: Directory, skip_empty_files: bool = False) -> LabeledFiles:
    """Label images by the number of their directory if all are numbers, else by sorted name."""
    _check_formats_supported(root)
    if not root.has_images:
        raise InputError(
            f"{root.path} holds no images ({', '.join(IMAGE_SUFFIXES)}) and no .npz file "
            "with arrays of images and labels"
        )
    directories = root.image_directories
    paths = {directory.name: directory.list_images() for directory in directories or [root]}
    without_images = [child for child in root.entries.directories if not child.has_images]
    unlabeled = [root.relative_path + name for name in root.entries.images] if directories else []
    ignored = [
        *describe_ignored([child.relative_path for child in without_images], "no images"),
        *describe_ignored(unlabeled, "outside the class directories"),
        *describe_skipped_files(chain([root], *(child.walk() for child in directories))),
    ]
    if skip_empty_files:
        empty = {path for path in chain(*paths.values()) if not os.stat(path).st_size}  # noqa: PTH116
        paths = {name: [path for path in paths[name] if path not in empty] for name in paths}
        names = [root.relative_path + os.path.relpath(path, root.path) for path in sorted(empty)]
        ignored += describe_ignored(names, "empty file")

    is_numbered = all(name.isdecimal() and int(name) < MAX_CLASSES for name in paths)
    if is_numbered:
        class_labels = [int(name) for name in paths]
        if len(set(class_labels)) < len(class_labels):
            duplicates = [name for name in paths if class_labels.count(int(name)) > 1]
            raise InputError(f"{root.path}: {' and '.join(duplicates)} are the same class number")
        classes = tuple(map(str, range(max(class_labels) + 1)))
    else:
        # An empty directory may stand for a model's class of which there are no images.
        placeholders = [child.name for child in without_images if child.is_empty and directories]
        classes = tuple(sorted([*paths, *placeholders]))
        class_labels = [label for label, name in enumerate(classes) if name in paths]
    labels = np.repeat(np.array(class_labels, np.int64), [len(group) for group in paths.values()])
    return LabeledFiles([*chain(*paths.values())], labels, classes, is_numbered, ignored)


def stream_files(
    paths: list[str], labels: Labels, classes: tuple[str, ...], decoder: Decoder
) -> ImageStream:
    @cache
    def is_gray() -> bool:
        return decoder.transform is None and all(map(is_gray_file, paths))

    return ImageStream(
        lambda: (decoder.decode(path, is_gray()) for path in paths),
        labels,
        classes,
        subset_fn=lambda keep: stream_files(
            [*compress(paths, keep)], labels[keep], classes, decoder
        ),
        is_image_files=True,
    )


def _check_formats_supported(root: Directory) -> None:
    """A class must not vanish because none of its images can be decoded."""
    for top in root.entries.directories if root.has_images else [root]:
        for directory in () if top.has_images else top.walk():
            for name in directory.entries.other_files:
                if name.lower().endswith(UNSUPPORTED_IMAGE_SUFFIXES):
                    raise InputError(
                        f"{top.path} holds only images of an unsupported format, such as {name}; "
                        "convert them to PNG"
                    )
