"""Networks from which training starts, instead of from random weights."""

from pathlib import Path

import torch
from torch import nn

from unmask.errors import InputError
from unmask.models.backend import fork_seeded_rng
from unmask.models.checkpoint import ModelConfig
from unmask.models.state_dict import load_state_dict_strict, read_weights


def load_initial_network(
    model_config: ModelConfig, path: Path, entry: str | None = None
) -> nn.Module:
    """Build the network, and load the checkpoint at `path`, or its `entry`, into it."""
    with fork_seeded_rng(0, torch.device("cpu")):
        network = model_config.build_network()
    load_state_dict_strict(network, read_weights(path, entry), path)
    return network


def validate_network(network: nn.Module, model_config: ModelConfig) -> None:
    """Check that `network` is trainable, and maps images to one logit for each class."""
    parameter = next((weight for weight in network.parameters() if weight.requires_grad), None)
    if parameter is None:
        raise InputError("architecture has no parameter that requires a gradient")
    images = torch.zeros(2, *model_config.shape, device=parameter.device)
    expected_shape = (2, len(model_config.classes) + model_config.rejects)
    try:
        with torch.no_grad(), fork_seeded_rng(0, parameter.device):
            outputs = network(images)
    except (RuntimeError, ValueError) as error:
        raise InputError(
            f"architecture does not accept float32 images of shape {model_config.shape}: {error}"
        ) from error
    actual = tuple(outputs.shape) if isinstance(outputs, torch.Tensor) else type(outputs).__name__
    if actual != expected_shape:
        reject_note = ", including the reject class" if model_config.rejects else ""
        raise InputError(
            f"architecture returns {actual} for 2 images; expected logits of shape "
            f"{expected_shape}{reject_note}"
        )
