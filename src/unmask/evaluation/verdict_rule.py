"""The rule that derives a verdict from image counts. Needs no PyTorch."""

import math
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum


class Verdict(StrEnum):
    """In order from best to worst. Over several seeds, the worst one is reported."""

    ROBUST = "robust"
    INCONCLUSIVE = "inconclusive"
    OVERESTIMATED = "overestimated by PGD"
    GRADIENT_MASKING = "gradient masking"
    NOT_ROBUST = "not robust"
    NEAR_CHANCE = "near chance"


VERDICT_DESCRIPTIONS = {
    Verdict.ROBUST: (
        "much of the clean accuracy remains, and the accuracy under PGD is close to the robust "
        "accuracy"
    ),
    Verdict.INCONCLUSIVE: "there are too few images to decide, or the model is a black box",
    Verdict.OVERESTIMATED: "much of the clean accuracy remains, but clearly less than under PGD",
    Verdict.GRADIENT_MASKING: (
        "the gradients mislead PGD, so the accuracy under PGD is not meaningful"
    ),
    Verdict.NOT_ROBUST: "less than a fifth of the clean accuracy remains",
    Verdict.NEAR_CHANCE: "the model does no better than a constant or random prediction",
}
_FORMAT_1_NAMES = {
    "holds": Verdict.ROBUST,
    "PGD flatters it": Verdict.OVERESTIMATED,
    "only seemed to": Verdict.GRADIENT_MASKING,
    "broken": Verdict.NOT_ROBUST,
}


def migrate_verdict(name: str) -> str:
    """Return the current name of a verdict in a summary of format 1."""
    return str(_FORMAT_1_NAMES.get(name, name))


def select_worst_verdict(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=list(Verdict).index)


@dataclass(frozen=True)
class RateTest:
    """Decides whether a binomial rate lies above or below `threshold`.

    A count is above if it reaches the threshold and rules out a true rate of `low`. It is below if
    it misses the threshold and rules out a true rate of `high`. With few trials, it may be neither.
    """

    low: float
    threshold: float
    high: float
    above_significance: float = 0.025
    below_significance: float = 0.1

    def is_above(self, count: float, total: int) -> bool:
        return count >= self.threshold * total and round(count) >= self.get_critical_count(total)

    def is_below(self, count: float, total: int) -> bool:
        probability = _compute_binomial_cdf(max(0, round(count)), total, self.high)
        return count < self.threshold * total and probability <= self.below_significance

    def get_critical_count(self, total: int) -> int:
        """Return the smallest count that rules out a true rate of `low`."""

        def is_significant(count: int) -> bool:
            return 1 - _compute_binomial_cdf(count - 1, total, self.low) <= self.above_significance

        return bisect_left(range(total + 1), True, key=is_significant)


# Of all images, the fraction that is robust under PGD but not under every attack.
PGD_GAP = RateTest(low=0.03, threshold=0.055, high=0.08)
# Of the correctly classified images, the fraction that is robust.
RETENTION = RateTest(low=0.1, threshold=0.2, high=0.3)
MIN_CONFIRMED_FRACTION = 2 / 3  # of the accuracy under PGD; less is gradient masking


def decide_verdict(
    *,
    image_count: int,
    clean_count: int,
    robust_count: int,
    pgd_gap_count: float,
    is_near_chance: bool,
    has_useless_gradients: bool,
    is_black_box: bool = False,
) -> Verdict:
    """Return the verdict for the counts of one evaluation.

    Args:
        pgd_gap_count: The number of images that are robust under PGD, minus `robust_count`.
        has_useless_gradients: Gradients were uninformative, regardless of PGD's result.
        is_black_box: The model's file format gives no gradients, which is no evidence of a defense.
    """
    if is_near_chance:
        return Verdict.NEAR_CHANCE
    if is_black_box:
        is_not_robust = RETENTION.is_below(robust_count, clean_count)
        return Verdict.NOT_ROBUST if is_not_robust else Verdict.INCONCLUSIVE
    if PGD_GAP.is_above(pgd_gap_count, image_count):
        is_mostly_confirmed = (
            robust_count >= MIN_CONFIRMED_FRACTION * (robust_count + pgd_gap_count)
            and robust_count >= RETENTION.threshold * clean_count
        )
        if is_mostly_confirmed and not has_useless_gradients:
            return Verdict.OVERESTIMATED
        return Verdict.GRADIENT_MASKING
    if RETENTION.is_below(robust_count, clean_count):
        return Verdict.NOT_ROBUST
    if has_useless_gradients:
        return Verdict.GRADIENT_MASKING
    if RETENTION.is_above(robust_count, clean_count) and PGD_GAP.is_below(
        pgd_gap_count, image_count
    ):
        return Verdict.ROBUST
    return Verdict.INCONCLUSIVE


def _compute_binomial_cdf(count: int, total: int, rate: float) -> float:
    log_numerator = math.lgamma(total + 1)
    return math.fsum(
        math.exp(
            log_numerator
            - math.lgamma(successes + 1)
            - math.lgamma(total - successes + 1)
            + successes * math.log(rate)
            + (total - successes) * math.log1p(-rate)
        )
        for successes in range(min(count, total) + 1)
    )
