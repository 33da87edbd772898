"""In-memory and streamed image datasets, and resizing of images to a common shape."""

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray
from PIL import Image

from unmask.errors import InputError

Pixels = NDArray[Any]  # channels last; uint8, or floats in [0, 1]
Labels = NDArray[np.int64]

MAX_LOADED_BYTES = 32 * 2**30


@dataclass(frozen=True)
class ImageDataset:
    """Labeled NHWC images in memory. `classes` has the name of each label."""

    images: Pixels
    labels: Labels
    classes: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, indices: slice | NDArray[Any]) -> "ImageDataset":
        return ImageDataset(self.images[indices], self.labels[indices], self.classes)

    @classmethod
    def from_classes(
        cls, images_by_class: dict[str, Pixels], shape: Sequence[int]
    ) -> "ImageDataset":
        """Concatenate images of the HWC `shape`, labeled by the order of `images_by_class`."""
        image_counts = [len(images) for images in images_by_class.values()]
        labels = np.repeat(np.arange(len(images_by_class)), image_counts)
        images = np.concatenate([np.empty((0, *shape), np.uint8), *images_by_class.values()])
        return cls(images, labels, tuple(images_by_class))

    def group_by_class(self) -> dict[str, Pixels]:
        return {name: self.images[self.labels == label] for label, name in enumerate(self.classes)}

    def to_stream(self) -> "ImageStream":
        return ImageStream(lambda: self.images, self.labels, self.classes)

    def save(self, path: Path) -> None:
        np.savez(path, images=self.images, labels=self.labels, classes=np.array(self.classes))

    @classmethod
    def load(cls, path: Path) -> "ImageDataset":
        """Load a file written by `save`. Users' files are read by `unmask.data.sources.npz`."""
        with np.load(path) as arrays:
            pixels = _memory_map_images(path) if len(arrays["labels"]) else arrays["images"]
            return cls(pixels, arrays["labels"], tuple(arrays["classes"].tolist()))


