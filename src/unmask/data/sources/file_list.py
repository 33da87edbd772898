"""A test set given as a list of files in a directory of class directories."""

import importlib.util
import json
from dataclasses import replace
from os.path import normpath
from pathlib import Path

from unmask.data.image_dataset import ImageStream
from unmask.data.labels import match_class_names
from unmask.data.sources.dataset import Dataset
from unmask.data.sources.decoding import DEFAULT_DECODER, Decoder
from unmask.data.sources.directory_layout import detect_layout, format_location
from unmask.data.sources.directory_listing import Directory
from unmask.data.sources.image_directory import list_labeled_files, stream_files
from unmask.errors import InputError

ROBUSTBENCH = "robustbench"  # its 5,000 ImageNet validation images


def resolve_test_list_path(test_list: str) -> Path:
    if test_list != ROBUSTBENCH:
        return Path(test_list).expanduser()
    package = importlib.util.find_spec(ROBUSTBENCH)
    if package is None or package.origin is None:
        raise InputError(
            "RobustBench's list comes with its package; docs/audit.md says how to install it"
        )
    return Path(package.origin).with_name("helper_files") / "imagenet_test_image_ids.txt"


def split_by_list(directory: Path, test_list: str) -> tuple[ImageStream, ImageStream]:
    """Return the images that are not listed; and those that are, in the list's order."""
    dataset = open_listed_dataset(directory, test_list)
    assert dataset.test is not None
    return dataset.train, dataset.test


def open_listed_dataset(
    directory: Path, test_list: str, decoder: Decoder = DEFAULT_DECODER
) -> Dataset:
    path = resolve_test_list_path(test_list)
    if not (directory.is_dir() and path.is_file()):
        raise InputError(f"a test list needs the directory {directory} and the text file {path}")
    layout = detect_layout(root := Directory(directory))
    if (location := layout.locations["train"]) is not root:
        raise InputError(
            f"{directory} holds '{format_location(location)}'; "
            "a test list needs the directory of class directories"
        )
    files = list_labeled_files(root)
    stream = files.open(decoder)
    if test_list == ROBUSTBENCH:  # a copy of just these images lacks some classes' directories
        ids = sorted(json.loads(path.with_name("imagenet_class_to_id_map.json").read_text()))
        if (labels := match_class_names(files.labels, files.classes, ids)) is not None:
            stream = stream_files(files.paths, labels, tuple(ids), decoder)

    indices = {normpath(file): index for index, file in enumerate(files.paths)}
    lines = (line.strip().replace("\\", "/") for line in path.read_text("utf-8-sig").splitlines())
    listed = dict.fromkeys(normpath(directory / line) for line in lines if line)
    if missing := [file for file in listed if file not in indices]:
        raise InputError(f"{missing[0]} is on the test list but no image in {directory}")
    if not listed:
        raise InputError(f"{path} lists no files")

    def select(rows: list[int]) -> ImageStream:
        paths = [files.paths[row] for row in rows]
        selected = stream_files(paths, stream.labels[rows], stream.classes, decoder)
        return replace(selected, is_numbered=stream.is_numbered, empty_classes=stream.empty_classes)

    return Dataset(
        select([index for file, index in indices.items() if file not in listed]),
        select([indices[file] for file in listed]),
        {"test": "the test list"},
        files.ignored,
    )
