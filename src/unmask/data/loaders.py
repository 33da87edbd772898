"""Read a user's `DataLoader`, `Dataset` or other iterable of labeled images in one pass."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
)

from unmask.data.mapped_tensors import concatenate_to_mapped_tensor
from unmask.data.sources.array_names import IMAGE_WORDS, LABEL_WORDS
from unmask.data.tensors import validate_images, validate_labels
from unmask.errors import InputError

# In order of preference. A dictionary with `pixel_values` often keeps the raw `image` as well.
IMAGE_KEYS = ("pixel_values", *IMAGE_WORDS, "input", "inputs")
LABEL_KEYS = (*LABEL_WORDS, "fine_label")


def is_data_source(value: Any) -> bool:
    """Return whether `value` can yield labeled images, as opposed to being an array of images."""
    if isinstance(value, Tensor | np.ndarray | str | bytes | Mapping):
        return False
    return isinstance(value, Iterable) or _is_map_style(value)


def read_data_source(source: Any) -> tuple[Tensor, Tensor]:
    """Validate every item, and return the NCHW images, memory-mapped if large, and the labels.

    Transforms and samplers may draw from the global random generators.
    """
    labels: list[int] = []

    def iter_batches() -> Iterator[Tensor]:
        is_collated = isinstance(source, DataLoader) and source.batch_size is not None
        expected_shape = None
        for item in _iter_items(source):
            try:
                images, batch_labels = _convert_item(item, is_collated)
                expected_shape = expected_shape or images.shape[1:]
                if images.shape[1:] != expected_shape:
                    raise InputError(
                        f"its shape is {tuple(images.shape[1:])}, but that of the first image is "
                        f"{tuple(expected_shape)}; resize and convert all images in a transform"
                    )
            except InputError as error:
                raise InputError(
                    f"the {type(source).__name__}'s item at image index {len(labels)}: {error}"
                ) from None
            labels.extend(batch_labels.tolist())
            yield images
        if not labels:
            raise InputError(f"the {type(source).__name__} is empty, or an exhausted iterator")

    return concatenate_to_mapped_tensor(iter_batches()), torch.tensor(labels, device="cpu")


def _is_map_style(source: Any) -> bool:
    has_methods = hasattr(source, "__getitem__") and hasattr(source, "__len__")
    return has_methods and not isinstance(source, IterableDataset)


def _iter_items(source: Any) -> Iterator[Any]:
    if not isinstance(source, DataLoader):
        # Python's fallback iteration would need an IndexError, which a Dataset need not raise.
        is_indexed = _is_map_style(source)
        yield from (source[index] for index in range(len(source))) if is_indexed else source
        return
    samplers = (source.sampler, getattr(source.batch_sampler, "sampler", None))
    generators = [getattr(owner, "generator", None) for owner in (source, *samplers)]
    states = [(item, item.get_state()) for item in generators if isinstance(item, torch.Generator)]
    try:
        yield from _create_ordered_loader(source)
    finally:
        for generator, state in states:
            generator.set_state(state)


def _create_ordered_loader(loader: DataLoader[Any]) -> DataLoader[Any]:
    """Disable `shuffle` and `drop_last`, so that result `i` is that of the dataset's image `i`."""
    if type(loader).__iter__ is not DataLoader.__iter__:
        return loader  # a subclass may process its batches
    if loader.batch_size is None and loader.batch_sampler is not None:
        return loader  # a custom batch sampler selects the images
    sampler: Any = loader.sampler
    if isinstance(loader.dataset, IterableDataset):
        sampler = None
    elif type(sampler) is SubsetRandomSampler:
        sampler = sorted(map(int, sampler.indices))
    elif type(sampler) is RandomSampler:
        is_permutation = not sampler.replacement and len(sampler) == len(sampler.data_source)
        sampler = SequentialSampler(sampler.data_source) if is_permutation else sampler
    return DataLoader(
        loader.dataset,
        loader.batch_size,
        sampler=sampler,
        num_workers=loader.num_workers,
        collate_fn=loader.collate_fn,
        timeout=loader.timeout,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        prefetch_factor=loader.prefetch_factor,
    )


def _convert_item(item: Any, is_collated: bool) -> tuple[Tensor, Tensor]:
    """Return an example or a batch as validated NCHW images and labels."""
    raw_images, raw_labels = _split_item(item)
    try:
        images = _convert_pixels(raw_images)
        labels = _convert_to_tensor(raw_labels)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"expected images and class indices, but got {type(raw_images).__name__} and "
            f"{raw_labels!r:.40} ({error})"
        ) from None
    is_gray_batch = images.ndim == 3 and labels.shape == (len(images),)
    if not (images.ndim == 4 or is_collated or is_gray_batch):
        images, labels = images[None], labels[None]
    if images.ndim == 3:
        images = images[:, None]
    elif images.ndim == 4 and images.shape[1] > 4 and images.shape[3] in (1, 3):
        images = images.permute(0, 3, 1, 2)
    if images.dtype == torch.uint8:
        images = images.float() / 255
    return validate_images(images), validate_labels(labels, len(images))


def _split_item(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        image_key, label_key = (
            next((key for key in keys if key in item), None) for keys in (IMAGE_KEYS, LABEL_KEYS)
        )
        if image_key is None or label_key is None:
            raise InputError(
                f"it has the keys {list(item)}; expected one of {', '.join(IMAGE_KEYS)} and one "
                f"of {', '.join(LABEL_KEYS)}"
            )
        return item[image_key], item[label_key]
    if not (isinstance(item, Sequence) and len(item) >= 2) or isinstance(item, str):
        raise InputError(
            f"it is a {type(item).__name__} without a label; expected (image, label) or a dict"
        )
    return item[0], item[1]


def _convert_pixels(values: Any) -> Tensor:
    if isinstance(values, Image.Image):
        if values.mode.startswith(("I", "F")):
            raise ValueError(f"mode {values.mode} has no fixed range; convert it to floats")
        pixels = np.array(values.convert("L" if values.mode in ("1", "L", "LA") else "RGB"))
        return torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1)
    if isinstance(values, list | tuple) and all(isinstance(item, Image.Image) for item in values):
        return torch.stack([_convert_pixels(item) for item in values])
    return _convert_to_tensor(values)


def _convert_to_tensor(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().as_subclass(Tensor).cpu()
    return torch.from_numpy(np.array(values))
