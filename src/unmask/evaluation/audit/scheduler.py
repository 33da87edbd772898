"""Run rounds of attack strategies on the samples whose margins they can plausibly remove.

docs/method.md explains the method. Every threshold is relative to the margin reductions
observed so far, so none depends on the magnitude of the model's logits.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from unmask.attacks.square import run_square_attack
from unmask.attacks.state import AttackState
from unmask.evaluation.audit import descent, strategies
from unmask.evaluation.audit.allocation import (
    Allocator,
    Attempts,
    BoolArray,
    FloatArray,
    IntArray,
    StrategyHistory,
)
from unmask.evaluation.audit.config import AuditConfig, Threshold
from unmask.evaluation.audit.strategies import StrategyContext, StrategyFn
from unmask.evaluation.strategy_names import StrategyName
from unmask.models.adapter.probing import probe_gradients


@dataclass(frozen=True)
class Strategy:
    """An attack strategy that runs in a batch of its own."""

    name: StrategyName
    run: StrategyFn
    attacks_all: bool = False  # every sample gets a first attempt, not only the calibration set


def get_chunk_size(state: AttackState, config: AuditConfig) -> int:
    """Return the number of samples that a strategy attacks at once, which bounds its memory."""
    return max(state.model.batch_size, config.max_chunk_values // state.images[0].numel())


class AttackScheduler:
    """Runs the initial PGD, rounds of strategies, and the final attacks on one `AttackState`.

    Args:
        extra_strategies: Run in each round, after the standard strategies.
        is_exhaustive: Run every strategy on every sample, at every level.
        has_faithful_proxy: Internal logits that give the model's predictions have been attacked
            already. The full Square then runs only where a short one succeeds, and
            `config.max_failed_levels` applies.
        stops_early: Continue a strategy only where it reduces margins, and stop after a level
            without success. On a stochastic model, whose noise mimics both, stop after level 0.

    Attributes:
        has_local_optima: Restarts reduced margins much further than refinement.
        zero_gradient_count: The number of samples whose margin the initial PGD did not reduce.
        is_unconverged: The last level or round still found adversarial examples.
    """

    def __init__(
        self,
        state: AttackState,
        config: AuditConfig,
        extra_strategies: Sequence[Strategy] = (),
        *,
        is_exhaustive: bool = False,
        has_faithful_proxy: bool = False,
        stops_early: bool = False,
    ) -> None:
        self._state, self._config, self._extra_strategies = state, config, extra_strategies
        self._is_exhaustive = is_exhaustive
        self._has_faithful_proxy = has_faithful_proxy
        self._stops_early = stops_early
        self._chunk_size = get_chunk_size(state, config)
        sample_count = len(state.images)
        self._initial_reductions: FloatArray = np.zeros(sample_count)
        self._margin_scale = 0.0
        self._sample_scales: FloatArray = np.ones(sample_count)
        self._needs_black_box = np.full(sample_count, is_exhaustive)
        self._black_box_probes: list[bool] = []  # `_needs_black_box` of each sample probed
        self._last_success_level = -1
        self.has_local_optima = False
        self.zero_gradient_count = 0
        self.is_unconverged = False
        self._read_state()

    @property
    def is_black_box(self) -> bool:
        """Whether a few random queries compete with the gradients on many samples."""
        probes = self._black_box_probes
        return sum(probes) > self._config.black_box_fraction * len(probes)

    def run(self) -> None:
        if self._state.threat.is_empty:
            return
        if self._is_remaining.any():
            self._run_initial_pgd()
        if self._is_remaining.any():
            self._run_rounds()
        self._run_full_square()
        self._refine_close_margins()

    def _read_state(self) -> None:
        """Copy the margins to the host, in one transfer."""
        state = self._state
        count = min(self._config.targets_per_attempt, state.class_margins.shape[1])
        closest_margins, closest_classes = state.class_margins.topk(count, largest=False)
        columns = state.is_adversarial[:, None], state.margins[:, None]
        table = (
            torch.cat([*columns, closest_margins, closest_classes], 1).cpu().numpy().astype(float)
        )
        self._is_remaining: BoolArray = table[:, 0] == 0
        self._margins: FloatArray = table[:, 1]
        self._closest = descent.ClosestClasses(
            classes=table[:, -count:].astype(int),
            margins=table[:, 2:-count] / self._sample_scales[:, None],
        )

    def _verify(self, name: StrategyName) -> BoolArray:
        """Verify the candidates, and return the mask of the new adversarial examples."""
        was_remaining = self._is_remaining
        self._state.verify_candidates(name)
        self._read_state()
        return was_remaining & ~self._is_remaining

    def _to_device(self, values: NDArray[np.generic]) -> torch.Tensor:
        return torch.as_tensor(values, device=self._state.images.device)

    def _run_initial_pgd(self) -> None:
        """Attack every sample, and derive the margin scales from the reductions."""
        state, config, model = self._state, self._config, self._state.model
        is_attacked = self._is_remaining
        indices = self._to_device(is_attacked.nonzero()[0])
        clean_margins = state.criterion.compute_margin(state.clean_logits)
        was_obfuscated = model.properties.has_obfuscated_gradients
        for _ in range(2):  # the second iteration uses BPDA, if the first shows the need for it
            for chunk in state.get_active_indices().split(self._chunk_size):
                strategies.run_initial_pgd(state, config, chunk)
            reductions = (clean_margins - state.margins).where(state.is_attackable, 0)
            # Gradients may be blocked only on samples or perturbations that were not probed.
            order = reductions[indices].argsort(stable=True)
            least_reduced = indices[order[: config.gradient_probe_count]]
            with model.use_exact_path():
                probe_gradients(model, state.best_candidates[least_reduced])
            if model.properties.has_obfuscated_gradients == was_obfuscated:
                break
            was_obfuscated = True
        self._initial_reductions = reductions.cpu().numpy().astype(float)
        attacked_reductions = self._initial_reductions[is_attacked]
        self._margin_scale = max(0.0, float(np.median(attacked_reductions)))
        if self._margin_scale > 0:  # a few samples may have far larger margins than the rest
            max_reduction = config.sample_scale_ratio * self._margin_scale
            self._sample_scales = (self._initial_reductions / max_reduction).clip(1)
        self.zero_gradient_count = int((attacked_reductions <= 0).sum())
        self._verify(StrategyName.INITIAL_PGD)

    def _run_rounds(self) -> None:
        state, config, properties = self._state, self._config, self._state.model.properties
        is_calibration = self._select_calibration_set()
        restarts: StrategyHistory | None = None

        def create_history(
            name: StrategyName, threshold: Threshold, level_count: int = config.max_levels
        ) -> StrategyHistory:
            if self._is_exhaustive:
                threshold = Threshold(math.inf, 1)
            elif self._stops_early:
                threshold = Threshold(0, 0)
            if name in config.disabled_strategies:
                level_count = 0
            return StrategyHistory(name, threshold, level_count, is_calibration.copy(), restarts)

        steps = []
        if properties.has_nonzero_gradients or not self._stops_early:
            screening = strategies.TargetScreening(state, config, self._margin_scale)
            history = create_history(
                StrategyName.TARGET_SCREENING,
                config.screening_threshold,
                min(config.max_levels, screening.level_count),
            )
            history.is_required |= screening.is_priority.cpu().numpy()
            steps.append(partial(self._run_strategy, history, screening))
            restarts = create_history(StrategyName.RESTARTS, config.restart_threshold)
            refinement = create_history(StrategyName.REFINEMENT, config.refinement_threshold)
            planner = descent.SlotPlanner(config, self._closest, properties.class_count)
            steps.append(partial(self._run_descents, refinement, restarts, planner))
        if not (self._stops_early and properties.is_stochastic):
            history = create_history(StrategyName.SQUARE, config.square_threshold)
            steps.append(partial(self._run_strategy, history, strategies.run_short_square))
        for strategy in self._extra_strategies:
            history = create_history(strategy.name, config.optional_threshold)
            history.is_required |= strategy.attacks_all
            steps.append(partial(self._run_strategy, history, strategy.run))

        for _ in range(config.max_rounds):
            remaining_count = self._is_remaining.sum()
            if not sum(run_step() for run_step in steps):
                break
        else:
            self.is_unconverged = bool(self._is_remaining.sum() < remaining_count)
        self.is_unconverged |= self._last_success_level == config.max_levels - 1
        if restarts is not None:
            smooth_threshold = config.local_optimum_threshold * self._margin_scale
            self.has_local_optima = bool(
                restarts.reduction_estimates.max(initial=0) > smooth_threshold
            )

    def _select_calibration_set(self) -> BoolArray:
        """Return a mask of the samples that every strategy attacks once, since margins may mislead.

        These are a sample stratified by class and margin, and those whose margins the initial PGD
        did not reduce.
        """
        state, config = self._state, self._config
        margins = self._create_allocator().margins
        ranked = margins.argsort(stable=True)[: self._is_remaining.sum()]
        min_count = min(
            config.calibration_min_count, len(margins) // config.calibration_min_count_divisor
        )
        count = max(1, min_count, round(config.calibration_sqrt_factor * math.sqrt(len(ranked))))
        count = min(len(ranked), count)
        labels = state.criterion.labels.cpu().numpy()
        sorted_by_class = ranked[labels[ranked].argsort(stable=True)]
        jitter = torch.rand(count, generator=state.generator, device=state.images.device)
        positions = (np.arange(count) + jitter.cpu().numpy()) * len(ranked) / count
        is_selected = np.zeros(len(margins), bool)
        is_selected[sorted_by_class[positions.astype(int).clip(max=len(ranked) - 1)]] = True
        if not self._has_faithful_proxy:
            is_selected |= self._initial_reductions <= config.negligible_margin * self._margin_scale
        return is_selected

    def _create_allocator(self) -> Allocator:
        config, level_limit = self._config, self._config.max_levels
        if self._stops_early:
            is_stochastic = self._state.model.properties.is_stochastic
            level_limit = 1 if is_stochastic else self._last_success_level + 2
        elif self._has_faithful_proxy:
            level_limit = self._last_success_level + 1 + config.max_failed_levels
        margins = np.where(self._is_remaining, self._margins.clip(0) / self._sample_scales, np.inf)
        return Allocator(config, margins, self._margin_scale, level_limit)

    def _run_strategy(self, history: StrategyHistory, run: StrategyFn) -> int:
        """Run the attempts that are due, and return their number."""
        attempts = self._create_allocator().select_attempts(history)
        if not len(attempts):
            return 0
        state, level = self._state, int(np.median(attempts.levels))
        previous_margins, initial_pass_count = self._margins, state.model.passes.total
        for start in range(0, len(attempts), self._chunk_size):
            indices = attempts.indices[start : start + self._chunk_size]
            scales = self._to_device(self._sample_scales[indices, None].astype(np.float32))
            context = StrategyContext(state, self._config, self._to_device(indices), level, scales)
            run(context)
        pass_counts = np.full(len(attempts), state.model.passes.total - initial_pass_count)
        is_success = self._verify(history.name)[attempts.indices]
        reductions = self._subtract_noise((previous_margins - self._margins)[attempts.indices])
        self._record(attempts, reductions, pass_counts / len(attempts), is_success)
        if history.name is StrategyName.SQUARE and not self._black_box_probes:
            self._mark_black_box_samples(attempts.indices, reductions, is_success)
        return len(attempts)

    def _run_descents(
        self, refinement: StrategyHistory, restarts: StrategyHistory, planner: descent.SlotPlanner
    ) -> int:
        """Run the attempts that are due of both strategies in one batch; return their number."""
        state, config, allocator = self._state, self._config, self._create_allocator()
        selected = [allocator.select_attempts(history) for history in (refinement, restarts)]
        if not any(selected):
            return 0
        planner.closest = self._closest
        filled = allocator.fill_batch(selected, planner.count_slots, state.model.min_batch_size)
        groups = [attempts for attempts in filled if len(attempts)]
        parts = [planner.create_slots(attempts) for attempts in groups]
        slots = descent.concatenate_slots([part for part, _ in parts])
        best_margins, initial_pass_count = self._margins.copy(), state.model.passes.total
        # The attempts that only fill the batch must not lengthen it.
        due_count = sum(len(part.indices) for part, _ in parts[: sum(map(bool, selected))])
        is_mostly_fine = slots.uses_fine_steps[:due_count].mean() > 0.5
        step_count = config.fine_steps if is_mostly_fine else config.coarse_steps
        slot_margins = descent.run_descents(state, config, slots, step_count, self._chunk_size)
        passes_per_slot = (state.model.passes.total - initial_pass_count) / len(slot_margins)
        is_success = self._verify(StrategyName.REFINEMENT)

        # Each reduction is relative to the earlier attempts' best margin, as in a sequential run.
        start = 0
        for attempts, (_, positions) in zip(groups, parts, strict=True):
            previous_margins = best_margins[attempts.indices]
            margins = previous_margins.copy()
            np.minimum.at(margins, positions, slot_margins[start : start + len(positions)])
            start += len(positions)
            best_margins[attempts.indices] = margins
            is_first_success = is_success[attempts.indices] & (margins < 0)
            is_success[attempts.indices[is_first_success]] = False
            for index in attempts.indices[is_first_success]:
                state.attack_names[index] = attempts.history.name
            reductions = self._subtract_noise(previous_margins - margins)
            self._record(
                attempts, reductions, passes_per_slot * np.bincount(positions), is_first_success
            )
        if not self._stops_early:  # a model that the initial PGD fits poorly has local optima
            excess = (
                refinement.reduction_estimates[:1].sum()
                - config.local_optimum_threshold * self._margin_scale
            )
            restarts.min_threshold = config.refinement_excess_weight * float(excess)
        return sum(map(len, groups))

    def _record(
        self,
        attempts: Attempts,
        reductions: FloatArray,
        pass_counts: FloatArray,
        is_success: BoolArray,
    ) -> None:
        scaled_reductions = reductions / self._sample_scales[attempts.indices]
        attempts.history.record_attempts(attempts, scaled_reductions, pass_counts, self._config)
        self._last_success_level = int(
            attempts.levels[is_success].max(initial=self._last_success_level)
        )

    def _subtract_noise(self, reductions: FloatArray) -> FloatArray:
        """Remove the part of each reduction that noise or rounding could explain."""
        model = self._state.model
        noise_bound = self._config.noise_std_count * model.margin_std + model.search_error
        return (reductions - noise_bound).clip(0)

    def _mark_black_box_samples(
        self, indices: IntArray, reductions: FloatArray, is_success: BoolArray
    ) -> None:
        """Mark the samples on which a short Square has competed with the initial PGD."""
        needs_black_box = is_success
        if not self._has_faithful_proxy:
            ratio = self._config.black_box_reduction_ratio
            needs_black_box = reductions >= ratio * self._initial_reductions[indices]
        self._needs_black_box[indices] |= needs_black_box
        self._black_box_probes += needs_black_box.tolist()

    def _run_full_square(self) -> None:
        (indices,) = ((self._needs_black_box | self.is_black_box) & self._is_remaining).nonzero()
        if len(indices):
            for chunk in self._to_device(indices).split(self._chunk_size):
                run_square_attack(self._state, chunk, self._config.black_box_queries)
            self._verify(StrategyName.SQUARE)

    def _refine_close_margins(self) -> None:
        """Refine in float32 the margins that are within the error of a reduced precision."""
        state, config = self._state, self._config
        max_margin = config.close_margin_factor * state.model.search_error
        (indices,) = (self._is_remaining & (self._margins < max_margin)).nonzero()
        if not (max_margin and len(indices)):
            return
        state.recompute_margins(self._to_device(indices))
        uses_fine_steps = np.ones(len(indices), bool)
        slots = descent.Slots(
            indices,
            np.full_like(indices, descent.UNTARGETED),
            is_restart=~uses_fine_steps,
            uses_fine_steps=uses_fine_steps,
        )
        with state.model.use_exact_path():
            descent.run_descents(state, config, slots, config.fine_steps, self._chunk_size)
        self._verify(StrategyName.REFINEMENT)
