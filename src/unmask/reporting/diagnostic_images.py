"""Render a diagnostic's heat maps, decision regions, scatter plots or histograms."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from unmask.diagnostics.result import DUSTBIN, TRUE_CLASS, WRONG_CLASS, Findings, SubplotData
from unmask.reporting.figures import create_figure, list_figure_paths
from unmask.reporting.image_grid import save_heat_maps

if TYPE_CHECKING:
    from matplotlib.axes import Axes

IMAGE_KINDS = ("maps", "plot")
MAX_COLUMNS = 4
FIXED_COLORS = {
    DUSTBIN: "#f0a03c",  # orange, as in the paper
    WRONG_CLASS: "#b2182b",
    TRUE_CLASS: "#f4f4f4",
    "clean": "#9aa5b1",
}
COLOR_CYCLE = ("#1f5fa8", "#2a9d5c", "#c2409c", "#111111", "#7a4fc9", "#8c5a2b")


def save_diagnostic_image(findings: Findings, get_path: Callable[[str], Path]) -> list[Path]:
    """Save the diagnostic's image, if any, as PNG and PDF, and return the PNG's path.

    Args:
        get_path: Maps an element of `IMAGE_KINDS` to the output path.
    """
    if findings.maps:
        path = get_path("maps")
        save_heat_maps(path, findings.maps)
        _convert_to_pdf(path)
    elif findings.panels:
        path = get_path("plot")
        _draw_subplots(path, findings.panels)
    else:
        return []
    return [path]


def _convert_to_pdf(png_path: Path) -> None:
    """Pillow would compress the image lossily, and write the date."""
    from matplotlib.image import imread

    pixels = imread(png_path)
    height, width = pixels.shape[:2]
    with create_figure([png_path.with_suffix(".pdf")], (width / 100, height / 100)) as figure:
        figure.figimage(pixels)


def _draw_subplots(path: Path, subplots: list[SubplotData]) -> None:
    from matplotlib.patches import Patch

    colors = _assign_colors(subplots)
    column_count = min(MAX_COLUMNS, len(subplots))
    row_count = math.ceil(len(subplots) / column_count)
    max_bar_height = max(
        (subplot.bar_heights.max() for subplot in subplots if subplot.bar_heights is not None),
        default=0,
    )
    with create_figure(
        list_figure_paths(path), (max(5, 3.2 * column_count), 0.5 + 3.1 * row_count)
    ) as figure:
        for index, subplot in enumerate(subplots, 1):
            is_3d = any(points.shape[1] == 3 for points in subplot.points.values())
            projection = "3d" if is_3d else None
            axes = figure.add_subplot(row_count, column_count, index, projection=projection)
            axes.set_title(subplot.title, fontsize=10)
            heights = subplot.bar_heights
            if heights is None:
                _draw_regions_and_points(axes, subplot, colors)
            else:
                axes.bar(range(len(heights)), 100 * heights, color=COLOR_CYCLE[0])
                axes.locator_params(axis="x", integer=True)
                axes.set(xlabel="class", ylabel="% of confident predictions")
                axes.set_ylim(0, 105 * max_bar_height or 1)
        handles = [
            Patch(facecolor=color, edgecolor="gray", label=name) for name, color in colors.items()
        ]
        if handles:
            figure.legend(handles=handles, loc="outside lower center", ncols=6, frameon=False)


def _assign_colors(subplots: list[SubplotData]) -> dict[str, str]:
    """Return a color for each region and point set, in order of first appearance."""
    names = dict.fromkeys(
        name for subplot in subplots for name in (*subplot.regions, *subplot.points)
    )
    other_names = [name for name in names if name not in FIXED_COLORS]
    return {
        name: FIXED_COLORS.get(name) or COLOR_CYCLE[other_names.index(name) % len(COLOR_CYCLE)]
        for name in names
    }


def _draw_regions_and_points(axes: Axes, subplot: SubplotData, colors: dict[str, str]) -> None:
    from matplotlib.colors import to_rgb

    if subplot.regions:
        image = sum(
            mask[..., None] * to_rgb(colors[name]) for name, mask in subplot.regions.items()
        )
        extent = (*subplot.axis_range, *subplot.axis_range)
        axes.imshow(image, origin="lower", extent=extent, alpha=0.45 if subplot.points else 1)
    for name, points in subplot.points.items():
        axes.scatter(*points.T, s=4, color=colors[name], linewidths=0)  # type: ignore[misc]
    if subplot.axis_labels:
        axes.set(xlabel=subplot.axis_labels[0], ylabel=subplot.axis_labels[1])
        axes.plot(0, 0, "k+")
    else:
        axes.tick_params(labelbottom=False, labelleft=False, length=0)
