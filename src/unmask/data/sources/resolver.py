"""Open a dataset by name, by path, or through a user-defined function."""

from dataclasses import replace
from pathlib import Path

from unmask import registry
from unmask.data.arrays import create_stream_from_arrays
from unmask.data.image_dataset import ImageStream
from unmask.data.sources.dataset import Dataset
from unmask.data.sources.decoding import DEFAULT_DECODER, Decoder
from unmask.data.sources.directory_layout import detect_layout, format_location
from unmask.data.sources.directory_listing import Directory
from unmask.data.sources.image_directory import list_labeled_files
from unmask.data.sources.lsun import find_databases, open_lsun
from unmask.data.sources.npz import open_npz_dataset
from unmask.data.sources.tiny_imagenet import is_tiny_imagenet, open_tiny_imagenet
from unmask.errors import InputError, format_suggestion


def resolve_source_path(source: str) -> Path | None:
    """Return the path of `source`, or None if it is a built-in name or a function reference."""
    path = Path(source).expanduser()
    if source in registry.BUILT_IN["data source"] or registry.is_reference(source):
        return None
    if not path.exists():
        suggestion = format_suggestion(source, registry.BUILT_IN["data source"])
        raise InputError(
            f"'{source}' is neither a file, a directory nor a known dataset; {suggestion}"
        )
    return path


def open_dataset(
    source: str,
    decoder: Decoder = DEFAULT_DECODER,
    *,
    skip_empty_files: bool = False,
    needs_train: bool = True,
) -> Dataset:
    """Find a source's splits, classes and labels. Pixels are read later, on demand.

    Args:
        source: A built-in name, `file.py:name`, an `.npz` file or a directory.
        decoder: Decodes image files. It does not apply to arrays.
        skip_empty_files: Whether to ignore image files of zero bytes, as notMNIST has some.
        needs_train: If false, a source that is code is asked for its training split only if it
            has no test split, which avoids a download.
    """
    path = resolve_source_path(source)
    if path is None:
        dataset = _open_function(source, needs_train)
    elif path.is_dir():
        dataset = _open_directory(Directory(path), decoder, skip_empty_files)
    else:
        dataset = open_npz_dataset(path)
    return dataset.align_classes()


def open_source(source: str, split: str) -> ImageStream | None:
    """Return "train" or "test". A source without a test split has all its images in "train"."""
    dataset = open_dataset(source)
    return dataset.train if split == "train" else dataset.test


def _open_function(source: str, needs_train: bool) -> Dataset:
    function = registry.load_component("data source", source)

    def open_split(split: str) -> ImageStream | None:
        result = function(split)
        if result is None or isinstance(result, ImageStream):
            return result
        return create_stream_from_arrays(*result)

    train = open_split("train") if needs_train else None
    test = open_split("test")
    if not needs_train:
        if test is not None:
            return Dataset(test, origins={"train": "the test split"})
        train = open_split("train")
    if train is None:
        raise InputError(f"{source} returned no images for the split 'train'")
    return Dataset(train, test)


def _open_directory(root: Directory, decoder: Decoder, skip_empty_files: bool) -> Dataset:
    if is_tiny_imagenet(root.path):
        return open_tiny_imagenet(root, decoder)
    if find_databases(root):
        return open_lsun(root, decoder)
    layout = detect_layout(root)
    streams, ignored = {}, list(layout.ignored)
    origins = {role: format_location(location) for role, location in layout.locations.items()}
    for role, location in layout.locations.items():
        if isinstance(location, Directory):
            files = list_labeled_files(location, skip_empty_files)
            streams[role] = files.open(decoder)
            ignored += files.ignored
            continue
        archive = open_npz_dataset(location)
        ignored += archive.ignored
        if archive.test is None:
            streams[role] = archive.train
        elif len(origins) == 1:
            return replace(archive, ignored=ignored)
        else:
            raise InputError(
                f"{location} is named as the {role} split but contains a train and a test split; "
                "pass it as the source, or remove one from it"
            )
    return Dataset(streams["train"], streams.get("test"), origins, ignored)
