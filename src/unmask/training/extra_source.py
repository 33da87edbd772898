"""Convert an image source to a file of extra training images, without loading it into memory."""

import tempfile
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from unmask.data.arrays import check_layout, make_stream, validate_pixels
from unmask.data.image_dataset import (
    ImageDataset,
    ImageStream,
    Labels,
    Pixels,
    resize_and_crop,
    to_uint8,
)
from unmask.data.sources.directory_listing import join_names
from unmask.data.sources.resolver import open_dataset
from unmask.errors import InputError

CHUNK_SIZE = 1024


def write_extra_dataset(
    path: Path,
    source: str,
    dataset: ImageDataset,
    held_out: Sequence[Pixels],
    *,
    count: int | None = None,
    pseudo_label: bool = False,
) -> int:
    """Write the training split of `source` to `path`, for `ImageDataset.load` to memory-map.

    Args:
        dataset: The training set, whose image shape and classes the images get.
        held_out: Validation and test images. Their exact duplicates are dropped.
        count: The maximum number of images to read.
        pseudo_label: Ignore the source's labels, and write zeros for `assign_pseudo_labels`.

    Returns:
        The number of dropped duplicates.
    """
    stream = open_extra_source(source, pseudo_label)
    if pseudo_label:
        stream = stream.take_sample(count)
        labels = np.zeros(len(stream), np.int64)
    else:
        label_map = _map_labels(stream, dataset.classes)
        stream = stream.filter_by_mask(label_map[stream.labels] >= 0).take_sample(count)
        labels = label_map[stream.labels]
    height, width, channels = dataset.images.shape[1:]
    excluded = {image.tobytes() for image in chain.from_iterable(map(to_uint8, held_out))}
    is_kept = np.zeros(len(stream), bool)
    with tempfile.TemporaryFile(dir=path.parent) as file:
        for index, image in enumerate(stream.read()):
            content = to_uint8(resize_and_crop(image, (height, width), channels)).tobytes()
            if content not in excluded:
                is_kept[index] = True
                file.write(content)
        if not is_kept.any():
            raise InputError(f"{source} has only duplicates of validation or test images")
        file.flush()
        shape = int(is_kept.sum()), height, width, channels
        pixels = np.memmap(file, np.uint8, "r", shape=shape)
        ImageDataset(pixels, labels[is_kept], dataset.classes).save(path)
    return int((~is_kept).sum())


def open_extra_source(source: str, pseudo_label: bool) -> ImageStream:
    """Open an image source, or an `.npy` file of unlabeled images."""
    if not source.endswith(".npy"):
        return open_dataset(source).train
    if not pseudo_label:
        raise InputError(f"{source} has no labels, so it needs pseudo-labels")
    try:
        array = np.load(Path(source).expanduser(), mmap_mode="r")
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"cannot use {source}: {error}") from error
    check_layout(array.shape, array.dtype)

    def read_images() -> Iterator[Pixels]:
        for start in range(0, len(array), CHUNK_SIZE):
            yield from validate_pixels(array[start : start + CHUNK_SIZE])

    return make_stream(read_images, np.zeros(len(array), np.int64), None)


def _map_labels(stream: ImageStream, classes: tuple[str, ...]) -> Labels:
    """Return the index in `classes` of each class of `stream`, or -1 if it has none.

    Classes are matched by name, or by order if one side has only numbers, and as many of them.
    """
    indices = {name: index for index, name in enumerate(classes)}
    label_map = np.array([indices.get(name, -1) for name in stream.classes])
    if (label_map[stream.labels] >= 0).any():
        return label_map
    is_numbered = stream.is_numbered or classes == tuple(map(str, range(len(classes))))
    if is_numbered and len(stream.classes) == len(classes):
        return np.arange(len(classes))
    raise InputError(
        f"the classes of the extra images ({join_names(stream.classes)}) do not match those of the "
        f"training set ({join_names(classes)}); rename them, or use pseudo-labels"
    )
