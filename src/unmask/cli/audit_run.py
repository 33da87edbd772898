"""The searches of `unmask audit`: the audit, and then minimum distances if an output needs them."""

from dataclasses import replace
from pathlib import Path

from torch import Tensor

from unmask.data.image_dataset import ImageStream
from unmask.data.mapped_tensors import release_pages
from unmask.evaluation.attack_spec import AttackSpec
from unmask.evaluation.audit.phases import make_audit_spec
from unmask.evaluation.evidence.provenance import ProvenanceRecorder
from unmask.evaluation.image_chunks import ImageChunks, evaluate_to_result
from unmask.evaluation.metrics import RobustnessMetrics
from unmask.evaluation.min_distance.search import (
    create_search_runner,
    make_distance_spec,
    measure_curve,
)
from unmask.evaluation.progress import show_progress
from unmask.evaluation.result import Result
from unmask.evaluation.robustness_curve import merge_min_distances
from unmask.evaluation.runner import AttackRunner, compute_chunk_size


def run_audit(
    runner: AttackRunner,
    chunks: ImageChunks,
    recorder: ProvenanceRecorder,
    thorough: bool,
    progress: bool | None,
    example_directory: Path | None,
) -> RobustnessMetrics:
    """Return a `Result` if `example_directory` is set, which then holds its temporary file."""
    if compute_chunk_size(len(chunks.labels), chunks.values_per_image) < len(chunks.labels):
        for _ in chunks.read():  # report a corrupt file now, not hours into the audit
            pass
    spec: AttackSpec = recorder.wrap_spec(make_audit_spec(thorough))
    with show_progress(spec.name, progress) as on_progress:
        runner = replace(runner, on_progress=on_progress)
        if example_directory is None:
            return runner.evaluate_chunks(spec, chunks.read, chunks.labels)
        return evaluate_to_result(runner, spec, chunks, example_directory)


def add_min_distances(
    runner: AttackRunner,
    stream: ImageStream,
    result: Result,
    count: int,
    progress: bool | None,
    example_directory: Path,
) -> tuple[Result, list[float]]:
    """Search the first `count` images, and add each example within ε to `result`."""
    chunks = ImageChunks.from_stream(stream.take_first(count))
    runner = _select_first_images(runner, result, count)
    spec = make_distance_spec(result.adversarial)
    with show_progress(spec.name, progress) as on_progress:
        runner = replace(create_search_runner(runner, chunks), on_progress=on_progress)
        search = evaluate_to_result(runner, spec, chunks, example_directory, [result.adversarial])
    distances: list[float] = measure_curve(search, chunks).distances.tolist()
    if search.batch_context != result.batch_context:  # its examples need another batch
        return result, distances
    merged = merge_min_distances(result, distances)
    for index in range(count):
        if merged.broken_by[index] != result.broken_by[index]:
            merged.adversarial[index] = search.adversarial[index]
    release_pages(merged.adversarial)
    return merged, distances


def _select_first_images(runner: AttackRunner, result: Result, count: int) -> AttackRunner:
    mask: Tensor | None = None if result.mask is None else result.mask[:count]
    return runner.with_threat_model(
        replace(result, targets=result.targets and result.targets[:count]), mask
    )
