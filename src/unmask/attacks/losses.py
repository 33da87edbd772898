"""Losses for `AttackState.attempt` to maximize."""

from torch import Tensor
from torch.nn import functional as F

from unmask.attacks.criterion import Criterion
from unmask.attacks.state import Loss


def cross_entropy(criterion: Criterion) -> Loss:
    """Create the cross-entropy loss of the labels.

    Args:
        criterion: The criterion of the attacked samples, `state.criterion[sample_indices]`.

    Returns:
        The loss. It treats a reject class like any other wrong class. If the criterion has
        targets, it is the negated cross-entropy of those.
    """

    def compute_loss(logits: Tensor, _: Tensor, active_indices: Tensor) -> Tensor:
        if criterion.targets is not None:
            return -F.cross_entropy(logits, criterion.targets[active_indices], reduction="none")
        return F.cross_entropy(logits, criterion.labels[active_indices], reduction="none")

    return compute_loss


def margin(criterion: Criterion, targets: Tensor | None = None) -> Loss:
    """Create the margin loss of Carlini and Wagner (2017).

    Args:
        criterion: The criterion of the attacked samples, `state.criterion[sample_indices]`.
        targets: One class per attacked sample; by default, the wrong class with the largest logit.

    Returns:
        The loss: that class's logit minus the larger of the label's and the reject class's.
    """

    def compute_loss(logits: Tensor, _: Tensor, active_indices: Tensor) -> Tensor:
        active_targets = None if targets is None else targets[active_indices]
        return -criterion[active_indices].compute_margin(logits, active_targets)

    return compute_loss


def make_dlr_loss(criterion: Criterion, targets: Tensor | None = None) -> Loss:
    """Create the difference of logits ratio (DLR) loss of Croce and Hein (2020).

    Args:
        criterion: The criterion of the attacked samples, `state.criterion[sample_indices]`.
        targets: One class per attacked sample; by default, the wrong class with the largest logit.

    Returns:
        The loss: `margin` divided by the range of the largest logits. That requires three outputs,
        or four with `targets`; with fewer, it equals `margin`.
    """
    margin_loss = margin(criterion, targets)
    min_output_count = 3 if targets is None else 4

    def compute_loss(logits: Tensor, adv_images: Tensor, active_indices: Tensor) -> Tensor:
        if logits.shape[1] < min_output_count:
            return margin_loss(logits, adv_images, active_indices)
        top_logits = logits.topk(min_output_count).values
        numerator = margin_loss(logits, adv_images, active_indices)
        return numerator / (top_logits[:, 0] - top_logits[:, 2:].mean(1) + 1e-12)

    return compute_loss
