"""Standard training, without a defense: cross-entropy on clean images."""

from torch import Tensor, nn

from unmask.defenses.recipe import (
    Batch,
    CapturableLoss,
    Recipe,
    smoothed_cross_entropy,
)


def natural(*, delta: float = 0.0) -> Recipe:
    @CapturableLoss
    def compute_loss(model: nn.Module, batch: Batch) -> Tensor:
        return smoothed_cross_entropy(model(batch.images), batch.targets, delta)

    return Recipe(compute_loss, accepts_soft_labels=True)
