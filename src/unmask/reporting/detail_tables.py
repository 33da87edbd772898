"""The tables per seed, per class and per pair of models."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from unmask.evaluation.comparison import Comparison, compare_robust_masks
from unmask.evaluation.intervals import ALPHA, adjust_p_values
from unmask.reporting.latex import LatexTable, find_highest_cells
from unmask.reporting.summary import (
    REJECT_ROBUST_ACCURACY,
    ROBUST_ACCURACY,
    ModelEvaluation,
    Summary,
    rename_reject_metrics,
)
from unmask.reporting.table_export import TableCells
from unmask.reporting.tables import (
    REJECT_OPTION_HEADING,
    NameFormatter,
    format_threat_model,
    get_metric_headers,
)

MAX_COMPARED_MODELS = 20  # of each group; the number of pairs grows quadratically
MAX_CLASS_TABLE_MODELS = 12  # of each group, as columns; the CSV has all


class ClassResult(NamedTuple):
    image_count: int
    clean_accuracy: float
    robust_accuracy: float


type EvaluationsByModel = Mapping[str, Sequence[ModelEvaluation]]
type ClassResultsByModel = Mapping[str, Mapping[str, ClassResult]]  # then by class name


@dataclass(frozen=True)
class ModelPair:
    name_a: str  # the model with the higher robust accuracy
    name_b: str
    may_reject: bool
    comparison: Comparison
    adjusted_p_value: float


def compare_models(summary: Summary, evaluations: EvaluationsByModel) -> list[ModelPair]:
    """Compare the models of each group pairwise, in order of decreasing robust accuracy.

    The family for Holm's correction is all pairs, since the ranking is read from the same data.
    """
    pairs, test_count = [], 0
    for may_reject, rows in summary.group_by_reject_option().items():
        test_count += math.comb(len(rows), 2)
        ranked_rows = sorted(rows, key=lambda row: -row.means[ROBUST_ACCURACY])
        masks = {
            row.name: np.array([seed.worst_case.is_robust for seed in evaluations[row.name]])
            for row in ranked_rows[:MAX_COMPARED_MODELS]
        }
        pairs += [
            (name_a, name_b, may_reject, compare_robust_masks(masks[name_a], masks[name_b]))
            for name_a, name_b in itertools.combinations(masks, 2)
        ]
    p_values = adjust_p_values([comparison.p_value for *_, comparison in pairs], test_count)
    return [ModelPair(*pair, p_value) for pair, p_value in zip(pairs, p_values, strict=True)]


def select_best_model_pairs(pairs: Sequence[ModelPair]) -> list[ModelPair]:
    """Return the pairs whose model A is the most robust of its group."""
    best_names = {pair.may_reject: pair.name_a for pair in reversed(pairs)}
    return [pair for pair in pairs if pair.name_a in best_names.values()]


def build_comparison_rows(pairs: Sequence[ModelPair]) -> list[dict[str, Any]]:
    return [
        {
            "defence_a": pair.name_a,
            "defence_b": pair.name_b,
            "difference": round(pair.comparison.difference, 6),
            "lower": round(pair.comparison.interval[0], 6),
            "upper": round(pair.comparison.interval[1], 6),
            "p_value": float(f"{pair.comparison.p_value:.4g}"),
            "adjusted_p_value": float(f"{pair.adjusted_p_value:.4g}"),
        }
        for pair in pairs
    ]


def build_comparison_table(
    summary: Summary, pairs: Sequence[ModelPair], format_name: NameFormatter
) -> LatexTable:
    cells = [["A", "B", "A − B", "95% interval", "Adjusted p", "Conclusion"]]
    for pair in pairs:
        comparison, p_value = pair.comparison, pair.adjusted_p_value
        lower, upper = map(_format_points, comparison.interval)
        cells.append(
            [
                format_name(pair.name_a),
                format_name(pair.name_b),
                _format_points(comparison.difference),
                f"{lower} to {upper}",
                "< 0.001" if p_value < 0.001 else f"{p_value:.3f}",
                "A is more robust" if p_value < ALPHA else "no significant difference",
            ]
        )
    if summary.seed_count > 1:
        scope = f"Intervals and p-values include the variance over {summary.seed_count} seeds."
    else:
        scope = (
            "With one seed, McNemar's exact test compares these trained models, "
            "not their training methods."
        )
    caption = (
        f"Differences in robust accuracy in percentage points {_describe_sample(summary)}, "
        f"paired by image. {scope} The p-values have Holm's correction over all pairs of models; "
        "the intervals have none."
    )
    return LatexTable(cells, caption, "tab:comparisons", left_aligned_columns=(0, 1, -1))


def build_seed_rows(summary: Summary, evaluations: EvaluationsByModel) -> list[dict[str, Any]]:
    return [
        {"defence": name, "seed": evaluation.audit.seed, "verdict": str(evaluation.verdict)}
        | rename_reject_metrics(_round_values(evaluation.metrics), summary.attack_headers)
        for name, seed_evaluations in evaluations.items()
        for evaluation in seed_evaluations
    ]


def build_seed_tables(
    summary: Summary, evaluations: EvaluationsByModel, format_name: NameFormatter
) -> list[LatexTable]:
    tables = []
    for may_reject, rows in summary.group_by_reject_option().items():
        headers = get_metric_headers(summary, may_reject)
        cells = [["Defense", "Seed", *headers.values(), "Verdict"]]
        for row in rows:
            for evaluation in evaluations[row.name]:
                values = map(_format_fraction, map(evaluation.metrics.get, headers))
                seed = str(evaluation.audit.seed)
                cells.append([format_name(row.name), seed, *values, evaluation.verdict])
        caption = f"Accuracy in % for each seed {_describe_sample(summary)}."
        tables.append(_create_group_table(cells, caption, "tab:seeds", may_reject))
    return tables


def compute_class_results(
    evaluations: Sequence[ModelEvaluation], class_names: Mapping[int, str]
) -> dict[str, ClassResult]:
    """Return one model's results by class, averaged over seeds. Empty if it has no labels."""
    results = {}
    for entries in zip(*(seed.worst_case.per_class or () for seed in evaluations), strict=False):
        label = int(entries[0]["label"])
        name = class_names.get(label, str(label))
        if name in results:  # as ImageNet's two classes called "crane"
            name = f"{name} ({label})"
        results[name] = ClassResult(
            image_count=int(entries[0]["images"]),
            clean_accuracy=fmean(entry["clean_accuracy"] for entry in entries),
            robust_accuracy=fmean(entry["robust_accuracy"] for entry in entries),
        )
    return results


