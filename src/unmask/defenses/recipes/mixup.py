"""mixup (Zhang et al. 2018): train on convex combinations of two images and of their labels."""

import torch
from torch import Tensor, nn

from unmask.attacks.threat_model import ThreatModel
from unmask.defenses.recipe import (
    Batch,
    CapturableLoss,
    Recipe,
    generate_pgd_examples,
    smoothed_cross_entropy,
)


def mixup(
    threat: ThreatModel, *, adversarial: bool = False, steps: int = 10, delta: float = 0.0
) -> Recipe:
    """With `adversarial`, the loss is the mean of mixup on clean images and on PGD examples."""

    def compute_mixup_loss(model: nn.Module, images: Tensor, batch: Batch) -> Tensor:
        weight = torch.rand((), generator=batch.generator, device=images.device)  # Beta(1, 1)
        permutation = torch.randperm(len(images), generator=batch.generator, device=images.device)
        logits = model(images[permutation].lerp(images, weight))
        loss = smoothed_cross_entropy(logits, batch.labels, delta)
        permuted_loss = smoothed_cross_entropy(logits, batch.labels[permutation], delta)
        return permuted_loss.lerp(loss, weight)

    @CapturableLoss
    def compute_loss(model: nn.Module, batch: Batch) -> Tensor:
        if not adversarial:
            return compute_mixup_loss(model, batch.images, batch)
        adv_images = generate_pgd_examples(model, batch, threat, steps)
        clean_loss = compute_mixup_loss(model, batch.images, batch)
        adv_loss = compute_mixup_loss(model, adv_images, batch)
        return (clean_loss + adv_loss) / 2

    return Recipe(compute_loss)
