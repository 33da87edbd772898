"""FAB (Croce and Hein 2020), and the boundary linearization that it shares with DeepFool.

Each step projects onto the linearized decision boundary, with a bias toward the clean image x0.
With d and d0 the minimum-norm steps from the iterate x and from x0 onto that hyperplane,

    a = min(|d| / (|d| + |d0|), 0.1),    x_next = (1 - a)(x + 1.05 d) + a (x0 + 1.05 d0)

The iterates may leave the ε-ball. A sample stops at its first misclassified iterate inside it.
"""

import torch
from torch import Tensor

from unmask.attacks.apgd import MAX_TARGET_CLASSES
from unmask.attacks.compaction import is_synchronization_cheap, select_active_rows
from unmask.attacks.state import AttackState
from unmask.attacks.threat_model import compute_norms, select_images
from unmask.models.adapter.model_adapter import STANDARD_GRADIENT

OVERSHOOT = 1.05
MAX_BIAS = 0.1
BACKWARD_STEP_FACTOR = 0.9  # scales the perturbation of a misclassified iterate
MAX_NEWTON_STEPS = 30
FIXED_NEWTON_STEPS = 8  # without a test for convergence


def fab(state: AttackState, *, steps: int = 100, runs: int = 1) -> None:
    """Untargeted FAB, which linearizes every class. Runs after the first have random starts."""
    for sample_indices, run_indices in state.iter_runs(runs):
        images = state.images[sample_indices]
        noisy = (images + state.threat.full_noise(images, state.generator) / 2).clamp_(0, 1)
        run_fab(state, sample_indices, select_images(run_indices > 0, noisy, images), steps)


def fab_t(state: AttackState, *, steps: int = 100) -> None:
    """Targeted FAB: one run for each of the nine most likely wrong classes."""
    for sample_indices, targets in state.iter_target_classes(MAX_TARGET_CLASSES):
        run_fab(state, sample_indices, state.images[sample_indices], steps, targets)


def run_fab(
    state: AttackState,
    sample_indices: Tensor,
    adv_images: Tensor,
    steps: int,
    targets: Tensor | None = None,
) -> None:
    """Run FAB once from `adv_images`, toward `targets` or else the nearest of all boundaries."""
    threat, order = state.threat, state.threat.order
    if targets is None:
        target_classes = state.rank_target_classes(sample_indices)
    else:
        target_classes = targets[:, None]
    min_batch_size = state.model.min_batch_size
    for step in range(steps):
        if not len(sample_indices):
            return
        images, criterion = state.images[sample_indices], state.criterion[sample_indices]
        _, margins, normals = find_nearest_boundary(
            state, sample_indices, adv_images, target_classes
        )
        stops_early = is_synchronization_cheap(len(images), min_batch_size)
        adv_step = project_onto_hyperplane(adv_images, normals, margins, order, stops_early)
        clean_margins = margins + ((adv_images - images) * normals).sum((1, 2, 3))
        clean_step = project_onto_hyperplane(images, normals, clean_margins, order, stops_early)
        adv_step_norms = compute_norms(adv_step, order).clamp_min(1e-8)
        clean_step_norms = compute_norms(clean_step, order).clamp_min(1e-8)
        bias = (adv_step_norms / (adv_step_norms + clean_step_norms)).clamp_max(MAX_BIAS)
        adv_images = adv_images + OVERSHOOT * adv_step
        adv_images = adv_images.lerp(images + OVERSHOOT * clean_step, bias).clamp_(0, 1)

        logits = state.model.compute_logits(adv_images)
        is_candidate = threat.contains(images, adv_images) & state.is_active(sample_indices)
        state.update_best(sample_indices, adv_images, logits, is_candidate)
        is_error = criterion.is_error(logits.argmax(1))[:, None, None, None]
        adv_images = images.lerp(adv_images, BACKWARD_STEP_FACTOR).where(is_error, adv_images)
        rows = select_active_rows(state.is_active(sample_indices), step, min_batch_size)
        if rows is not None:
            sample_indices, adv_images, target_classes = (
                tensor[rows] for tensor in (sample_indices, adv_images, target_classes)
            )


def find_nearest_boundary(
    state: AttackState, sample_indices: Tensor, adv_images: Tensor, target_classes: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Find the nearest linearized decision boundary among each sample's `target_classes`.

    Returns:
        Its distance from `adv_images`, its margin, and its normal: the negated margin's gradient.
    """
    model, criterion = state.model, state.criterion[sample_indices]
    dual_order = 1 if state.threat.norm == "linf" else 2
    min_distances = adv_images.new_full((len(sample_indices),), torch.inf)
    margins, normals = torch.zeros_like(min_distances), torch.zeros_like(adv_images)

    def compute_logit_differences(logits: Tensor, batch: slice) -> Tensor:
        return criterion[batch].compute_logit_differences(logits, target_classes[batch])

    def update_nearest(gradients: Tensor, logit_differences: Tensor, batch: slice) -> Tensor:
        gradient_norms = compute_norms(gradients, dual_order).flatten()
        distances = logit_differences.abs() / (gradient_norms + 1e-12)
        is_nearer = distances < min_distances[batch]
        min_distances[batch] = distances.where(is_nearer, min_distances[batch])
        margins[batch] = (-logit_differences).where(is_nearer, margins[batch])
        normals[batch] = select_images(is_nearer, gradients, normals[batch])
        return distances

    model.reduce_loss_gradients(
        adv_images, compute_logit_differences, update_nearest, STANDARD_GRADIENT, model.eot_samples
    )
    return min_distances, margins, normals


def project_onto_hyperplane(
    images: Tensor, normals: Tensor, margins: Tensor, order: float, stops_early: bool = True
) -> Tensor:
    """Return the minimum-norm step d with normal·d = margin and image + d in [0, 1].

    If there is none, return the step that comes closest. Each pixel changes by
    min(t rate, max_change) for one scalar t. Since |normal·d| is concave and piecewise linear in t,
    Newton's method converges from below, without sorting.

    Args:
        stops_early: Test for convergence after each iteration, which reads from the device.
    """
    signs = (normals * margins.sign()[:, None, None, None]).sign()
    max_changes = (1 - images).where(signs > 0, images)
    weights = normals.abs()
    rates = signs.abs() if order == torch.inf else weights / compute_norms(weights).clamp_min(1e-30)
    weighted_rates = weights * rates
    absolute_margins = margins.abs()[:, None, None, None]
    t = torch.zeros_like(images[:, :1, :1, :1])
    changes = torch.zeros_like(images)
    for _ in range(MAX_NEWTON_STEPS if stops_early else FIXED_NEWTON_STEPS):
        residuals = absolute_margins - (weights * changes).sum((1, 2, 3), keepdim=True)
        derivatives = (weighted_rates * (changes < max_changes)).sum((1, 2, 3), keepdim=True)
        is_unconverged = (residuals > 1e-4 * absolute_margins) & (derivatives > 0)
        if stops_early and not is_unconverged.any():
            break
        t += (residuals / derivatives).where(is_unconverged, 0)
        changes = (t * rates).minimum(max_changes)
    return changes * signs
