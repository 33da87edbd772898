"""Run the audit just below each sample's distance, for what the descents cannot find."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from unmask.evaluation.audit.config import DEFAULT_AUDIT_CONFIG, AuditConfig
from unmask.evaluation.audit.phases import search_examples
from unmask.evaluation.audit.strategies import UserLoss
from unmask.evaluation.metrics import AttackStatistics
from unmask.evaluation.min_distance.config import DistanceConfig
from unmask.evaluation.min_distance.stages import run_stages
from unmask.evaluation.min_distance.tracker import DistanceTracker
from unmask.models.adapter.internals import find_internals
from unmask.models.adapter.model_adapter import ModelAdapter
from unmask.models.adapter.sampling import select_evenly


def run_audits(
    tracker: DistanceTracker,
    config: DistanceConfig,
    nominal_eps: float,
    loss: UserLoss | None,
    approximation: ModelAdapter | None,
) -> AttackStatistics:
    """Audit each sample just below its distance, until that fails.

    On a plain network without local optima the descents suffice, so a few samples are tried first.
    """
    state, is_black_box = tracker.state, False
    properties = state.model.properties

    def audit_samples(is_selected: Tensor, epsilons: Tensor, audit_config: AuditConfig) -> Tensor:
        nonlocal is_black_box
        tracker.reset_state(is_selected, epsilons)
        statistics = search_examples(state, audit_config, loss, approximation).statistics
        is_black_box |= statistics.black_box_images > 0 and audit_config is not config.check_config
        is_closer = tracker.collect_examples()
        # An audit stops at its first success, which is seldom the closest point of that optimum.
        tracker.bisect_examples(is_closer, config.bisection_steps)
        run_stages(tracker, replace(config, stages=config.stages[-1:]), is_closer, nominal_eps)
        return is_closer

    is_plain = not (
        properties.has_obfuscated_gradients
        or properties.is_discontinuous
        or state.criterion.reject_class is not None
        or any(argument is not None for argument in (state.surrogate, loss, approximation))
        or find_internals(state.model, state.images, state.criterion.reject_class)
    )
    is_open = tracker.is_attacked.clone()
    found_count = int(tracker.distances.isfinite().sum())
    if is_plain and found_count and config.checks_plain_networks:
        is_checked = torch.zeros_like(is_open)
        ranked = tracker.distances.argsort(stable=True)[:found_count]
        count = min(config.check_sample_count, math.ceil(found_count / config.check_sample_divisor))
        is_checked[select_evenly(ranked.flip(0), count)] = True
        epsilons = config.check_fraction * tracker.distances
        success_count = audit_samples(is_checked, epsilons, config.check_config).sum()
        if success_count <= config.max_check_success_fraction * is_checked.sum():
            is_open &= tracker.distances.isinf()

    # Where the descents have mostly failed, the audits must find the examples on their own.
    is_mostly_found = 2 * found_count > int(tracker.is_attacked.sum())
    has_useful_gradients = properties.has_nonzero_gradients and is_mostly_found
    audit_config = config.audit_config if has_useful_gradients else DEFAULT_AUDIT_CONFIG
    reductions = torch.full_like(tracker.distances, config.initial_reduction)
    has_succeeded = torch.zeros_like(is_open)
    search_eps = nominal_eps  # for the samples without an example
    for _ in range(config.max_audit_count):
        if not is_open.any():
            break
        is_found = tracker.distances.isfinite()
        epsilons = (tracker.distances * (1 - reductions)).where(is_found, search_eps)
        is_closer = audit_samples(is_open, epsilons, audit_config)
        has_succeeded |= is_closer
        changed = (2 * reductions).clamp_max(config.max_reduction).where(is_closer, reductions / 4)
        reductions = changed.where(is_found, config.max_reduction / 2)
        can_shrink = has_succeeded & (reductions >= config.min_reduction)
        is_open &= can_shrink | (~is_found & (search_eps < tracker.threat.eps))
        search_eps *= config.search_growth
    return AttackStatistics(
        black_box_images=int(tracker.is_attacked.sum()) if is_black_box else 0,
        still_gaining=bool(is_open.any()),
        is_guided=state.surrogate is not None,
    )
