"""torchvision's networks. A suffix, as in `resnet50.IMAGENET1K_V1`, names the weights version."""

import re
from dataclasses import replace
from typing import Any

from torch import nn

from unmask.errors import InputError, format_suggestion
from unmask.models.preprocessing import Preprocessing
from unmask.models.state_dict import WeightsFile
from unmask.models.zoos.versions import (
    WeightsVersion,
    build_with_weights,
    identify_version,
    select_preprocessing,
)

# Architectures with a `transform_input` option, and the key prefix of their auxiliary heads.
AUXILIARY_HEAD_PREFIXES = {"googlenet": "aux", "inception_v3": "AuxLogits."}
# The official DenseNet files have `norm.1` for the layer `norm1`.
DENSENET_KEY_PATTERN = re.compile(r"(denselayer\d+\.(?:norm|relu|conv))\.([12]\.)")


def is_torchvision_name(name: str) -> bool:
    """Whether `name` is torchvision's. timm has some of its names too, with lower-case tags."""
    from torchvision import models

    architecture, _, suffix = name.partition(".")
    return architecture in models.list_models() and (not suffix or suffix.isupper())


def check_torchvision_name(name: str) -> None:
    from torchvision import models

    model_names = models.list_models(models)
    if name not in model_names:
        raise InputError(
            f"torchvision has no model '{name}'; {format_suggestion(name, model_names)}"
        )


def load_torchvision_model(
    name: str, weights: WeightsFile | None
) -> tuple[nn.Module, Preprocessing | None]:
    from torchvision import models

    architecture, _, suffix = name.partition(".")
    check_torchvision_name(architecture)
    versions = list_torchvision_versions(architecture)
    if suffix and suffix not in versions:
        hint = format_suggestion(suffix, versions)
        raise InputError(f"torchvision has no classifier '{name}'; {hint}")
    if weights is None:
        suffix = suffix or "DEFAULT"
        return models.get_model(architecture, weights=suffix), versions[suffix].preprocessing
    default_version, named_version = versions["DEFAULT"], versions.get(suffix)
    candidates = list({version.name: version for version in versions.values()}.values())
    version = identify_version(candidates, named_version, weights.path)
    if architecture.startswith("densenet"):
        tensors = {
            DENSENET_KEY_PATTERN.sub(r"\1\2", key): tensor
            for key, tensor in weights.tensors.items()
        }
        weights = replace(weights, tensors=tensors)
    options = _get_builder_options(architecture, version, weights)
    model, class_count = build_with_weights(
        lambda count: models.get_model(architecture, num_classes=count, **options),
        default_version.class_count,
        weights,
    )
    has_custom_normalization = weights.normalization or class_count != default_version.class_count
    if "transform_input" in options and has_custom_normalization and not version:
        raise InputError(
            f"{weights.path} does not record whether {architecture} was trained with "
            f"transform_input; name {default_version.name} as the model if it was, as after "
            "fine-tuning those weights, or else build the network in file.py:name"
        )
    return model, select_preprocessing(candidates, version, class_count, weights)


def list_torchvision_versions(architecture: str) -> dict[str, WeightsVersion]:
    """Return the versions that have a classification head, by suffix, including `DEFAULT`."""
    from torchvision import models, transforms

    versions = {}
    for suffix, member in models.get_model_weights(architecture).__members__.items():
        if not member.meta["categories"]:
            continue
        # The preset is one module, which cannot stop before the conversion to a tensor.
        preset = member.transforms()
        resize = transforms.Resize(preset.resize_size, preset.interpolation)
        steps = [resize, transforms.CenterCrop(preset.crop_size), transforms.ToTensor()]
        versions[suffix] = WeightsVersion(
            f"torchvision/{architecture}.{member.name}",
            member.url,
            len(member.meta["categories"]),
            Preprocessing.from_compose(transforms.Compose(steps), preset.mean, preset.std),
        )
    return versions


def _get_builder_options(
    architecture: str, version: WeightsVersion | None, weights: WeightsFile
) -> dict[str, Any]:
    """Return the options that torchvision's builders set only when they load weights themselves."""
    if prefix := AUXILIARY_HEAD_PREFIXES.get(architecture):
        has_heads = any(f".{prefix}" in f".{key}" for key in weights.tensors)
        return {"transform_input": True, "aux_logits": has_heads, "init_weights": False}
    if architecture.startswith("vit_") and version:
        return {"image_size": version.preprocessing.size[0]}
    return {}
