"""The files that `unmask audit` writes, apart from the result's JSON."""

import shlex
import sys
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import typer

from unmask.data.image_dataset import ImageStream
from unmask.data.tensors import to_tensors
from unmask.evaluation.evidence.export import export_result
from unmask.evaluation.image_chunks import ImageChunks
from unmask.evaluation.report_sampling import collect_report_samples
from unmask.evaluation.result import Result
from unmask.evaluation.robustness_curve import RobustnessCurve
from unmask.evaluation.runner import AttackRunner
from unmask.jobs.hashing.digests import compute_file_digest

REPORT_IMAGE_COUNT = 200  # for the robustness curve and the sample images


def write_examples(
    path: str, runner: AttackRunner, stream: ImageStream, result: Result, attacked_only: bool
) -> None:
    rounding_inputs = runner, ImageChunks.from_stream(stream)
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        written_path = export_result(path, result, attacked_only, stream.classes, rounding_inputs)
    for warning in caught:
        typer.echo(f"Warning: {warning.message}", err=True)
    if written_path.is_dir():
        typer.echo(f"Wrote the PNG files to {written_path}/", err=True)


def write_distances(
    path: Path, result: Result, distances: Sequence[float], data_indices: Sequence[int]
) -> None:
    rows = zip(data_indices, result.labels.tolist(), distances, strict=True)
    lines = [f"{index},{label},{result.norm},{distance:.9g}\n" for index, label, distance in rows]
    path.write_text("index,label,norm,distance\n" + "".join(lines))


def write_curves(
    paths: Iterable[Path], model_name: str, result: Result, distances: Sequence[float]
) -> None:
    from unmask.reporting.curves import save_curves  # Matplotlib is slow to import

    curve = RobustnessCurve.from_distances([result], [distances])
    for path in paths:
        save_curves({model_name: curve}, path)


def write_report(
    path: Path,
    runner: AttackRunner,
    stream: ImageStream,
    result: Result,
    distances: Sequence[float],
    input_paths: Iterable[Path],
) -> None:
    from unmask.reporting.html_report import build_audit_report  # Matplotlib is slow to import

    provenance = result.provenance
    assert provenance is not None
    images, labels = to_tensors(stream.take_first(REPORT_IMAGE_COUNT).load())
    classifier = replace(runner, targets=None, mask=None, quantize=False)
    samples = collect_report_samples(classifier, images, labels, result.adversarial[: len(images)])
    digests = {str(path): compute_file_digest(path) for path in input_paths if path.is_file()}
    digests["evaluated images and labels"] = provenance.data_digest
    if provenance.model_digest:
        digests["model parameters"] = provenance.model_digest
    report = build_audit_report(
        provenance.model_name,
        result,
        samples,
        stream.classes,
        shlex.join(["unmask", *sys.argv[1:]]),
        provenance.versions,
        min_distances=distances,
        input_digests=digests,
    )
    path.write_text(report.render(), "utf-8")
