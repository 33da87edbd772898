"""Projections without a closed form: onto the ℓ1 ball, and onto 8-bit images.

Both bisect a threshold for a fixed number of steps, so they read nothing back from the device.
"""

import torch
from torch import Tensor

PIXEL_LEVELS = 255
LEVEL_TOLERANCE = 1e-3  # in units of 1/255; far above float32 rounding
L1_BISECTION_STEPS = 10
ROUNDING_BISECTION_STEPS = 6
PIXEL_DIMS = (1, 2, 3)


def project_l1(images: Tensor, points: Tensor, eps: float | Tensor) -> Tensor:
    """Return the closest points within ℓ1 distance `eps` of `images` and in [0, 1].

    Each pixel changes by clip(|d| - t, 0, its distance to the bound), for the smallest threshold t
    that meets the budget (Croce and Hein 2021).
    """
    perturbations = points - images
    magnitudes = perturbations.abs()
    max_changes = (points.clamp(0, 1) - images).abs_()
    changes = torch.empty_like(magnitudes)

    def sum_changes(thresholds: Tensor) -> Tensor:
        torch.sub(magnitudes, thresholds, out=changes).clamp_min_(0).clamp_max_(max_changes)
        return changes.sum(PIXEL_DIMS, keepdim=True)

    upper = magnitudes.amax(PIXEL_DIMS, keepdim=True)
    lower = torch.zeros_like(upper)
    for _ in range(L1_BISECTION_STEPS):
        middle = (lower + upper) / 2
        is_too_large = sum_changes(middle) > eps
        lower, upper = middle.where(is_too_large, lower), upper.where(is_too_large, middle)
    lower_sums, lower_changes = sum_changes(lower), changes.clone()
    upper_sums = sum_changes(upper)
    # Between the two solutions lies one that spends the budget exactly.
    weights = ((eps - upper_sums) / (lower_sums - upper_sums).clamp_min(1e-30)).clamp(0, 1)
    return changes.lerp_(lower_changes, weights).copysign_(perturbations).add_(images).clamp_(0, 1)


def round_inside_ball(images: Tensor, points: Tensor, eps: float | Tensor, order: float) -> Tensor:
    """Round `points`, which lie in the ball around the 8-bit `images`, to 8-bit images in it.

    In ℓ∞, `eps` must be a multiple of 1/255. In ℓ1 and ℓ2 a change of d levels becomes
    floor(|d| + t), for the largest t < 1 that meets the budget.
    """
    levels = (points - images).mul_(PIXEL_LEVELS)
    if order == torch.inf:
        levels.round_()
    else:
        magnitudes = levels.abs().add_(LEVEL_TOLERANCE)
        max_sums = (eps * PIXEL_LEVELS) ** order
        offsets = torch.zeros_like(magnitudes[:, :1, :1, :1])
        for step in range(1, ROUNDING_BISECTION_STEPS + 1):
            larger = offsets + 0.5**step
            sums = (magnitudes + larger).floor_().pow_(order).sum(PIXEL_DIMS, keepdim=True)
            offsets = larger.where(sums <= max_sums, offsets)
        levels = magnitudes.add_(offsets).floor_().copysign_(levels)
    rounded = (images * PIXEL_LEVELS).round_().add_(levels).div_(PIXEL_LEVELS).clamp_(0, 1)
    return images.where(levels == 0, rounded)


def is_8_bit(images: Tensor) -> Tensor:
    """Return whether all pixels of each image are multiples of 1/255."""
    levels = images.float() * PIXEL_LEVELS
    return (levels - levels.round()).abs_().amax(PIXEL_DIMS) <= LEVEL_TOLERANCE
