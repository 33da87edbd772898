"""CR Attack (Efficient Robustness Evaluation via Constraint Relaxation).

Targeted PGD that alternates between an enlarged ball and the ε-ball. Its thresholds are absolute
logit differences, as published, so its result depends on the scale of the logits.
"""

import math

from torch import Tensor

from unmask.attacks import losses
from unmask.attacks.gradient_ascent import run_gradient_ascent
from unmask.attacks.state import AttackState, make_objective
from unmask.models.adapter.model_adapter import STANDARD_GRADIENT

CYCLE_COUNT = 5
STEPS_PER_PHASE = 10
RESTART_COUNT = 4
MAX_RESTART_MARGIN = 0.05


def cr(state: AttackState) -> None:
    """Rank the classes by untargeted PGD, then attack the ⌈ln(classes)⌉ closest ones."""
    sample_indices = state.survivors()
    start = state.sample_random_starts(sample_indices)
    ranking_step_sizes = [0.25 if step == 5 else 0.5 for step in range(10)]
    loss = losses.cross_entropy(state.criterion[sample_indices])
    active_indices, adv_images = state.run_pgd(sample_indices, start, loss, ranking_step_sizes)
    sample_indices = sample_indices[active_indices]
    if not len(sample_indices):
        return
    logits = state.evaluate_candidates(sample_indices, adv_images)
    margins = state.criterion[sample_indices].compute_class_margins(logits)
    class_count = state.model.properties.class_count
    target_count = min(
        math.ceil(math.log(class_count)), state.criterion.count_target_classes(class_count)
    )
    ranked_targets = margins.topk(target_count, largest=False).indices
    for run_index in range(1 + RESTART_COUNT):
        for targets in ranked_targets.T:
            active_mask = state.is_active(sample_indices)
            if run_index > 0:
                active_mask &= state.class_margins[sample_indices, targets] < MAX_RESTART_MARGIN
            run_targeted_relaxation(state, sample_indices[active_mask], targets[active_mask])


def run_targeted_relaxation(
    state: AttackState, sample_indices: Tensor, targets: Tensor, margin_scale: float = 1.0
) -> None:
    """Run once toward `targets`, dropping samples whose margin exceeds step size × margin_scale."""
    adv_images = state.sample_random_starts(sample_indices)
    for cycle in range(CYCLE_COUNT):
        step_size = max(0.5 / 2**cycle, 0.05)
        step_sizes = [step_size] * STEPS_PER_PHASE

        # Phase 1: PGD in the enlarged ball.
        active_indices, adv_images = _run_relaxed_pgd(
            state, sample_indices, targets, adv_images, step_size
        )
        sample_indices, targets = sample_indices[active_indices], targets[active_indices]

        # Phase 2: PGD in the ε-ball.
        adv_images = state.threat[sample_indices].project(state.images[sample_indices], adv_images)
        loss = losses.margin(state.criterion[sample_indices], targets)
        active_indices, adv_images = state.run_pgd(sample_indices, adv_images, loss, step_sizes)
        sample_indices, targets = sample_indices[active_indices], targets[active_indices]
        is_close = state.class_margins[sample_indices, targets] <= step_size * margin_scale
        sample_indices, targets = sample_indices[is_close], targets[is_close]
        adv_images = adv_images[is_close]

        # Phase 3: PGD after shrinking the perturbation and adding noise.
        images, threat = state.images[sample_indices], state.threat[sample_indices]
        noise = threat.scaled(step_size).noise(images, state.generator)
        adv_images = threat.scaled(1 - step_size).project(images, adv_images)
        adv_images = threat.project(images, adv_images + noise)
        loss = losses.margin(state.criterion[sample_indices], targets)
        active_indices, adv_images = state.run_pgd(sample_indices, adv_images, loss, step_sizes)
        sample_indices, targets = sample_indices[active_indices], targets[active_indices]


def _run_relaxed_pgd(
    state: AttackState, sample_indices: Tensor, targets: Tensor, start: Tensor, step_size: float
) -> tuple[Tensor, Tensor]:
    """Run PGD with budget (1 + step_size) ε; the candidates are projections onto the ε-ball."""
    images, threat = state.images[sample_indices], state.threat[sample_indices]
    loss = losses.margin(state.criterion[sample_indices], targets)

    def compute_gradients(active_indices: Tensor, adv_images: Tensor) -> tuple[Tensor, Tensor]:
        candidates = threat[active_indices].project(images[active_indices], adv_images)
        state.evaluate_candidates(sample_indices[active_indices], candidates)
        _, gradients = state.model.compute_gradients(
            adv_images, make_objective(loss, active_indices), STANDARD_GRADIENT
        )
        return gradients, state.is_active(sample_indices[active_indices])

    relaxed_threat = threat.scaled(1 + step_size)
    step_sizes = [step_size / (1 + step_size)] * STEPS_PER_PHASE
    return run_gradient_ascent(
        relaxed_threat,
        images,
        start,
        compute_gradients,
        step_sizes,
        min_batch_size=state.model.min_batch_size,
    )
