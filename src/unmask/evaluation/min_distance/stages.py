"""Run the stages of boundary descents, each from the closest results of those before it."""

import math

import torch
from torch import Tensor

from unmask.attacks.gradient_ascent import make_geometric_schedule
from unmask.attacks.threat_model import select_images
from unmask.evaluation.audit.config import DEFAULT_AUDIT_CONFIG
from unmask.evaluation.audit.scheduler import get_chunk_size
from unmask.evaluation.min_distance.config import DistanceConfig
from unmask.evaluation.min_distance.descent import estimate_class_distances, run_boundary_descents
from unmask.evaluation.min_distance.tracker import DistanceTracker
from unmask.evaluation.strategy_names import StrategyName

# A descent's first ε, in multiples of the nominal one. A masked gradient suggests a far larger one.
MIN_INITIAL_EPS = 1e-3
MAX_INITIAL_EPS = 2


def run_stages(
    tracker: DistanceTracker, config: DistanceConfig, is_selected: Tensor, nominal_eps: float
) -> None:
    """Run `config.stages` on the selected samples, and verify the closest result of each."""
    state = tracker.state
    if not (is_selected.any() and state.model.properties.has_nonzero_gradients):
        return
    candidates = state.images.clone()
    max_descent_count = max(stage.descent_count for stage in config.stages)
    chunk_size = math.ceil(get_chunk_size(state, DEFAULT_AUDIT_CONFIG) / max_descent_count)
    for indices in is_selected.nonzero().flatten().split(chunk_size):
        candidates[indices] = _find_closest_candidates(tracker, config, indices, nominal_eps)
    tracker.submit_candidates(candidates, is_selected, StrategyName.BOUNDARY_DESCENT)
    if state.model.properties.is_stochastic:  # the descents stop several deviations too far
        tracker.bisect_examples(is_selected & tracker.distances.isfinite(), config.bisection_steps)


def _find_closest_candidates(
    tracker: DistanceTracker, config: DistanceConfig, indices: Tensor, nominal_eps: float
) -> Tensor:
    state, images = tracker.state, tracker.state.images[indices]
    if any(stage.start == "clean" for stage in config.stages):
        classes, estimates = estimate_class_distances(
            tracker, indices, config.screening_class_count
        )
        estimates = estimates.clamp_max(MAX_INITIAL_EPS * nominal_eps)
    # The closest results so far, as ranks × samples. One that failed has an infinite distance.
    pool, pool_distances = tracker.examples[indices][None], tracker.distances[indices][None]
    pool_factors = torch.ones_like(pool_distances)
    pool_size = max(stage.descent_count for stage in config.stages if stage.start == "best")
    columns = torch.arange(len(indices), device=indices.device)
    for stage in config.stages:
        count = min(stage.descent_count, classes.shape[1] if stage.start == "clean" else math.inf)
        ranks, targets = torch.arange(count, device=indices.device), None
        repeated = indices.repeat(len(ranks))
        if stage.start == "clean":
            starts, targets = state.images[repeated], classes.T[ranks].flatten()
            epsilons = estimates.T[ranks].flatten()
        else:
            starts = pool[ranks % (len(pool) if stage.start == "best" else 1)].flatten(0, 1)
            epsilons = tracker.compute_distances(state.images[repeated], starts)
        if stage.smoothing_factors:
            schedule = make_geometric_schedule(len(ranks), *stage.smoothing_factors)
            factors = images.new_tensor(schedule).repeat_interleave(len(indices))
        else:
            factors = pool_factors[ranks % len(pool)].flatten()
        epsilons = epsilons.clamp_min(MIN_INITIAL_EPS * nominal_eps)
        if stage.start == "random":
            threat = tracker.threat[repeated].with_epsilons(epsilons)
            starts = threat.random_extreme(state.images[repeated], state.generator)
        results, distances = run_boundary_descents(
            tracker, config, stage, repeated, starts, epsilons, factors, targets
        )
        pool = torch.cat([results.unflatten(0, (len(ranks), -1)), pool])
        pool_distances = torch.cat([distances.view(len(ranks), -1), pool_distances])
        pool_factors = torch.cat([factors.view(len(ranks), -1), pool_factors])
        pool_distances, order = pool_distances.sort(dim=0, stable=True)
        pool, pool_distances = pool[order[:pool_size], columns], pool_distances[:pool_size]
        pool_factors = pool_factors[order[:pool_size], columns]
    return select_images(pool_distances[0].isfinite(), pool[0], images)
