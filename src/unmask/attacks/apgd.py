"""APGD (Croce and Hein 2020): PGD with momentum and a per-sample step size that halves on a stall.

q = Π(x + κ sign ∇L),    x_next = Π(x + a (q - x) + (1 - a)(x - x_previous)),    a = 0.75
"""

from dataclasses import dataclass, fields

import torch
from torch import Tensor

from unmask.attacks import losses
from unmask.attacks.compaction import select_active_rows
from unmask.attacks.state import AttackState, Loss
from unmask.attacks.threat_model import select_images
from unmask.models.adapter.model_adapter import STANDARD_GRADIENT

MAX_TARGET_CLASSES = 9  # of AutoAttack's targeted components


def apgd_ce(state: AttackState, *, steps: int = 100, runs: int = 1) -> None:
    """Untargeted APGD on the cross-entropy, from `runs` random starts."""
    for sample_indices, _ in state.iter_runs(runs):
        loss = losses.cross_entropy(state.criterion[sample_indices])
        run_apgd(state, sample_indices, loss, steps)


def apgd_dlr(state: AttackState, *, steps: int = 100, runs: int = 1) -> None:
    """Untargeted APGD on the DLR loss, from `runs` random starts."""
    for sample_indices, _ in state.iter_runs(runs):
        loss = losses.make_dlr_loss(state.criterion[sample_indices])
        run_apgd(state, sample_indices, loss, steps)


def apgd_t(state: AttackState, *, steps: int = 100) -> None:
    """Targeted APGD on the DLR loss: one run for each of the nine most likely wrong classes."""
    for sample_indices, targets in state.iter_target_classes(MAX_TARGET_CLASSES):
        loss = losses.make_dlr_loss(state.criterion[sample_indices], targets)
        run_apgd(state, sample_indices, loss, steps)


@dataclass
class _OptimizerState:
    """APGD's variables, with one entry per active sample."""

    active_indices: Tensor  # positions in the attacked sample indices
    images: Tensor
    adv_images: Tensor
    previous_adv_images: Tensor
    step_sizes: Tensor
    last_loss: Tensor
    increase_counts: Tensor  # steps that increased the loss since the last checkpoint
    best_loss: Tensor
    best_adv_images: Tensor
    best_gradients: Tensor
    best_loss_at_checkpoint: Tensor
    was_halved: Tensor  # at the last checkpoint

    def __getitem__(self, rows: Tensor) -> "_OptimizerState":
        return _OptimizerState(*(getattr(self, field.name)[rows] for field in fields(self)))


def run_apgd(state: AttackState, sample_indices: Tensor, loss: Loss, steps: int) -> None:
    """Maximize `loss` in one APGD run from a random start."""
    threat = state.threat[sample_indices]
    optimizer = _create_optimizer_state(state, sample_indices)
    checkpoint_intervals = _compute_checkpoint_intervals(steps)
    for step in range(steps):
        if not len(optimizer.active_indices):
            return
        logits, loss_values, gradients = _compute_loss_and_gradients(state, optimizer, loss)
        indices = sample_indices[optimizer.active_indices]
        state.submit_iterates(indices, optimizer.adv_images, logits)

        is_improved = loss_values > optimizer.best_loss
        optimizer.best_loss = loss_values.where(is_improved, optimizer.best_loss)
        optimizer.best_adv_images = select_images(
            is_improved, optimizer.adv_images, optimizer.best_adv_images
        )
        optimizer.best_gradients = select_images(is_improved, gradients, optimizer.best_gradients)
        if step > 0:
            optimizer.increase_counts += loss_values > optimizer.last_loss
        optimizer.last_loss = loss_values
        if step in checkpoint_intervals:
            is_stalled = _halve_stalled_step_sizes(optimizer, checkpoint_intervals[step])
            optimizer.adv_images = select_images(
                is_stalled, optimizer.best_adv_images, optimizer.adv_images
            )
            gradients = select_images(is_stalled, optimizer.best_gradients, gradients)

        rows = select_active_rows(state.is_active(indices), step, state.model.min_batch_size)
        if rows is not None:
            optimizer, gradients, threat = optimizer[rows], gradients[rows], threat[rows]

        adv_images = optimizer.adv_images.addcmul(optimizer.step_sizes, threat.direction(gradients))
        adv_images = threat.project(optimizer.images, adv_images)
        if step > 0:
            extrapolated = 2 * optimizer.adv_images - optimizer.previous_adv_images
            adv_images = threat.project(optimizer.images, adv_images.lerp_(extrapolated, 0.25))
        optimizer.previous_adv_images, optimizer.adv_images = optimizer.adv_images, adv_images
    state.evaluate_candidates(sample_indices[optimizer.active_indices], optimizer.adv_images)


def _create_optimizer_state(state: AttackState, sample_indices: Tensor) -> _OptimizerState:
    images, threat = state.images[sample_indices], state.threat[sample_indices]
    device = sample_indices.device
    adv_images = threat.project(images, images + threat.full_noise(images, state.generator))
    initial_loss = torch.full((len(sample_indices),), -torch.inf, device=device)
    return _OptimizerState(
        active_indices=torch.arange(len(sample_indices), device=device),
        images=images,
        adv_images=adv_images,
        previous_adv_images=adv_images,
        step_sizes=torch.full_like(images[:, :1, :1, :1], 2 * threat.eps),
        last_loss=initial_loss,
        increase_counts=torch.zeros_like(sample_indices),
        best_loss=initial_loss.clone(),
        best_adv_images=adv_images.clone(),
        best_gradients=torch.zeros_like(adv_images),
        best_loss_at_checkpoint=initial_loss.clone(),
        was_halved=torch.ones_like(sample_indices, dtype=torch.bool),
    )


def _compute_loss_and_gradients(
    state: AttackState, optimizer: _OptimizerState, loss: Loss
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the logits, loss values and gradients at the current iterates."""
    loss_values = torch.zeros_like(optimizer.best_loss)

    def compute_objective(logits: Tensor, adv_images: Tensor, batch: slice) -> Tensor:
        batch_loss = loss(logits, adv_images, optimizer.active_indices[batch])
        loss_values[batch] = batch_loss.detach()
        return batch_loss

    logits, gradients = state.model.compute_gradients(
        optimizer.adv_images, compute_objective, STANDARD_GRADIENT
    )
    return logits, loss_values, gradients


def _compute_checkpoint_intervals(steps: int) -> dict[int, int]:
    """Map the step of each checkpoint to the length of the interval that it ends."""
    interval, decrement, min_interval = (
        max(1, int(fraction * steps)) for fraction in (0.22, 0.03, 0.06)
    )
    intervals = {}
    step = interval
    while step < steps:
        intervals[step] = interval
        interval = max(interval - decrement, min_interval)
        step += interval
    return intervals


def _halve_stalled_step_sizes(optimizer: _OptimizerState, interval: int) -> Tensor:
    """Apply the paper's two conditions at a checkpoint, and return the mask of halved samples."""
    is_oscillating = optimizer.increase_counts <= 0.75 * interval
    is_unimproved = optimizer.best_loss <= optimizer.best_loss_at_checkpoint
    optimizer.was_halved = is_oscillating | (~optimizer.was_halved & is_unimproved)
    step_sizes = optimizer.step_sizes
    optimizer.step_sizes = select_images(optimizer.was_halved, step_sizes / 2, step_sizes)
    optimizer.best_loss_at_checkpoint = optimizer.best_loss.clone()
    optimizer.increase_counts = torch.zeros_like(optimizer.increase_counts)
    return optimizer.was_halved
