"""What `audit`, `attack` and `find_min_distances` share: reading their data, and running on it."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from unmask.data.loaders import is_data_source
from unmask.epsilon import parse_epsilon, parse_norm
from unmask.errors import InputError
from unmask.evaluation.attack_spec import AttackSpec
from unmask.evaluation.evidence.provenance import ProvenanceRecorder
from unmask.evaluation.image_chunks import ImageChunks, evaluate_to_result, read_labeled_images
from unmask.evaluation.input_validation import validate_batch_sizes
from unmask.evaluation.progress import show_progress
from unmask.evaluation.result import Result
from unmask.evaluation.runner import AttackRunner


@dataclass(frozen=True)
class UserData:
    """Validated images and labels, and the name of their source's type."""

    chunks: ImageChunks
    name: str
    starts: list[Tensor]  # empty, or the caller's `starts`


def resolve_epsilon(images: Any, labels: Any, eps: float | str | None) -> tuple[Any, float | str]:
    """Return `labels` and `eps`. After a data source, the next positional argument is `eps`."""
    if eps is None and is_data_source(images) and isinstance(labels, int | float | str):
        return None, labels
    if eps is None:
        raise InputError("eps is missing; pass the perturbation budget, such as eps=8 / 255")
    return labels, eps


def read_user_data(
    runner: AttackRunner, spec: AttackSpec, images: Any, labels: Any, starts: Tensor | None = None
) -> UserData:
    """Read the data after checking the other arguments, since an iterator can be read only once."""
    parse_epsilon(runner.eps, parse_norm(runner.norm))
    validate_batch_sizes(runner.batch_size, runner.min_batch_size)
    runner.validate_support(spec)
    name, is_streamed = type(getattr(images, "dataset", images)).__name__, labels is None
    images, labels = read_labeled_images(images, labels, runner.seed)
    if starts is not None and tuple(starts.shape) != images.shape:
        raise InputError(
            f"starts has shape {tuple(starts.shape)}; pass one point per image, "
            "in the shape of images"
        )
    chunks = ImageChunks.from_tensors(images, labels)
    return UserData(
        chunks if is_streamed else replace(chunks, device=images.device),
        name,
        [starts] if isinstance(starts, Tensor) else [],
    )


def evaluate_user_data(
    runner: AttackRunner, spec: AttackSpec, data: UserData, progress: bool | None
) -> Result:
    """Run `spec`, emit the result's warnings, and add what `save_adversarial` needs."""
    recorder = ProvenanceRecorder()
    with torch.inference_mode(False), show_progress(spec.name, progress) as on_progress:
        runner = replace(runner, on_progress=on_progress)
        result = evaluate_to_result(
            runner, recorder.wrap_spec(spec), data.chunks, None, data.starts
        )
    for warning in result.warnings:
        warnings.warn(warning, stacklevel=3)
    model_name = getattr(runner.model, "__qualname__", type(runner.model).__name__)
    return replace(result, provenance=recorder.get_provenance(str(model_name), data.name))
