"""Robust accuracy as a function of ε, from minimum adversarial distances. Needs no PyTorch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from unmask.evaluation.intervals import (
    FloatArray,
    compute_accuracy_interval,
    compute_wilson_margins,
)
from unmask.evaluation.metrics import RobustnessMetrics

MIN_DISTANCE_LABEL = "min-distance"  # in `broken_by`
STEP_COUNT = 100  # of the grid, from 0 to the evaluated ε
MAX_EPS_FACTOR = 2  # the curve ends at this multiple of the evaluated ε


@dataclass(frozen=True, eq=False)
class RobustnessCurve:
    """One model's robust accuracy on a grid of ε, with pointwise 95% confidence bounds."""

    norm: str
    eps: float  # the evaluated ε, which is an element of `epsilons`
    image_count: int  # evaluated at `eps`
    distance_count: int  # the number of those images that have a minimum distance
    may_reject: bool
    epsilons: FloatArray
    seed_accuracies: FloatArray  # seeds × epsilons
    bounds: FloatArray  # the lower and the upper bound × epsilons

    @property
    def accuracies(self) -> FloatArray:
        """The mean over the seeds."""
        return np.asarray(self.seed_accuracies.mean(0))

    @classmethod
    def from_distances(
        cls,
        seed_metrics: Sequence[RobustnessMetrics],
        seed_distances: Sequence[Sequence[float]],
    ) -> Self:
        """Estimate the curve so that it equals the clean accuracy at 0 and the robust one at ε.

        The evaluation at ε covers every image, and divides the correctly classified ones into two
        strata: attacked and robust. The distances only distribute each stratum along its side of ε.

        Args:
            seed_metrics: For each seed, the worst case over all attacks.
            seed_distances: For each seed, the minimum distances of the leading images; infinite
                where no adversarial example was found.
        """
        first = seed_metrics[0]
        epsilons = _create_grid(first, seed_distances)
        estimates = [
            _estimate_curve(merge_min_distances(metrics, distances), distances, epsilons)
            for metrics, distances in zip(seed_metrics, seed_distances, strict=True)
        ]
        seed_accuracies = np.stack([accuracies for accuracies, _ in estimates])
        # The seeds share their images, so their subsampling errors are not independent.
        subsample_margins = np.mean([margins for _, margins in estimates], 0)
        return cls(
            norm=first.norm,
            eps=first.eps,
            image_count=len(first),
            distance_count=min(map(len, seed_distances)),
            may_reject=first.reject_class is not None,
            epsilons=epsilons,
            seed_accuracies=seed_accuracies,
            bounds=compute_accuracy_interval(seed_accuracies, len(first), subsample_margins),
        )


def merge_min_distances[Metrics: RobustnessMetrics](
    metrics: Metrics, distances: Sequence[float]
) -> Metrics:
    """Count each leading image whose distance is at most `metrics.eps` as successfully attacked."""
    labels = [""] * len(metrics)
    for index, distance in enumerate(distances):
        if metrics.clean_right[index] and distance <= metrics.eps:
            labels[index] = MIN_DISTANCE_LABEL
    return metrics.with_successes(labels)


def _create_grid(
    metrics: RobustnessMetrics, seed_distances: Sequence[Sequence[float]]
) -> FloatArray:
    """At ε = 0, the largest finite distance sets the scale instead."""
    factors = np.arange(MAX_EPS_FACTOR * STEP_COUNT + 1) / STEP_COUNT
    distances = np.concatenate(seed_distances)
    scale = metrics.eps or distances[np.isfinite(distances)].max(initial=0) / MAX_EPS_FACTOR
    epsilons: FloatArray = factors * (scale or 1)
    return epsilons[epsilons <= 1] if metrics.norm == "linf" else epsilons


def _estimate_curve(
    metrics: RobustnessMetrics, min_distances: Sequence[float], epsilons: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the accuracies, and their lower and upper margins due to images without a distance."""
    is_robust = np.array(metrics.is_robust)
    is_attacked = np.array(metrics.clean_right) & ~is_robust
    distances = np.array(min_distances, float)
    accuracies, margins = np.zeros(len(epsilons)), np.zeros((2, len(epsilons)))
    for is_member, lower, upper in (is_attacked, 0, metrics.eps), (is_robust, metrics.eps, np.inf):
        member_count = int(is_member.sum())
        sample = distances[is_member[: len(distances)]]
        # Each member's distance is in (lower, upper]. Without a sample, the upper end is assumed.
        fractions = (epsilons < upper).astype(float)
        is_estimated = (lower < epsilons) & (epsilons < upper)
        stratum_margins = np.stack([fractions, 1 - fractions])
        if len(sample):
            fractions[is_estimated] = (sample > epsilons[is_estimated, None]).mean(1)
            population_correction = np.sqrt(1 - len(sample) / member_count)
            stratum_margins = compute_wilson_margins(fractions, len(sample)) * population_correction
        accuracies += member_count * fractions
        margins += member_count * stratum_margins * is_estimated
    return accuracies / len(metrics), margins / len(metrics)
