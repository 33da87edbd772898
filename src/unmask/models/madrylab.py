"""Checkpoints of MadryLab's `robustness` library (github.com/MadryLab/robustness).

They contain an `AttackerModel`: the network under `model.`, its input normalization under
`normalizer.`, and both once more under `attacker.`.
"""

from collections.abc import Collection, Mapping
from pathlib import Path

import torch
from torch import Tensor

from unmask.errors import InputError
from unmask.models.preprocessing import Normalization, Preprocessing

MEAN_KEY, STD_KEY = "normalizer.new_mean", "normalizer.new_std"
NETWORK_PREFIX = "model."
# The prefix of each copy, and that of its original.
COPY_PREFIXES = {"attacker.model.": NETWORK_PREFIX, "attacker.normalize.": "normalizer."}
IMAGENET_CLASS_COUNT = 1000


def has_attacker_model_keys(keys: Collection[str]) -> bool:
    return MEAN_KEY in keys and STD_KEY in keys


def split_attacker_model(
    tensors: Mapping[str, Tensor], path: Path, network_keys: Collection[str]
) -> tuple[dict[str, Tensor], Normalization]:
    """Return the network's state dict and the stored mean and std.

    Args:
        network_keys: The keys of the network that will load the state dict, if it is known.
    """
    remaining = dict(tensors)
    for key, tensor in tensors.items():
        for copy_prefix, original_prefix in COPY_PREFIXES.items():
            if key.startswith(copy_prefix):
                original_key = original_prefix + key.removeprefix(copy_prefix)
                if original_key not in tensors or not torch.equal(tensors[original_key], tensor):
                    raise InputError(f"{path} has different values for {key} and {original_key}")
                del remaining[key]
    mean, std = (_to_floats(remaining.pop(key)) for key in (MEAN_KEY, STD_KEY))
    state_dict = {key.removeprefix(NETWORK_PREFIX): tensor for key, tensor in remaining.items()}
    # `add_custom_forward` wraps the network once more.
    if _all_have_network_prefix(state_dict) and not _all_have_network_prefix(network_keys):
        state_dict = {key.removeprefix(NETWORK_PREFIX): value for key, value in state_dict.items()}
    return state_dict, (mean, std)


def create_imagenet_preprocessing() -> Preprocessing:
    """Return the library's `TEST_TRANSFORMS_IMAGENET`."""
    from torchvision import transforms

    steps = [transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor()]
    return Preprocessing.from_compose(transforms.Compose(steps))


def _all_have_network_prefix(keys: Collection[str]) -> bool:
    return bool(keys) and all(key.startswith(NETWORK_PREFIX) for key in keys)


def _to_floats(tensor: Tensor) -> tuple[float, ...]:
    """Use the shortest decimals that give the same float32: 0.485, not 0.48500001."""
    return tuple(float(str(value)) for value in tensor.detach().float().flatten().numpy())
