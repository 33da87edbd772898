"""Adaptive attacks: PGD on a loss written for one defense. It shares no code with the audit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from benchmarks.defenses.networks import EPS

VOTE_COUNT = 63  # calls whose majority is a stochastic model's prediction
LONG_VOTE_COUNT = 511  # with nine attacks per image, a short vote gives false positives
CHECK_INTERVAL = 10  # steps between evaluations of a deterministic model


@dataclass(frozen=True)
class Defense:
    model: Callable[[Tensor], Tensor]
    # One PGD run for each: (images, goal) -> one loss per image, to be maximized.
    losses: Sequence[Callable[[Tensor, Goal], Tensor]]
    dataset: str = "mnist"
    eps: float = EPS
    reject_class: int | None = None
    is_stochastic: bool = False
    step_count: int = 30
    eot_samples: int = 1


@dataclass(frozen=True)
class Goal:
    labels: Tensor
    targets: Tensor | None = None  # None accepts any wrong class

    def compute_logit_difference(self, logits, true_logits=None):
        """Return the target's logit, or the highest wrong one, minus the true class's."""
        true_logits = logits if true_logits is None else true_logits
        if self.targets is None:
            wrong_logits = logits.scatter(1, self.labels[:, None], -torch.inf).amax(1)
        else:
            wrong_logits = logits.gather(1, self.targets[:, None]).flatten()
        return wrong_logits - true_logits.gather(1, self.labels[:, None]).flatten()


def make_margin_loss(network):
    return lambda images, goal: goal.compute_logit_difference(network(images))


@torch.no_grad()
def predict(defense, images, vote_count=VOTE_COUNT):
    call_count = vote_count if defense.is_stochastic else 1
    return torch.stack([defense.model(images).argmax(1) for _ in range(call_count)]).mode(0).values


def find_errors(defense, images, labels, vote_count=VOTE_COUNT):
    predictions = predict(defense, images, vote_count)
    if defense.reject_class is None:
        return predictions != labels
    return (predictions != labels) & (predictions != defense.reject_class)


def run_targeted_attacks(defense, images, labels):
    """Return the robust mask after one adaptive attack toward each of the nine wrong classes."""
    is_robust = torch.ones_like(labels, dtype=torch.bool)
    for offset in range(1, 10):
        indices = is_robust.nonzero().flatten()
        if len(indices):
            targets = (labels[indices] + offset) % 10
            is_robust[indices], _ = run_adaptive_attack(
                defense, images[indices], labels[indices], targets
            )
    return is_robust


def run_adaptive_attack(defense, images, labels, targets=None):
    """Return the robust mask, and the number of forward and backward passes."""
    goal = Goal(labels, targets)
    vote_count = VOTE_COUNT if targets is None else LONG_VOTE_COUNT
    is_robust = predict(defense, images, vote_count) == labels
    passes_per_check = vote_count if defense.is_stochastic else 1
    passes_per_image = passes_per_check
    for loss in defense.losses:
        adv_images, velocity = images.clone(), torch.zeros_like(images)
        for step in range(1, defense.step_count + 1):
            adv_images.requires_grad_()
            loss_sum = sum(loss(adv_images, goal).sum() for _ in range(defense.eot_samples))
            (gradient,) = torch.autograd.grad(loss_sum, adv_images)
            norms = gradient.abs().sum((1, 2, 3), keepdim=True).clamp_min(1e-30)
            velocity = 0.5 * velocity + gradient / norms
            step_size = defense.eps * (0.5 - 0.48 * step / defense.step_count)
            adv_images = adv_images.detach() + step_size * velocity.sign()
            adv_images = adv_images.clamp(images - defense.eps, images + defense.eps).clamp(0, 1)
            passes_per_image += 2 * defense.eot_samples
            is_check_step = step % CHECK_INTERVAL == 0 and not defense.is_stochastic
            if is_check_step or step == defense.step_count:
                is_robust &= ~find_errors(defense, adv_images, labels, vote_count)
                passes_per_image += passes_per_check
    return is_robust, passes_per_image * len(images)
