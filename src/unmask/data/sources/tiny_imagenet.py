"""Tiny ImageNet as published: class directories to train on, and a list of validation labels."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from unmask.data.sources.dataset import Dataset
from unmask.data.sources.decoding import Decoder
from unmask.data.sources.directory_listing import Directory, describe_ignored
from unmask.data.sources.image_directory import list_labeled_files, stream_files
from unmask.errors import InputError

ANNOTATIONS = "val/val_annotations.txt"


def is_tiny_imagenet(path: Path) -> bool:
    """False once the validation images have been sorted into class directories."""
    return (path / ANNOTATIONS).is_file() and (path / "val/images").is_dir()


def open_tiny_imagenet(root: Directory, decoder: Decoder) -> Dataset:
    """Its test images have no labels, so the validation images are the test split."""
    children = {child.name: child for child in root.entries.directories}
    if "train" not in children:
        raise InputError(f"{root.path} has Tiny ImageNet's val directory, but no train directory")
    files = list_labeled_files(children["train"])
    labels = {name: label for label, name in enumerate(files.classes)}
    groups: dict[str, list[int]] = {}
    if (root.path / "words.txt").is_file():
        for row in _read_rows(root.path / "words.txt", "\t"):
            if row[0] in labels:
                groups.setdefault(row[-1], []).append(labels[row[0]])

    rows = [
        row for row in _read_rows(root.path / ANNOTATIONS, None) if row[1:] and row[1] in labels
    ]
    paths = [str(root.path / "val/images" / row[0]) for row in rows]
    test_labels = np.array([labels[row[1]] for row in rows], np.int64)
    unlabeled = sorted({*children["val"].list_images()} - {*paths})
    other_directories = [f"{name}/" for name in children if name not in ("train", "val")]
    return Dataset(
        replace(files.open(decoder), class_aliases=groups),
        stream_files(paths, test_labels, files.classes, decoder),
        {"train": "train/", "test": "val/"},
        [
            *describe_ignored(other_directories, "not the train or test split"),
            *describe_ignored(
                [Path(path).relative_to(root.path).as_posix() for path in unlabeled],
                "not annotated with a class of train/",
            ),
            *files.ignored,
        ],
    )


def _read_rows(file: Path, separator: str | None) -> list[list[str]]:
    return [line.split(separator) for line in file.read_text("utf-8-sig").splitlines()]
