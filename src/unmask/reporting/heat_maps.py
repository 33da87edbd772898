"""Plot a sweep: heat maps for pairs of its dimensions, or the trade-off along its only one."""

import itertools
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unmask.reporting.figures import create_figure, list_figure_paths
from unmask.reporting.formatting import format_value, replace_greek_names
from unmask.reporting.pareto_plot import BEST_TRIAL_COLOR, draw_accuracy_lines, draw_pareto_front
from unmask.reporting.sweep_summary import SweepSummary, TrialSummary

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.cm import ScalarMappable

METRIC_TITLES = {
    "pgd_accuracy": "Accuracy under PGD",
    "robust_accuracy": "Robust accuracy",
    "masking_gap": "Masking gap: PGD minus robust accuracy",
}
MAX_DIMENSION_PAIRS = 6
MAX_LABELS_PER_AXIS = 12
MIN_COLOR_RANGE = 5  # percentage points, so that sampling noise does not span the color map
DimensionPair = tuple[str, str]  # names for x and y


def draw_heat_maps(summary: SweepSummary, path: Path) -> None:
    """Save the figure to the PNG file `path`, and beside it as PDF.

    Of trials with the same coordinates, the best-ranked is shown.
    """
    dimensions = summary.dimensions
    names = [name for name, values in dimensions.items() if len(values) > 1] or list(dimensions)[:1]
    pairs = list(itertools.combinations(names, 2))[:MAX_DIMENSION_PAIRS]
    size = (13, 0.6 + 3.4 * len(pairs)) if pairs else (10.5, 4.4)
    with create_figure(list_figure_paths(path), size) as figure:
        best = "the best trial is" if len(summary.best_trials) == 1 else "the tied best trials are"
        figure.suptitle(f"{summary.title}; {best} outlined", fontsize=11)
        if not pairs:
            front_axes, line_axes = figure.subplots(1, 2)
            draw_pareto_front(front_axes, summary, names[0])
            draw_accuracy_lines(line_axes, summary, names[0])
            _configure_axis(line_axes.xaxis, names[0], dimensions[names[0]])
            return
        axes_grid = figure.subplots(len(pairs), len(METRIC_TITLES), squeeze=False)
        for axes_row, pair in zip(axes_grid, pairs, strict=True):
            is_discrete = all(isinstance(dimensions[name], list) for name in pair)
            draw_metric = _draw_cells if is_discrete else _draw_scatter
            for axes, (metric, title) in zip(axes_row, METRIC_TITLES.items(), strict=True):
                figure.colorbar(draw_metric(axes, summary, pair, metric), ax=axes)
                axes.set_title(title, fontsize=11)
                for axis, name in zip((axes.xaxis, axes.yaxis), pair, strict=True):
                    _configure_axis(axis, name, dimensions[name])


def compute_color_scale(trials: list[TrialSummary], metric: str) -> dict[str, Any]:
    """Span the values of `metric`, and at least `MIN_COLOR_RANGE`. The gap's scale includes 0."""
    values = [100 * trial.metrics[metric] for trial in trials if trial.metrics]
    is_gap = metric == "masking_gap"
    lower = min(*values, 0 if is_gap else 100 - MIN_COLOR_RANGE)
    upper = max(*values, lower + MIN_COLOR_RANGE)
    return {"cmap": "Oranges" if is_gap else "viridis", "vmin": lower, "vmax": upper}


def _get_xy(
    summary: SweepSummary, trials: list[TrialSummary], pair: DimensionPair
) -> tuple[list[Any], list[Any]]:
    xs, ys = ([summary.get_coordinate(trial, name) for trial in trials] for name in pair)
    return xs, ys


def _draw_cells(
    axes: Axes, summary: SweepSummary, pair: DimensionPair, metric: str
) -> ScalarMappable:
    from matplotlib.patches import Rectangle

    width, height = (len(summary.dimensions[name]) for name in pair)
    cells = [[math.nan] * width for _ in range(height)]
    trials = summary.trials[::-1]
    coordinates = zip(*_get_xy(summary, trials, pair), strict=True)
    best_trial_by_cell = dict(zip(coordinates, trials, strict=True))
    for (x, y), trial in best_trial_by_cell.items():
        cells[y][x] = 100 * trial.metrics.get(metric, math.nan)
    scale = compute_color_scale(summary.trials, metric)
    mesh = axes.pcolormesh(range(width), range(height), cells, shading="nearest", **scale)
    if max(width, height) <= MAX_LABELS_PER_AXIS:
        for (x, y), trial in best_trial_by_cell.items():
            text, color = trial.outcome.partition(" ")[0], "black"
            if trial.metrics:
                red, green, blue, _ = mesh.cmap(mesh.norm(cells[y][x]))
                luminance = 0.299 * red + 0.587 * green + 0.114 * blue
                text, color = f"{cells[y][x]:.1f}", "white" if luminance < 0.5 else "black"
            axes.text(x, y, text, color=color, ha="center", va="center", fontsize=12 - width // 2)
    for x, y in zip(*_get_xy(summary, summary.best_trials, pair), strict=True):
        style: dict[str, Any] = {"ec": BEST_TRIAL_COLOR, "lw": 3, "zorder": 3}
        axes.add_patch(Rectangle((x - 0.5, y - 0.5), 1, 1, fill=False, clip_on=False, **style))
    return mesh


def _draw_scatter(
    axes: Axes, summary: SweepSummary, pair: DimensionPair, metric: str
) -> ScalarMappable:
    # The best trial comes last, so that it is drawn on top.
    ranked_trials = [trial for trial in reversed(summary.trials) if trial.metrics]
    unranked_trials = [trial for trial in summary.trials if not trial.metrics]
    axes.scatter(*_get_xy(summary, unranked_trials, pair), marker="x", color="gray")
    best_xy = _get_xy(summary, summary.best_trials, pair)
    axes.scatter(*best_xy, s=330, facecolors="none", edgecolors=BEST_TRIAL_COLOR, linewidths=2)
    axes.margins(0.08)
    return axes.scatter(
        *_get_xy(summary, ranked_trials, pair),
        c=[100 * trial.metrics[metric] for trial in ranked_trials],
        s=170,
        edgecolors="gray",
        **compute_color_scale(summary.trials, metric),
    )


def _configure_axis(axis: Any, name: str, values: Any) -> None:
    axis.set_label_text(replace_greek_names(name))
    if isinstance(values, list):
        indices = range(0, len(values), 1 + len(values) // (MAX_LABELS_PER_AXIS + 1))
        axis.set_ticks(indices, [format_value(values[index], 4) for index in indices])
    elif values["log"]:
        # The default formatter emits math text, which `create_figure` disables.
        from matplotlib.ticker import LogFormatter

        axis.axes.set(**{f"{axis.axis_name}scale": "log"})
        axis.set_major_formatter(LogFormatter())
        axis.set_minor_formatter(LogFormatter())
