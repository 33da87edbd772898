"""FGSM, I-FGSM and PGD, run on the target model or transferred from a surrogate."""

from collections.abc import Callable

import torch
from torch import Tensor

from unmask.attacks import losses
from unmask.attacks.criterion import Criterion
from unmask.attacks.gradient_ascent import run_gradient_ascent
from unmask.attacks.state import AttackState, Loss, make_objective
from unmask.step_size import get_relative_step_size


def fgs(state: AttackState) -> None:
    """FGSM: x + ε sign(∇CE) (Goodfellow, Shlens and Szegedy 2015)."""
    i_fgs(state, steps=1, relative_step_size=1.0)


def t_fgs(state: AttackState) -> None:
    """Targeted FGSM toward the least likely non-reject class (Kurakin et al. 2017)."""
    attack_least_likely_class(state, state.criterion, [1.0])


def attack_least_likely_class(
    state: AttackState, target_criterion: Criterion, step_sizes: list[float]
) -> None:
    """Minimize the cross-entropy of the least likely class that `target_criterion` permits."""
    sample_indices = state.survivors()
    margins = target_criterion.compute_class_margins(state.clean_logits)[sample_indices]
    targets = margins.masked_fill(margins.isinf(), -torch.inf).argmax(1)
    target_cross_entropy = losses.cross_entropy(Criterion(targets))

    def compute_loss(logits: Tensor, adv_images: Tensor, active_indices: Tensor) -> Tensor:
        return -target_cross_entropy(logits, adv_images, active_indices)

    state.attempt(sample_indices, state.images[sample_indices], compute_loss, step_sizes)


def i_fgs(
    state: AttackState,
    *,
    steps: int = 20,
    relative_step_size: float = 0.25,
    absolute_step_size: float | None = None,
) -> None:
    """I-FGSM: projected ascent on the cross-entropy from the clean image (Kurakin et al. 2017)."""
    sample_indices = state.survivors()
    loss = losses.cross_entropy(state.criterion[sample_indices])
    step_size = get_relative_step_size(state.threat.eps, relative_step_size, absolute_step_size)
    state.attempt(sample_indices, state.images[sample_indices], loss, [step_size] * steps)


def pgd(
    state: AttackState,
    *,
    steps: int = 20,
    restarts: int = 1,
    relative_step_size: float = 0.25,
    absolute_step_size: float | None = None,
) -> None:
    """PGD: I-FGSM from `restarts` random starts (Madry et al. 2018)."""
    step_size = get_relative_step_size(state.threat.eps, relative_step_size, absolute_step_size)
    _run_from_random_starts(state, losses.cross_entropy, [step_size] * steps, restarts)


def cw(
    state: AttackState,
    *,
    steps: int = 20,
    restarts: int = 1,
    relative_step_size: float = 0.25,
    absolute_step_size: float | None = None,
) -> None:
    """PGD on the margin loss of Carlini and Wagner (2017), which avoids a reject class."""
    step_size = get_relative_step_size(state.threat.eps, relative_step_size, absolute_step_size)
    _run_from_random_starts(state, losses.margin, [step_size] * steps, restarts)


def _run_from_random_starts(
    state: AttackState,
    make_loss: Callable[[Criterion], Loss],
    step_sizes: list[float],
    run_count: int,
) -> None:
    for sample_indices, _ in state.iter_runs(run_count):
        start = state.sample_random_starts(sample_indices)
        state.attempt(sample_indices, start, make_loss(state.criterion[sample_indices]), step_sizes)


def transfer(
    state: AttackState,
    *,
    steps: int = 20,
    relative_step_size: float = 0.25,
    absolute_step_size: float | None = None,
) -> None:
    """Run PGD on the surrogate, and evaluate its last iterates on the target model."""
    step_size = get_relative_step_size(state.threat.eps, relative_step_size, absolute_step_size)
    sample_indices = state.survivors()
    adv_images = generate_transfer_examples(state, sample_indices, steps, step_size)
    state.evaluate_candidates(sample_indices, adv_images)


def generate_transfer_examples(
    state: AttackState, sample_indices: Tensor, steps: int, step_size: float = 0.25
) -> Tensor:
    """Return the last iterates of PGD on the surrogate; `step_size` is a fraction of ε."""
    surrogate, images = state.get_surrogate(), state.images[sample_indices]
    loss = losses.cross_entropy(state.criterion[sample_indices])

    def compute_gradients(active_indices: Tensor, adv_images: Tensor) -> tuple[Tensor, None]:
        _, gradients = surrogate.compute_gradients(
            adv_images, make_objective(loss, active_indices), surrogate.best_gradient_mode
        )
        return gradients, None

    start = state.sample_random_starts(sample_indices)
    _, adv_images = run_gradient_ascent(
        state.threat[sample_indices], images, start, compute_gradients, [step_size] * steps
    )
    return adv_images
