"""Render the report as one self-contained HTML page, with embedded images and no scripts."""

import base64
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from io import BytesIO
from pathlib import Path, PurePath
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from unmask.data.image_dataset import Pixels
from unmask.evaluation.intervals import compute_accuracy_interval
from unmask.evaluation.metrics import RobustnessMetrics
from unmask.evaluation.report_samples import ReportSamples
from unmask.evaluation.verdict_rule import VERDICT_DESCRIPTIONS, Verdict
from unmask.reporting.detail_tables import (
    build_class_tables,
    build_comparison_table,
    build_seed_tables,
    select_best_model_pairs,
)
from unmask.reporting.formatting import replace_greek_names
from unmask.reporting.image_grid import create_thumbnail
from unmask.reporting.paper_exports import PaperExports
from unmask.reporting.published_results import PublishedMetric
from unmask.reporting.summary import (
    ModelEvaluation,
    Summary,
    SummaryRow,
    get_threat_metric_name,
    group_by_model,
)
from unmask.reporting.sweep_summary import SweepSummary
from unmask.reporting.table_export import format_csv
from unmask.reporting.tables import (
    REJECT_OPTION_HEADING,
    build_csv_rows,
    build_summary_tables,
    format_percentage,
    format_summary_latex,
    format_title,
    list_column_notes,
)

MAX_MODELS_WITH_SAMPLES = 20
MEDIA_TYPES = {".png": "image/png", ".pdf": "application/pdf"}
VERDICT_CSS_CLASSES = {
    Verdict.ROBUST: "success",
    Verdict.OVERESTIMATED: "warning",
    Verdict.GRADIENT_MASKING: "error",
}


