"""PGD adversarial training (Madry et al. 2018): cross-entropy on PGD adversarial examples."""

from torch import Tensor, nn

from unmask.attacks.threat_model import ThreatModel
from unmask.defenses.recipe import (
    Batch,
    CapturableLoss,
    Recipe,
    apply_epsilon_warmup,
    generate_pgd_examples,
    smoothed_cross_entropy,
)


def madry(
    threat: ThreatModel, *, steps: int = 10, delta: float = 0.0, warmup: float = 0.0
) -> Recipe:
    """Over the first `warmup` fraction of training, ε grows from zero (not in the paper).

    Without that warm-up, a small network at a large ε collapses to a constant prediction.
    """

    @CapturableLoss
    def compute_loss(model: nn.Module, batch: Batch) -> Tensor:
        current_threat = apply_epsilon_warmup(threat, batch, warmup)
        adv_images = generate_pgd_examples(model, batch, current_threat, steps)
        return smoothed_cross_entropy(model(adv_images), batch.targets, delta)

    return Recipe(compute_loss, accepts_soft_labels=True)
