"""Select a result's examples, round them to 8 bits if PNG files need it, and write them."""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from unmask.attacks.state import AttackState
from unmask.data.checksums import compute_image_checksums
from unmask.data.loaders import is_data_source
from unmask.data.mapped_tensors import iter_rows
from unmask.errors import InputError
from unmask.evaluation.attack_spec import AttackMetadata, AttackSpec
from unmask.evaluation.evidence.files import write_npz_evidence, write_png_evidence
from unmask.evaluation.evidence.header import EvidenceHeader, list_attacked_indices
from unmask.evaluation.evidence.paths import get_png_directory, validate_png_directory
from unmask.evaluation.evidence.provenance import ProvenanceRecorder
from unmask.evaluation.image_chunks import ImageChunks, evaluate_to_result, read_labeled_images
from unmask.evaluation.metrics import CLEAN_ERROR, find_data_mismatch
from unmask.evaluation.result import Result
from unmask.evaluation.runner import AttackRunner
from unmask.evaluation.threat_inputs import validate_mask
from unmask.models.isolation import Model

WRITE_CHUNK_VALUES = 2**22
PNG_CHANNEL_COUNTS = (1, 3)


def save_evidence(
    path: Path,
    runner: AttackRunner,
    images: Tensor,
    result: Result,
    *,
    model_name: str,
    data_name: str,
    data_indices: Sequence[int] | None = None,
    class_names: Sequence[str] = (),
    distances: Sequence[float] | None = None,
    max_example_count: int | None = None,
) -> int:
    """Write the attacked images of a result that `runner` produced, as an `.npz` file.

    The digests cost one forward pass on the clean `images`.

    Returns:
        The number of examples beyond `max_example_count`, which are omitted.
    """
    recorder, chunks = ProvenanceRecorder(), ImageChunks.from_tensors(images, result.labels)
    runner.evaluate_chunks(recorder.wrap_spec(AttackSpec(CLEAN_ERROR)), chunks.read, chunks.labels)
    result = replace(
        result,
        provenance=recorder.get_provenance(model_name, data_name, data_indices),
        mask=validate_mask(runner.mask, len(images), images.shape[1:]),
        distances=None if distances is None else list(distances),
    )
    indices = list_attacked_indices(result)[:max_example_count]
    header = _create_header(result, indices)
    write_npz_evidence(path, header, images.shape[1:], _iter_examples(result, indices), class_names)
    return header.omitted_count


def export_result(
    path: str | Path,
    result: Result,
    attacked_only: bool = False,
    class_names: Sequence[str] = (),
    rounding_inputs: tuple[AttackRunner, ImageChunks] | None = None,
) -> Path:
    """Implement `Result.save_adversarial`.

    Args:
        rounding_inputs: The model and the clean images, to verify examples after rounding.
    """
    indices, image_shape = list_attacked_indices(result), result.adversarial.shape[1:]
    if (directory := get_png_directory(path)) is None:
        path = Path(path).expanduser()
        indices = indices if attacked_only else list(range(len(result)))
        header = _create_header(result, indices)
        write_npz_evidence(path, header, image_shape, _iter_examples(result, indices), class_names)
        return path

    validate_png_directory(directory)
    validate_png_channels(image_shape[0])
    source = result
    if not result.quantize:
        if rounding_inputs is None or result.distances is not None:
            alternative = ", or pass model and images to keep those examples that survive rounding"
            raise InputError(
                "a PNG file has 8 bits per channel, and rounding these examples may undo them or "
                "move them out of the ε-ball. Evaluate with quantize=True, save them as .npz"
                + (alternative if result.distances is None else "")
            )
        source = _verify_rounded_examples(result, *rounding_inputs)
        indices = sorted(set(indices) & set(list_attacked_indices(source)))
    header = _create_header(result, indices)
    write_png_evidence(directory, header, _iter_examples(source, indices))
    if header.omitted_count:
        warnings.warn(
            f"{header.omitted_count} of {header.omitted_count + len(indices)} examples are not "
            "adversarial after rounding to 8 bits, and were omitted; evaluate with quantize to "
            "search among 8-bit images",
            stacklevel=3,
        )
    return directory


def read_rounding_inputs(
    result: Result, model: Model, images: Any
) -> tuple[AttackRunner, ImageChunks]:
    labels = None if is_data_source(images) else result.labels
    runner = AttackRunner(model=model, eps=0).with_threat_model(result, result.mask)
    return runner, ImageChunks.from_tensors(*read_labeled_images(images, labels, result.seed))


def validate_png_channels(channel_count: int) -> None:
    if channel_count not in PNG_CHANNEL_COUNTS:
        raise InputError(f"PNG files need 1 or 3 channels, not {channel_count}; save as .npz")


def _create_header(result: Result, indices: list[int]) -> EvidenceHeader:
    if result.provenance is None:
        raise InputError("this result names no model and data; obtain it from unmask.audit")
    return EvidenceHeader(
        metrics=result,
        provenance=result.provenance,
        indices=indices,
        omitted_count=len(set(list_attacked_indices(result)) - set(indices)),
        mask=result.mask,
        distances=result.distances,
    )


def _iter_examples(result: Result, indices: Sequence[int]) -> Iterator[Tensor]:
    chunk_size = math.ceil(WRITE_CHUNK_VALUES / result.adversarial.shape[1:].numel())
    return iter_rows(result.adversarial, indices, chunk_size)


def _verify_rounded_examples(result: Result, runner: AttackRunner, chunks: ImageChunks) -> Result:
    """Round each example to an 8-bit image inside the ε-ball, and verify it like any candidate."""
    checksums = [value for images in chunks.read() for value in compute_image_checksums(images)]
    data_metrics = replace(result, broken_by=[""] * len(checksums), image_checksums=checksums)
    if reason := find_data_mismatch(result, data_metrics):
        raise InputError(f"images are not those of the result: {reason}")

    def submit_rounded_examples(state: AttackState, chunk: slice, _: object) -> AttackMetadata:
        (examples,) = iter_rows(result.adversarial, range(len(result))[chunk], len(result))
        rounded = state.threat.project(state.images, examples.to(state.images))
        indices = state.survivors()
        state.evaluate_candidates(indices, rounded[indices])
        return AttackMetadata()

    recorder = ProvenanceRecorder()
    spec = recorder.wrap_spec(AttackSpec("rounding", submit_rounded_examples))
    with torch.inference_mode(False):
        rounded_result = evaluate_to_result(replace(runner, quantize=True), spec, chunks)
    model_digest = recorder.get_provenance("", "").model_digest
    if result.provenance and model_digest != result.provenance.model_digest:
        raise InputError("model is not that of the result: its parameters differ")
    return rounded_result
