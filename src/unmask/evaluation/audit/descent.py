"""Refinement and restarts: PGD along smoothed gradients, in one batch of runs of equal length.

Each row of that batch is a *slot*, with its own sample, start, target class and scales.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import count

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from unmask.attacks.gradient_ascent import run_gradient_ascent
from unmask.attacks.state import AttackState, make_objective
from unmask.attacks.threat_model import select_images
from unmask.evaluation.audit.allocation import Attempts, BoolArray, FloatArray, IntArray
from unmask.evaluation.audit.config import AuditConfig
from unmask.evaluation.strategy_names import StrategyName

UNTARGETED = -1


@dataclass(frozen=True)
class Slots:
    indices: IntArray  # the sample of each slot
    targets: IntArray  # a class, or `UNTARGETED`
    is_restart: BoolArray  # otherwise it starts at the best candidate
    uses_fine_steps: BoolArray  # it ends with much smaller steps than a first attempt


@dataclass(frozen=True)
class ClosestClasses:
    """Each sample's wrong classes with the smallest margins, in order, and those margins."""

    classes: IntArray
    margins: FloatArray


class SlotPlanner:
    """Turns attempts into slots.

    A class is *close* if it is the closest, or if its margin is below the strategy's first
    threshold. A refinement has one slot for the best candidate, and one for each other close class
    that it has not targeted before. The slots of a restart go to the close classes round-robin.
    """

    def __init__(self, config: AuditConfig, closest: ClosestClasses, class_count: int) -> None:
        self._config = config
        self.closest = closest
        self._is_refined = np.zeros((len(closest.classes), class_count), bool)

    def count_slots(self, attempts: Attempts) -> IntArray:
        if attempts.history.name is StrategyName.RESTARTS:
            initial_count, max_count = self._config.restart_count
            return np.minimum(initial_count * 2**attempts.levels, max_count)
        counts: IntArray = self._select_refinement_ranks(attempts).sum(1)
        return counts

    def create_slots(self, attempts: Attempts) -> tuple[Slots, IntArray]:
        """Return the slots of `attempts`, and the position of each slot's attempt."""
        is_restart = attempts.history.name is StrategyName.RESTARTS
        if is_restart:
            counts = self.count_slots(attempts)
            positions = np.arange(len(attempts)).repeat(counts)
            copy_indices = np.arange(len(positions)) - (counts.cumsum() - counts)[positions]
            close_counts = self._select_close_ranks(attempts).sum(1)
            ranks = (copy_indices + attempts.levels[positions]) % close_counts[positions]
        else:
            positions, ranks = self._select_refinement_ranks(attempts).nonzero()
        indices, uses_fine_steps = attempts.indices[positions], attempts.levels[positions] > 0
        classes = self.closest.classes[indices, ranks]
        if not is_restart:
            self._is_refined[indices, classes] = True
            uses_fine_steps &= ranks == 0
        targets = np.where(ranks == 0, UNTARGETED, classes)
        return Slots(
            indices, targets, np.full(len(indices), is_restart), uses_fine_steps
        ), positions

    def _select_close_ranks(self, attempts: Attempts) -> BoolArray:
        is_close = self.closest.margins[attempts.indices] < attempts.first_threshold
        is_close[:, 0] = True
        return is_close

    def _select_refinement_ranks(self, attempts: Attempts) -> BoolArray:
        indices, is_selected = attempts.indices, self._select_close_ranks(attempts)
        is_selected[:, 1:] &= ~self._is_refined[indices[:, None], self.closest.classes[indices, 1:]]
        return is_selected


def concatenate_slots(parts: Sequence[Slots]) -> Slots:
    return Slots(
        *(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(Slots))
    )


def run_descents(
    state: AttackState, config: AuditConfig, slots: Slots, step_count: int, chunk_size: int
) -> FloatArray:
    """Run all `slots`, at most `chunk_size` at once, and return the smallest margin of each."""
    table = np.stack([getattr(slots, field.name) for field in fields(Slots)]).astype(np.int64)
    chunks = torch.as_tensor(table, device=state.images.device).split(chunk_size, 1)
    return (
        torch.cat([_run_chunk(state, config, step_count, *chunk) for chunk in chunks]).cpu().numpy()
    )


