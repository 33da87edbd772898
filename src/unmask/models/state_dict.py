"""Load third-party weights into a network, without unpickling code."""

import argparse
import pickle
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from unmask.errors import InputError, format_suggestion
from unmask.models import lightning, madrylab
from unmask.models.file_type import check_is_binary
from unmask.models.legacy_checkpoint import SIGNATURE, load_legacy_checkpoint, read_tensors_only
from unmask.models.preprocessing import Normalization

WRAPPER_PREFIXES = ("module.", "_orig_mod.")  # DataParallel and torch.compile
CONVENTIONAL_ENTRIES = ("state_dict", "model_state_dict", "model", "net")
MAX_ENTRY_DEPTH = 2
NORMALIZATION_TOLERANCE = 1e-3  # values are often quoted to three decimals
# Objects that training scripts often save alongside the weights: arguments and NumPy scalars.
_NUMPY_SCALAR_CONSTRUCTOR = np.float64(0).__reduce__()[0]
SAFE_GLOBALS: list[Any] = [
    argparse.Namespace,
    _NUMPY_SCALAR_CONSTRUCTOR,
    (_NUMPY_SCALAR_CONSTRUCTOR, "numpy.core.multiarray.scalar"),  # as NumPy 1 wrote it
    np.dtype,
    *(type(np.dtype(name)) for name in ("float32", "float64", "int64")),
]


@dataclass(frozen=True)
class WeightsFile:
    """A network's state dict, and the normalization that the file or the user specifies.

    Attributes:
        lightning_entry: The name of `tensors` in a Lightning checkpoint; None for another file.
    """

    path: Path
    tensors: Mapping[str, Tensor]
    normalization: Normalization | None = None
    is_madrylab: bool = False
    lightning_entry: str | None = None

    def select_network(self, network: nn.Module) -> Self:
        """Drop the attribute prefix and the training state of a Lightning checkpoint."""
        if self.lightning_entry is None:
            return self
        keys = [strip_wrapper_prefixes(key) for key in network.state_dict()]
        tensors = lightning.select_network_tensors(
            self.tensors, keys, self.path, self.lightning_entry
        )
        return replace(self, tensors=tensors, lightning_entry=None)


def read_weights_file(
    path: Path,
    entry: str | None = None,
    normalization: Normalization | None = None,
    network_keys: Collection[str] = (),
) -> WeightsFile:
    """Read a state dict, and separate a normalization that is stored around the network.

    Args:
        entry: As in `read_weights`.
        normalization: The user's mean and std, which must agree with any in the file.
        network_keys: The keys of the network that will load the file, if it is built already.
    """
    content = read_checkpoint_content(path)
    entry, tensors = _select_entry(content, path, entry)
    if lightning.is_lightning_checkpoint(content):
        return WeightsFile(path, tensors, normalization, lightning_entry=entry)
    stripped_tensors = {strip_wrapper_prefixes(key): tensor for key, tensor in tensors.items()}
    network_keys = [strip_wrapper_prefixes(key) for key in network_keys]
    has_normalizer = madrylab.has_attacker_model_keys(network_keys)
    if has_normalizer or not madrylab.has_attacker_model_keys(stripped_tensors):
        return WeightsFile(path, tensors, normalization)
    tensors, stored = madrylab.split_attacker_model(stripped_tensors, path, network_keys)
    if normalization and not all(map(_are_close, normalization, stored)):
        raise InputError(
            f"{path} stores mean {stored[0]} and std {stored[1]}, not mean {normalization[0]} and "
            f"std {normalization[1]}; omit mean and std to use the stored values"
        )
    return WeightsFile(path, tensors, stored, is_madrylab=True)


def read_weights(path: str | Path, entry: str | None = None) -> Mapping[str, Tensor]:
    """Read the state dict in a safetensors, PyTorch or Lightning file, without running its code.

    Args:
        path: The checkpoint. The format from before PyTorch 1.6 is supported too.
        entry: The key of the state dict; a nested one is written `outer.inner`. It may continue
            with an attribute, as in `state_dict.model`, whose prefix is then removed. It is
            required if the checkpoint has different weights for one network, such as an EMA copy.

    Returns:
        The tensors by name, on the CPU.

    Raises:
        InputError: The file is unreadable, needs unpickling of code, or has no such single entry.
    """
    path = Path(path).expanduser()
    return _select_entry(read_checkpoint_content(path), path, entry)[1]


def _select_entry(content: Any, path: Path, entry: str | None) -> tuple[str, Mapping[str, Tensor]]:
    is_lightning = lightning.is_lightning_checkpoint(content)
    max_depth = lightning.MAX_ENTRY_DEPTH if is_lightning else MAX_ENTRY_DEPTH
    state_dicts = dict(_find_state_dicts(content, max_depth))
    if not state_dicts:
        raise InputError(f"{path} contains no weights")
    if entry in state_dicts:
        return entry, state_dicts[entry]
    if entry is not None:
        for name, tensors in state_dicts.items():
            prefix = f"{entry}.".removeprefix(f"{name}.")
            if (not name or entry.startswith(f"{name}.")) and (
                selected := lightning.select_prefix(tensors, prefix)
            ):
                return entry, selected
        hint = format_suggestion(entry, filter(None, state_dicts))
        raise InputError(f"{path} has no weights under the entry '{entry}'; {hint}")
    candidates = [name for name in state_dicts if name in CONVENTIONAL_ENTRIES] or list(state_dicts)
    first = state_dicts[candidates[0]]
    candidates += [name for name, other in state_dicts.items() if _has_similar_shapes(first, other)]
    if not all(_has_equal_tensors(first, state_dicts[name]) for name in candidates):
        raise lightning.create_ambiguity_error(path, candidates)
    return candidates[0], first


