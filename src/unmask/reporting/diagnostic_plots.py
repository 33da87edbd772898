"""Save a diagnostic's findings as a CSV table and a figure."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from unmask.diagnostics.result import (
    BLACK_BOX,
    MASKING_CURVES,
    OUTLIER_RANKING,
    OUTLIERS,
    TWO_MOONS,
    Findings,
    TableRow,
)
from unmask.reporting.charts import ChartSpec, draw_charts, group_rows
from unmask.reporting.diagnostic_images import save_diagnostic_image
from unmask.reporting.formatting import sanitize_file_name
from unmask.reporting.table_export import write_csv


@dataclass(frozen=True)
class FigureLayout:
    title: str
    charts: Sequence[ChartSpec]
    uses_all_images: bool = True  # if false, each row has its count in the `images` column

    @property
    def key_columns(self) -> set[str]:
        """The columns that identify a row. All other columns hold measurements."""
        return {
            column
            for chart in self.charts
            for column in (chart.x_column, chart.series_column, *chart.facet_columns)
        }


def _create_step_chart(
    series_column: str, *facet_columns: str, value_column: str = "accuracy"
) -> ChartSpec:
    return ChartSpec("step", (value_column,), ("model", *facet_columns), series_column)


def _create_attack_chart(*value_columns: str, is_log_scale: bool = False) -> ChartSpec:
    return ChartSpec("attack", value_columns, ("model",), is_log_scale=is_log_scale)


_OUTCOME_CHART = ChartSpec("input", ("accuracy", "rejection", "error"), ("model",), is_stacked=True)
_ACCURACY_COLUMNS = ("clean_accuracy", "pgd_accuracy", "robust_accuracy")
FIGURE_LAYOUTS = {
    MASKING_CURVES: FigureLayout(
        "Mask-AT: accuracy under PGD and robust accuracy",
        [
            ChartSpec("eta", _ACCURACY_COLUMNS, ("model", "delta", "training_steps")),
            ChartSpec("delta", _ACCURACY_COLUMNS, ("model", "eta", "training_steps")),
        ],
    ),
    "gradients": FigureLayout(
        "Gradient magnitude and feature distortion",
        [
            _create_step_chart("attack", value_column=column)
            for column in ("gradient_magnitude", "feature_distortion", "accuracy")
        ],
    ),
    "attention": FigureLayout("Attention dispersion", [_create_attack_chart("dispersion")]),
    "loss-ablation": FigureLayout(
        "G-PGA: ablation of the loss terms", [_create_step_chart("terms", "surrogate")]
    ),
    "distance-ablation": FigureLayout(
        "G-PGA: ablation of the distance", [_create_step_chart("distance", "surrogate")]
    ),
    "surrogate-choice": FigureLayout(
        "Attacks with each surrogate", [_create_step_chart("attack", "surrogate")]
    ),
    "noise": FigureLayout(
        "Standard and guided attacks under input noise",
        [_create_attack_chart("clean_accuracy", "accuracy")],
    ),
    "sanity": FigureLayout(
        "Masking checks: PGD should be stronger than its control",
        [ChartSpec("sign", ("pgd_accuracy", "control_accuracy"), ("model",))],
    ),
    "binarization": FigureLayout(
        "Binarization test: a strong attack finds every planted example",
        [_create_attack_chart("success_rate")],
        uses_all_images=False,
    ),
    "timing": FigureLayout(
        "Time per attack",
        [_create_attack_chart("seconds", is_log_scale=True), _create_attack_chart("accuracy")],
    ),
    OUTLIERS: FigureLayout("Clean images, OOD samples and the audit", [_OUTCOME_CHART]),
    BLACK_BOX: FigureLayout(
        "Transfer attacks from a naive network, and the audit", [_OUTCOME_CHART]
    ),
    "white-box": FigureLayout("Attacks that ignore the dustbin, and the audit", [_OUTCOME_CHART]),
    "church-windows": FigureLayout("Church windows and the audit", [_OUTCOME_CHART]),
    "feature-space": FigureLayout(
        "Overlap with the clean features", [ChartSpec("input", ("overlap",), ("model",))]
    ),
    OUTLIER_RANKING: FigureLayout(
        "Evenness of the predicted classes for each outlier set",
        [ChartSpec("set", ("evenness",), ("model",))],
    ),
    TWO_MOONS: FigureLayout(
        "Two moons, by location of the dustbin samples",
        [ChartSpec("dustbin", ("empty_space_rejected",), ("model",))],
    ),
}


def save_findings(
    findings: Findings | Mapping[str, Sequence[Findings]], folder: str | Path
) -> list[Path]:
    """Save a diagnostic's table as `NAME.csv` and its chart as `NAME.png`.

    `NAME` is the diagnostic's name. Heat maps, decision regions and scatter plots are saved as one
    more PNG file per model. Beside each PNG file is the same figure as PDF. Existing files with
    these names are overwritten.

    Args:
        findings: The result of `unmask.diagnose` or `unmask.masking_curves`. To compare models,
            pass a mapping from each model's name to a sequence of results of the same diagnostic,
            such as one per seed. A sequence of several gives the mean and the standard deviation
            of each measurement, and the additional image of its first element.
        folder: The output directory. It is created if it does not exist.

    Returns:
        The paths of the table, the chart and any additional images, in that order, without the
        PDF files.

    Raises:
        ImportError: If Matplotlib is not installed.
        OSError: If a file cannot be written.
    """
    findings_by_model = {"": [findings]} if isinstance(findings, Findings) else findings
    first_findings = next(iter(findings_by_model.values()))[0]
    diagnostic = first_findings.name
    layout = FIGURE_LAYOUTS[diagnostic]
    seed_rows: list[TableRow] = []
    for model, model_findings in findings_by_model.items():
        model_rows = [{"model": model} | row for item in model_findings for row in item.rows]
        # The audit's row stays last, even if only a later seed has some other row.
        seed_rows += sorted(model_rows, key=lambda row: row.get("input") == "audit")
    rows = _average_over_seeds(seed_rows, layout.key_columns)

    directory = Path(folder)
    directory.mkdir(parents=True, exist_ok=True)
    table_path, chart_path = directory / f"{diagnostic}.csv", directory / f"{diagnostic}.png"
    write_csv(table_path, rows)
    counts = [first_findings.images] if layout.uses_all_images else [row["images"] for row in rows]
    count_text = " to ".join(f"{count:,}" for count in sorted({min(counts), max(counts)}))
    draw_charts(chart_path, f"{layout.title} ({count_text} images)", layout.charts, rows)
    paths = [table_path, chart_path]
    for model, model_findings in findings_by_model.items():
        get_path = partial(get_image_path, directory, diagnostic, model)
        paths += save_diagnostic_image(model_findings[0], get_path)
    return paths


def get_image_path(directory: Path, diagnostic: str, model: str, kind: str) -> Path:
    stem = sanitize_file_name(f"{diagnostic} {kind} {model}")
    return directory / f"{stem}.png"


def _average_over_seeds(rows: Iterable[TableRow], key_columns: set[str]) -> list[TableRow]:
    """Merge the rows that agree in `key_columns`, and add a `_std` column for each measurement."""
    mean_rows = []
    for seed_rows in group_rows(rows, sorted(key_columns)).values():
        first_row = seed_rows[0]
        mean_row = {column: value for column, value in first_row.items() if column in key_columns}
        for column in first_row:
            if column in key_columns:
                continue
            values = [row[column] for row in seed_rows]
            mean = statistics.fmean(values)
            mean_row[column] = round(mean) if column == "images" else float(f"{mean:.6g}")
            if len(seed_rows) > 1:
                mean_row[f"{column}_std"] = float(f"{statistics.stdev(values):.6g}")
        mean_rows.append(mean_row)
    return mean_rows
