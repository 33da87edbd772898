"""Single-step adversarial training (Goodfellow et al. 2015).

By default, one step of ε from the clean image. With `fast` (Wong et al. 2020), one step of 1.25 ε
from a random start.
"""

from torch import Tensor, nn

from unmask.attacks.threat_model import ThreatModel
from unmask.defenses.recipe import (
    Batch,
    CapturableLoss,
    Recipe,
    maximize_loss,
    smoothed_cross_entropy,
)


def fgsm_at(threat: ThreatModel, *, fast: bool = False, delta: float = 0.0) -> Recipe:
    @CapturableLoss
    def compute_loss(model: nn.Module, batch: Batch) -> Tensor:
        start = threat.random_point(batch.images, batch.generator) if fast else batch.images
        adv_images = maximize_loss(model, batch, threat, start, [1.25 if fast else 1.0])
        return smoothed_cross_entropy(model(adv_images), batch.targets, delta)

    return Recipe(compute_loss, accepts_soft_labels=True)
