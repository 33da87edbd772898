"""Load a model from a checkpoint path, a library's model name or a reference to Python code."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from unmask import registry
from unmask.errors import InputError
from unmask.models import CHECKPOINT_FILENAME
from unmask.models.checkpoint import ModelConfig, load_checkpoint, read_model_config
from unmask.models.exported.onnx_model import OnnxModel
from unmask.models.exported.program import unwrap_program
from unmask.models.exported.pt2 import load_pt2_model
from unmask.models.exported.static_batch import GraphModel
from unmask.models.isolation import Model, get_first_weight
from unmask.models.normalization import Normalized
from unmask.models.preprocessing import Normalization, Preprocessing
from unmask.models.state_dict import load_state_dict_strict, read_weights_file
from unmask.models.zoos.dispatch import load_zoo_model
from unmask.models.zoos.transformers_models import CONFIG_FILENAME, load_transformers_directory
from unmask.options import get_parameters

GRAPH_LOADERS: dict[str, Callable[[Path], GraphModel]] = {
    ".pt2": load_pt2_model,
    ".onnx": OnnxModel,
}


@dataclass(frozen=True)
class LoadedModel:
    """A model and its metadata.

    Attributes:
        model: The classifier; `load_model` includes `normalization` in it.
        config: The stored configuration, if the model is an Unmask checkpoint.
        preprocessing: The published preprocessing, if the model comes from a library.
        normalization: The mean and std of the input normalization, if any.
        input_shape: The channel count, height and width that an exported graph requires, if any.
        files: The files, besides the named one, that the model was read from.
    """

    model: Model
    config: ModelConfig | None = None
    preprocessing: Preprocessing | None = None
    normalization: tuple[Sequence[float], Sequence[float]] | None = None
    input_shape: tuple[int, int, int] | None = None
    files: tuple[Path, ...] = ()

    def select_device(self) -> str:
        """Return "cuda" if available, except for a function, whose weights cannot be moved."""
        if torch.cuda.is_available() and get_first_weight(self.model) is not None:
            return "cuda"
        return "cpu"


def load_model(
    name: str | Path,
    weights: str | Path | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    weights_entry: str | None = None,
) -> LoadedModel:
    """Load a model that takes images in [0, 1].

    Args:
        name: An Unmask checkpoint or its directory; a `.pt2` or `.onnx` file; a timm, torchvision,
            transformers or RobustBench name; a transformers directory; or a `file.py:name` or
            `module:name` reference to a model or to a function that builds it.
        weights: A file with the state dict to load.
        mean: The mean of the input normalization; it overrides the library's.
        std: The standard deviation that belongs to `mean`.
        weights_entry: The key of the state dict in `weights`; see `read_weights`.

    Returns:
        The classifier as `model`, with its library's `preprocessing`.

    Raises:
        InputError: The model is unknown, does not match `weights`, or cannot be loaded safely.
    """
    if weights_entry is not None and not weights:
        raise InputError(f"the weights entry '{weights_entry}' needs a weights file")
    if (mean is None) != (std is None):
        raise InputError("specify both mean and std, or neither")
    loaded = _load_network(
        str(name),
        registry.get_local_path(weights) if weights else None,
        weights_entry,
        (tuple(mean), tuple(std)) if mean and std else None,
    )
    if loaded.normalization is None:
        return loaded
    return replace(loaded, model=Normalized(loaded.model, *loaded.normalization))


def _load_network(
    name: str, weights: Path | None, entry: str | None, normalization: Normalization | None
) -> LoadedModel:
    """Load the model without applying its normalization."""
    path = registry.get_local_path(name)
    is_graph = path.suffix.lower() in GRAPH_LOADERS and not (
        path.is_dir() or registry.is_reference(name)
    )
    if is_graph or _is_transformers_directory(path):
        if weights:
            raise InputError(f"{name} includes its weights; omit weights")
        if is_graph:
            return _load_graph(path, normalization)
        return _describe_library_model(*load_transformers_directory(path, name), normalization)
    if (path / CHECKPOINT_FILENAME).is_file():
        path = path / CHECKPOINT_FILENAME
    if path.is_file():
        if path.suffix != ".safetensors" or weights:
            raise InputError(
                f"{path} is not an Unmask checkpoint; name the code that builds the network "
                "(file.py:name) as the model, and its checkpoint as the weights"
            )
        return LoadedModel(*load_checkpoint(path), normalization=normalization)
    if not registry.is_reference(name):
        weights_file = read_weights_file(weights, entry, normalization) if weights else None
        model, preprocessing = load_zoo_model(name, weights_file)
        normalization = weights_file.normalization if weights_file else normalization
        return _describe_library_model(model, preprocessing, normalization)
    target = unwrap_program(registry.load_reference(name))
    if not callable(target):
        raise InputError(f"{name} is a {type(target).__name__}, not a model or a function")
    # 0 arguments: a factory; 1: the model itself; 2: an `Architecture`.
    argument_count = 1 if isinstance(target, nn.Module) else _count_required_arguments(target)
    if (
        argument_count == 2
        and weights
        and weights.suffix == ".safetensors"
        and read_model_config(weights)
    ):
        return LoadedModel(*load_checkpoint(weights, name), normalization=normalization)
    if argument_count > 1 or (argument_count and isinstance(target, type)):
        raise InputError(
            f"{name} needs arguments; specify a function without arguments that builds the model"
        )
    model = target if argument_count else unwrap_program(target())
    if weights and not isinstance(model, nn.Module):
        raise InputError(
            f"{name} is not an nn.Module and does not return one, "
            "so weights cannot be loaded into it"
        )
    if weights:
        weights_file = read_weights_file(weights, entry, normalization, model.state_dict())
        load_state_dict_strict(model, weights_file.select_network(model).tensors, weights)
        normalization = weights_file.normalization
    return LoadedModel(model, normalization=normalization)


def _is_transformers_directory(path: Path) -> bool:
    """Unmask's checkpoint has the same file name as the weights of `save_pretrained`."""
    if not (path / CONFIG_FILENAME).is_file():
        return False
    checkpoint_path = path / CHECKPOINT_FILENAME
    return not (checkpoint_path.is_file() and read_model_config(checkpoint_path))


def _load_graph(path: Path, normalization: Normalization | None) -> LoadedModel:
    model = GRAPH_LOADERS[path.suffix.lower()](path).eval()
    channels, height, width = model.image_shape
    return LoadedModel(
        model,
        normalization=normalization,
        input_shape=(channels, height, width) if channels and height and width else None,
        files=model.external_paths if isinstance(model, OnnxModel) else (),
    )


def _describe_library_model(
    model: nn.Module, preprocessing: Preprocessing | None, normalization: Normalization | None
) -> LoadedModel:
    if not normalization and preprocessing and preprocessing.mean and preprocessing.std:
        normalization = preprocessing.mean, preprocessing.std
    return LoadedModel(model, None, preprocessing, normalization)


def _count_required_arguments(function: Model) -> int:
    return sum(
        parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        for parameter in get_parameters(function)
    )
