"""Determine which of an architecture's published weights a file corresponds to.

The versions of one architecture differ in their preprocessing, which a state dict does not record.
"""

import hashlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NoReturn

from PIL.Image import Image
from torch import nn

from unmask.errors import InputError
from unmask.models import madrylab
from unmask.models.preprocessing import Preprocessing
from unmask.models.state_dict import WeightsFile, load_state_dict_strict, strip_wrapper_prefixes

HASH_PREFIX_PATTERN = re.compile(r"-([a-f0-9]{8,})\.[^/]*$")  # of the SHA-256, as in torch.hub
MAX_LISTED_VERSIONS = 8


@dataclass(frozen=True)
class WeightsVersion:
    name: str  # as the user writes it, such as torchvision/resnet50.IMAGENET1K_V1
    url: str
    class_count: int
    preprocessing: Preprocessing


def identify_version(
    versions: Sequence[WeightsVersion], named_version: WeightsVersion | None, path: Path
) -> WeightsVersion | None:
    """Return the version that the user named, or else the one whose official file is `path`."""
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    matches = [
        version
        for version in versions
        if (match := HASH_PREFIX_PATTERN.search(version.url)) and digest.startswith(match[1])
    ]
    if named_version and matches and named_version.name not in (match.name for match in matches):
        raise InputError(
            f"{path} is the official file of {matches[0].name}, not of {named_version.name}"
        )
    return named_version or next(iter(matches), None)


def build_with_weights(
    build: Callable[[int], nn.Module], class_count: int, weights: WeightsFile
) -> tuple[nn.Module, int]:
    """Return a network with `weights` loaded, and its class count.

    Args:
        build: Builds the untrained network for a class count.
        class_count: The expected count. The file's classification head overrides it.
    """
    model = build(class_count)
    weights = weights.select_network(model)
    # By key, since safetensors does not keep the order of the layers.
    state_dict = model.state_dict()
    head_keys = [key for key, tensor in state_dict.items() if tensor.shape[:1] == (class_count,)]
    tensors = {strip_wrapper_prefixes(key): tensor for key, tensor in weights.tensors.items()}
    head = tensors.get(head_keys[-1]) if head_keys else None
    if head is not None and head.ndim and len(head) != class_count:
        class_count = len(head)
        model = build(class_count)
    load_state_dict_strict(model, weights.tensors, weights.path)
    return model, class_count


def select_preprocessing(
    versions: Sequence[WeightsVersion],
    known_version: WeightsVersion | None,
    class_count: int,
    weights: WeightsFile,
) -> Preprocessing | None:
    """Return the preprocessing on which all versions that `weights` could be agree.

    If they differ only in resize and crop, `transform` raises when it is called, so that images
    which already have their final shape need no version. Returns None for a class count that the
    library has no weights for.
    """
    versions = [known_version] if known_version else versions
    candidates = [version for version in versions if version.class_count == class_count]
    if not candidates:
        if weights.normalization is None:
            _raise_unknown_normalization(versions[0], class_count, weights.path)
        return None
    preprocessings = [version.preprocessing for version in candidates]
    preprocessing = preprocessings[0]
    describe_ambiguity = partial(_describe_ambiguity, candidates, weights.path)
    if weights.is_madrylab and not known_version and class_count == madrylab.IMAGENET_CLASS_COUNT:
        preprocessing = madrylab.create_imagenet_preprocessing()
    elif len({repr(candidate.transform) for candidate in preprocessings}) > 1:
        message = describe_ambiguity("resize and crop", "--size and --crop")
        preprocessing = replace(preprocessing, transform=partial(_raise_unknown_transform, message))
    if weights.normalization:
        mean, std = weights.normalization
        return replace(preprocessing, mean=mean, std=std)
    if len({(candidate.mean, candidate.std) for candidate in preprocessings}) > 1:
        raise InputError(describe_ambiguity("normalization", "mean and std"))
    return preprocessing


def _describe_ambiguity(
    candidates: Sequence[WeightsVersion], path: Path, difference: str, options: str
) -> str:
    names = ", ".join(version.name for version in candidates[:MAX_LISTED_VERSIONS])
    if len(candidates) > MAX_LISTED_VERSIONS:
        names += ", …"
    return (
        f"{path} is not recognized as an official file, and the library's weights differ in their "
        f"{difference}; specify {options}, or name the version with the correct preprocessing as "
        f"the model: {names}"
    )


def _raise_unknown_transform(message: str, _: Image) -> NoReturn:
    raise InputError(message)


def _raise_unknown_normalization(version: WeightsVersion, class_count: int, path: Path) -> NoReturn:
    mean, std = (
        ",".join(map(str, values or ()))
        for values in (version.preprocessing.mean, version.preprocessing.std)
    )
    raise InputError(
        f"{path} has {class_count} classes, unlike the library's weights, so its normalization is "
        f"unknown; specify mean and std: --mean {mean} --std {std} if it was trained with those of "
        f"{version.name}, or --mean 0 --std 1 for none"
    )
