"""Choose classes by name, number, superclass or built-in list."""

from collections.abc import Sequence

import numpy as np

from unmask.data.class_lists import CLASS_LISTS
from unmask.data.image_dataset import ImageStream
from unmask.errors import InputError, format_suggestion


def resolve_kept_labels(stream: ImageStream, keep: Sequence[str], drop: Sequence[str]) -> list[int]:
    """Return the selected labels, without `stream.empty_classes`. A name may match several."""
    by_name: dict[str, list[int]] = {}
    for label, name in enumerate(stream.classes):
        by_name.setdefault(name, []).append(label)
    known = stream.class_aliases | by_name
    synonyms: dict[str, list[int]] = {}  # ImageNet's names are lists: "tabby, tabby cat"
    for name, numbers in known.items():
        for synonym in name.split(", "):
            synonyms.setdefault(synonym, []).extend(numbers)
    known = synonyms | known

    def listed(name: str) -> set[int]:
        """A copy of a set may lack some of a list's classes."""
        return (
            set(known[name])
            if name in known
            else set().union(*map(listed, CLASS_LISTS.get(name, ())))
        )

    def members(name: str) -> set[int]:
        if found := listed(name):
            return found
        if name.isdecimal() and int(name) < len(stream.classes):
            return {int(name)}
        if name in CLASS_LISTS:
            raise InputError(f"the list '{name}' names none of these classes")
        raise InputError(
            f"no class is called '{name}'; {format_suggestion(name, [*known, *CLASS_LISTS])}"
        )

    kept = set().union(*map(members, keep)) if keep else set(range(len(stream.classes)))
    return sorted(kept.difference(stream.empty_classes, *map(members, drop)))


def select_classes(stream: ImageStream, kept_labels: Sequence[int]) -> ImageStream:
    """Return the images of the sorted `kept_labels`, renumbered from 0."""
    is_kept = np.isin(stream.labels, kept_labels)
    selected = stream if is_kept.all() else stream.filter_by_mask(is_kept)
    labels = np.searchsorted(kept_labels, selected.labels).astype(np.int64)
    return selected.replace_labels(labels, tuple(stream.classes[label] for label in kept_labels))
