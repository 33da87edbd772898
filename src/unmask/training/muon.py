"""Muon (Jordan et al. 2024): momentum that is orthogonalized, for the weights of hidden layers.

`torch.optim.Muon` accepts no filter banks, and computes in bfloat16, which most CPUs emulate.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

MOMENTUM = 0.85
NEWTON_SCHULZ_STEP_COUNT = 3
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)


def select_muon_parameters(model: nn.Module) -> list[Tensor]:
    """Return the weights of all linear and convolutional layers but the last, the output layer."""
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    weights = [layer.weight for layer in layers[:-1] if isinstance(layer.weight, nn.Parameter)]
    return list(dict.fromkeys(weights))  # tied weights are updated once


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Move the singular values of `matrix` toward 1, by a quintic Newton-Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T).T
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(NEWTON_SCHULZ_STEP_COUNT):
        gram = matrix @ matrix.T
        matrix = matrix.addmm(
            gram.addmm(gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear
        )
    return matrix


class MuonWithAdamW(torch.optim.AdamW):
    """Updates `muon_parameters` by Muon, and the other parameters of `groups` by AdamW.

    Args:
        muon_parameters: Parameters of the first group.
        lr_ratio: Muon's learning rate, as a multiple of the first group's.
    """

    def __init__(
        self,
        groups: list[dict[str, Any]],
        muon_parameters: Sequence[Tensor],
        lr_ratio: float,
        **options: Any,
    ) -> None:
        super().__init__(groups, **options)
        self._muon_parameters, self._lr_ratio = muon_parameters, lr_ratio

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        group = self.param_groups[0]
        learning_rate = group["lr"] * self._lr_ratio
        for weight in self._muon_parameters:
            gradient, weight.grad = weight.grad, None  # so that AdamW skips the parameter
            if gradient is None:
                continue
            state = self.state[weight]
            if not state:  # AdamW requires a `step` in every state that it loads
                state.update(momentum=torch.zeros_like(weight), step=weight.new_zeros(()))
            nesterov = gradient.lerp(state["momentum"].lerp_(gradient, 1 - MOMENTUM), MOMENTUM)
            update = orthogonalize_matrix(nesterov.flatten(1))
            scale = max(1, len(update) / update.shape[1]) ** 0.5
            weight.mul_(1 - learning_rate * group["weight_decay"])
            weight.sub_(update.reshape(weight.shape) * (learning_rate * scale))
        super().step()
