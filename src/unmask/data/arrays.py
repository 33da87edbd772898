"""Accept arrays of images and labels in the layouts people keep them in."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unmask.data.image_dataset import ImageStream, Labels, Pixels, check_pixel_range
from unmask.errors import InputError

MAX_IMAGE_VALUES = 3 * 4096 * 4096
MAX_CLASSES = 100_000


def create_stream_from_arrays(images: Any, labels: Any, classes: Any = None) -> ImageStream:
    images = np.asarray(images)
    check_layout(images.shape, images.dtype)
    labels = validate_label_array(np.asarray(labels), len(images))
    pixels = validate_pixels(images)
    if is_binary([pixels]):
        pixels = pixels * np.uint8(255)
    return make_stream(lambda: pixels, labels, None if classes is None else [*map(str, classes)])


def make_stream(
    read: Callable[[], Iterable[Pixels]], labels: Labels, classes: Sequence[str] | None
) -> ImageStream:
    """Without `classes`, each label that occurs is a class, named by its number."""
    if classes is None:
        numbers = tuple(map(str, range(labels.max() + 1)))
        return ImageStream(read, labels, numbers, is_numbered=True).mark_empty_classes()
    if labels.max() >= len(classes):
        raise InputError(f"label {labels.max()} occurs, but only {len(classes)} classes are named")
    return ImageStream(read, labels, tuple(classes))


def is_binary(blocks: Iterable[Pixels]) -> bool:
    """Whether all pixels are the bytes 0 and 1, both of which would be black on a scale to 255."""
    has_ones = False
    for block in blocks:
        if block.dtype != np.uint8 or (highest := block.max()) > 1:
            return False
        has_ones |= bool(highest)
    return has_ones


def check_not_black(source: str, blocks: Iterable[Pixels]) -> None:
    """For image files, which are decoded one at a time and so cannot be rescaled as a set."""
    if is_binary(blocks):
        raise InputError(
            f"all images of {source} are black: no pixel exceeds 1/255 of its file format's range; "
            "scale them to that range, which is [0, 255] for 8 bits and [0, 65535] for 16"
        )


def check_layout(shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    has_channels = len(shape) == 4 and {shape[1], shape[3]} & {1, 3}
    if not (has_channels or len(shape) == 3) or 0 in shape:
        raise InputError(
            f"images has shape {shape}; expected N×H×W×C, N×C×H×W or N×H×W, "
            "with 1 or 3 channels and at least one image"
        )
    if dtype.kind not in "uifb":
        raise InputError(f"images holds {dtype}; expected bytes, or floats in [0, 1]")
    if math.prod(shape[1:]) > MAX_IMAGE_VALUES:
        raise InputError(f"images of shape {shape[1:]} pass the limit of 4096×4096 colour pixels")


def validate_label_array(array: NDArray[Any], count: int) -> Labels:
    if array.shape not in ((count,), (count, 1)):
        raise InputError(
            f"labels has shape {array.shape}; expected one class number for each of {count} images"
        )
    if array.dtype.kind not in "uifb" or (array % 1 != 0).any():
        raise InputError("labels must be whole numbers; put the names in an array called classes")
    if array.min() < 0 or array.max() >= MAX_CLASSES:
        raise InputError(f"labels span [{array.min()}, {array.max()}]; number the classes from 0")
    return array.reshape(count).astype(np.int64)


def validate_pixels(block: NDArray[Any]) -> Pixels:
    if block.ndim == 3:
        block = block[..., None]
    elif block.shape[3] not in (1, 3):
        block = np.moveaxis(block, 1, 3)
    if block.dtype.kind == "f":
        check_pixel_range(block.min(), block.max())
        return block.astype(np.float32, copy=False)
    if block.min() < 0 or block.max() > 255:
        raise InputError(f"whole-number pixels must lie in [0, 255], but reach {block.max()}")
    return block.astype(np.uint8, copy=False)
