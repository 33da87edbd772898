"""A network inside an inference-time defence, as a checkpoint describes it.

Checkpoints that say how to rebuild their network: safetensors with a JSON description.
"""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from unmask import registry
from unmask.errors import InputError
from unmask.models.file_type import check_is_binary
from unmask.options import get_input_names


@dataclass(frozen=True)
class WrapperConfig:
    name: str
    eps: float  # per pixel
    options: dict[str, Any] = field(default_factory=dict)
    rejects: bool = False  # it adds one more output, after the network's

    def wrap_network(self, network: nn.Module, pool: Tensor | None) -> nn.Module:
        wrap = registry.load_component("wrapper", self.name)
        available = {"eps": self.eps, "pool": pool}
        _, *wanted = get_input_names(wrap)
        model = wrap(network, *(available[name] for name in wanted), **self.options)
        if not isinstance(model, nn.Module):
            raise InputError(f"the wrapper {self.name} must return an nn.Module")
        return model


if TYPE_CHECKING:
    from unmask.data.image_dataset import ImageDataset

FORMAT = 3  # 1 had no wrapping, and 2 no wrapper that is fitted or rejects
POOL, FITTED = "unmask.pool", "unmask.fitted."


@dataclass(frozen=True)
class ModelConfig:
    architecture: str
    shape: tuple[int, int, int]  # channels, height, width
    classes: tuple[str, ...]
    rejects: bool = False  # one more output, after the real classes
    options: dict[str, Any] = field(default_factory=dict)
    wrapping: WrapperConfig | None = None  # goes around the network that `build` gives

    @classmethod
    def from_dataset(
        cls, data: "ImageDataset", architecture: str, options: dict[str, Any], rejects: bool = False
    ) -> Self:
        _, rows, columns, channels = data.images.shape
        return cls(architecture, (channels, rows, columns), data.classes, rejects, options)

    @property
    def reject_class(self) -> int | None:
        may_reject = self.rejects or (self.wrapping and self.wrapping.rejects)
        return len(self.classes) if may_reject else None

    def build_network(self, builder: Callable[..., nn.Module] | None = None) -> nn.Module:
        builder = builder or registry.load_component("architecture", self.architecture)
        return builder(self.shape, len(self.classes) + self.rejects, **self.options)


def save_checkpoint(
    path: Path,
    network: nn.Module,
    blueprint: ModelConfig,
    pool: Tensor | None = None,
    fitted: dict[str, Tensor] | None = None,
) -> None:
    """`pool` holds the images that its wrapper needs, and `fitted` the wrapper's own buffers."""
    tensors = network.state_dict() | ({} if pool is None else {POOL: pool})
    tensors |= {FITTED + name: value for name, value in (fitted or {}).items()}
    # Cloned, because safetensors refuses tied weights.
    weights = {name: value.cpu().contiguous().clone() for name, value in tensors.items()}
    save_file(weights, path, {"unmask": json.dumps({"format": FORMAT, **asdict(blueprint)})})


def read_model_config(path: Path) -> ModelConfig | None:
    """The description in a checkpoint of ours; None for anyone else's weights."""
    check_is_binary(path)
    try:
        with safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get("unmask")
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    if text is None:
        return None
    fields = json.loads(text)
    if fields.pop("format") > FORMAT:
        raise InputError(f"{path} was written by a newer Unmask; upgrade to open it")
    if wrapping := fields.get("wrapping"):
        fields["wrapping"] = WrapperConfig(**wrapping)
    return ModelConfig(**fields | {name: tuple(fields[name]) for name in ("shape", "classes")})


def load_checkpoint(
    path: Path, architecture: str | None = None, wrapper: str | None = None, bare: bool = False
) -> tuple[nn.Module, ModelConfig]:
    """Rebuild a trained model, in evaluation mode; `bare` leaves its wrapper off.

    A file never chooses what code runs: anything but a built-in architecture or wrapper must be
    named by the caller.
    """
    blueprint = read_model_config(path)
    if blueprint is None:
        raise InputError(
            f"{path} holds bare weights; name the network as the model and this file as its weights"
        )
    if architecture is None and blueprint.architecture not in registry.BUILT_IN["architecture"]:
        raise InputError(
            f"{path} needs the code '{blueprint.architecture}'; if you trust it, "
            "name that as the model and this file as its weights"
        )
    wrapping = None if bare else blueprint.wrapping
    if wrapping and wrapping.name not in (wrapper, *registry.BUILT_IN["wrapper"]):
        raise InputError(
            f"{path} needs the code '{wrapping.name}'; if you trust it, put it around the bare "
            "network in a file of your own, and name that as the model"
        )
    tensors = load_file(path)
    pool = tensors.pop(POOL, None)
    fitted = {name: tensors.pop(name) for name in list(tensors) if name.startswith(FITTED)}
    model = blueprint.build_network(
        registry.load_component("architecture", architecture or blueprint.architecture)
    )
    try:
        model.load_state_dict(tensors)
    except RuntimeError as error:
        raise InputError(
            f"{path} does not fit the model: {' '.join(str(error).split())}"
        ) from error
    if wrapping:
        model = wrapping.wrap_network(model, pool)
        for name, value in fitted.items():
            model.register_buffer(name.removeprefix(FITTED), value)
    return model.eval(), blueprint