@dataclass(frozen=True)
class ImageStream:
    """Labeled images whose pixels are read lazily.

    The attributes from `class_ids` on describe a source's whole split. Streams that are filtered or
    relabeled do not keep them.

    Attributes:
        read: Returns the HWC images in order. It may be called repeatedly.
        labels: The label of each image.
        classes: The name of each label.
        class_aliases: The labels of each alternative name, such as a superclass.
        subset_fn: Filters by a mask without reading the skipped images, if the source can.
        class_ids: The identifier of each label, such as a WordNet id.
        empty_classes: The labels that only fill gaps in the numbering.
        is_numbered: Whether the source has class numbers and no names.
        is_image_files: Whether the images are decoded from files, as opposed to arrays.
    """

    read: Callable[[], Iterable[Pixels]]
    labels: Labels
    classes: tuple[str, ...]
    class_aliases: dict[str, list[int]] = field(default_factory=dict)
    subset_fn: Callable[[NDArray[np.bool_]], "ImageStream"] | None = None
    class_ids: tuple[str, ...] = ()
    empty_classes: frozenset[int] = frozenset()
    is_numbered: bool = False
    is_image_files: bool = False

    def __len__(self) -> int:
        return len(self.labels)

    def mark_empty_classes(self) -> "ImageStream":
        counts = np.bincount(self.labels, minlength=len(self.classes))
        return replace(self, empty_classes=frozenset(np.flatnonzero(counts == 0).tolist()))

    def take_first(self, count: int | None) -> "ImageStream":
        return ImageStream(lambda: islice(self.read(), count), self.labels[:count], self.classes)

    def take_sample(self, count: int | None) -> "ImageStream":
        """Return the first `count` images, or evenly spaced ones if they are sorted by class."""
        return self.take_indices(self.get_sample_indices(count))

    def get_sample_indices(self, count: int | None) -> Sequence[int]:
        if count is None or count >= len(self):
            return range(len(self))
        if not is_sorted_by_class(self.labels):
            return range(count)
        return [index * len(self) // count for index in range(count)]

    def take_indices(self, indices: Sequence[int]) -> "ImageStream":
        """Return the images at the distinct `indices`, in this stream's order."""
        if len(indices) == len(self):
            return self
        if max(indices, default=-1) < len(indices):
            return self.take_first(len(indices))
        return self.filter_by_mask(np.isin(np.arange(len(self)), indices))

    def filter_by_mask(self, mask: NDArray[np.bool_]) -> "ImageStream":
        if self.subset_fn is not None:
            return self.subset_fn(mask)
        return ImageStream(lambda: compress(self.read(), mask), self.labels[mask], self.classes)

    def replace_labels(self, labels: Labels, classes: tuple[str, ...]) -> "ImageStream":
        def create_subset(mask: NDArray[np.bool_]) -> ImageStream:
            return self.filter_by_mask(mask).replace_labels(labels[mask], classes)

        return ImageStream(
            self.read, labels, classes, subset_fn=create_subset if self.subset_fn else None
        )

    def map(self, transform: Callable[[Pixels], Pixels]) -> "ImageStream":
        return replace(self, read=lambda: map(transform, self.read()), subset_fn=None)

    def read_image_shape(self) -> tuple[int, ...]:
        """Return the height, width and channel count of the first image."""
        return next(iter(self.read())).shape

    def iter_chunks(self, chunk_size: int) -> Iterator[ImageDataset]:
        """Yield consecutive chunks of up to `chunk_size` images, which must have one shape."""
        image_iterator = iter(self.read())
        expected_shape = None
        for start in range(0, len(self), chunk_size):
            images = list(islice(image_iterator, chunk_size))
            expected_shape = expected_shape or images[0].shape
            for image in images:
                if image.shape != expected_shape:
                    raise InputError(
                        f"the images differ in size ({expected_shape[0]}×{expected_shape[1]} and "
                        f"{image.shape[0]}×{image.shape[1]}); set a size to resize them to"
                    )
            labels = self.labels[start : start + chunk_size]
            yield ImageDataset(np.stack(images), labels, self.classes)

    def load(self) -> ImageDataset:
        byte_count = len(self) * next(iter(self.read())).nbytes
        if byte_count > MAX_LOADED_BYTES:
            raise InputError(
                f"the images would need {byte_count / 2**30:.0f} GiB of memory, above the limit of "
                f"{MAX_LOADED_BYTES // 2**30} GiB; set a smaller size or keep fewer classes"
            )
        return next(self.iter_chunks(len(self)))


def to_uint8(pixels: Pixels) -> Pixels:
    if pixels.dtype == np.uint8:
        return pixels
    return (pixels.clip(0, 1) * 255).round().astype(np.uint8)


def is_sorted_by_class(labels: Labels) -> bool:
    return int(np.count_nonzero(np.diff(labels))) < len(np.unique(labels))


def resize_and_crop(
    image: Pixels,
    size: tuple[int, int] | None = None,
    channels: int | None = None,
    crop: float = 1.0,
    resampling: str = "bilinear",
) -> Pixels:
    """Convert an HWC image to `channels`, resize it to cover `size / crop`, and center-crop it."""
    if channels == 1 and image.shape[2] == 3:
        luma = image @ np.array([[0.299], [0.587], [0.114]], np.float32)
        image = luma.round().astype(np.uint8) if image.dtype == np.uint8 else luma.clip(0, 1)
    elif channels == 3 and image.shape[2] == 1:
        image = image.repeat(3, axis=2)
    if size is None or image.shape[:2] == size:  # an image of this size is not cropped again
        return image
    height, width = size
    scale = max(int(height / crop) / image.shape[0], int(width / crop) / image.shape[1])
    resized_height, resized_width = (int(side * scale + 1e-6) for side in image.shape[:2])
    method = Image.Resampling[resampling.upper()]
    resized_channels = [
        np.asarray(Image.fromarray(channel).resize((resized_width, resized_height), method))
        for channel in np.moveaxis(image, 2, 0)
    ]
    top, left = round((resized_height - height) / 2), round((resized_width - width) / 2)
    cropped = np.stack(resized_channels, axis=2)[top : top + height, left : left + width]
    return cropped if cropped.dtype == np.uint8 else cropped.clip(0, 1)


def check_pixel_range(min_value: float, max_value: float) -> None:
    """Raise an `InputError` that suggests a fix unless both values lie in [0, 1]."""
    if min_value >= 0 and max_value <= 1:
        return
    if not np.isfinite([min_value, max_value]).all():
        raise InputError("the images contain NaN or infinite values; pixels must lie in [0, 1]")
    if min_value >= 0 and max_value > 8:
        suggestion = "divide by 255"
    elif min_value < -0.01 or max_value > 1.01:
        suggestion = (
            "they look normalized: pass the raw images and move the normalization into the model "
            "(unmask.Normalized in Python, --mean and --std on the command line)"
        )
    else:
        suggestion = "clamp them"
    raise InputError(
        f"pixels must lie in [0, 1] but span [{min_value:.7g}, {max_value:.7g}]; {suggestion}"
    )


def _memory_map_images(path: Path) -> Pixels:
    """Memory-map the archive's first array, so that the jobs on a node share one copy."""
    with path.open("rb") as file:
        name_bytes, extra_bytes = struct.unpack("<26x2H", file.read(30))  # a zip entry's header
        file.seek(name_bytes + extra_bytes, 1)
        npy.read_magic(file)
        shape, is_fortran, dtype = npy.read_array_header_1_0(file)
        mapped = np.memmap(path, dtype, "c", file.tell(), shape, "F" if is_fortran else "C")
    return np.require(mapped, requirements=["ALIGNED", "ENSUREARRAY"])
