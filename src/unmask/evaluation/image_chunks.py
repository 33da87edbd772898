"""Evaluate labeled images that are read one chunk at a time, from any source."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from unmask.data.image_dataset import ImageStream
from unmask.data.loaders import is_data_source, read_data_source
from unmask.data.mapped_tensors import create_mapped_tensor, iter_rows, release_pages
from unmask.data.tensors import to_tensors, validate_images, validate_labels
from unmask.errors import InputError
from unmask.evaluation.attack_spec import AttackSpec
from unmask.evaluation.result import Result
from unmask.evaluation.runner import AttackRunner, compute_chunk_size
from unmask.evaluation.threat_inputs import validate_mask
from unmask.models.backend import fork_seeded_rng


@dataclass(frozen=True)
class ImageChunks:
    """Labeled NCHW images, in the chunks that `AttackRunner.evaluate_tensors` would form.

    Attributes:
        read: Returns the chunks in order. It may be called repeatedly.
        labels: The class index of each image.
        shape: The shape of all images together.
        device: The device of images that the caller holds in memory; their examples are kept there.
    """

    read: Callable[[], Iterable[Tensor]]
    labels: Tensor
    shape: tuple[int, ...]
    device: torch.device | None = None

    @classmethod
    def from_tensors(
        cls, images: Tensor, labels: Tensor, indices: Sequence[int] | None = None
    ) -> "ImageChunks":
        """Select `indices`, by default all, of validated images that may be memory-mapped."""
        rows = list(range(len(images)) if indices is None else indices)
        chunk_size = compute_chunk_size(len(rows), images.shape[1:].numel())
        shape = (len(rows), *images.shape[1:])
        return cls(lambda: iter_rows(images, rows, chunk_size), labels[rows], shape)

    @classmethod
    def from_stream(cls, stream: ImageStream) -> "ImageChunks":
        height, width, channel_count = stream.read_image_shape()
        chunk_size = compute_chunk_size(len(stream), height * width * channel_count)
        return cls(
            lambda: (to_tensors(chunk)[0] for chunk in stream.iter_chunks(chunk_size)),
            torch.as_tensor(stream.labels),
            (len(stream), channel_count, height, width),
        )

    @property
    def values_per_image(self) -> int:
        return math.prod(self.shape[1:])


def read_labeled_images(images: Any, labels: Any, seed: int) -> tuple[Tensor, Tensor]:
    """Validate a tensor and its labels, or read a data source with its randomness from `seed`."""
    with torch.inference_mode(False):
        if labels is None and is_data_source(images):
            with fork_seeded_rng(seed, torch.device("cpu")):
                return read_data_source(images)
        if labels is None:
            raise InputError(
                f"labels is missing; it may be omitted only if images is a DataLoader, Dataset or "
                f"other iterable of labeled images, and not a {type(images).__name__}"
            )
        if is_data_source(images) and not isinstance(images, list | tuple):
            raise InputError(f"a {type(images).__name__} supplies its own labels; omit labels")
        images = validate_images(images)
        return images, validate_labels(labels, len(images))


def evaluate_to_result(
    runner: AttackRunner,
    spec: AttackSpec,
    chunks: ImageChunks,
    directory: Path | None = None,
    mapped_inputs: Sequence[Tensor] = (),
) -> Result:
    """Run `spec`, and keep the examples in a tensor that is mapped from a file in `directory`.

    Args:
        mapped_inputs: Tensors that `spec` reads, whose pages are released after each chunk.
    """
    if chunks.device is None:
        adversarial = create_mapped_tensor(chunks.shape, directory)
    else:
        adversarial = torch.empty(chunks.shape, device=chunks.device)

    def store_examples(indices: slice, examples: Tensor) -> None:
        adversarial[indices].copy_(examples)
        for tensor in (adversarial, *mapped_inputs):
            release_pages(tensor)

    metrics = runner.evaluate_chunks(
        spec, chunks.read, chunks.labels, lambda: nullcontext(store_examples)
    )
    mask = validate_mask(runner.mask, len(metrics), chunks.shape[1:])
    return Result(
        **vars(metrics),
        adversarial=adversarial,
        labels=chunks.labels.clone(),
        mask=None if mask is None else mask.clone(),
    )
