"""Plot table rows as a grid of subplots: lines for a numeric x, and bars for a categorical x."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from unmask.diagnostics.result import TableRow
from unmask.reporting.figures import create_figure, list_figure_paths
from unmask.reporting.formatting import replace_greek_names

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_SUBPLOTS = 60
STACKED_BAR_COLORS = ("#8fc79a", "#f0a03c", "#d9606a")
LEGEND_LABELS = {
    "clean_accuracy": "clean",
    "pgd_accuracy": "PGD",
    "robust_accuracy": "robust accuracy",
    "control_accuracy": "control",
    "accuracy": "under attack",
}


@dataclass(frozen=True)
class ChartSpec:
    x_column: str
    value_columns: Sequence[str]
    facet_columns: Sequence[str]  # one subplot for each combination of their values
    series_column: str = ""  # one line for each of its values
    is_log_scale: bool = False
    is_stacked: bool = False


class _Subplot(NamedTuple):
    chart: ChartSpec
    rows: list[TableRow]


def group_rows(
    rows: Iterable[TableRow], columns: Sequence[str]
) -> dict[tuple[Any, ...], list[TableRow]]:
    groups: dict[tuple[Any, ...], list[TableRow]] = {}
    for row in rows:
        groups.setdefault(tuple(row.get(column) for column in columns), []).append(row)
    return groups


def draw_charts(path: Path, title: str, charts: Sequence[ChartSpec], rows: list[TableRow]) -> None:
    rows_by_model = group_rows(rows, ["model"])
    all_subplots = [
        _Subplot(chart, facet_rows)
        for model_rows in rows_by_model.values()
        for chart in charts
        for facet_rows in group_rows(model_rows, chart.facet_columns).values()
    ]
    subplots = _drop_redundant_subplots(all_subplots)[:MAX_SUBPLOTS]
    has_two_per_model = len(charts) == 2 and len(subplots) == 2 * len(rows_by_model)
    max_columns = 2 if len(subplots) == 4 or has_two_per_model else 3
    column_count = min(max_columns, len(subplots))
    row_count = math.ceil(len(subplots) / column_count)
    with create_figure(
        list_figure_paths(path), (max(7, 4.6 * column_count), 0.4 + 3.1 * row_count)
    ) as figure:
        figure.suptitle(title)
        for index, (chart, facet_rows) in enumerate(subplots, 1):
            axes = figure.add_subplot(row_count, column_count, index)
            if chart.is_stacked:
                _draw_stacked_bars(axes, chart, facet_rows)
            else:
                _draw_series(axes, chart, facet_rows)
            _add_legend_and_title(axes, chart, facet_rows)


def _drop_redundant_subplots(subplots: list[_Subplot]) -> list[_Subplot]:
    """Omit a curve of one or two points if all its rows appear in longer curves."""
    point_counts = [len(group_rows(rows, [chart.x_column])) for chart, rows in subplots]
    max_count_by_row_id: dict[int, int] = {}
    for subplot, point_count in zip(subplots, point_counts, strict=True):
        for row in subplot.rows:
            max_count_by_row_id[id(row)] = max(point_count, max_count_by_row_id.get(id(row), 0))
    return [
        subplot
        for subplot, point_count in zip(subplots, point_counts, strict=True)
        if point_count > 2
        or any(max_count_by_row_id[id(row)] == point_count for row in subplot.rows)
    ]


def _draw_stacked_bars(axes: Axes, chart: ChartSpec, rows: list[TableRow]) -> None:
    positions = range(len(rows))
    offsets = [0.0] * len(rows)
    for column, color in zip(chart.value_columns, STACKED_BAR_COLORS, strict=False):
        widths = [100 * row.get(column, 0) for row in rows]
        bars = axes.barh(positions, widths, 0.75, offsets, label=_format_label(column), color=color)
        labels = [f"{width:.1f}" if width >= 8 else "" for width in widths]
        axes.bar_label(bars, labels, label_type="center", fontsize=8)
        offsets = [offset + width for offset, width in zip(offsets, widths, strict=True)]
    axes.set_yticks(positions, [row[chart.x_column] for row in rows])
    axes.set(xlabel="% of the images", xlim=(0, 100), ylim=(len(rows) - 0.5, -0.5))


def _draw_series(axes: Axes, chart: ChartSpec, rows: list[TableRow]) -> None:
    first_column = chart.value_columns[0]
    is_accuracy = first_column.endswith("accuracy")
    is_fraction = is_accuracy or first_column.endswith("_rate")
    quantity = "accuracy" if is_accuracy else _format_label(first_column)
    value_label = f"{quantity} in %" if is_fraction else quantity
    scale = 100 if is_fraction else 1
    series = [
        (column, series_rows)
        for series_rows in group_rows(rows, [chart.series_column]).values()
        for column in chart.value_columns
    ]
    is_categorical = isinstance(rows[0][chart.x_column], str)
    for series_index, (column, series_rows) in enumerate(series):
        label = series_rows[0].get(chart.series_column) or LEGEND_LABELS.get(column, column)
        values = [scale * row[column] for row in series_rows]
        std_column = f"{column}_std"
        errors = [scale * row[std_column] for row in series_rows if std_column in row] or None
        if is_categorical:
            height = 0.8 / len(series)
            positions = [
                index - 0.4 + height * (series_index + 0.5) for index in range(len(series_rows))
            ]
            bars = axes.barh(
                positions, values, height, xerr=errors, label=label, log=chart.is_log_scale
            )
            axes.bar_label(bars, [f"{value:.3g}" for value in values], padding=2, fontsize=8)
        else:
            positions = [row[chart.x_column] for row in series_rows]
            marker = "o" if len(series_rows) < 12 else ""
            axes.errorbar(positions, values, errors, label=label, marker=marker)
    if is_categorical:
        axes.set_yticks(range(len(rows)), [row[chart.x_column] for row in rows])
        axes.set(xlabel=value_label, ylim=(len(rows) - 0.5, -0.5))
        axes.margins(x=0.2)
        if chart.is_log_scale:
            axes.xaxis.set_major_formatter("{x:g}")
            axes.tick_params(which="minor", labelbottom=False)
    else:
        y_max = 100 if is_fraction else None
        axes.set(xlabel=_format_label(chart.x_column), ylabel=value_label, ylim=(0, y_max))
        axes.locator_params(axis="x", integer=chart.x_column == "step")


def _add_legend_and_title(axes: Axes, chart: ChartSpec, rows: list[TableRow]) -> None:
    if len(chart.value_columns) * len(group_rows(rows, [chart.series_column])) > 1:
        anchor = (0.5, -0.2)  # below the subplot
        axes.legend(loc="upper center", bbox_to_anchor=anchor, ncols=3, frameon=False, fontsize=9)
    title_parts = []
    for column in chart.facet_columns:
        value = rows[0][column]
        if not isinstance(value, str):
            title_parts.append(f"{_format_label(column)} = {value:g}")
        elif value:
            title_parts.append(replace_greek_names(value))
    separator = ",\n" if sum(map(len, title_parts)) > 40 else ", "
    axes.set_title(separator.join(title_parts), fontsize=10)


def _format_label(column: str) -> str:
    return replace_greek_names(column).replace("_", " ")