def build_class_rows(summary: Summary, results: ClassResultsByModel) -> list[dict[str, Any]]:
    return [
        {"defence": row.name, "class": class_name, "images": result.image_count}
        | {
            "clean_accuracy": round(result.clean_accuracy, 6),
            REJECT_ROBUST_ACCURACY if row.may_reject else ROBUST_ACCURACY: round(
                result.robust_accuracy, 6
            ),
        }
        for row in summary.rows
        for class_name, result in results[row.name].items()
    ]


def build_class_tables(
    summary: Summary, results: ClassResultsByModel, format_name: NameFormatter
) -> list[LatexTable]:
    """Return a table for each group of models, with a row per class and a column per model.

    Classes are matched by name, since an imported model may order its outputs differently.
    """
    tables = []
    for may_reject, rows in summary.group_by_reject_option().items():
        names = [row.name for row in rows if results[row.name]][:MAX_CLASS_TABLE_MODELS]
        if not names:
            continue
        cells = [["Class", "Images", *map(format_name, names)]]
        for class_name, first_result in results[names[0]].items():
            values = [_format_class_result(results[name].get(class_name)) for name in names]
            cells.append([class_name, f"{first_result.image_count:,}", *values])
        caption = f"Robust (clean) accuracy in % for each class {_describe_sample(summary)}"
        caption += f", mean of {summary.seed_count} seeds." if summary.seed_count > 1 else "."
        transposed = list(zip(*cells, strict=True))[1:]  # the image counts become the header
        highest_cells = find_highest_cells(transposed, range(1, len(cells)))
        options = {
            "left_aligned_columns": (0,),
            "bold_cells": {(row, column + 1) for column, row in highest_cells},
        }
        tables.append(_create_group_table(cells, caption, "tab:classes", may_reject, **options))
    return tables


def _format_class_result(result: ClassResult | None) -> str:
    if result is None:
        return "–"
    return f"{100 * result.robust_accuracy:.1f} ({100 * result.clean_accuracy:.1f})"


def _create_group_table(
    cells: TableCells, caption: str, label: str, may_reject: bool, **options: Any
) -> LatexTable:
    if may_reject:
        caption, label = f"{caption} {REJECT_OPTION_HEADING}.", f"{label}-reject"
    return LatexTable(cells, caption, label, **options)


def _describe_sample(summary: Summary) -> str:
    return f"on {summary.image_count:,} test images, {format_threat_model(summary)}"


def _format_points(difference: float) -> str:
    return f"{100 * difference:+z.1f}".replace("-", "−")


def _format_fraction(fraction: float | None) -> str:
    return "–" if fraction is None else f"{100 * fraction:.1f}"


def _round_values(metrics: Mapping[str, float]) -> dict[str, float]:
    return {name: round(value, 6) for name, value in metrics.items()}
