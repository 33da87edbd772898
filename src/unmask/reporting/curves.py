"""Save robustness curves as a figure or as CSV."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from unmask.epsilon import format_epsilon
from unmask.evaluation.robustness_curve import STEP_COUNT, RobustnessCurve
from unmask.reporting.figures import create_figure
from unmask.reporting.formatting import NORM_SYMBOLS, format_display_name, truncate_label
from unmask.reporting.summary import REJECT_ROBUST_ACCURACY, ROBUST_ACCURACY
from unmask.reporting.table_export import write_csv

MAX_CURVES_PER_FIGURE = 20
TICK_STRIDE = STEP_COUNT // 4


def save_curves(curves: Mapping[str, RobustnessCurve], path: Path) -> None:
    """Write the curves, keyed by model name, in the format of `path`: .csv, .pdf or .png."""
    if path.suffix.lower() == ".csv":
        write_csv(path, build_curve_rows(curves))
    else:
        draw_curves(curves, [path])


def build_curve_rows(curves: Mapping[str, RobustnessCurve]) -> list[dict[str, Any]]:
    rows = []
    for name, curve in curves.items():
        metric = REJECT_ROBUST_ACCURACY if curve.may_reject else ROBUST_ACCURACY
        columns = {metric: curve.accuracies, "lower": curve.bounds[0], "upper": curve.bounds[1]}
        if len(curve.seed_accuracies) > 1:
            columns["std"] = curve.seed_accuracies.std(0, ddof=1)
        for index, eps in enumerate(curve.epsilons):
            row = {"defence": name, "norm": curve.norm, "eps": float(f"{eps:.8g}")}
            rows.append(
                row | {key: round(float(column[index]), 6) for key, column in columns.items()}
            )
    return rows


def describe_bands(curve: RobustnessCurve) -> str:
    seed_count = len(curve.seed_accuracies)
    text = f"Bands: pointwise 95% confidence intervals over {curve.image_count:,} images"
    if seed_count > 1:
        text += f" and {seed_count} seeds"
    if curve.distance_count < curve.image_count:
        text += f"; minimum distances of the first {curve.distance_count:,}"
    return text


def draw_curves(curves: Mapping[str, RobustnessCurve], paths: list[Path]) -> None:
    from matplotlib import colormaps

    plotted_curves = list(curves.items())[:MAX_CURVES_PER_FIGURE]
    first = plotted_curves[0][1]
    with create_figure(paths, (8.2, max(3.8, 0.22 * len(plotted_curves))), dpi=150) as figure:
        axes = figure.subplots()
        axes.axvline(first.eps, color="#bbbbbb", linewidth=1)
        handles, labels = [], []
        for index, (name, curve) in enumerate(plotted_curves):
            color = colormaps["tab20"](2 * index % 20 + index // 10)  # the dark colors first
            percentages = 100 * curve.accuracies
            handles += axes.plot(
                curve.epsilons,
                percentages,
                "o--" if curve.may_reject else "o-",
                color=color,
                markevery=curve.epsilons == curve.eps,
                markersize=5,
                clip_on=False,
            )
            lower, upper = 100 * curve.bounds
            axes.fill_between(curve.epsilons, lower, upper, color=color, alpha=0.15, linewidth=0)
            label = truncate_label(format_display_name(name))
            labels.append(f"{label}, may reject" if curve.may_reject else label)
        if len(plotted_curves) > 1 or first.may_reject:
            figure.legend(handles, labels, loc="outside right upper", frameon=False)
        ticks = first.epsilons[::TICK_STRIDE]
        axes.set_xticks(ticks, [format_epsilon(eps) for eps in ticks])
        axes.set(
            xlabel=f"perturbation budget ε ({NORM_SYMBOLS[first.norm]})",
            ylabel="robust accuracy in %",
            xlim=(0, max(curve.epsilons[-1] for _, curve in plotted_curves)),
            ylim=(0, 100),
        )
        axes.set_title(describe_bands(first).replace("; ", ";\n"), fontsize=9)
