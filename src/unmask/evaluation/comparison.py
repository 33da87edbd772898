"""Test whether two models differ in robust accuracy. Needs no PyTorch."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, compress
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from unmask.errors import InputError
from unmask.evaluation.intervals import ALPHA, SeedError, compute_normal_quantile
from unmask.evaluation.metrics import RobustnessMetrics, find_data_mismatch, find_threat_mismatch

MIN_P_VALUE = 1e-16  # with several seeds, smaller p-values are reported as this
BISECTION_STEP_COUNT = 40
ResultSource = RobustnessMetrics | Mapping[str, Any] | str | PathLike[str]


@dataclass(frozen=True, repr=False)
class Comparison:
    """The difference in robust accuracy between models A and B. `print` gives a summary.

    Attributes:
        robust_accuracies: Those of A and of B, each averaged over its seeds.
        interval: The 95% confidence interval of `difference`.
        p_value: The two-sided p-value for equal robust accuracy, without any correction for
            multiple comparisons.
        image_count: The number of images.
        seed_counts: The number of results of A and of B. A model with one result is treated as
            fixed, so `interval` and `p_value` say nothing about retraining it.
    """

    robust_accuracies: tuple[float, float]
    interval: tuple[float, float]
    p_value: float
    image_count: int
    seed_counts: tuple[int, int]

    @property
    def difference(self) -> float:
        """The robust accuracy of A minus that of B."""
        return self.robust_accuracies[0] - self.robust_accuracies[1]

    @property
    def is_significant(self) -> bool:
        """Whether `p_value` is below 0.05."""
        return self.p_value < ALPHA

    def __repr__(self) -> str:
        (accuracy_a, accuracy_b), (lower, upper) = self.robust_accuracies, self.interval
        conclusion = "no significant difference"
        if self.is_significant:
            conclusion = f"{'A' if self.difference > 0 else 'B'} is more robust"
        lines = [
            f"Robust accuracy  A {accuracy_a:.1%}, B {accuracy_b:.1%}, "
            f"on {self.image_count:,} images",
            f"A minus B        {100 * self.difference:+.1f} points  "
            f"(95% interval {100 * lower:+.1f} to {100 * upper:+.1f})",
            f"p-value          {self.p_value:.2g}: {conclusion}",
            "Seeds            A {}, B {}".format(*self.seed_counts),
        ]
        if min(self.seed_counts) == 1:
            lines[-1] += "; with one seed, the variance of retraining is not included"
        return "\n".join(lines)


def compare_results(
    result_a: ResultSource | Sequence[ResultSource], result_b: ResultSource | Sequence[ResultSource]
) -> Comparison:
    """Test whether model A and model B differ in robust accuracy, pairing their outcomes by image.

    With one result each, the p-value is that of McNemar's exact test, and the interval is Bonett
    and Price's. With several seeds, Welch's t interval over the seeds is added in quadrature, and
    the p-value is the significance level at which the interval reaches zero.

    Args:
        result_a: The result of `unmask.audit` or `unmask.attack`, or a list with one result per
            training seed. A result may also be a JSON file's path, its text, or the parsed object.
        result_b: The same for model B. The number of seeds may differ.

    Returns:
        The difference A minus B, with its interval and p-value.

    Raises:
        InputError: If a result cannot be read, or the results differ in their images, in their
            threat model, or in whether the model may reject.
    """
    results_a, results_b = _load_results(result_a, "result_a"), _load_results(result_b, "result_b")
    results = results_a | results_b
    for name, other_name in combinations(results, 2):
        if reason := _find_mismatch(results[name], results[other_name]):
            raise InputError(f"{name} and {other_name} cannot be compared: {reason}")
    return compare_robust_masks(
        [result.is_robust for result in results_a.values()],
        [result.is_robust for result in results_b.values()],
    )


def compare_robust_masks(is_robust_a: ArrayLike, is_robust_b: ArrayLike) -> Comparison:
    """Compare two boolean arrays of shape seeds × images."""
    masks_a, masks_b = np.asarray(is_robust_a, bool), np.asarray(is_robust_b, bool)
    differences = masks_a.mean(0) - masks_b.mean(0)
    # Bonett and Price (2012) add one image in favor of each model, which keeps the coverage when
    # few images differ.
    padded = np.append(differences, [-1, 1])
    center, image_error = float(padded.mean()), float(padded.std()) / math.sqrt(len(padded))
    seed_error = SeedError.from_accuracies(masks_a.mean(1).tolist(), masks_b.mean(1).tolist())

    def compute_margin(alpha: float) -> float:
        image_margin = compute_normal_quantile(alpha) * image_error
        return math.hypot(image_margin, seed_error.compute_margin(alpha))

    if (masks_a == masks_a[0]).all() and (masks_b == masks_b[0]).all():  # as with one seed each
        p_value = _compute_mcnemar_p_value(int(sum(differences > 0)), int(sum(differences < 0)))
    else:
        p_value = _invert_margin(compute_margin, abs(center))
    margin = compute_margin(ALPHA)
    return Comparison(
        robust_accuracies=(float(masks_a.mean()), float(masks_b.mean())),
        interval=(max(-1.0, center - margin), min(1.0, center + margin)),
        p_value=p_value,
        image_count=len(differences),
        seed_counts=(len(masks_a), len(masks_b)),
    )


def _compute_mcnemar_p_value(only_a_count: int, only_b_count: int) -> float:
    """Return the two-sided binomial p-value of the images on which exactly one model is robust."""
    total, coefficient, tail = only_a_count + only_b_count, 1, 0
    for count in range(min(only_a_count, only_b_count) + 1):
        tail += coefficient
        coefficient = coefficient * (total - count) // (count + 1)
    return min(1.0, 2 * tail / (1 << total))


def _invert_margin(compute_margin: Callable[[float], float], margin: float) -> float:
    """Return the significance level at which the decreasing `compute_margin` equals `margin`."""
    lower, upper = MIN_P_VALUE, 1.0
    for _ in range(BISECTION_STEP_COUNT):
        middle = math.sqrt(lower * upper)
        lower, upper = (middle, upper) if compute_margin(middle) > margin else (lower, middle)
    return upper


def _load_results(
    sources: ResultSource | Sequence[ResultSource], name: str
) -> dict[str, RobustnessMetrics]:
    """Return the results by the expression that names each in an error message."""
    if isinstance(sources, str) or not isinstance(sources, Sequence):
        return {name: _load_result(sources, name)}
    if not sources:
        raise InputError(f"{name} is empty; pass one result per seed")
    source_by_name = {f"{name}[{index}]": source for index, source in enumerate(sources)}
    return {key: _load_result(source, key) for key, source in source_by_name.items()}


def _load_result(source: Any, name: str) -> RobustnessMetrics:
    if isinstance(source, RobustnessMetrics):
        return source
    try:
        if isinstance(source, str) and source.lstrip().startswith("{"):
            source = json.loads(source)
        elif isinstance(source, str | PathLike):
            source = json.loads(Path(source).expanduser().read_bytes())
        return RobustnessMetrics.from_dict(source)
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error}") from None
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(
            f"{name} is not the result of an audit or attack, nor its JSON ({error!r})"
        ) from None


def _find_mismatch(first: RobustnessMetrics, second: RobustnessMetrics) -> str | None:
    """Return why the two results do not measure the same quantity on the same images."""
    if reason := find_threat_mismatch(first, second) or find_data_mismatch(first, second):
        return reason
    if (first.reject_class is None) != (second.reject_class is None):
        return "only one has a reject_class, with which a rejected adversarial example is no error"
    if first.true_labels is None or second.true_labels is None:
        # A result before format 5 has no labels, but each correct prediction reveals one.
        labels, other_labels = (
            dict(compress(enumerate(result.clean_predictions), result.clean_right))
            for result in (first, second)
        )
        if any(other_labels.get(index, label) != label for index, label in labels.items()):
            return "their labels differ"
    return None
