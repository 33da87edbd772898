"""G-PGA (Naseer et al., Guidance Through Surrogate): PGD guided by a surrogate's logits.

For the target model f and the surrogate h, let u = f(x'), v = f(x) and z = h(x'), with hats for
unit vectors. Starting at x and differentiating through both networks, it maximizes

    CE(û ⊙ z, y) - softplus(û·v̂ - û·ẑ)
"""

from dataclasses import replace
from typing import Literal

from torch import Tensor
from torch.nn import functional as F

from unmask.attacks import losses
from unmask.attacks.state import AttackState, Loss
from unmask.step_size import get_relative_step_size


def g_pga(
    state: AttackState,
    *,
    steps: int = 20,
    relative_step_size: float = 0.25,
    absolute_step_size: float | None = None,
    keep_first: bool = False,
    terms: Literal["both", "cross-entropy", "directional"] = "both",
    distance: Literal["cosine", "l1", "l2"] = "cosine",
) -> None:
    """Evaluate the last iterate, as in the paper; `keep_first` stops at the first success."""
    sample_indices = state.survivors()
    loss = make_guided_loss(state, sample_indices, terms=terms, distance=distance)
    step_size = get_relative_step_size(state.threat.eps, relative_step_size, absolute_step_size)
    start = state.images[sample_indices]
    state.attempt(sample_indices, start, loss, [step_size] * steps, every_iterate=keep_first)


def make_guided_loss(
    state: AttackState,
    sample_indices: Tensor,
    use_dlr: bool = False,
    terms: str = "both",
    distance: str = "cosine",
) -> Loss:
    """Create G-PGA's loss; `use_dlr` replaces its cross-entropy with the DLR loss."""
    surrogate, clean_logits = state.get_surrogate(), state.clean_logits[sample_indices]
    criterion = replace(state.criterion[sample_indices], reject_class=None)
    base_loss = losses.make_dlr_loss(criterion) if use_dlr else losses.cross_entropy(criterion)

    def compute_loss(logits: Tensor, adv_images: Tensor, active_indices: Tensor) -> Tensor:
        surrogate_logits = surrogate.forward(adv_images, surrogate.best_gradient_mode)[1]
        surrogate.passes.count_backward(len(adv_images))
        # The surrogate may lack the reject class.
        class_count = min(logits.shape[1], surrogate_logits.shape[1])
        reweighted_logits, directional_loss = compute_guidance_terms(
            logits[:, :class_count],
            clean_logits[active_indices][:, :class_count],
            surrogate_logits[:, :class_count],
            distance,
        )
        if terms == "directional":
            return -directional_loss
        classification_loss = base_loss(reweighted_logits, adv_images, active_indices)
        if terms == "both":
            return classification_loss - directional_loss
        return classification_loss

    return compute_loss


def compute_guidance_terms(
    u: Tensor, v: Tensor, z: Tensor, distance: str = "cosine"
) -> tuple[Tensor, Tensor]:
    """Return û ⊙ z and the contrastive directional loss; "l1" and "l2" compare raw logits."""
    unit_u = F.normalize(u, dim=1)
    if distance == "cosine":
        similarity_difference = (unit_u * (F.normalize(v, dim=1) - F.normalize(z, dim=1))).sum(1)
    else:
        order = {"l1": 1, "l2": 2}[distance]
        similarity_difference = (u - z).norm(order, 1) - (u - v).norm(order, 1)
    return unit_u * z, F.softplus(similarity_difference)
