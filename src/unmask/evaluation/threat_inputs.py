"""Validate the `targets`, `mask` and `quantize` arguments of an evaluation."""

import hashlib
from collections.abc import Iterable
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unmask.attacks.projection import is_8_bit
from unmask.errors import InputError
from unmask.threat_support import RANDOM_TARGETS

MASK_SHAPES = "H×W, C×H×W or N×C×H×W, where N and C may be 1"


def resolve_targets(
    targets: Any, labels: Tensor, output_count: int, reject_class: int | None, seed: int
) -> Tensor | None:
    """Return one target class for each of `labels`, on their device; None if untargeted."""
    if targets is None:
        return None
    if isinstance(targets, str) and targets == RANDOM_TARGETS:
        return _sample_targets(labels.cpu(), output_count, reject_class, seed).to(labels.device)
    is_single_class = isinstance(targets, Integral) or getattr(targets, "ndim", None) == 0
    values = _convert_to_tensor(targets, "targets")
    has_valid_shape = is_single_class or values.shape in ((len(labels),), (len(labels), 1))
    if not has_valid_shape or values.dtype == torch.bool or (values != values.long()).any():
        raise InputError(
            f"targets must be '{RANDOM_TARGETS}', a class index, or one for each of {len(labels)} "
            f"images; got {values.dtype} values of shape {tuple(values.shape)}"
        )
    values = values.long().flatten().to(labels.device).expand_as(labels)
    if values.min() < 0 or values.max() >= output_count:
        raise InputError(
            f"targets span [{int(values.min())}, {int(values.max())}] but the model has "
            f"{output_count} outputs"
        )
    if reject_class is not None and (values == reject_class).any():
        raise InputError(f"targets include {reject_class}, the reject class, which is no error")
    if not is_single_class and len(labels) > 1 and (values == labels).all():
        raise InputError("every target equals its image's label; targets are the wrong classes")
    return values


def _sample_targets(
    labels: Tensor, output_count: int, reject_class: int | None, seed: int
) -> Tensor:
    """Draw a uniform wrong class per image. A prefix of the images gets the same classes."""
    classes = torch.tensor([index for index in range(output_count) if index != reject_class])
    offsets = torch.as_tensor(np.random.default_rng(seed % 2**64).random(len(labels)))
    positions = torch.searchsorted(classes, labels) + 1 + (offsets * (len(classes) - 1)).long()
    return classes[positions % len(classes)]


def validate_mask(mask: Any, image_count: int, image_shape: tuple[int, ...]) -> Tensor | None:
    """Return `mask` as booleans of shape (1 or N, 1 or C, H, W), on the CPU."""
    if mask is None:
        return None
    values = _convert_to_tensor(mask, "mask").cpu()
    shape, (channel_count, *size) = tuple(values.shape), image_shape
    if values.ndim == 3 and shape[0] == image_count and shape[0] != 1:
        if shape[0] == channel_count:
            raise InputError(
                f"mask has shape {shape}, which may be per image or per channel; "
                "pass mask[:, None] or mask[None]"
            )
        values = values[:, None]
    values = values[(None,) * (4 - values.ndim)]
    if not (
        list(values.shape[2:]) == size
        and values.shape[0] in (1, image_count)
        and values.shape[1] in (1, channel_count)
    ):
        raise InputError(
            f"mask has shape {shape} for {image_count} images of shape {tuple(image_shape)}; "
            f"expected {MASK_SHAPES}"
        )
    if values.dtype != torch.bool and not ((values == 0) | (values == 1)).all():
        raise InputError("mask must be boolean, or contain only 0 and 1")
    if len(values) == 1 and not values.any():
        raise InputError("mask is false everywhere; it must be true where pixels may change")
    return values.bool()


def compute_mask_digest(mask: Tensor | None) -> str | None:
    """Return the SHA-256 of a mask from `validate_mask`."""
    if mask is None:
        return None
    digest = hashlib.sha256(str(tuple(mask.shape)).encode())
    digest.update(np.packbits(mask.numpy(), axis=None).tobytes())
    return digest.hexdigest()


def validate_8_bit_images(chunks: Iterable[Tensor]) -> None:
    """Require clean images that `quantize` can perturb by multiples of 1/255."""
    start = 0
    for images in chunks:
        if len(indices := (~is_8_bit(images)).nonzero()):
            raise InputError(
                f"quantize requires 8-bit clean images, but image {start + int(indices[0])} has "
                "pixels that are not multiples of 1/255; round them after resizing, in float32: "
                "(images * 255).round() / 255"
            )
        start += len(images)


def _convert_to_tensor(values: Any, name: str) -> Tensor:
    try:
        return values.detach() if isinstance(values, Tensor) else torch.tensor(np.array(values))
    except (TypeError, ValueError) as error:
        expected = f"'{RANDOM_TARGETS}' or class indices" if name == "targets" else MASK_SHAPES
        raise InputError(f"{name} {values!r:.60} is not an array; expected {expected}") from error
