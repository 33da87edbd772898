"""The splits that a source provides, with one numbering of the classes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from unmask.data.image_dataset import ImageStream
from unmask.data.labels import match_class_names
from unmask.data.sources.directory_listing import join_names

MAX_LISTED_CLASSES = 12


@dataclass(frozen=True)
class Dataset:
    """An opened source.

    Attributes:
        train: The training split, or all images if the source has no test split.
        test: The source's own test split.
        origins: The directory, file or array behind "train" and "test", relative to the source.
        ignored: One line for each kind of entry that is not read.
    """

    train: ImageStream
    test: ImageStream | None = None
    origins: dict[str, str] = field(default_factory=dict)
    ignored: Sequence[str] = ()

    @property
    def has_common_classes(self) -> bool:
        return self.test is None or self.test.classes == self.train.classes

    def align_classes(self) -> "Dataset":
        """Give the test split the training split's labels, if that has all of its classes."""
        train, test = self.train, self.test
        if test is None:
            return self
        labels = match_class_names(test.labels, test.classes, train.classes)
        if labels is None and test.is_numbered and len(test.classes) == len(train.classes):
            is_ordered = not (train.is_image_files or train.is_numbered)
            labels = test.labels if is_ordered else None  # only train.npz names the classes
        if labels is None:
            return self
        empty_classes = train.empty_classes - {*np.unique(labels).tolist()}
        train = replace(train, empty_classes=empty_classes)
        test = replace(
            test.replace_labels(labels, train.classes),
            class_aliases=train.class_aliases,
            class_ids=train.class_ids or (test.class_ids if test.classes == train.classes else ()),
            empty_classes=empty_classes,
            is_numbered=train.is_numbered,
            is_image_files=test.is_image_files,
        )
        return replace(self, train=train, test=test)

    def describe(self, classes: Sequence[str], sizes: dict[str, int]) -> list[str]:
        """Return short lines on what the source holds, and on the `classes` and `sizes` in use."""
        streams = {"train": self.train, "test": self.test}
        counts = [
            f"{len(stream):,} {'images' if self.test is None else f'{role} images'}"
            + (f" in {self.origins[role]}" if self.origins.get(role) else "")
            for role, stream in streams.items()
            if stream is not None
        ]
        return [
            f"Classes ({len(classes):,}): {join_names(classes, MAX_LISTED_CLASSES)}",
            f"Found: {'; '.join(counts)}",
            f"Used: {', '.join(f'{size:,} {name}' for name, size in sizes.items())}",
            *self.ignored,
        ]
