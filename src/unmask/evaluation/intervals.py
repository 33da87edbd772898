"""Confidence intervals that cover the choice of images and the variance over seeds.

The two sources are combined as in Banerjee (1961): each standard error is multiplied by its own
quantile, and the products add in quadrature. Needs no PyTorch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

ALPHA = 0.05  # the significance level, so intervals have 95% coverage
FloatArray = NDArray[np.float64]


@dataclass(frozen=True)
class SeedError:
    """The standard error that seeds contribute to a difference of mean accuracies."""

    standard_error: float
    degrees_of_freedom: float

    @classmethod
    def from_accuracies(cls, *groups: Sequence[float]) -> Self:
        """Apply Welch's formula to independent groups. A group of one seed contributes nothing."""
        terms = [
            (float(np.var(group, ddof=1)) / len(group), len(group) - 1)
            for group in groups
            if len(set(group)) > 1
        ]
        if not terms:
            return cls(0.0, 1.0)
        variance = sum(term for term, _ in terms)
        return cls(variance**0.5, variance**2 / sum(term**2 / degrees for term, degrees in terms))

    def compute_margin(self, alpha: float) -> float:
        if self.standard_error == 0:
            return 0.0
        return compute_t_quantile(self.degrees_of_freedom, alpha) * self.standard_error


def compute_normal_quantile(alpha: float) -> float:
    """Return the two-sided critical value at the significance level `alpha`."""
    return -NormalDist().inv_cdf(alpha / 2)


def compute_t_quantile(degrees_of_freedom: float, alpha: float) -> float:
    """Return the two-sided critical value of Student's t at the significance level `alpha`."""
    from scipy.special import stdtrit  # slow to import, and needed only with several seeds

    return -float(stdtrit(degrees_of_freedom, alpha / 2))


def compute_wilson_bounds(fraction: ArrayLike, count: int, z_score: float) -> FloatArray:
    """Return the lower and upper bound of Wilson's interval, stacked."""
    fractions, weight = np.asarray(fraction, float), z_score**2 / count
    center = fractions + weight / 2
    spread = np.sqrt(weight * (fractions * (1 - fractions) + weight / 4))
    bounds: FloatArray = np.stack([center - spread, center + spread]) / (1 + weight)
    return bounds


def compute_wilson_margins(fraction: ArrayLike, count: int) -> FloatArray:
    """Return the distances from `fraction` to Wilson's lower and upper bound, stacked."""
    fractions = np.asarray(fraction, float)
    lower, upper = compute_wilson_bounds(fractions, count, compute_normal_quantile(ALPHA))
    return np.stack([fractions - lower, upper - fractions]).clip(0)


def compute_accuracy_interval(
    seed_accuracies: ArrayLike, image_count: int, subsample_margins: FloatArray | float = 0.0
) -> FloatArray:
    """Return the lower and upper 95% bound of the mean accuracy, stacked.

    For one seed this is Wilson's interval.

    Args:
        seed_accuracies: Accuracies on the same images. The first axis is the seed.
        subsample_margins: Further independent margins, shaped like the result.
    """
    accuracies = np.asarray(seed_accuracies, float)
    mean, seed_count = accuracies.mean(0), len(accuracies)
    squares = compute_wilson_margins(mean, image_count) ** 2 + subsample_margins**2
    if seed_count > 1:
        quantile = compute_t_quantile(seed_count - 1, ALPHA)
        squares += quantile**2 * accuracies.var(0, ddof=1) / seed_count
    lower_margin, upper_margin = np.sqrt(squares)
    return np.stack([mean - lower_margin, mean + upper_margin]).clip(0, 1)


def adjust_p_values(p_values: Sequence[float], test_count: int) -> list[float]:
    """Apply Holm's correction for a family of `test_count` tests. Omitted tests count as p = 1."""
    adjusted, running_max = list(p_values), 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        running_max = max(running_max, min(1.0, (test_count - rank) * p_values[index]))
        adjusted[index] = running_max
    return adjusted
