"""Spend a given number of passes on diversified restarts, mostly on the smallest margins.

The hardest adversarial examples lie in a narrow local optimum, and only just cross the decision
boundary. So diverse restarts locate the optimum, and refinements of the best one converge.
"""

import numpy as np
from torch import Tensor

from unmask.attacks.autoattack import estimate_passes
from unmask.attacks.state import AttackState
from unmask.evaluation.audit.config import AuditConfig
from unmask.evaluation.audit.descent import UNTARGETED, Slots, run_descents
from unmask.evaluation.audit.scheduler import get_chunk_size
from unmask.evaluation.strategy_names import StrategyName


def run_thorough_restarts(state: AttackState, config: AuditConfig) -> None:
    """Run restarts whose budget, plus AutoAttack after them, is below twice AutoAttack's cost."""
    autoattack_passes = estimate_passes(state.model.properties.class_count)
    pass_budget = config.thorough_budget_fraction * autoattack_passes * len(state.survivors())
    # AutoAttack does not have to run on a sample that is attacked successfully here.
    run_restarts(state, config, pass_budget, passes_per_success=autoattack_passes)


def run_restarts(
    state: AttackState, config: AuditConfig, pass_budget: float, passes_per_success: float = 0.0
) -> None:
    """Attack the robust samples until the model has made about `pass_budget` more passes.

    Args:
        passes_per_success: Added to the budget for each adversarial example found.
    """
    model = state.model
    if state.threat.is_empty or not model.properties.has_nonzero_gradients:
        return
    passes_per_slot = model.eot_samples * (2 * config.fine_steps + 1)
    passes_per_generation = (1 + config.restart_count.maximum) * passes_per_slot
    pass_limit, generation = float(model.passes.total), 0
    for fraction in config.restart_phase_fractions:
        pass_limit += pass_budget / len(config.restart_phase_fractions)
        while len(indices := state.survivors()):
            phase_size = max(config.restart_min_phase_size, round(fraction * len(indices)))
            count = min(phase_size, int((pass_limit - model.passes.total) // passes_per_generation))
            if count < 1:
                break
            indices = indices[state.margins[indices].argsort(stable=True)[:count]]
            slots = _create_slots(state, config, indices, generation)
            run_descents(state, config, slots, config.fine_steps, get_chunk_size(state, config))
            pass_limit += passes_per_success * state.verify_candidates(StrategyName.RESTARTS)
            generation += 1


def _create_slots(
    state: AttackState, config: AuditConfig, indices: Tensor, generation: int
) -> Slots:
    """Return one refinement and several restarts for each sample. One restart is targeted."""
    class_count = state.criterion.count_target_classes(state.model.properties.class_count)
    rank = (generation + 1) % min(config.targets_per_attempt, class_count)
    slot_count = 1 + config.restart_count.maximum
    targets = np.full((len(indices), slot_count), UNTARGETED)
    targets[:, -1] = state.class_margins[indices].argsort(1)[:, rank].cpu().numpy()
    return Slots(
        indices.cpu().numpy().repeat(slot_count),
        targets.flatten(),
        is_restart=np.tile(np.arange(slot_count) > 0, len(indices)),
        uses_fine_steps=np.ones(targets.size, bool),
    )
