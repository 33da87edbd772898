"""`unmask.train`: train a defense on tensors, given the name of its recipe."""

import copy
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from unmask import registry
from unmask.attacks.threat_model import ThreatModel
from unmask.data.image_dataset import ImageDataset
from unmask.data.tensors import to_image_dataset, to_nhwc_array, validate_images, validate_labels
from unmask.defenses.recipe import Recipe, RecipeFactory
from unmask.epsilon import parse_epsilon, parse_norm
from unmask.errors import InputError
from unmask.models.backend import fork_seeded_rng
from unmask.models.checkpoint import ModelConfig
from unmask.options import get_input_names, validate_call_options
from unmask.threat_support import validate_recipe_norm
from unmask.training.config import Training
from unmask.training.extra_images import assign_pseudo_labels, validate_extra_dataset
from unmask.training.extra_source import write_extra_dataset
from unmask.training.initial_network import load_initial_network, validate_network
from unmask.training.trainer import train_classifier
from unmask.training.validation import BestCheckpointTracker


def train(
    name: str,
    images: Any,
    labels: Any,
    eps: float | str,
    *,
    norm: str = "linf",
    architecture: str | nn.Module = "small-cnn",
    network: Mapping[str, Any] | None = None,
    weights: str | Path | None = None,
    training: Training = Training(),  # noqa: B008 (it is frozen)
    outliers: Any = None,
    interpolations: Any = None,
    adversaries: Any = None,
    validation: tuple[Any, Any] | None = None,
    extra: Any = None,
    labeler: nn.Module | None = None,
    seed: int = 0,
    device: torch.device | str | None = None,
    **options: Any,
) -> nn.Module:
    """Train a classifier with the recipe `name`.

    Args:
        name: A built-in recipe, such as `"madry"`, or a reference such as `"file.py:function"`.
        images: Training images, N×C×H×W floats in [0, 1].
        labels: The class index of each image.
        eps: Perturbation budget, as a number or a fraction such as `"8/255"`. Recipes without a
            threat model ignore it.
        norm: Norm of the threat model, `"linf"`, `"l2"` or, for a multi-step recipe, `"l1"`.
        architecture: A built-in architecture, a reference, or a network. A network is copied,
            and training starts from its weights.
        network: Options of the architecture.
        weights: A checkpoint of the architecture, from which training starts.
        training: Optimizer, learning-rate schedule and other hyperparameters.
        outliers: Out-of-distribution images, for a recipe that trains a reject class on them.
        interpolations: Interpolations of two classes (see `interpolate`), for the same purpose.
        adversaries: Adversarial examples of a naive network, for the same purpose.
        validation: Validation images and labels. With them, the result has the weights of the
            epoch with the best validation accuracy, measured under a short attack if the recipe
            has a threat model. `robust-dustbin` requires them, to fit its threshold.
        extra: Images that fill `training.extra_fraction` of each batch: a pair of images and
            labels, images alone with a `labeler`, or the name or path of an image source, which is
            converted to a temporary file and memory-mapped.
        labeler: A classifier whose predictions are the labels of `extra`.
        seed: Seed of the initial weights, the batch order and all noise.
        device: Device to train on. Defaults to the device of `images`.
        **options: Options of the recipe.

    Returns:
        The trained network, in evaluation mode. A reject class is its last output. For
        `robust-dustbin`, it is a fitted `dustbin_threshold`, whose `model` is the network.

    Raises:
        InputError: If a name, option or tensor is invalid, or an input of the recipe is missing.
        UnmaskError: If training diverges.
    """
    dataset = to_image_dataset(images, labels)
    reject_images = {
        "outliers": outliers,
        "interpolations": interpolations,
        "adversaries": adversaries,
    }

    def get_input(input_name: str) -> Any:
        if input_name == "threat":
            validate_recipe_norm(name, parse_norm(norm))
            return ThreatModel(parse_epsilon(eps, norm), parse_norm(norm))
        value = reject_images.get(input_name)
        if value is None or value.shape[1:] != images.shape[1:]:
            raise InputError(f"{name} needs {input_name}=, with the same C×H×W shape as images")
        return to_nhwc_array(validate_images(value).float())

    recipe = create_recipe(name, get_input, options)
    detector_name = registry.get_default_wrapper(name)
    if detector_name and validation is None:
        raise InputError(
            f"{name} fits its threshold on validation images; pass validation=(images, labels)"
        )
    model_config, initial_network = _resolve_network(
        dataset, architecture, network or {}, weights, bool(recipe.rejects)
    )

    best_tracker = None
    if validation is not None:
        validation_dataset = replace(to_image_dataset(*validation), classes=dataset.classes)
        if validation_dataset.images.shape[1:] != dataset.images.shape[1:]:
            raise InputError("the validation images must have the same C×H×W shape as images")
        has_threat_model = "threat" in get_input_names(registry.load_component("recipe", name))
        threat = get_input("threat") if has_threat_model else None
        best_tracker = BestCheckpointTracker(validation_dataset, threat)

    device = device or images.device
    extra_dataset = None
    if extra is not None:
        held_out = [best_tracker.dataset.images] if best_tracker else []
        extra_dataset = _load_extra_dataset(extra, dataset, held_out, labeler is not None)
        validate_extra_dataset(extra_dataset, dataset, training)
        if labeler is not None:
            labeler = copy.deepcopy(labeler).to(device).eval()
            with fork_seeded_rng(seed, torch.device(device)):
                extra_dataset = assign_pseudo_labels(extra_dataset, labeler, device)
    elif labeler is not None:
        raise InputError("labeler has no images to label; pass extra=")

    model, _ = train_classifier(
        model_config,
        recipe,
        dataset,
        training,
        best_tracker=best_tracker,
        seed=seed,
        device=device,
        initial_network=initial_network,
        extra_dataset=extra_dataset,
    )
    if best_tracker:
        model.load_state_dict(best_tracker.weights)
    if detector_name and validation is not None:
        model = registry.load_component("wrapper", detector_name)(model).fit(validation[0])
    return model


