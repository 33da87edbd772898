"""DeepFool (Moosavi-Dezfooli, Fawzi and Frossard 2016), in the threat model's norm.

Each step crosses the nearest linearized decision boundary, with margin g and normal w:

    R += (|g| / |w| + 1e-4) direction(w),    x' = x + 1.02 R

The iterates may leave the ε-ball. The only candidate is the last iterate, projected onto it.
"""

import torch

from unmask.attacks.compaction import select_active_rows
from unmask.attacks.fab import find_nearest_boundary
from unmask.attacks.state import AttackState

MAX_TARGET_CLASSES = 9
OVERSHOOT = 1.02
DISTANCE_OFFSET = 1e-4


def deepfool(state: AttackState, *, steps: int = 50) -> None:
    """Run DeepFool among the nine most likely wrong classes."""
    sample_indices = state.survivors()
    images = state.images[sample_indices]
    target_classes = state.rank_target_classes(sample_indices)[:, :MAX_TARGET_CLASSES]
    adv_images, perturbations = images.clone(), torch.zeros_like(images)
    active_indices = torch.arange(len(sample_indices), device=sample_indices.device)
    active_mask = torch.ones_like(active_indices, dtype=torch.bool)
    for step in range(steps):
        if not len(active_indices):
            break
        active_sample_indices = sample_indices[active_indices]
        distances, _, normals = find_nearest_boundary(
            state, active_sample_indices, adv_images[active_indices], target_classes[active_indices]
        )
        step_sizes = (distances + DISTANCE_OFFSET).where(active_mask, 0)[:, None, None, None]
        perturbations[active_indices] += step_sizes * state.threat.direction(normals)
        unclipped = images[active_indices] + OVERSHOOT * perturbations[active_indices]
        adv_images[active_indices] = unclipped.clamp_(0, 1)

        logits = state.model.compute_logits(adv_images[active_indices])
        margins = state.criterion[active_sample_indices].compute_margin(logits)
        active_mask &= margins >= -state.success_margins[active_sample_indices]
        active_mask &= normals.flatten(1).any(1)
        rows = select_active_rows(active_mask, step, state.model.min_batch_size)
        if rows is not None:
            active_indices, active_mask = active_indices[rows], active_mask[rows]
    state.evaluate_candidates(sample_indices, state.threat.project(images, adv_images))
