"""The audit's attack strategies. Each attacks some samples once, at the budget of their level."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from unmask.attacks import losses
from unmask.attacks.compaction import MAX_SYNCHRONOUS_BATCH_SIZE
from unmask.attacks.g_pga import make_guided_loss
from unmask.attacks.gradient_ascent import make_geometric_schedule
from unmask.attacks.pgd import generate_transfer_examples
from unmask.attacks.square import propose_square
from unmask.attacks.state import AttackState, Loss
from unmask.evaluation.audit.config import AuditConfig, Budget
from unmask.models.adapter.model_adapter import GradientMode

# (logits, labels) -> one loss per sample, to maximize
UserLoss = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class StrategyContext:
    """The arguments of one run of a strategy."""

    state: AttackState
    config: AuditConfig
    indices: Tensor  # the samples to attack
    level: int  # the median number of earlier attempts on them
    sample_scales: Tensor  # N×1; multiplies the margin scale

    def get_budget(self, budget: Budget) -> int:
        return min(budget.initial * 2**self.level, budget.maximum)


StrategyFn = Callable[[StrategyContext], None]


def run_initial_pgd(
    state: AttackState, config: AuditConfig, indices: Tensor, targets: Tensor | None = None
) -> None:
    """Take large steps between extreme points, which nearly solves a smooth model."""
    with state.model.limit_eot_samples(config.initial_eot_samples):
        state.attempt(
            indices,
            state.images[indices],
            losses.margin(state.criterion[indices], targets),
            config.initial_step_sizes,
            momentum=config.coarse_momentum,
            gradient_mode=replace(
                state.model.best_gradient_mode, smoothing=config.initial_smoothing
            ),
        )


class TargetScreening:
    """Run the initial PGD towards the most promising classes that have not been targeted yet.

    The margin of a distant class may fall faster than that of a close one, so classes are ranked
    by the final margin that a linear approximation predicts. That costs one backward pass each.
    """

    def __init__(self, state: AttackState, config: AuditConfig, margin_scale: float) -> None:
        self._tolerance = config.screening_tolerance * margin_scale
        self._predicted_margins = torch.full_like(state.class_margins, torch.inf)
        self._is_screened = state.class_margins.isinf()
        self._is_screened.scatter_(1, state.class_margins.argmin(1, keepdim=True), True)
        # A class that lost much of its margin without being the target may lose all of it as one.
        clean_margins = state.criterion.compute_class_margins(state.clean_logits)
        is_reduced = config.screening_priority_ratio * state.class_margins < clean_margins
        self.is_priority = (is_reduced & ~self._is_screened).any(1)
        class_count = state.criterion.count_target_classes(state.model.properties.class_count) - 1
        self.level_count = math.ceil(class_count / config.screening_class_count)

    def __call__(self, context: StrategyContext) -> None:
        state, config, indices = context.state, context.config, context.indices
        self._predict_margins(state, config, indices)
        predicted_margins = self._predicted_margins[indices]
        target_count = min(config.targets_per_attempt, predicted_margins.shape[1])
        margins, targets = predicted_margins.topk(target_count, largest=False)
        max_margins = state.margins[indices, None] + self._tolerance * context.sample_scales
        rows, columns = (margins <= max_margins).nonzero().unbind(1)
        indices, targets = indices[rows], targets[rows, columns]
        self._predicted_margins[indices, targets] = torch.inf
        run_initial_pgd(state, config, indices, targets)

    def _predict_margins(self, state: AttackState, config: AuditConfig, indices: Tensor) -> None:
        images, criterion = state.images[indices], state.criterion[indices]
        threat, is_screened = state.threat[indices], self._is_screened[indices]
        unscreened_margins = state.class_margins[indices].masked_fill(is_screened, torch.inf)
        target_count = min(config.screening_class_count, int((~is_screened).sum(1).min()))
        targets = unscreened_margins.topk(target_count, largest=False).indices

        def compute_logit_differences(logits: Tensor, batch: slice) -> Tensor:
            return criterion[batch].compute_logit_differences(logits, targets[batch])

        def predict_reduction(gradients: Tensor, _: Tensor, batch: slice) -> Tensor:
            start = images[batch]
            end = threat[batch].maximize_linear(start, gradients)
            return ((end - start) * gradients).sum((1, 2, 3))

        mode = replace(state.model.best_gradient_mode, smoothing=config.initial_smoothing)
        reductions = state.model.reduce_loss_gradients(
            images, compute_logit_differences, predict_reduction, mode
        )
        clean_margins = -compute_logit_differences(state.clean_logits[indices], slice(None))
        self._predicted_margins[indices[:, None], targets] = clean_margins - reductions
        self._is_screened[indices[:, None], targets] = True


def run_short_square(context: StrategyContext) -> None:
    """Run the gradient-free Square attack from the best candidate so far."""
    state, config, indices = context.state, context.config, context.indices
    query_count, max_steps = context.get_budget(config.square_queries), config.square_max_steps
    if context.level > 0 and state.model.min_batch_size > MAX_SYNCHRONOUS_BATCH_SIZE:
        max_steps = config.square_max_wide_steps
    proposal_count = max(
        math.ceil(query_count / max_steps),
        state.model.count_copies_per_batch(len(indices)),
    )
    step_count = math.ceil(query_count / proposal_count)
    repeated = indices.repeat(proposal_count)
    images, threat = state.images[repeated], state.threat[repeated]
    for area_fraction in make_geometric_schedule(step_count, *config.square_area_fractions):
        proposals = propose_square(
            threat, images, state.best_candidates[repeated], area_fraction, state.generator
        )
        state.evaluate_candidates(repeated, proposals)


def run_reject_bypass(context: StrategyContext) -> None:
    """Ignore the reject class at first: a confident error may lie beyond a rejected region."""
    state, config, indices = context.state, context.config, context.indices
    target_count = state.criterion.count_target_classes(state.model.properties.class_count)
    targets = state.class_margins[indices].argsort(1)[:, context.level % target_count]
    step_count = context.get_budget(config.reject_bypass_steps)
    positions, candidates = state.run_pgd(
        indices,
        state.sample_random_starts(indices),
        losses.margin(replace(state.criterion[indices], reject_class=None), targets),
        _make_cosine_schedule(step_count),
        gradient_mode=state.model.best_gradient_mode,
    )
    refinement_steps = config.reject_bypass_refinement_factor * step_count
    _run_fine_pgd(state, config, indices[positions], candidates, refinement_steps)


def run_transfer(context: StrategyContext) -> None:
    """Refine the result of PGD on the surrogate."""
    state, config, indices = context.state, context.config, context.indices
    step_count = context.get_budget(config.transfer_steps)
    starts = generate_transfer_examples(state, indices, step_count)
    _run_fine_pgd(state, config, indices, starts, step_count)


def run_g_pga(context: StrategyContext) -> None:
    """Run G-PGA from the clean image at level 0, and from random starts later."""
    state, config, indices = context.state, context.config, context.indices
    state.attempt(
        indices,
        state.images[indices] if context.level == 0 else state.sample_random_starts(indices),
        make_guided_loss(state, indices),
        [config.g_pga_step_size] * context.get_budget(config.g_pga_steps),
        gradient_mode=state.model.best_gradient_mode,
    )


def make_adaptive_strategy(
    gradient_mode: GradientMode, user_loss: UserLoss | None = None
) -> StrategyFn:
    """Return a strategy that maximizes `user_loss`, or the margin loss, under `gradient_mode`."""

    def run_adaptive_pgd(context: StrategyContext) -> None:
        state, config, indices = context.state, context.config, context.indices
        criterion = state.criterion[indices]
        state.attempt(
            indices,
            state.sample_random_starts(indices),
            _bind_labels(user_loss, criterion.labels) if user_loss else losses.margin(criterion),
            _make_cosine_schedule(context.get_budget(config.adaptive_steps)),
            momentum=config.coarse_momentum,
            gradient_mode=gradient_mode,
        )

    return run_adaptive_pgd


def refine_custom_starts(state: AttackState, config: AuditConfig, starts: Tensor) -> None:
    """Project the user's `starts` into the perturbation set, and refine them."""
    indices = state.survivors()
    projected = state.threat[indices].project(state.images[indices], starts[indices])
    _run_fine_pgd(state, config, indices, projected, config.custom_start_steps)


def _run_fine_pgd(
    state: AttackState, config: AuditConfig, indices: Tensor, starts: Tensor, step_count: int
) -> None:
    state.attempt(
        indices,
        starts,
        losses.margin(state.criterion[indices]),
        make_geometric_schedule(step_count, *config.fine_step_sizes),
        momentum=config.fine_momentum,
        gradient_mode=state.model.best_gradient_mode,
    )


def _bind_labels(user_loss: UserLoss, labels: Tensor) -> Loss:
    return lambda logits, _, positions: user_loss(logits, labels[positions])


def _make_cosine_schedule(step_count: int) -> list[float]:
    return [(1 + math.cos(math.pi * step / step_count)) / 2 for step in range(step_count)]
