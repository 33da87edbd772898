"""The projected gradient ascent loop that attacks and adversarial training share."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from unmask.attacks.compaction import select_active_rows
from unmask.attacks.threat_model import ThreatModel, normalize_per_sample

# (active_indices, adv_images) -> (gradients, mask of the samples that continue, or None for all)
GradientFn = Callable[[Tensor, Tensor], tuple[Tensor, Tensor | None]]


def make_geometric_schedule(steps: int, first: float, last: float) -> list[float]:
    """Return a geometric sequence of `steps` values from `first` to `last`."""
    return [first * (last / first) ** (step / max(1, steps - 1)) for step in range(steps)]


def run_gradient_ascent(
    threat: ThreatModel,
    images: Tensor,
    adv_images: Tensor,
    gradient_fn: GradientFn,
    step_sizes: Iterable[float | Tensor],
    momentum: float = 0.0,
    min_batch_size: int = 1,
) -> tuple[Tensor, Tensor]:
    """Take projected steepest-ascent steps from `adv_images`.

    `step_sizes` are fractions of ε; a vector has one for each sample. Momentum accumulates
    ℓ1-normalized gradients, so that it does not depend on the scale of the loss.

    Returns:
        The indices of the samples that are still in the batch, and their last iterates. Those that
        `gradient_fn` stops leave it at the next compaction.
    """
    active_indices = torch.arange(len(images), device=images.device)
    velocity = None
    for step, step_size in enumerate(step_sizes):
        if not len(active_indices):
            break
        direction, active_mask = gradient_fn(active_indices, threat.round(images, adv_images))
        if momentum:
            direction = normalize_per_sample(threat.apply_mask(direction), 1)
            if velocity is not None:
                direction.add_(velocity, alpha=momentum)
        rows = (
            None if active_mask is None else select_active_rows(active_mask, step, min_batch_size)
        )
        if rows is not None:
            active_indices, images, adv_images, direction = (
                tensor[rows] for tensor in (active_indices, images, adv_images, direction)
            )
            threat = threat[rows]
        velocity = direction
        if isinstance(step_size, Tensor) and step_size.ndim == 1:
            step_size = step_size[active_indices, None, None, None]
        step_length: float | Tensor = step_size * threat.budget
        if isinstance(step_length, Tensor):  # `alpha` would read it from the device
            unprojected = adv_images.addcmul(threat.direction(direction), step_length)
        else:
            unprojected = adv_images.add(threat.direction(direction), alpha=step_length)
        adv_images = threat.project_continuous(images, unprojected)
    return active_indices, threat.round(images, adv_images)