@dataclass(frozen=True)
class HtmlReport:
    """The data of a report. Each field is also a variable of the `report.html` template."""

    heading: str
    summary: Summary
    evaluations: Sequence[ModelEvaluation]
    samples_by_model: Mapping[str, ReportSamples]
    class_names: Sequence[str]
    command: str  # reproduces the results
    versions: Mapping[str, str]
    parameters: str = ""  # the text of params.yaml
    diagnostic_images: Sequence[tuple[str, Path]] = ()  # caption and path
    published_metrics: Sequence[PublishedMetric] = ()
    sweep: SweepSummary | None = None
    heat_maps_path: Path | None = None
    # Class names by output index, for each model whose outputs are not ordered as `class_names`.
    output_names: Mapping[str, Mapping[int, str]] = field(default_factory=dict)
    input_digests: Mapping[str, str] = field(default_factory=dict)  # of the user's files and data

    @cached_property
    def exports(self) -> PaperExports:
        evaluations, class_names = (
            group_by_model(self.evaluations),
            dict(enumerate(self.class_names)),
        )
        output_names = {name: self.output_names.get(name, class_names) for name in evaluations}
        return PaperExports(self.summary, evaluations, output_names)

    def render(self) -> str:
        environment = Environment(
            loader=PackageLoader("unmask.reporting", "."),
            autoescape=True,
            undefined=StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        environment.filters |= {"data_uri": _encode_data_uri}
        summary, exports = self.summary, self.exports
        overviews = {
            may_reject: [self._build_overview(row) for row in rows]
            for may_reject, rows in summary.group_by_reject_option().items()
        }
        rows_with_samples = [row for row in summary.rows if row.name in self.samples_by_model]
        rows_with_samples = rows_with_samples[:MAX_MODELS_WITH_SAMPLES]
        best_pairs = select_best_model_pairs(exports.model_pairs)
        other_pairs = [pair for pair in exports.model_pairs if pair not in best_pairs]
        files: dict[str, bytes | str] = {
            **exports.files,
            "table.csv": format_csv(build_csv_rows(summary)),
            "table.tex": format_summary_latex(summary),
        }
        if self.sweep:
            files["trials.csv"] = format_csv(self.sweep.build_csv_rows())
            files["trials.tex"] = self.sweep.format_latex()
        return environment.get_template("report.html").render(
            vars(self),
            exports=exports,
            subtitle=format_title(summary),
            reject_option_heading=REJECT_OPTION_HEADING,
            overviews=overviews,
            files=files,
            column_notes=list_column_notes(summary),
            attack_tables=build_summary_tables(summary),
            best_comparisons=build_comparison_table(summary, best_pairs, replace_greek_names),
            other_comparisons=build_comparison_table(summary, other_pairs, replace_greek_names),
            seed_tables=build_seed_tables(summary, exports.evaluations, replace_greek_names),
            class_tables=build_class_tables(summary, exports.class_results, replace_greek_names),
            image_pairs={row.label: self._build_image_pairs(row) for row in rows_with_samples},
        )

    def _build_overview(self, row: SummaryRow) -> dict[str, Any]:
        """Return the template values for one model in the first table.

        With several seeds, the evidence is that of the seed with the worst verdict.
        """
        evaluations = self.exports.evaluations[row.name]
        worst_cases = [evaluation.worst_case for evaluation in evaluations]
        worst_seed = next(
            evaluation for evaluation in evaluations if evaluation.verdict == row.verdict
        )
        tally = worst_seed.worst_case.tally
        has_special_protocol = tally.is_random or tally.is_batch_dependent or tally.is_stateful
        accuracies = [metrics.robust_accuracy for metrics in worst_cases]
        pgd_accuracy = statistics.fmean(metrics.pgd_accuracy or 0 for metrics in worst_cases)
        return {
            "row": row,
            "clean_accuracy": format_percentage(row, "clean_accuracy"),
            "robust_accuracy": format_percentage(row, "robust_accuracy"),
            "pgd_percentage": 100 * pgd_accuracy,
            "is_pgd_estimated": worst_seed.pgd_name is None,
            "interval": 100 * compute_accuracy_interval(accuracies, self.summary.image_count),
            "threat_accuracies": [
                format_percentage(row, get_threat_metric_name(name))
                for name in self.summary.threat_headers
            ],
            "verdict_description": VERDICT_DESCRIPTIONS[worst_seed.verdict],
            "verdict_class": VERDICT_CSS_CLASSES.get(worst_seed.verdict, "neutral"),
            "evidence": worst_seed.worst_case.masking_evidence,
            "protocol": worst_seed.worst_case.protocol if has_special_protocol else None,
            "clean_rejection": format_percentage(row, "clean_rejection"),
            "worst_case_error": format_percentage(row, "worst_case_error"),
            "outlier_rejection": {
                name: format_percentage(row, f"rejected_{name}") for name in row.outlier_sets
            },
        }

    def _build_image_pairs(self, row: SummaryRow) -> list[dict[str, Any]]:
        samples = self.samples_by_model[row.name]
        reject_class = self.exports.evaluations[row.name][0].audit.reject_class
        names = dict(self.exports.output_names[row.name]) | {reject_class: "rejected"}
        return [
            {
                "clean_png": _encode_thumbnail(clean_image),
                "adversarial_png": _encode_thumbnail(adversarial_image),
                "label": names.get(label, str(label)),
                "prediction": names.get(prediction, str(prediction)),
            }
            for label, prediction, clean_image, adversarial_image in zip(
                samples.labels, samples.answers, samples.clean, samples.attacked, strict=True
            )
        ]


def build_audit_report(
    name: str,
    metrics: RobustnessMetrics,
    samples: ReportSamples,
    class_names: Sequence[str],
    command: str,
    versions: Mapping[str, str],
    min_distances: Sequence[float] = (),
    input_digests: Mapping[str, str] | None = None,
) -> HtmlReport:
    """Return the report of `unmask audit` on the model called `name`."""
    evaluations = [ModelEvaluation(name, metrics, {}, {}, min_distances=min_distances)]
    return HtmlReport(
        heading=f"Audit of {name}",  # `cli.output_paths` recognizes a report by this title
        summary=Summary.from_evaluations(evaluations, {}),
        evaluations=evaluations,
        samples_by_model={name: samples},
        class_names=class_names,
        command=command,
        versions=versions,
        input_digests=input_digests or {},
    )


def _encode_thumbnail(pixels: Pixels) -> bytes:
    buffer = BytesIO()
    create_thumbnail(pixels).save(buffer, "png")
    return buffer.getvalue()


def _encode_data_uri(content: bytes | str | Path, file_name: str = "image.png") -> str:
    if isinstance(content, Path):
        content = content.read_bytes()
    encoded = base64.b64encode(content.encode() if isinstance(content, str) else content)
    media_type = MEDIA_TYPES.get(PurePath(file_name).suffix, "text/plain;charset=utf-8")
    return f"data:{media_type};base64,{encoded.decode()}"
