"""Move between stored pixels (NHWC bytes or floats) and model input (NCHW floats in [0, 1])."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from unmask.data.image_dataset import ImageDataset, Pixels, check_pixel_range
from unmask.errors import InputError


def to_nchw_float(pixels: Tensor) -> Tensor:
    """The result keeps the channels-last memory layout."""
    images = pixels.permute(0, 3, 1, 2)
    return images / 255 if images.dtype == torch.uint8 else images.float()


def to_nhwc_array(images: Tensor) -> Pixels:
    return images.permute(0, 2, 3, 1).cpu().numpy()


def to_tensors(data: ImageDataset, device: torch.device | str = "cpu") -> tuple[Tensor, Tensor]:
    images = to_nchw_float(torch.as_tensor(data.images, device=device))
    return images, torch.as_tensor(data.labels, device=device)


def to_image_dataset(images: Any, labels: Any) -> ImageDataset:
    """A user's tensors, checked."""
    images = validate_images(images)
    labels = validate_labels(labels, len(images))
    if labels.min() < 0 or labels.max() < 1:
        raise InputError("labels must number at least two classes, from 0")
    classes = tuple(map(str, range(int(labels.max()) + 1)))
    return ImageDataset(to_nhwc_array(images.float()), labels.cpu().numpy(), classes)


def validate_images(given: Any) -> Tensor:
    if not isinstance(given, Tensor | np.ndarray):
        raise InputError(f"images must be one tensor, N×C×H×W, not a {type(given).__name__}")
    images = torch.tensor(given.copy()) if isinstance(given, np.ndarray) else given.detach()
    if images.ndim != 4 or 0 in images.shape:
        raise InputError(
            f"images has shape {tuple(images.shape)}; expected N×C×H×W with at least one image "
            "(for a single one, pass image[None])"
        )
    if images.shape[1] > 4 and images.shape[3] in (1, 3):
        raise InputError("images has its channels last; pass images.permute(0, 3, 1, 2)")
    if not images.is_floating_point():
        raise InputError(f"images holds {images.dtype}; pass floats in [0, 1]: images / 255")
    check_pixel_range(float(images.min()), float(images.max()))
    return images


def validate_labels(given: Any, count: int) -> Tensor:
    labels = given.detach() if isinstance(given, Tensor) else torch.tensor(np.array(given))
    if labels.shape not in ((count,), (count, 1)):
        raise InputError(
            f"labels has shape {tuple(labels.shape)}; expected one class number for each of "
            f"{count} images (from one-hot labels, take argmax(1))"
        )
    if (labels != labels.long()).any():
        raise InputError("labels must be whole class numbers")
    return labels.flatten().long()
