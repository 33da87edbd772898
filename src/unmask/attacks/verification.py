"""Verify candidates on the original model, by majority vote if the model is stochastic."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from unmask.attacks.criterion import Criterion
from unmask.models.adapter.model_adapter import ModelAdapter

VOTES_PER_ROUND = 32
DECISIVE_Z_SCORE = 3.0


@dataclass(frozen=True)
class VoteRule:
    """A sequential test. Its z-score is the distance from an even split, in standard errors.

    Attributes:
        min_votes: The number of predictions after which a unanimous vote stops. Any other is first
            tested at `VOTES_PER_ROUND`.
        max_votes: The maximum number of predictions per image.
        min_z_score: An error is accepted if the z-score exceeds this.
        abort_z_score: Voting stops early below this z-score, and above `DECISIVE_Z_SCORE`.
    """

    min_votes: int
    max_votes: int
    min_z_score: float = 0.0
    abort_z_score: float = -DECISIVE_Z_SCORE

    def list_checkpoints(self) -> list[int]:
        """Return the vote counts at which the test may stop."""
        return [self.min_votes, *range(VOTES_PER_ROUND, self.max_votes + 1, VOTES_PER_ROUND)]


DECISIVE_VOTE_COUNT = 10  # the fewest unanimous votes with a decisive z-score
PREDICTION_VOTE = VoteRule(DECISIVE_VOTE_COUNT, max_votes=256)
# Attacks submit many candidates per image, so the false positive rate must be low.
SEARCH_VOTE = VoteRule(12, max_votes=128, min_z_score=DECISIVE_Z_SCORE, abort_z_score=1.0)
# Each image's best candidate is submitted once more at the end: a one-sided test at 5%.
FINAL_VOTE = VoteRule(8, max_votes=1024, min_z_score=1.645, abort_z_score=-1.5)
# Without early stopping, so that the estimated error rate is unbiased.
ERROR_RATE_VOTE = VoteRule(4, max_votes=4)


def verify_errors(
    model: ModelAdapter, images: Tensor, criterion: Criterion, rule: VoteRule
) -> tuple[Tensor, Tensor]:
    """Return whether each image is an error under `criterion`, and its fraction of error votes."""

    def sum_error_votes(votes: Tensor) -> Tensor:
        is_no_error = criterion.compute_class_margins(votes).isinf()
        return votes.masked_fill(is_no_error, 0).sum(1)

    votes = _count_votes(model, images, sum_error_votes, rule)
    error_counts, total_counts = sum_error_votes(votes), votes.sum(1)
    min_z_score = rule.min_z_score if model.properties.is_stochastic else 0
    return _compute_z_score(error_counts, total_counts) > min_z_score, error_counts / total_counts


def predict_by_vote(model: ModelAdapter, images: Tensor, criterion: Criterion) -> Tensor:
    """Return the label where it has a majority, and elsewhere the most frequent other class."""
    labels = criterion.labels[:, None]

    def get_label_votes(votes: Tensor) -> Tensor:
        return votes.gather(1, labels).flatten()

    votes = _count_votes(model, images, get_label_votes, PREDICTION_VOTE)
    is_correct = get_label_votes(votes) > votes.sum(1) / 2
    return criterion.labels.where(is_correct, votes.scatter(1, labels, -1).argmax(1))


def describe_protocol(model: ModelAdapter) -> str:
    """Describe how to reproduce the adversarial examples of `model`."""
    steps = ["each example is misclassified in a separate forward pass in evaluation mode"]
    if model.properties.is_stochastic:
        steps = [
            f"each example is misclassified in a significant majority of "
            f"{SEARCH_VOTE.min_votes} to {FINAL_VOTE.max_votes} independent calls"
        ]
    if model.batch_context is not None and len(model.batch_context):
        steps.append(
            "the model is batch-dependent, so each image comes first in a batch with the "
            f"{len(model.batch_context)} clean images listed in batch_context"
        )
    elif model.batch_context is not None:
        steps.append("the model is batch-dependent, so each image is alone in its batch")
    if model.properties.is_stateful:
        steps.append("the model is stateful, so its tensors are reset before every call")
    return "; ".join(steps)


def _count_votes(
    model: ModelAdapter, images: Tensor, select_votes: Callable[[Tensor], Tensor], rule: VoteRule
) -> Tensor:
    """Count predictions per class until `rule` stops the test of the `select_votes` counts."""
    votes = torch.zeros(len(images), model.properties.class_count, device=images.device)
    active_indices = torch.arange(len(images), device=images.device)
    vote_count = 0
    for checkpoint in rule.list_checkpoints() if model.properties.is_stochastic else [1]:
        active_images = images[active_indices]
        for _ in range(checkpoint - vote_count):
            votes[active_indices, model.compute_outputs(active_images).argmax(1)] += 1
        vote_count = checkpoint
        if not model.properties.is_stochastic:
            break
        counts = select_votes(votes)
        z_scores = _compute_z_score(counts, votes.sum(1))
        active_mask = (z_scores >= rule.abort_z_score) & (z_scores <= DECISIVE_Z_SCORE)
        if vote_count < VOTES_PER_ROUND:
            active_mask |= (counts > 0) & (counts < vote_count)
        active_indices = active_indices[active_mask[active_indices]]
        if not len(active_indices):
            break
    return votes


def _compute_z_score(counts: Tensor, total_counts: Tensor) -> Tensor:
    return (2 * counts - total_counts) / total_counts.sqrt()
