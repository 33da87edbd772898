"""PGD whose ε follows the decision boundary, along smoothed gradients.

Each step is a PGD step within the current ε, after a Newton step of ε toward a margin of 0. The
iterates thus alternate between both sides of the boundary while the step size decays (after FMN;
Pintor, Roli, Brendel and Biggio 2021).
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from unmask.attacks.gradient_ascent import make_geometric_schedule
from unmask.attacks.threat_model import compute_norms, normalize_per_sample, select_images
from unmask.evaluation.audit.config import DEFAULT_AUDIT_CONFIG
from unmask.evaluation.audit.descent import sample_logit_weights
from unmask.evaluation.min_distance.config import DistanceConfig, Stage
from unmask.evaluation.min_distance.tracker import DistanceTracker


def estimate_class_distances(
    tracker: DistanceTracker, indices: Tensor, class_count: int
) -> tuple[Tensor, Tensor]:
    """Return the `class_count` most likely wrong classes and their linearized distances, sorted."""
    state, order = tracker.state, tracker.threat.order
    images, criterion = state.images[indices], state.criterion[indices]
    threat = tracker.threat[indices]
    classes = state.rank_target_classes(indices)[:, :class_count]
    dual_order = {torch.inf: 1, 2: 2, 1: torch.inf}[order]

    def compute_logit_differences(logits: Tensor, batch: slice) -> Tensor:
        return criterion[batch].compute_logit_differences(logits, classes[batch])

    def estimate_distance(gradients: Tensor, differences: Tensor, batch: slice) -> Tensor:
        is_movable = torch.where(gradients > 0, images[batch] < 1, images[batch] > 0)
        slopes = compute_norms(threat[batch].apply_mask(gradients * is_movable), dual_order)
        return differences.abs() / slopes.flatten().clamp_min(1e-30)

    distances = state.model.reduce_loss_gradients(
        images, compute_logit_differences, estimate_distance, state.model.best_gradient_mode
    )
    distances, ranks = distances.nan_to_num(torch.inf).sort(dim=1, stable=True)
    return classes.gather(1, ranks), distances


def run_boundary_descents(
    tracker: DistanceTracker,
    config: DistanceConfig,
    stage: Stage,
    indices: Tensor,
    starts: Tensor,
    epsilons: Tensor,
    smoothing_factors: Tensor,
    targets: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Run one descent for each of `indices`. It reads nothing back from the device.

    Returns:
        The closest misclassified iterate of each, or else the last one; and its distance, which is
        infinite for the latter.
    """
    state, model = tracker.state, tracker.state.model
    images, criterion = state.images[indices], state.criterion[indices]
    base_threat, tolerances = tracker.threat[indices], tracker.tolerances[indices]
    clean_margins = criterion.compute_margin(state.clean_logits[indices], targets) + tolerances
    weight_norm = DEFAULT_AUDIT_CONFIG.diversified_weight_norm if stage.start == "random" else 0
    logit_weights = sample_logit_weights(state, len(indices), weight_norm)

    def compute_loss(
        step: int, step_size: float, logits: Tensor, _: Tensor, batch: slice
    ) -> Tensor:
        if criterion.targets is None:
            classes = None if targets is None else targets[batch]
            loss = -criterion[batch].compute_margin(logits, classes)
        else:
            temperatures = (
                DEFAULT_AUDIT_CONFIG.soft_margin_temperature * step_size * clean_margins[batch]
            )
            loss = -criterion[batch].compute_soft_margin(logits, temperatures.clamp_min(1e-12))
        if step < DEFAULT_AUDIT_CONFIG.diversified_step_fraction * stage.step_count:
            return loss + (logits * logit_weights[batch]).sum(1)
        return loss

    threat = base_threat.with_epsilons(epsilons)
    iterates = threat.project_continuous(images, starts)
    best_images, best_distances = images, torch.full_like(epsilons, torch.inf)
    velocity = torch.zeros_like(images)
    schedules = (
        make_geometric_schedule(stage.step_count, *decay)
        for decay in (stage.step_sizes, stage.smoothing, stage.max_eps_changes)
    )
    for step, (step_size, width, max_change) in enumerate(zip(*schedules, strict=True)):
        if threat.norm == "l1":
            step_size = max(step_size, stage.min_l1_step_size)
        adv_images = threat.round(images, iterates)
        mode = replace(model.best_gradient_mode, smoothing=width * smoothing_factors)
        logits, gradients = model.compute_gradients(
            adv_images, partial(compute_loss, step, step_size), mode
        )
        state.on_update()
        perturbations = adv_images - images
        distances = compute_norms(perturbations, threat.order).flatten()
        is_closer = (criterion.compute_margin(logits) < -tolerances) & (distances < best_distances)
        best_distances = distances.where(is_closer, best_distances)
        best_images = select_images(is_closer, adv_images, best_images)

        # The margin lost per relative change of ε, by the tangent or else by the secant.
        margins = criterion.compute_margin(logits, targets) + tolerances
        slopes = (gradients * perturbations).sum((1, 2, 3)).maximum(clean_margins - margins)
        changes = (margins / slopes.clamp_min(1e-30)).nan_to_num(0)
        max_growth = torch.full_like(changes, max_change)
        if stage.start == "clean":  # until the first success, ε may be far too small
            max_growth = max_growth.where(best_distances.isfinite(), config.max_growth)
        changes = (changes + config.eps_overshoot * max_change).clamp_min(-max_change)
        changes = changes.minimum(max_growth)
        epsilons = (epsilons * (1 + changes)).clamp_max(base_threat.eps)
        threat = base_threat.with_epsilons(epsilons)
        velocity = normalize_per_sample(threat.apply_mask(gradients), 1).add_(
            velocity, alpha=config.momentum
        )
        if threat.norm == "l1":  # a concentrated gradient would overshoot the pixel range
            directions = normalize_per_sample(velocity, torch.inf)
            lengths = config.l1_pixel_step * epsilons.clamp_max(1)
        else:
            directions, lengths = threat.direction(velocity), epsilons
        steps = directions * (step_size * lengths[:, None, None, None])
        iterates = threat.project_continuous(images, iterates + steps)
    return select_images(best_distances.isfinite(), best_images, adv_images), best_distances
