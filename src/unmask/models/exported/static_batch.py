"""Run a graph that was exported for one batch size on any number of images."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from unmask.errors import InputError

RELATIVE_TOLERANCE = 1e-3  # of an output's standard deviation


class GraphModel(nn.Module):
    """A model that runs an exported graph.

    Attributes:
        image_shape: The channel count, height and width of the input; None for a dynamic one.
        static_batch_size: The size of each call of the graph, if it accepts no other.
        is_black_box: Whether the graph could not be made differentiable.
    """

    image_shape: tuple[int | None, ...]
    static_batch_size: int | None = None
    is_black_box: bool = False

    def check_image_shape(self, images: Tensor) -> None:
        shape = images.shape[1:]
        if len(shape) != len(self.image_shape) or any(
            expected not in (None, size)
            for expected, size in zip(self.image_shape, shape, strict=True)
        ):
            expected_shape = "×".join(str(size or "any") for size in self.image_shape)
            raise InputError(
                f"the model was exported for images of shape {expected_shape}, "
                f"not {'×'.join(map(str, shape))}"
            )

    def register_digest(self, digest: bytes) -> None:
        """Make the graph's digest part of `compute_weights_digest`."""
        self.register_buffer("graph_digest", torch.tensor(list(digest), dtype=torch.uint8))


def pad_rows(tensor: Tensor, row_count: int) -> Tensor:
    """Repeat the last row, since a model may fail on an arbitrary input such as zeros."""
    if len(tensor) == row_count:
        return tensor
    return torch.cat([tensor, tensor[-1:].expand(row_count - len(tensor), *tensor.shape[1:])])


def call_in_batches(run: Callable[[Tensor], Any], images: Tensor, batch_size: int | None) -> Any:
    """Call `run` on batches of exactly `batch_size` images, and concatenate each of its outputs."""
    if batch_size in (None, len(images)):
        return run(images)
    outputs = [run(pad_rows(batch, batch_size)) for batch in images.split(batch_size)]

    def concatenate_rows(*parts: Any) -> Any:
        if not isinstance(parts[0], Tensor) or parts[0].ndim == 0:
            return parts[0]
        if batch_size == 1 and len(parts[0]) != 1:  # the graph squeezed the batch dimension
            return torch.stack(parts)
        return torch.cat(parts)[: len(images)]

    return tree_map(concatenate_rows, *outputs)


def create_check_images(image_count: int, image_shape: tuple[int | None, ...]) -> Tensor:
    """Return noise of varying brightness, on which two implementations are compared."""
    generator = torch.Generator().manual_seed(0)
    channels, height, width = image_shape
    shape = image_count, channels or 3, height or 224, width or 224
    brightness = torch.linspace(0.3, 1, image_count, device="cpu").view(-1, 1, 1, 1)
    return brightness * torch.rand(shape, generator=generator, device="cpu")


def have_close_outputs(expected: Any, actual: Any, tolerance: float = RELATIVE_TOLERANCE) -> bool:
    """Compare each tensor in two outputs, relative to its standard deviation."""
    pairs = [
        (first.double(), second.double())
        for first, second in zip(tree_leaves(expected), tree_leaves(actual), strict=True)
        if isinstance(first, Tensor)
    ]
    return all(
        first.shape == second.shape
        and bool((first - second).abs().max() <= tolerance * first.std(correction=0))
        for first, second in pairs
    )