def create_recipe(name: str, get_input: Callable[[str], Any], options: Mapping[str, Any]) -> Recipe:
    """Call the recipe function `name`, with `get_input(parameter)` for each of its inputs."""
    factory: RecipeFactory = registry.load_component("recipe", name)
    options = validate_call_options(name, factory, options)
    inputs = [get_input(input_name) for input_name in get_input_names(factory)]
    return factory(*inputs, **options)


def _resolve_network(
    dataset: ImageDataset,
    architecture: str | nn.Module,
    options: Mapping[str, Any],
    weights: str | Path | None,
    has_reject_class: bool,
) -> tuple[ModelConfig, nn.Module | None]:
    """Return the model's configuration, and its initial network unless that is random."""
    if isinstance(architecture, nn.Module):
        if options or weights:
            raise InputError("network= and weights= apply only to an architecture given by name")
        name = type(architecture).__name__
        model_config = ModelConfig.from_dataset(dataset, name, {}, has_reject_class)
        network = copy.deepcopy(architecture).eval()
        validate_network(network, model_config)
        return model_config, network
    if not isinstance(architecture, str):
        raise InputError(
            f"architecture must be a name or an nn.Module instance, not {architecture!r:.60}"
        )
    name, options_from_name = registry.split_architecture(architecture)
    build_network = registry.load_component("architecture", name)
    options = validate_call_options(name, build_network, {**options_from_name, **options})
    model_config = ModelConfig.from_dataset(dataset, name, options, has_reject_class)
    if weights is None:
        return model_config, None
    return model_config, load_initial_network(model_config, Path(weights).expanduser())


def _load_extra_dataset(
    extra: Any, dataset: ImageDataset, held_out: list[Any], pseudo_label: bool
) -> ImageDataset:
    if isinstance(extra, str | Path):
        # The mapping outlives the file's name.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
            path = Path(directory, "extra.npz")
            write_extra_dataset(path, str(extra), dataset, held_out, pseudo_label=pseudo_label)
            return ImageDataset.load(path)
    is_pair = isinstance(extra, tuple | list) and len(extra) == 2
    if not (is_pair or pseudo_label):
        raise InputError("extra has no labels; pass extra=(images, labels), or labeler=")
    images = validate_images(extra[0] if is_pair else extra)
    labels = np.zeros(len(images), np.int64)
    if not pseudo_label:
        labels = validate_labels(extra[1], len(images)).cpu().numpy()
    return ImageDataset(to_nhwc_array(images.float()), labels, dataset.classes)
