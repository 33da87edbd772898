"""The tables and plot data of diagnostics. This module does not import PyTorch."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from unmask.data.image_dataset import Pixels
from unmask.errors import InputError
from unmask.evaluation.metrics import RobustnessMetrics

TableRow = dict[str, Any]

MASKING_CURVES = "masking-curves"
OUTLIER_RANKING = "outlier-ranking"
TWO_MOONS = "two-moons"
OUTLIERS = "outliers"
BLACK_BOX = "black-box"
# These tables of Abbasi et al. always end with the audit.
DIAGNOSTICS_WITH_AUDIT_ROW = (OUTLIERS, BLACK_BOX, "white-box", "church-windows")

TRUE_CLASS = "true class"
DUSTBIN = "dustbin"
WRONG_CLASS = "wrong class"

CONFIDENCE_THRESHOLD = 0.5  # the probability above which a prediction on an outlier is an error


def format_outlier_label(name: str) -> str:
    return f"outliers: {name}"


class Examples(NamedTuple):
    """Perturbed images.

    Attributes:
        sample_indices: The index of the clean image that each example was generated from.
        pixels: The examples, as N×H×W×C floats in [0, 1].
    """

    sample_indices: NDArray[np.int64]
    pixels: Pixels


@dataclass(frozen=True)
class SubplotData:
    """The contents of one subplot.

    Attributes:
        title: The subplot's title.
        regions: Masks that partition a square grid, by legend label.
        axis_range: The range of that grid on both axes.
        axis_labels: The labels of the horizontal and vertical axes.
        points: Scatter points in two or three dimensions, by legend label.
        bar_heights: A histogram, as one fraction per class.
    """

    title: str
    regions: dict[str, NDArray[np.bool_]] = field(default_factory=dict)
    axis_range: tuple[float, float] = (0, 1)
    axis_labels: tuple[str, str] | None = None
    points: dict[str, NDArray[Any]] = field(default_factory=dict)
    bar_heights: NDArray[Any] | None = None


@dataclass(frozen=True)
class Findings:
    """The result of a diagnostic. `unmask.save_findings` writes it as a table and figures.

    Attributes:
        name: The diagnostic's name.
        images: The number of images that it was given.
        rows: The table, as one dict per row. Accuracies and rates are fractions.
        broken: The indices of the images that any of its attacks succeeded on.
        maps: Sample images and their heat maps in [0, 1], by caption.
        panels: The data of its subplots.
        examples: The perturbed images by attack name, which `unmask.diagnose` can reuse.
    """

    name: str
    images: int
    rows: list[TableRow]
    broken: list[int] = field(default_factory=list)
    maps: dict[str, tuple[Pixels, Pixels]] = field(default_factory=dict, repr=False)
    panels: list[SubplotData] = field(default_factory=list, repr=False)
    examples: dict[str, Examples] = field(default_factory=dict, repr=False)

    def append_audit_row(self, audit: RobustnessMetrics) -> "Findings":
        """Add a row with the worst-case error under white-box attack.

        Args:
            audit: The audit of the same model.

        Returns:
            A copy with the additional row.
        """
        row = {"input": "audit", "images": len(audit), "error": audit.worst_case_error}
        return replace(self, rows=[*self.rows, row])


def masking_curves(audits: Mapping[tuple[float, float, int], RobustnessMetrics]) -> Findings:
    """Tabulate the clean, PGD and robust accuracy of Mask-AT against its hyperparameters.

    Args:
        audits: The result of `unmask.audit` for each model, keyed by (eta, delta, training steps).

    Returns:
        One row per model, sorted by key.

    Raises:
        InputError: If `audits` is empty.
    """
    if not audits:
        raise InputError("audits is empty; map (eta, delta, steps) to the audit of each model")
    rows = [
        {
            "eta": eta,
            "delta": delta,
            "training_steps": steps,
            "clean_accuracy": audit.clean_accuracy,
            "pgd_accuracy": audit.pgd_accuracy,
            "robust_accuracy": audit.robust_accuracy,
        }
        for (eta, delta, steps), audit in sorted(audits.items())
    ]
    return Findings(MASKING_CURVES, min(map(len, audits.values())), rows)
