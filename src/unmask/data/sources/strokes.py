"""Generated outliers for handwritten digits: strokes along random Bézier curves."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from unmask.data.image_dataset import ImageStream, Pixels

IMAGE_COUNT = 50_000
IMAGE_SIZE = 28
CANVAS_SIZE = 4 * IMAGE_SIZE  # supersampled, for antialiasing and widths below one pixel
WIDTH_RANGE = (2, 8)  # in canvas pixels; the strokes of MNIST are about 10 wide
EXTENT_RANGE = (0.35, 0.95)  # of the drawing along each axis, as a fraction of the canvas
MAX_STROKE_COUNT = 4
POINTS_PER_STROKE = 20
GLYPH_PROBABILITY = 0.5  # of an image
JOIN_PROBABILITY, LINE_PROBABILITY, LOOP_PROBABILITY = 0.6, 0.3, 0.15  # of a glyph's stroke

_T = np.linspace(0, 1, POINTS_PER_STROKE)[:, None]
_BERNSTEIN_BASIS = np.hstack([(1 - _T) ** 3, 3 * _T * (1 - _T) ** 2, 3 * _T**2 * (1 - _T), _T**3])


def bezier_strokes(split: str) -> ImageStream | None:
    """Return white cubic Bézier curves on black. An image's class is its number of curves."""
    return _create_stream(np.arange(IMAGE_COUNT, dtype=np.int64)) if split == "train" else None


def _create_stream(indices: NDArray[np.int64]) -> ImageStream:
    """Each image is seeded by its index, so that a subset renders no other image."""
    labels = indices % MAX_STROKE_COUNT
    return ImageStream(
        lambda: map(_render_strokes, indices, labels + 1),
        labels,
        tuple(str(count) for count in range(1, MAX_STROKE_COUNT + 1)),
        subset_fn=lambda mask: _create_stream(indices[mask]),
    )


def _sample_separate_curves(rng: np.random.Generator, stroke_count: int) -> NDArray[np.float64]:
    """Return control points in one box per curve. A narrow box gives an axis-aligned line."""
    box_sizes, box_positions = rng.uniform(0.01, 1, (2, stroke_count, 1, 2))
    control_points: NDArray[np.float64] = rng.random((stroke_count, 4, 2)) * box_sizes
    control_points += box_positions * (1 - box_sizes) / 2
    return control_points


def _sample_glyph(rng: np.random.Generator, stroke_count: int) -> NDArray[np.float64]:
    """Return the control points of lines, loops and curves that often join, as in a letter."""
    control_points = rng.random((stroke_count, 4, 2))
    control_points[:, 1:3] = 2 * control_points[:, 1:3] - 0.5  # for a stronger curvature
    for index, points in enumerate(control_points):
        if index and rng.random() < JOIN_PROBABILITY:
            points[0] = control_points[index - 1, 3]
        shape_sample = rng.random()
        if shape_sample < LINE_PROBABILITY:
            points[1:3] = points[[0, 3]]
        elif shape_sample < LINE_PROBABILITY + LOOP_PROBABILITY:
            points[3] = points[0]
    return control_points


def _render_strokes(seed: int, stroke_count: int) -> Pixels:
    rng = np.random.default_rng(seed)
    sample_points = _sample_glyph if rng.random() < GLYPH_PROBABILITY else _sample_separate_curves
    curves = _BERNSTEIN_BASIS @ sample_points(rng, stroke_count)
    curves = (curves - curves.min((0, 1))) / np.ptp(curves, (0, 1))
    extent = rng.uniform(*EXTENT_RANGE, 2)
    offset = (1 - extent) * rng.uniform(0.25, 0.75, 2)
    canvas = Image.new("L", (CANVAS_SIZE, CANVAS_SIZE))
    draw = ImageDraw.Draw(canvas)
    width = int(rng.integers(*WIDTH_RANGE, endpoint=True))
    for points in (curves * extent + offset) * CANVAS_SIZE:
        draw.line(points.ravel().tolist(), 255, width, joint="curve")
    return np.asarray(canvas.resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BILINEAR))[..., None]
