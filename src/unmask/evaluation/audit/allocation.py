"""Decide which samples each strategy attacks next, from the margin reductions observed so far.

The number of attempts that a strategy has made on a sample is the *level* of its next one. A
strategy has one margin threshold per level, because later attempts reduce a margin less. All of
this runs on the host, in NumPy.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from unmask.evaluation.audit.config import AuditConfig, Threshold
from unmask.evaluation.strategy_names import StrategyName

type BoolArray = NDArray[np.bool_]
type FloatArray = NDArray[np.floating]
type IntArray = NDArray[np.integer]


@dataclass
class StrategyHistory:
    """The attempts of one strategy, and the thresholds that follow from them.

    Margins, reductions and thresholds are divided by each sample's scale, which exceeds 1 only
    where the initial PGD reduced the margin by far more than `margin_scale`, its median reduction.

    Attributes:
        level_count: The maximum number of attempts per sample.
        is_required: Whether each sample gets a first attempt, whatever its margin.
        restart_history: That of restarts, whose thresholds are high if there are local optima.
        levels: The level of each sample's next attempt.
        min_threshold: A lower bound on the threshold of level 0, from other strategies' results.
        reduction_estimates: For each level, a multiple of a high quantile of its margin reductions.
    """

    name: StrategyName
    threshold: Threshold
    level_count: int
    is_required: BoolArray
    restart_history: "StrategyHistory | None" = None
    min_threshold: float = 0.0
    levels: IntArray = field(init=False)
    reduction_estimates: FloatArray = field(init=False)

    def __post_init__(self) -> None:
        self.levels = np.zeros(len(self.is_required), int)
        self.reduction_estimates = np.zeros(self.level_count)
        self._reductions: list[list[float]] = [[] for _ in range(self.level_count)]
        self._pass_counts = np.zeros(self.level_count)

    def record_attempts(
        self,
        attempts: "Attempts",
        reductions: FloatArray,
        pass_counts: FloatArray,
        config: AuditConfig,
    ) -> None:
        """Add the margin reduction and the number of passes of each of `attempts`."""
        small_set_ratio = max(1, config.small_set_size / len(self.levels))
        safety_factor = config.safety_factor * small_set_ratio**config.small_set_exponent
        np.add.at(self.levels, attempts.indices, 1)
        np.add.at(self._pass_counts, attempts.levels, pass_counts)
        for level in np.unique(attempts.levels):
            observed = self._reductions[level]
            observed += reductions[attempts.levels == level].tolist()
            # The more passes an attempt costs, the higher its probability of success must be.
            passes_per_attempt = self._pass_counts[level] / len(observed)
            min_probability = min(0.5, passes_per_attempt / config.max_passes_per_success)
            self.reduction_estimates[level] = safety_factor * np.quantile(
                observed, 1 - min_probability
            )

    def compute_thresholds(self, margin_scale: float, config: AuditConfig) -> FloatArray:
        """Return for each level the margin below which a sample gets an attempt."""
        thresholds, floor = [], self.threshold.initial
        if floor < math.inf:
            floor *= margin_scale
        floor = max(floor, self.min_threshold)
        for estimate in self.reduction_estimates:
            thresholds.append(max(floor, estimate))
            # A few attempts can miss the rare large reductions, so a threshold decays gradually.
            floor = self.threshold.persistence * thresholds[-1] if self.threshold.persistence else 0
            if floor < config.min_persistent_threshold * margin_scale:
                floor = 0
        if not (
            self.restart_history
            and self.restart_history.level_count
            and self.threshold.restart_weight
        ):
            return np.array(thresholds)
        restart_thresholds = self.restart_history.compute_thresholds(margin_scale, config)
        return np.maximum(thresholds, self.threshold.restart_weight * restart_thresholds)


@dataclass(frozen=True)
class Attempts:
    """Attempts of one strategy, at most one per sample.

    Attributes:
        first_threshold: The strategy's margin threshold at level 0.
    """

    history: StrategyHistory
    indices: IntArray
    levels: IntArray
    first_threshold: float

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, rows: BoolArray | IntArray | slice) -> "Attempts":
        return Attempts(self.history, self.indices[rows], self.levels[rows], self.first_threshold)


@dataclass(frozen=True)
class Allocator:
    """Selects attempts, given the current margins.

    Attributes:
        margins: Each sample's margin; infinite once it has an adversarial example.
        level_limit: No attempt has this level or a higher one.
    """

    config: AuditConfig
    margins: FloatArray
    margin_scale: float
    level_limit: int

    def select_attempts(self, history: StrategyHistory) -> Attempts:
        """Return the attempts that are required or below their threshold, smallest margin first."""
        attempts, thresholds = self._list_attempts(history, 0)
        is_required = history.is_required[attempts.indices] & (attempts.levels == 0)
        return attempts[is_required | (self.margins[attempts.indices] < thresholds)]

    def fill_batch(
        self,
        selected: Sequence[Attempts],
        count_slots: Callable[[Attempts], IntArray],
        min_batch_size: int,
    ) -> list[Attempts]:
        """Add the most promising further attempts, until the batch has `min_batch_size` slots.

        They add no device time, and include a sample's later levels, which saves rounds.
        """
        spare_count = min_batch_size - sum(count_slots(attempts).sum() for attempts in selected)
        if spare_count <= 0:
            return list(selected)
        candidates, ratios = [], []
        # A running maximum over the levels, so that no level is chosen without the one before it.
        max_ratios = np.zeros((len(selected), len(self.margins)))
        for offset in range(self.config.max_levels_per_round):
            for attempts, max_ratio in zip(selected, max_ratios, strict=True):
                extra, thresholds = self._list_attempts(attempts.history, offset)
                # A small addend ranks the levels whose threshold is 0, lowest level first.
                addends = self.config.negligible_margin * self.margin_scale / 2.0**extra.levels
                ratio = self.margins[extra.indices] / np.maximum(thresholds + addends, 1e-30)
                np.maximum.at(max_ratio, extra.indices, ratio)
                extra = extra[~np.isin(extra.indices, attempts.indices) | (offset > 0)]
                candidates.append(extra)
                ratios.append(max_ratio[extra.indices])
        order = np.concatenate(ratios).argsort(stable=True)
        slot_counts = np.concatenate([count_slots(attempts) for attempts in candidates])
        is_chosen = np.zeros(len(order), bool)
        is_chosen[order] = slot_counts[order].cumsum() <= spare_count
        masks = np.split(is_chosen, np.cumsum([len(attempts) for attempts in candidates])[:-1])
        return [
            *selected,
            *(attempts[mask] for attempts, mask in zip(candidates, masks, strict=True)),
        ]

    def _list_attempts(self, history: StrategyHistory, offset: int) -> tuple[Attempts, FloatArray]:
        """Return each remaining sample's attempt `offset` levels ahead, and its threshold."""
        indices = self.margins.argsort(stable=True)
        levels = history.levels[indices] + offset
        is_possible = np.isfinite(self.margins[indices])
        is_possible &= levels < min(self.level_limit, history.level_count)
        indices, levels = indices[is_possible], levels[is_possible]
        if not len(indices):
            return Attempts(history, indices, levels, 0), np.zeros(0)
        thresholds = history.compute_thresholds(self.margin_scale, self.config)
        attempts = Attempts(history, indices, levels, thresholds[0])
        return attempts, thresholds[levels]
