"""Create the optimizer, and restore its state."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from unmask.training.config import Training
from unmask.training.muon import MuonWithAdamW, select_muon_parameters

COMPANION_BETAS = (0.5, 0.999)  # GANs need a low beta1


def create_optimizer(
    model: nn.Module, companion: nn.Module | None, config: Training, is_capturable: bool
) -> Optimizer:
    """With `is_capturable`, the update is fused and accepts a tensor as its learning rate."""
    groups: list[dict[str, Any]] = [{"params": model.parameters()}]
    if companion is not None:
        groups.append({"params": companion.parameters(), "betas": COMPANION_BETAS})
    if config.optimizer == "sgd":
        return torch.optim.SGD(
            groups,
            momentum=0.9,
            weight_decay=config.weight_decay,
            fused=is_capturable,
            foreach=not is_capturable,
        )
    options: dict[str, Any] = {
        "weight_decay": config.weight_decay,
        "fused": True,
        "capturable": is_capturable,
    }
    optimizer: Optimizer
    if config.optimizer == "muon":
        lr_ratio = config.muon_lr / config.lr
        optimizer = MuonWithAdamW(groups, select_muon_parameters(model), lr_ratio, **options)
    else:
        optimizer = torch.optim.AdamW(groups, **options)
    # Silences a warning about the speed of eager steps, which does not apply to the fused update.
    optimizer._warned_capturable_if_run_uncaptured = True
    return optimizer


def load_optimizer_state(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    """Load the moments, but keep the options, which depend on the device and the version."""
    parameter_groups = optimizer.state_dict()["param_groups"]
    optimizer.load_state_dict({"state": state_dict["state"], "param_groups": parameter_groups})
