"""Adversarial weight perturbation (Wu, Xia and Wang 2020).

Madry's loss at adversarially perturbed weights. Each matrix or filter bank w, with gradient g, is
perturbed by

    v = gamma |w| g / |g|
"""

import torch
from torch import Tensor, nn
from torch.func import functional_call

from unmask.attacks.threat_model import ThreatModel
from unmask.defenses.recipe import (
    Batch,
    CapturableLoss,
    Recipe,
    generate_pgd_examples,
    smoothed_cross_entropy,
)


def awp(threat: ThreatModel, *, gamma: float = 0.01, steps: int = 10, delta: float = 0.0) -> Recipe:
    @CapturableLoss
    def compute_loss(model: nn.Module, batch: Batch) -> Tensor:
        adv_images = generate_pgd_examples(model, batch, threat, steps)

        def compute_loss_with(overrides: dict[str, Tensor]) -> Tensor:
            logits = functional_call(model, overrides, adv_images)
            return smoothed_cross_entropy(logits, batch.targets, delta)

        weights = {
            name: parameter
            for name, parameter in model.named_parameters()
            if parameter.ndim > 1 and parameter.requires_grad
        }
        # On copies of the buffers, so that batch norm counts this batch once.
        buffer_copies = {name: buffer.clone() for name, buffer in model.named_buffers()}
        gradients = torch.autograd.grad(
            compute_loss_with(buffer_copies), list(weights.values()), materialize_grads=True
        )
        perturbed_weights = {}
        for (name, weight), gradient in zip(weights.items(), gradients, strict=True):
            scale = gamma * weight.detach().norm() / (gradient.norm() + 1e-20)
            perturbed_weights[name] = weight + gradient * scale
        return compute_loss_with(perturbed_weights)

    return Recipe(compute_loss, accepts_soft_labels=True)
