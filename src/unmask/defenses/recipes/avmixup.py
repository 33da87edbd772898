"""AVmixup (Lee, Lee and Yoon 2020).

From an adversarial example x', form the vertex v = x + gamma (x' - x). Train on a x + (1 - a) v,
for uniform a, against the same interpolation of two smoothed labels.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from unmask.attacks.threat_model import ThreatModel
from unmask.defenses.recipe import Batch, CapturableLoss, Recipe, generate_pgd_examples
from unmask.defenses.recipes.feature_scattering import generate_scattered_examples
from unmask.errors import InputError


def avmixup(
    threat: ThreatModel,
    *,
    gamma: float = 2.0,
    delta: float = 0.0,
    vertex_delta: float = 0.9,
    steps: int = 10,
    scatter: bool = False,
) -> Recipe:
    """The defaults follow the authors' code. With `scatter`, Feature Scattering generates x'."""
    if not 0 <= vertex_delta <= 1:
        raise InputError(f"vertex_delta {vertex_delta:g} must lie in [0, 1]")

    @CapturableLoss
    def compute_loss(model: nn.Module, batch: Batch) -> Tensor:
        images = batch.images
        if scatter:
            adv_images = generate_scattered_examples(model, batch, threat)
        else:
            adv_images = generate_pgd_examples(model, batch, threat, steps)
        vertices = images.lerp(adv_images, gamma).clamp(0, 1)
        clean_weights = torch.rand(len(images), 1, generator=batch.generator, device=images.device)
        logits = model(vertices.lerp(images, clean_weights[..., None, None])).float()
        class_count = logits.shape[1]
        smoothing = clean_weights * delta + (1 - clean_weights) * vertex_delta
        is_label = batch.labels[:, None] == torch.arange(class_count, device=images.device)
        targets = torch.where(is_label, 1 - smoothing, smoothing / (class_count - 1))
        return F.cross_entropy(logits, targets)

    return Recipe(compute_loss)
