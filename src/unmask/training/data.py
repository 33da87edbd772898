"""The training set as tensors on the device."""

import math

import torch
from torch import Tensor, nn

from unmask.data.image_dataset import ImageDataset
from unmask.data.tensors import to_nchw_float
from unmask.defenses.recipe import Recipe
from unmask.models.architectures.whitening import PatchWhitening
from unmask.models.normalization import MeanImage

MAX_WHITENING_IMAGES = 2000


def initialize_from_images(model: nn.Module, pixels: Tensor) -> None:
    """Set the layers that depend on the training images."""
    for layer in model.modules():
        if isinstance(layer, MeanImage):
            chunk_sums = [to_nchw_float(chunk).sum(0) for chunk in pixels.split(1024)]
            layer.mean.copy_(torch.stack(chunk_sums).sum(0) / len(pixels))
        elif isinstance(layer, PatchWhitening):
            stride = math.ceil(len(pixels) / MAX_WHITENING_IMAGES)
            layer.fit(to_nchw_float(pixels[::stride]))


def load_training_tensors(
    dataset: ImageDataset, recipe: Recipe, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return the pixels and labels of `dataset` followed by `recipe.rejects`, on `device`.

    The pixels stay uint8 unless one of the arrays holds floats.
    """
    tensors = [torch.as_tensor(array, device=device) for array in (dataset.images, *recipe.rejects)]
    if any(tensor.is_floating_point() for tensor in tensors):
        tensors = [tensor if tensor.is_floating_point() else tensor / 255 for tensor in tensors]
    pixels = torch.cat(tensors) if recipe.rejects else tensors[0]
    labels = torch.full((len(pixels),), len(dataset.classes), device=device)
    labels[: len(dataset)] = torch.as_tensor(dataset.labels)
    return pixels, labels
