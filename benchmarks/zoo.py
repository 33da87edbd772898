"""The benchmark's models: published checkpoints, and models that are trained on first use.

A model with `is_held_out` was not used to design or tune the audit.
"""

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import third_party
from unmask import registry
from unmask.attacks.threat_model import ThreatModel
from unmask.data.sources.npz import open_npz
from unmask.data.tensors import to_tensors
from unmask.models.checkpoint import ModelConfig, load_checkpoint, save_checkpoint
from unmask.models.normalization import Normalized
from unmask.models.state_dict import load_state_dict_strict, read_weights
from unmask.training.trainer import Training, train_classifier

ROOT = Path(__file__).resolve().parents[1]
DATA_DIRECTORY = Path(os.environ.get("UNMASK_BENCHMARK_DATA", ROOT / ".unmask/benchmark/data"))
PUBLISHED_DIRECTORY = Path(os.environ.get("UNMASK_BENCHMARK_MODELS", ROOT.parent / "shared/models"))
TRAINED_DIRECTORY = ROOT / ".unmask/benchmark/models"


@dataclass(frozen=True, kw_only=True)
class ZooEntry:
    """A model, with the dataset and threat model on which it is benchmarked."""

    dataset: str
    eps: float
    norm: str = "linf"
    image_count: int = 1000
    is_held_out: bool = False
    is_defended: bool = True

    def ensure_weights_file(self) -> Path:
        """Return the path of the weights, training the model first if necessary."""
        raise NotImplementedError

    def load_model(self) -> nn.Module:
        raise NotImplementedError

    def compute_digest(self) -> str:
        return hashlib.sha256(self.ensure_weights_file().read_bytes()).hexdigest()

    def load_test_set(self, count: int | None = None) -> tuple[Tensor, Tensor]:
        stream = open_npz(DATA_DIRECTORY / self.dataset / "test.npz")
        images, labels = to_tensors(stream.take_first(count or self.image_count).load())
        return images.clone(memory_format=torch.contiguous_format), labels


@dataclass(frozen=True, kw_only=True)
class PublishedEntry(ZooEntry):
    file: str
    build_network: Callable[[], nn.Module]
    normalization: tuple[tuple[float, ...], tuple[float, ...]] | None = None

    def ensure_weights_file(self) -> Path:
        return PUBLISHED_DIRECTORY / self.file

    def load_model(self) -> nn.Module:
        model = self.build_network()
        path = self.ensure_weights_file()
        load_state_dict_strict(model, read_weights(path), path)
        model = Normalized(model, *self.normalization) if self.normalization else model
        return model.eval().requires_grad_(False)


@dataclass(frozen=True, kw_only=True)
class TrainedEntry(ZooEntry):
    file: str
    architecture: str
    recipe: str
    options: dict[str, Any] = field(default_factory=dict)
    training: Training
    training_image_count: int | None = None

    def ensure_weights_file(self) -> Path:
        path = TRAINED_DIRECTORY / f"{self.file}.safetensors"
        if not path.exists():
            stream = open_npz(DATA_DIRECTORY / self.dataset / "train.npz")
            train_set = stream.take_first(self.training_image_count).load()
            config = ModelConfig.from_dataset(train_set, self.architecture, {})
            threat = ThreatModel(self.eps)
            recipe = registry.load_component("recipe", self.recipe)(threat, **self.options)
            model, _ = train_classifier(config, recipe, train_set, self.training)
            path.parent.mkdir(parents=True, exist_ok=True)
            save_checkpoint(path, model, config)
        return path

    def load_model(self) -> nn.Module:
        return load_checkpoint(self.ensure_weights_file())[0].requires_grad_(False)


def _create_trained_entry(
    dataset: str, architecture: str, recipe: str, eps: float, **fields: Any
) -> TrainedEntry:
    name = f"{dataset}_{architecture}_{recipe}".replace("-", "")
    return TrainedEntry(
        file=name, dataset=dataset, architecture=architecture, recipe=recipe, eps=eps, **fields
    )


def _create_float32_training(epochs: int, **settings: Any) -> Training:
    return Training(epochs=epochs, precision="float32", **settings)


_ENTRIES: list[PublishedEntry | TrainedEntry] = [
    PublishedEntry(
        file="mnist_fast_fgsm.pth",
        build_network=third_party.build_mnist_net,
        dataset="mnist",
        eps=0.3,
    ),
    PublishedEntry(
        file="mnist_convex_certified.pth",
        build_network=third_party.build_mnist_net,
        dataset="mnist",
        eps=0.1,
    ),
    PublishedEntry(
        file="cifar10_resnet4b_pgd.pth",
        build_network=third_party.ResNet4B,
        normalization=((0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616)),
        dataset="cifar10",
        eps=2 / 255,
    ),
    PublishedEntry(
        file="cifar10_resnet20_standard.th",
        build_network=third_party.ResNet20,
        normalization=((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        dataset="cifar10",
        eps=8 / 255,
        is_defended=False,
    ),
    _create_trained_entry(
        "mnist", "small-cnn", "trades", 0.3, options={"beta": 1},
        training=_create_float32_training(15), training_image_count=4000,
    ),
    _create_trained_entry(
        "mnist", "small-cnn", "mask-at", 0.3, options={"eta": 2},
        training=_create_float32_training(15), training_image_count=4000,
    ),
    _create_trained_entry(
        "cifar10", "small-resnet", "trades", 8 / 255, options={"steps": 3},
        training=_create_float32_training(2, batch_size=128),
    ),
    _create_trained_entry(
        "cifar100", "small-cnn", "madry", 2 / 255, options={"steps": 2},
        training=_create_float32_training(8, batch_size=128),
    ),
    _create_trained_entry(
        "mnist", "mlp", "madry", 0.1, options={"steps": 5},
        training=_create_float32_training(3),
    ),
    _create_trained_entry(
        "mnist", "pooled-cnn", "fgsm-at", 0.3, options={"fast": True},
        training=_create_float32_training(3),
    ),
    _create_trained_entry(
        "mnist", "mlp", "mask-at", 0.2, options={"eta": 1, "delta": 0.5},
        training=_create_float32_training(5),
    ),
    _create_trained_entry(
        "cifar10", "small-cnn", "madry", 4 / 255, options={"steps": 3},
        training=_create_float32_training(4, batch_size=128),
    ),
    _create_trained_entry(
        "cifar10", "small-resnet", "mask-at", 4 / 255, options={"eta": 2},
        training=_create_float32_training(3, batch_size=128), is_held_out=True,
    ),
]  # fmt: skip

# Checkpoints whose adversarial examples are known from a mixed-integer solver.
SOLVED = PublishedEntry(
    file="mnist_convex_solved.pth",
    build_network=third_party.build_mnist_net,
    dataset="mnist",
    eps=0.1,
)
TINY = PublishedEntry(
    file="mnist_tiny_pgd.pt",
    build_network=third_party.build_tiny_mnist_net,
    dataset="mnist",
    eps=0.3,
)
TINY_ATTACKABLE_INDICES = [
    333, 758, 1028, 1105, 1406, 2244, 3343, 3542, 4432, 4479,
    4633, 4963, 4974, 6605, 7027, 7903, 8847, 9680, 9751, 9754,
]  # fmt: skip

ZOO: dict[str, ZooEntry] = {Path(entry.file).stem: entry for entry in _ENTRIES}
ZOO |= {
    f"{name}_l2": replace(ZOO[name], norm="l2", eps=eps, image_count=300)
    for name, eps in (("cifar10_resnet4b_pgd", 0.5), ("mnist_fast_fgsm", 2.0))
}
