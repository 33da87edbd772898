"""Plot a summary as a bar chart of clean, PGD and robust accuracy."""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from unmask.reporting.figures import create_figure
from unmask.reporting.formatting import format_display_name, truncate_label
from unmask.reporting.summary import Summary, SummaryRow
from unmask.reporting.tables import REJECT_OPTION_HEADING, format_title

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_MODELS_PER_CHART = 100


class _BarSeries(NamedTuple):
    metric: str
    label: str
    color: str


def draw_summary(summary: Summary, paths: list[Path]) -> None:
    groups = {
        may_reject: rows[:MAX_MODELS_PER_CHART]
        for may_reject, rows in summary.group_by_reject_option().items()
    }
    # Each series is drawn over the previous one, so they are in order of decreasing accuracy.
    series = [_BarSeries("clean_accuracy", "Clean", "#dddddd")]
    if summary.pgd_name:
        pgd_header = summary.attack_headers[summary.pgd_name]
        series.append(_BarSeries(summary.pgd_name, pgd_header, "#f0a03c"))
    series.append(_BarSeries("robust_accuracy", "Robust accuracy", "#1f5fa8"))
    row_counts = [len(rows) for rows in groups.values()]
    height = 1.1 + 0.4 * len(groups) + 0.42 * sum(row_counts)
    with create_figure(paths, (9, height), dpi=120) as figure:
        axes_grid = figure.subplots(
            len(groups), sharex=True, squeeze=False, height_ratios=row_counts
        )
        for (axes,), (may_reject, rows) in zip(axes_grid, groups.items(), strict=True):
            _draw_bars(axes, rows, series)
            axes.set_title(REJECT_OPTION_HEADING if may_reject else "", fontsize=10)
        axes.set_xlabel(format_title(summary))
        handles, labels = axes.get_legend_handles_labels()
        figure.legend(handles, labels, loc="outside upper center", ncols=len(series), frameon=False)


def _draw_bars(axes: Axes, rows: list[SummaryRow], series: list[_BarSeries]) -> None:
    positions = range(len(rows))
    for metric, label, color in series:
        errors = [100 * row.deviations.get(metric, 0) for row in rows if row.deviations]
        widths = [100 * row.means.get(metric, 0) for row in rows]
        axes.barh(positions, widths, 0.7, xerr=errors or None, label=label, color=color)
    axes.set_yticks(positions, [truncate_label(format_display_name(row.name)) for row in rows])
    axes.secondary_yaxis("right").set_yticks(
        positions, [f"{row.means['robust_accuracy']:.1%}  {row.verdict}" for row in rows]
    )
    axes.set(xlim=(0, 100), ylim=(len(rows) - 0.5, -0.5))
