"""Nuclear-norm adversarial training (Sriramanan et al. 2021).

With the N×K logits f(X) of a batch and its nuclear norm |.|, the loss is

    CE(f(X), y) + lambda |f(X') - f(X)| / N

X' is one step of ε from Bernoulli noise. As in the authors' code, every second step maximizes the
cross-entropy alone instead of that loss, and lambda grows linearly from zero. There it grows once
per epoch, and here in every step.
"""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from unmask.attacks.threat_model import ThreatModel
from unmask.defenses.recipe import (
    Batch,
    CapturableLoss,
    Fallback,
    Recipe,
    maximize_loss,
    smoothed_cross_entropy,
)

FALLBACK_STEP_SIZES = [0.5] * 4
POLAR_STEP_COUNT = 20  # converges for singular values above 0.2% of the Frobenius norm


def nuat(
    threat: ThreatModel, *, weight: float = 4.0, noise: float = 0.5, delta: float = 0.0
) -> Recipe:
    """`weight` is the final lambda, and `noise` the initial perturbation as a multiple of ε."""

    def compute_loss(step_sizes: list[float], model: nn.Module, batch: Batch) -> Tensor:
        clean_logits = model(batch.images).float()
        penalty_weight = weight * batch.done / len(batch.images)
        attack_weight = penalty_weight * (batch.state.step_count % 2)
        batch.state.step_count += 1

        def compute_attack_loss(logits: Tensor) -> Tensor:
            penalty = compute_nuclear_norm(logits - clean_logits.detach())
            loss: Tensor = F.cross_entropy(logits, batch.targets) + attack_weight * penalty
            return loss

        offsets = threat.direction(threat.noise(batch.images, batch.generator))
        start = batch.images.add(offsets, alpha=noise * threat.eps).clamp_(0, 1)
        adv_images = maximize_loss(model, batch, threat, start, step_sizes, compute_attack_loss)
        penalty = compute_nuclear_norm(model(adv_images).float() - clean_logits)
        return smoothed_cross_entropy(clean_logits, batch.targets, delta) + penalty_weight * penalty

    return Recipe(
        CapturableLoss(partial(compute_loss, [1.0])),
        state=_build_step_counter,
        accepts_soft_labels=True,
        fallback=Fallback(threat, CapturableLoss(partial(compute_loss, FALLBACK_STEP_SIZES))),
    )


def compute_nuclear_norm(matrix: Tensor) -> Tensor:
    """Return the sum of the singular values, as the inner product with the polar factor U Vᵀ.

    That factor is also the gradient. A Newton-Schulz iteration computes it, because an SVD
    synchronizes with the host and cannot be captured.
    """
    with torch.no_grad(), torch.autocast(matrix.device.type, enabled=False):
        factor: Tensor = matrix.detach() / matrix.detach().norm().clamp_min(1e-30)
        for _ in range(POLAR_STEP_COUNT):
            factor = torch.linalg.multi_dot([factor, factor.T, factor]).lerp(factor, 1.5)
    return (factor * matrix).sum()


def _build_step_counter(_: nn.Module) -> nn.Module:
    counter = nn.Module()
    counter.register_buffer("step_count", torch.zeros((), dtype=torch.int64))
    return counter
