"""Random crops, horizontal flips and CutMix, each on a whole batch at once."""

import torch
from torch import Tensor
from torch.nn import functional as F


def augment_batch(pixels: Tensor, mode: str, generator: torch.Generator) -> Tensor:
    """Shift NHWC `pixels` by up to an eighth of their size (4 of 32), flip them, or both."""
    if mode == "none":
        return pixels
    image_count, height, width, _ = pixels.shape
    device = pixels.device
    if mode == "flip":
        is_flipped = torch.rand(image_count, 1, 1, 1, generator=generator, device=device) < 0.5
        return pixels.flip(2).where(is_flipped, pixels)
    padding = max(1, min(height, width) // 8)
    shifts = torch.randint(2 * padding + 1, (2, image_count, 1), generator=generator, device=device)
    y_indices = shifts[0] + torch.arange(height, device=device)
    x_indices = shifts[1] + torch.arange(width, device=device)
    if mode != "crop":
        is_flipped = torch.rand(image_count, 1, generator=generator, device=device) < 0.5
        x_indices = torch.where(is_flipped, x_indices.flip(1), x_indices)
    padded = F.pad(pixels, (0, 0, padding, padding, padding, padding))
    image_indices = torch.arange(image_count, device=device)
    return padded[image_indices[:, None, None], y_indices[:, :, None], x_indices[:, None, :]]


def apply_cutmix(
    pixels: Tensor, labels: Tensor, output_count: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Paste into each NHWC image a random rectangle of another one (Yun et al. 2019).

    Returns:
        The pixels, and N×`output_count` soft labels that are proportional to the visible areas.
    """
    image_count, height, width, _ = pixels.shape
    device = pixels.device
    areas, *centers = torch.rand(3, image_count, 1, generator=generator, device=device)
    y_mask, x_mask = (
        ((torch.arange(size, device=device) + 0.5) / size - center).abs() < areas.sqrt() / 2
        for size, center in zip((height, width), centers, strict=True)
    )
    is_pasted = y_mask[:, :, None, None] & x_mask[:, None, :, None]
    permutation = torch.randperm(image_count, generator=generator, device=device)
    one_hot = (labels[:, None] == torch.arange(output_count, device=device)).float()
    soft_labels = one_hot.lerp(one_hot[permutation], is_pasted.float().mean((1, 2)))
    return pixels[permutation].where(is_pasted, pixels), soft_labels
