"""C&W-L2 (Carlini and Wagner 2017): the closest image with a margin below `-confidence`.

    x' = (tanh w + 1) / 2,    minimize |x' - x|² + c max(confidence + margin, 0)    with Adam

Each round tries one constant c: ten times the previous one until a success, then by bisection.
Rounds advance per sample, so a converged sample starts its next round while the others continue.
A step changes a pixel by at most about 1/255, so the model is evaluated only at every third step
and linearized in between. Only evaluated iterates count as successes.

The iterates may leave the ε-ball. The only candidate is the closest success, projected onto it.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from unmask.attacks.state import AttackState
from unmask.attacks.threat_model import select_images
from unmask.models.adapter.model_adapter import STANDARD_GRADIENT

LEARNING_RATE = 0.01
INITIAL_CONSTANT = 0.001
# A round ends after this many windows of steps, or after one that reduces the loss too little.
WINDOWS_PER_ROUND = 10
MIN_RELATIVE_IMPROVEMENT = 1e-4
STEPS_PER_EVALUATION = 3


def cw_l2(
    state: AttackState,
    *,
    confidence: float = 0.0,
    target: Literal["any", "runner-up", "least-likely"] = "any",
    steps: int = 10_000,
    rounds: int = 9,
) -> None:
    """Run `rounds` rounds of the search for c, each with at most `steps` Adam steps."""
    sample_indices = state.survivors()
    targets = None
    if target != "any":
        rank = -1 if target == "least-likely" else 0
        targets = state.rank_target_classes(sample_indices)[:, rank]
    optimizer = _Optimizer(state, sample_indices, targets, confidence)
    constants = torch.full_like(optimizer.min_squared_distances, INITIAL_CONSTANT)
    lower_bounds = torch.zeros_like(constants)
    upper_bounds = torch.full_like(constants, torch.inf)
    round_counts = torch.zeros_like(sample_indices)
    window_size = max(1, steps // WINDOWS_PER_ROUND)
    while len(active_indices := (round_counts < rounds).nonzero().flatten()):
        previous_losses = optimizer.min_losses[active_indices]
        optimizer.run_steps(active_indices, constants[active_indices], window_size)
        loss_thresholds = previous_losses * (1 - MIN_RELATIVE_IMPROVEMENT)
        has_converged = optimizer.min_losses[active_indices] > loss_thresholds
        is_at_step_limit = optimizer.step_counts[active_indices] + window_size > steps
        finished_indices = active_indices[has_converged | is_at_step_limit]

        success_indices = finished_indices[optimizer.has_succeeded[finished_indices]]
        failure_indices = finished_indices[~optimizer.has_succeeded[finished_indices]]
        upper_bounds[success_indices] = constants[success_indices]
        lower_bounds[failure_indices] = constants[failure_indices]
        midpoints = (lower_bounds + upper_bounds) / 2
        next_constants = midpoints.where(upper_bounds.isfinite(), 10 * constants)
        constants[finished_indices] = next_constants[finished_indices]
        round_counts[finished_indices] += 1
        optimizer.start_round(finished_indices)
    candidates = state.threat.project(optimizer.images, optimizer.best_adv_images)
    state.evaluate_candidates(sample_indices, candidates)


@dataclass
class _Optimizer:
    """Adam with a separate step count for each sample, and the closest success of all rounds."""

    state: AttackState
    sample_indices: Tensor
    targets: Tensor | None
    confidence: float

    def __post_init__(self) -> None:
        sample_count = len(self.sample_indices)
        self.images = self.state.images[self.sample_indices]
        self.best_adv_images = self.images.clone()
        self.min_squared_distances = self.images.new_full((sample_count,), torch.inf)
        # `start_round` initializes the remaining tensors.
        self.w = torch.empty_like(self.images)
        self.first_moments = torch.empty_like(self.images)
        self.second_moments = torch.empty_like(self.images)
        self.step_counts = torch.empty_like(self.min_squared_distances)
        self.min_losses = torch.empty_like(self.min_squared_distances)
        self.has_succeeded = torch.empty_like(self.min_squared_distances, dtype=torch.bool)
        self.start_round(torch.arange(sample_count, device=self.sample_indices.device))

    def start_round(self, indices: Tensor) -> None:
        self.w[indices] = ((2 * self.images[indices] - 1) * 0.999999).atanh()
        self.first_moments[indices] = self.second_moments[indices] = 0
        self.step_counts[indices] = 0
        self.min_losses[indices] = torch.inf
        self.has_succeeded[indices] = False

    def run_steps(self, active_indices: Tensor, constants: Tensor, steps: int) -> None:
        w = self.w[active_indices]
        first_moments = self.first_moments[active_indices]
        second_moments = self.second_moments[active_indices]
        best_adv_images = self.best_adv_images[active_indices]
        min_squared_distances = self.min_squared_distances[active_indices]
        min_losses = self.min_losses[active_indices]
        has_succeeded = self.has_succeeded[active_indices]

        sample_indices = self.sample_indices[active_indices]
        images, criterion = self.images[active_indices], self.state.criterion[sample_indices]
        targets = None if self.targets is None else self.targets[active_indices, None]
        confidences = self.confidence + self.state.success_margins[sample_indices]

        def compute_violations(logits: Tensor, batch: slice) -> Tensor:
            """Return confidence + margin, which is negative for a success."""
            if targets is None:
                return confidences[batch] + criterion[batch].compute_margin(logits)
            other_logits = logits.scatter(1, targets[batch], -torch.inf).amax(1)
            return confidences[batch] + other_logits - logits.gather(1, targets[batch]).flatten()

        def evaluate_iterates(adv_images: Tensor) -> tuple[Tensor, Tensor]:
            """Record the successes, and return the violations and their gradients."""
            logits, gradients = self.state.model.compute_gradients(
                adv_images,
                lambda logits, _, batch: compute_violations(logits, batch),
                STANDARD_GRADIENT,
            )
            violations = compute_violations(logits, slice(None))
            perturbations = adv_images - images
            squared_distances = _compute_dot_products(perturbations, perturbations)
            loss_values = squared_distances + constants * violations.relu()
            torch.minimum(min_losses, loss_values, out=min_losses)
            is_success = violations < 0
            has_succeeded.logical_or_(is_success)
            is_improved = is_success & (squared_distances < min_squared_distances)
            best_adv_images.copy_(select_images(is_improved, adv_images, best_adv_images))
            min_squared_distances.copy_(squared_distances.where(is_improved, min_squared_distances))
            return violations, gradients

        step_offsets = torch.arange(1, steps + 1, device=w.device)[:, None]
        timesteps = self.step_counts[active_indices] + step_offsets
        for step, timestep in enumerate(timesteps[:, :, None, None, None]):
            adv_images = (2 * w).sigmoid_()
            perturbations = adv_images - images
            if step % STEPS_PER_EVALUATION == 0:
                violations, violation_gradients = evaluate_iterates(adv_images)
                intercepts = violations - _compute_dot_products(perturbations, violation_gradients)
            else:
                violations = intercepts + _compute_dot_products(perturbations, violation_gradients)
            gradients = violation_gradients * (constants * (violations > 0))[:, None, None, None]
            gradients.add_(perturbations, alpha=2)
            # x'(1 - x') is half of dx'/dw; Adam is invariant to the factor.
            gradients.mul_(adv_images.addcmul_(adv_images, adv_images, value=-1))
            first_moments.lerp_(gradients, 0.1)
            second_moments.mul_(0.999).addcmul_(gradients, gradients, value=0.001)
            denominators = (second_moments / (1 - 0.999**timestep)).sqrt_().add_(5e-9)
            denominators.mul_(1 - 0.9**timestep)
            w.addcdiv_(first_moments, denominators, value=-LEARNING_RATE)

        self.step_counts[active_indices] += steps
        self.w[active_indices] = w
        self.first_moments[active_indices] = first_moments
        self.second_moments[active_indices] = second_moments
        self.best_adv_images[active_indices] = best_adv_images
        self.min_squared_distances[active_indices] = min_squared_distances
        self.min_losses[active_indices] = min_losses
        self.has_succeeded[active_indices] = has_succeeded


def _compute_dot_products(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum((1, 2, 3))
