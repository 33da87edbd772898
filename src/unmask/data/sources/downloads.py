"""Public image sets, which torchvision downloads on first use."""

import io
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from torchvision import datasets

from unmask.data.arrays import create_stream_from_arrays
from unmask.data.image_dataset import ImageStream
from unmask.data.sources.decoding import DEFAULT_DECODER
from unmask.errors import InputError

OMNIGLOT_IMAGE_COUNT = 19_280


def mnist(split: str) -> ImageStream:
    found = _fetched(datasets.MNIST, train=split == "train")
    return create_stream_from_arrays(found.data, found.targets)


def fashion_mnist(split: str) -> ImageStream:
    return _named(_fetched(datasets.FashionMNIST, train=split == "train"))


def cifar10(split: str) -> ImageStream:
    return _named(_fetched(datasets.CIFAR10, train=split == "train"))


def cifar100(split: str) -> ImageStream:
    return _named(_fetched(datasets.CIFAR100, train=split == "train"))


def svhn(split: str) -> ImageStream:
    found = _fetched(datasets.SVHN, split=split)
    return create_stream_from_arrays(found.data, found.labels)


def omniglot(split: str) -> ImageStream | None:
    """The background set. The evaluation set has other characters, so it is no test split."""
    if split != "train":
        return None
    # torchvision's class lists the unpacked files in the file system's order and does not check
    # that they are complete, so the archive is read instead: its checksum is verified.
    source, name = datasets.Omniglot, "images_background"
    with _download_directory(source) as directory:
        path = directory / source.folder / f"{name}.zip"
        url = f"{source.download_url_prefix}/{path.name}"
        datasets.utils.download_url(url, path.parent, path.name, source.zips_md5[name])
    with zipfile.ZipFile(path) as archive:
        files = sorted(PurePosixPath(member) for member in archive.namelist())
        files = [file for file in files if file.match(f"{name}/*/*/[!.]*.png")]
        if len(files) != OMNIGLOT_IMAGE_COUNT:
            raise InputError(f"{path} has {len(files):,} images; expected {OMNIGLOT_IMAGE_COUNT:,}")
        encoded = (io.BytesIO(archive.read(str(file))) for file in files)
        images = np.stack([DEFAULT_DECODER.decode(file, is_gray=True) for file in encoded])
    characters = dict.fromkeys(file.parent for file in files)
    labels = {character: label for label, character in enumerate(characters)}
    return create_stream_from_arrays(images, [labels[file.parent] for file in files])


def _named(found: Any) -> ImageStream:
    return create_stream_from_arrays(found.data, found.targets, found.classes)


def _fetched(dataset: Any, **which: object) -> Any:
    with _download_directory(dataset) as directory:
        return dataset(directory, download=True, **which)


@contextmanager
def _download_directory(dataset: Any) -> Iterator[Path]:
    """Yield the directory for downloads, and report a failure as an `InputError`."""
    directory = Path(os.environ.get("UNMASK_DOWNLOADS", "~/.cache/unmask")).expanduser()
    try:
        yield directory
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"cannot download {dataset.__name__} to {directory}; without a network, give the path "
            f"of an .npz file or an image directory ({' '.join(str(error).split())})"
        ) from error
