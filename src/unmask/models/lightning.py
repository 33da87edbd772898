"""Find a network's tensors in the state dict of a `LightningModule`.

The module holds the network as an attribute, beside losses, metrics and sometimes an EMA copy.
"""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from unmask.errors import InputError

VERSION_KEY = "pytorch-lightning_version"
MAX_ENTRY_DEPTH = 3  # a callback's state is under `callbacks` and its name
# Attributes that take no part in a prediction, by the words in their names.
TRAINING_ATTRIBUTE_PATTERN = re.compile(
    r"(^|_)(loss(es)?|criterion|metrics?|acc(uracy)?|f1|auroc|precision|recall)\d*(_|$)"
)
EMA_COUNTER_NAMES = ("n_averaged", "num_updates", "initted", "step", "decay")


def is_lightning_checkpoint(content: Any) -> bool:
    return isinstance(content, Mapping) and VERSION_KEY in content


def select_prefix(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Return the tensors whose keys start with `prefix`, without it."""
    return {key[len(prefix) :]: value for key, value in tensors.items() if key.startswith(prefix)}


def select_network_tensors(
    tensors: Mapping[str, Tensor], network_keys: Collection[str], path: Path, entry: str
) -> Mapping[str, Tensor]:
    """Return the tensors of the attribute that has `network_keys`, or else all of `tensors`.

    Args:
        entry: The name of `tensors` in the checkpoint.

    Raises:
        InputError: Several attributes have different values for `network_keys`, or other tensors
            could take part in the module's predictions.
    """
    first_key = next(iter(network_keys), "")
    prefixes = [
        prefix
        for key in tensors
        if f".{key}".endswith(f".{first_key}")
        for prefix in [key.removesuffix(first_key)]
        if all(prefix + network_key in tensors for network_key in network_keys)
    ]
    if not prefixes:
        return tensors
    first, *others = ({key: tensors[prefix + key] for key in network_keys} for prefix in prefixes)
    entries = [f"{entry}.{prefix}".removesuffix(".") for prefix in prefixes]
    if not all(torch.equal(first[key], other[key]) for other in others for key in first):
        raise create_ambiguity_error(path, entries)
    used_keys = {prefix + key for prefix in prefixes for key in network_keys}
    unused_keys = [key for key in tensors if key not in used_keys and not _is_training_state(key)]
    if not unused_keys:
        return first
    if any(key.startswith(prefixes[0]) for key in unused_keys):  # the network itself differs
        return select_prefix(tensors, prefixes[0])
    raise InputError(
        f"{path} has tensors outside the network that may affect its predictions "
        f"({', '.join(unused_keys[:3])}); build the whole module as the model, or load only the "
        f"network with the weights entry {entries[0]}"
    )


def create_ambiguity_error(path: Path, entries: Collection[str]) -> InputError:
    return InputError(
        f"{path} contains several sets of weights ({', '.join(dict.fromkeys(entries))}); "
        "choose one with --weights-entry, or with weights_entry in params.yaml"
    )


def _is_training_state(key: str) -> bool:
    attribute, _, name = key.partition(".")
    is_counter = "ema" in attribute.split("_") and name in EMA_COUNTER_NAMES
    return is_counter or bool(TRAINING_ATTRIBUTE_PATTERN.search(attribute))
