"""N-FGSM (de Jorge et al. 2022): one step from strong noise, with no projection onto the ε-ball.

The perturbation may exceed ε, which prevents the catastrophic overfitting of single-step training.
A batch costs two forward and backward passes, against eleven for PGD-10 training.
"""

from dataclasses import replace

from torch import Tensor, nn

from unmask.attacks.threat_model import ThreatModel
from unmask.defenses.recipe import (
    Batch,
    CapturableLoss,
    Recipe,
    apply_epsilon_warmup,
    maximize_loss,
    smoothed_cross_entropy,
)


def noisy_fgsm(
    threat: ThreatModel, *, noise: float = 1.0, delta: float = 0.0, warmup: float = 0.0
) -> Recipe:
    """`noise` is the magnitude of the initial noise, as a multiple of ε."""

    @CapturableLoss
    def compute_loss(model: nn.Module, batch: Batch) -> Tensor:
        current_threat = apply_epsilon_warmup(threat, batch, warmup)
        adv_images = generate_noisy_fgsm_examples(model, batch, current_threat, noise)
        return smoothed_cross_entropy(model(adv_images), batch.targets, delta)

    return Recipe(compute_loss, accepts_soft_labels=True)


def generate_noisy_fgsm_examples(
    model: nn.Module, batch: Batch, threat: ThreatModel, noise: float
) -> Tensor:
    if noise:
        offsets = noise * threat.noise(batch.images, batch.generator)
        # The step is projected around the noisy images, not around the clean ones.
        batch = replace(batch, images=(batch.images + offsets).clamp_(0, 1))
    return maximize_loss(model, batch, threat, batch.images, [1.0])
