"""Stochastic defenses that add fresh noise to the input or to the logits on every call."""

import torch
from torch import Tensor, nn

from unmask.models.isolation import Model
from unmask.models.outputs import compute_scores


def input_noise(model: Model, eps: float, *, strength: float = 1.0) -> nn.Module:
    """Add uniform noise to a model's input, without clamping: f(x + U(strength · eps)).

    Args:
        model: A model from images to logits.
        eps: Per-pixel perturbation budget.
        strength: Half-width of the noise, as a multiple of `eps`.

    Returns:
        A stochastic model.
    """
    return _NoisyModel(model, input_half_width=strength * eps)


def logit_noise(model: Model, *, std: float = 0.1) -> nn.Module:
    """Add Gaussian noise to a model's logits: f(x) + N(0, std²).

    Naseer et al. specify no distribution; the Gaussian is our choice.

    Args:
        model: A model from images to logits.
        std: Standard deviation of the noise.

    Returns:
        A stochastic model.
    """
    return _NoisyModel(model, logit_std=std)


class _NoisyModel(nn.Module):
    def __init__(self, model: Model, input_half_width: float = 0.0, logit_std: float = 0.0) -> None:
        super().__init__()
        self.model = model
        self.input_half_width = input_half_width
        self.logit_std = logit_std

    def forward(self, images: Tensor) -> Tensor:
        if self.input_half_width:
            noise = torch.empty_like(images).uniform_(-self.input_half_width, self.input_half_width)
            images = images + noise
        logits: Tensor = compute_scores(self.model, images)
        if self.logit_std:
            logits = logits.add(torch.randn_like(logits), alpha=self.logit_std)
        return logits
