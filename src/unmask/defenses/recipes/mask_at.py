"""Mask-AT (Naseer et al., Guidance Through Surrogate): a defense designed to mask its gradients.

One step of ε from x + U(eta ε), then cross-entropy against labels smoothed by delta.
"""

from torch import Tensor, nn

from unmask.attacks.threat_model import ThreatModel
from unmask.defenses.recipe import (
    Batch,
    CapturableLoss,
    Recipe,
    make_training_step_sizes,
    maximize_loss,
    smoothed_cross_entropy,
)


def mask_at(
    threat: ThreatModel, *, eta: float = 6.0, delta: float = 0.75, steps: int = 1
) -> Recipe:
    @CapturableLoss
    def compute_loss(model: nn.Module, batch: Batch) -> Tensor:
        # The start is neither projected nor clamped; that would be a different defense.
        start = batch.images + eta * threat.noise(batch.images, batch.generator)
        step_sizes = [1.0] if steps == 1 else make_training_step_sizes(steps)
        adv_images = maximize_loss(model, batch, threat, start, step_sizes)
        return smoothed_cross_entropy(model(adv_images), batch.targets, delta)

    return Recipe(compute_loss, accepts_soft_labels=True)
