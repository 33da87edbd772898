"""The scheduler's choice of attempts and slots."""

import numpy as np
import pytest

from unmask.evaluation.audit.allocation import Allocator, Attempts, StrategyHistory
from unmask.evaluation.audit.config import AuditConfig, Threshold
from unmask.evaluation.audit.descent import UNTARGETED, ClosestClasses, SlotPlanner
from unmask.evaluation.strategy_names import StrategyName

CONFIG = AuditConfig()


def create_history(sample_count):
    return StrategyHistory(
        StrategyName.REFINEMENT, Threshold(0, 0), 10, np.zeros(sample_count, bool)
    )


@pytest.mark.parametrize("seed", range(10))
def test_filled_batch_has_full_width_and_skips_no_level(seed):
    rng = np.random.default_rng(seed)
    history = create_history(40)
    history.reduction_estimates[:] = rng.random(10) ** 3  # not monotonic
    history.levels[:] = rng.integers(0, 4, 40)
    allocator = Allocator(CONFIG, rng.random(40), margin_scale=1, level_limit=10)
    selected = allocator.select_attempts(history)
    groups = allocator.fill_batch([selected], lambda attempts: np.ones(len(attempts), int), 64)
    indices, levels = (
        np.concatenate([getattr(group, name) for group in groups]) for name in ("indices", "levels")
    )
    assert len(indices) == 64
    for index in set(indices):
        offsets = levels[indices == index] - history.levels[index]
        assert offsets.tolist() == list(range(len(offsets)))


def test_refinement_targets_each_close_class_once_when_their_order_changes():
    attempts = Attempts(create_history(1), np.array([0]), np.array([0]), first_threshold=1)
    closest = ClosestClasses(np.array([[4, 1, 2]]), np.array([[0.1, 0.5, 2]]))
    planner = SlotPlanner(CONFIG, closest, class_count=5)
    assert planner.create_slots(attempts)[0].targets.tolist() == [UNTARGETED, 1]
    planner.closest = ClosestClasses(np.array([[4, 2, 1]]), np.array([[0.1, 0.3, 0.5]]))
    assert planner.create_slots(attempts)[0].targets.tolist() == [UNTARGETED, 2]
    assert planner.create_slots(attempts)[0].targets.tolist() == [UNTARGETED]