def _run_chunk(
    state: AttackState,
    config: AuditConfig,
    step_count: int,
    indices: Tensor,
    targets: Tensor,
    is_restart: Tensor,
    uses_fine_steps: Tensor,
) -> Tensor:
    model, images, criterion = state.model, state.images[indices], state.criterion[indices]
    is_restart, uses_fine_steps = is_restart.bool(), uses_fine_steps.bool()
    is_targeted = targets != UNTARGETED
    threat = state.threat[indices]
    extreme_points = threat.random_extreme(images, state.generator)
    starts = select_images(is_restart, extreme_points, state.best_candidates[indices])
    step_sizes, widths = _sample_schedules(state, config, step_count, is_restart, uses_fine_steps)
    logit_weights = sample_logit_weights(state, len(indices), config.diversified_weight_norm)
    logit_weights *= (is_restart & uses_fine_steps)[:, None]
    clean_margins = criterion.compute_margin(state.clean_logits[indices])
    unit_temperatures = (config.soft_margin_temperature * clean_margins).clamp_min(1e-12)
    step_counter, min_margins = count(), torch.full_like(step_sizes[0], torch.inf)

    def compute_loss(step: int, logits: Tensor, _: Tensor, rows: Tensor) -> Tensor:
        if criterion.targets is None:
            closest = criterion[rows].compute_class_margins(logits).argmin(1)
            classes = targets[rows].where(is_targeted[rows], closest)
            loss = -criterion[rows].compute_margin(logits, classes)
        else:
            temperatures = unit_temperatures[rows] * step_sizes[step, rows]
            loss = -criterion[rows].compute_soft_margin(logits, temperatures)
        if step < config.diversified_step_fraction * step_count:
            return loss + (logits * logit_weights[rows]).sum(1)
        return loss

    def submit_iterates(rows: Tensor, adv_images: Tensor, logits: Tensor) -> None:
        margins = state.submit_iterates(indices[rows], adv_images, logits)
        min_margins.scatter_reduce_(0, rows, margins, "amin")

    def compute_gradients(rows: Tensor, adv_images: Tensor) -> tuple[Tensor, Tensor]:
        step = next(step_counter)
        mode = replace(model.best_gradient_mode, smoothing=widths[step, rows])
        objective = make_objective(partial(compute_loss, step), rows)
        logits, gradients = model.compute_gradients(adv_images, objective, mode)
        submit_iterates(rows, adv_images, logits)
        return gradients, state.is_active(indices[rows])

    rows, adv_images = run_gradient_ascent(
        threat,
        images,
        starts,
        compute_gradients,
        step_sizes,
        config.descent_momentum,
        model.min_batch_size,
    )
    if len(rows):
        submit_iterates(rows, adv_images, model.compute_logits(adv_images))
    return min_margins


def sample_logit_weights(state: AttackState, slot_count: int, norm: float) -> Tensor:
    """Return the weights of a random linear function of the logits for each slot.

    Added to the first steps' loss, it leads each restart to another optimum (after output
    diversified sampling; Tashiro, Song and Ermon 2020).
    """
    shape = slot_count, state.model.properties.class_count
    weights = torch.randn(shape, generator=state.generator, device=state.images.device)
    return norm * F.normalize(weights - weights.mean(1, keepdim=True))


def _sample_schedules(
    state: AttackState,
    config: AuditConfig,
    step_count: int,
    is_restart: Tensor,
    uses_fine_steps: Tensor,
) -> tuple[Tensor, Tensor]:
    """Return the step sizes and the smoothing widths, each as steps × slots."""
    device = uses_fine_steps.device
    exponents = torch.rand(len(uses_fine_steps), generator=state.generator, device=device)
    # Large steps suit smooth models and small steps nonconvex ones, so later attempts try all.
    min_scales = torch.where(is_restart, config.min_restart_scale, config.min_refinement_scale)
    scales = (min_scales**exponents).where(uses_fine_steps, 1)
    progress = torch.linspace(0, 1, step_count, device=device)[:, None]

    def interpolate(first: Tensor, coarse_last: float, fine_last: float) -> Tensor:
        return first * (torch.where(uses_fine_steps, fine_last, coarse_last) / first) ** progress

    first_widths = torch.where(is_restart, config.restart_smoothing, config.refinement_smoothing)
    return (
        interpolate(
            config.first_step_size * scales,
            config.coarse_last_step_size,
            config.fine_last_step_size,
        ),
        interpolate(
            first_widths * scales, config.coarse_last_smoothing, config.fine_last_smoothing
        ),
    )