def load_state_dict_strict(model: nn.Module, weights: Mapping[str, Tensor], path: Path) -> None:
    """Load `weights` from `path`, requiring equal keys (up to wrapper prefixes) and shapes."""
    state_dict = model.state_dict()
    model_keys = {strip_wrapper_prefixes(name): name for name in state_dict}
    renamed_weights = OrderedDict(
        (model_keys.get(strip_wrapper_prefixes(name), name), value)
        for name, value in weights.items()
    )
    # MNASNet requires its version. Layers get none, so that batch norm accepts older files.
    metadata = getattr(state_dict, "_metadata", {})
    renamed_weights._metadata = {"": metadata.get("", {})}  # type: ignore[attr-defined]
    try:
        missing, unexpected = model.load_state_dict(renamed_weights, strict=False)
    except RuntimeError as error:
        raise InputError(
            f"{path} does not match the model: {str(error).splitlines()[1].strip()}"
        ) from error
    mismatches = []
    for label, keys in (("missing", missing), ("unexpected", unexpected)):
        if keys:
            listed_keys = keys if len(keys) <= 3 else [*keys[:3], "…"]
            mismatches.append(f"{len(keys)} {label} ({', '.join(listed_keys)})")
    if mismatches:
        raise InputError(f"{path} does not match the model: keys {' and '.join(mismatches)}")


def read_checkpoint_content(path: Path) -> Any:
    """Return the content of a safetensors or PyTorch file, without executing pickled code."""
    check_is_binary(path)
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        with path.open("rb") as file:
            if file.read(len(SIGNATURE)) == SIGNATURE:
                return load_legacy_checkpoint(file)
        with torch.serialization.safe_globals(SAFE_GLOBALS):
            return torch.serialization.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if (content := _read_known_format(path)) is not None:
            return content
        raise InputError(
            f"{path} is corrupted or contains pickled objects, which could run code when loaded; "
            "save only the weights: torch.save(model.state_dict(), path)"
        ) from error
    except Exception as error:  # a corrupted pickle can raise any exception type
        cause = str(error) or "the file is empty"
        raise InputError(f"cannot read the weights in {path}: {cause}") from error


def _read_known_format(path: Path) -> Any:
    """Return a MadryLab or Lightning checkpoint without its pickled objects, or else None.

    In any other file, a pickled object could be a second copy of the network, such as an EMA, so
    dropping it could select the wrong weights.
    """
    with suppress(Exception):  # a corrupted pickle can raise any exception type
        content = read_tensors_only(path)
        if lightning.is_lightning_checkpoint(content):  # its hyperparameters may be any objects
            return content
        for _, tensors in _find_state_dicts(content):
            if madrylab.has_attacker_model_keys([strip_wrapper_prefixes(key) for key in tensors]):
                return content
    return None


def _are_close(first: tuple[float, ...], second: tuple[float, ...]) -> bool:
    """Compare per-channel values; a single value applies to all channels."""
    if len(first) != len(second) and 1 not in (len(first), len(second)):
        return False
    return np.allclose(first, second, rtol=0, atol=NORMALIZATION_TOLERANCE)


def _find_state_dicts(
    content: Any, max_depth: int = MAX_ENTRY_DEPTH, keys: tuple[str, ...] = ()
) -> Iterator[tuple[str, Mapping[str, Tensor]]]:
    if _is_state_dict(content):
        yield ".".join(keys), content
    elif isinstance(content, Mapping) and len(keys) < max_depth:
        for key, value in content.items():
            if isinstance(key, str):  # an optimizer's state is keyed by parameter index
                yield from _find_state_dicts(value, max_depth, (*keys, key))


def _has_similar_shapes(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> bool:
    """Whether `second` could be for the same network; an average may leave out the buffers."""
    first_shapes = Counter(tensor.shape for tensor in first.values())
    second_shapes = Counter(tensor.shape for tensor in second.values())
    shared_size = sum(
        shape.numel() * count for shape, count in (first_shapes & second_shapes).items()
    )
    return shared_size > sum(tensor.numel() for tensor in first.values()) / 2


def _has_equal_tensors(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> bool:
    if first is second:
        return True
    return len(first) == len(second) and all(map(torch.equal, first.values(), second.values()))


def _is_state_dict(content: Any) -> bool:
    is_mapping = isinstance(content, Mapping) and len(content) > 0
    return is_mapping and all(isinstance(value, Tensor) for value in content.values())


def strip_wrapper_prefixes(name: str) -> str:
    while name.startswith(WRAPPER_PREFIXES):
        name = name.partition(".")[2]
    return name
