"""Map a dataset's labels to a model's outputs."""

import importlib.util
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from unmask.data.image_dataset import ImageStream, Labels
from unmask.data.sources.directory_listing import join_names
from unmask.errors import InputError

IMAGENET_CLASS_COUNT = 1000


@dataclass(frozen=True)
class ClassTable:
    """The classes of the labels 0, 1, ... of a dataset.

    Attributes:
        names: The name of each class.
        ids: Its identifier, such as a WordNet id; its name if the source has none.
        source_labels: Its label in the source, before classes were selected and renumbered.
        source_class_count: One more than the source's highest label.
        is_numbered: Whether the source has class numbers and no names.
        is_image_files: Whether the classes are directories, which have no order but that of
            their names.
    """

    names: Sequence[str]
    ids: Sequence[str]
    source_labels: Sequence[int]
    source_class_count: int
    is_numbered: bool
    is_image_files: bool

    @classmethod
    def from_stream(cls, stream: ImageStream, kept_labels: Sequence[int]) -> "ClassTable":
        return cls(
            [stream.classes[label] for label in kept_labels],
            [(stream.class_ids or stream.classes)[label] for label in kept_labels],
            list(kept_labels),
            len(stream.classes),
            stream.is_numbered,
            stream.is_image_files,
        )

    def to_dict(self) -> dict[str, Any]:
        return {
            "names": list(self.names),
            "ids": list(self.ids),
            "source_labels": list(self.source_labels),
            "source_class_count": self.source_class_count,
            "is_numbered": self.is_numbered,
            "is_image_files": self.is_image_files,
        }

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "ClassTable":
        return cls(
            names=data["names"],
            ids=data["ids"],
            source_labels=data["source_labels"],
            source_class_count=data["source_class_count"],
            is_numbered=data["is_numbered"],
            is_image_files=data["is_image_files"],
        )


def map_labels_to_outputs(
    labels: Labels,
    table: ClassTable,
    output_count: int,
    reject_class: int | None = None,
    model_classes: Sequence[str] | None = None,
) -> Labels:
    """Return the index of the model's correct output for each of `labels`.

    Args:
        labels: Indices into `table`.
        table: The dataset's classes.
        output_count: The number of the model's outputs, including a reject class.
        reject_class: The index of that output, if there is one.
        model_classes: The model's class names, if it has any.

    Raises:
        InputError: If the classes cannot be matched, or can be in more than one way.
    """
    class_count = output_count if reject_class is None else output_count - 1
    if model_classes:
        for names in (table.names, table.ids):
            outputs = match_class_names(labels, names, model_classes)
            if outputs is not None:
                return outputs
    is_model_named = model_classes is not None and not _is_range(model_classes)
    if class_count == IMAGENET_CLASS_COUNT and not is_model_named:
        has_wordnet_ids = any(re.fullmatch(r"n\d{8}", name) for name in table.ids)
        imagenet_ids = read_imagenet_ids() if has_wordnet_ids else ()
        outputs = match_class_names(labels, table.ids, imagenet_ids)
        if outputs is not None:
            return outputs
    if model_classes is not None:
        _check_order_may_match(table, model_classes)

    source_labels = np.array(table.source_labels, np.int64)[labels]
    if table.is_image_files and not table.is_numbered:
        if class_count == table.source_class_count:
            return source_labels
        if class_count == len(table.names):
            return labels
        raise InputError(
            f"the data has {len(table.names)} class directories ({join_names(table.names)}) and "
            f"the model {class_count} classes, so their order cannot determine the labels; "
            "name each directory by its class number"
        )
    # If the data has as many classes as the model, none of them is a trailing reject class.
    has_all_classes = class_count == len(table.names) == reject_class
    if source_labels.max(initial=0) < (class_count if has_all_classes else output_count):
        return source_labels
    mismatch = (
        f"labels span [{source_labels.min()}, {source_labels.max()}] but the model has "
        f"{output_count} outputs"
    )
    advice = f"number the classes from 0 to {class_count - 1}"
    if class_count != len(table.names):
        raise InputError(f"{mismatch}; {advice}")
    if table.is_image_files and list(table.names) != sorted(table.names):
        raise InputError(
            f"{mismatch}, and the directories' numerical and alphabetical orders differ; {advice}"
        )
    return labels


def match_class_names(
    labels: Labels, names: Sequence[str], target_names: Sequence[str]
) -> Labels | None:
    """Renumber `labels` as indices into `target_names`; None unless each has one match by name."""
    if tuple(names) == tuple(target_names[: len(names)]):
        return labels
    targets = [_normalize_name(name) for name in target_names]
    counts = Counter(targets)
    indices = {name: index for index, name in enumerate(targets) if counts[name] == 1}
    matched = np.array([indices.get(_normalize_name(name), -1) for name in names], np.int64)[labels]
    return None if (matched < 0).any() else matched


@cache
def read_imagenet_ids() -> list[str]:
    """Return the WordNet ids of ImageNet-1k from timm's file, as importing timm imports PyTorch."""
    spec = importlib.util.find_spec("timm")
    if spec is None or spec.origin is None:
        raise InputError(
            "ImageNet's WordNet ids are read from timm; install it with: pip install timm"
        )
    return (Path(spec.origin).parent / "data/_info/imagenet_synsets.txt").read_text().split()


def _check_order_may_match(table: ClassTable, model_classes: Sequence[str]) -> None:
    """Allow matching by order only if one side has no class names and the counts are equal."""
    is_unnamed = table.is_numbered or _is_range(table.names)
    if is_unnamed and len(model_classes) == table.source_class_count:
        return
    counts = (table.source_class_count, len(table.names))
    if not is_unnamed and _is_range(model_classes) and len(model_classes) in counts:
        return
    raise InputError(
        f"the data has the classes {join_names(table.names, 12)}, but the model was trained on "
        f"{join_names(model_classes, 12)}"
    )


def _is_range(names: Sequence[str]) -> bool:
    return all(name == str(index) for index, name in enumerate(names))


def _normalize_name(name: str) -> str:
    return (name.lstrip("0") or "0") if name.isdecimal() else name
