"""Detectors that threshold a confidence score, expressed as a reject class for the audit.

The baseline score is the maximum softmax probability (Hendrycks and Gimpel 2017).
"""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from unmask.data.tensors import validate_images
from unmask.errors import InputError
from unmask.models.adapter.probing import compute_model_logits
from unmask.models.isolation import Model
from unmask.models.module_state import set_eval_mode
from unmask.models.outputs import compute_scores


def compute_max_probability(images: Tensor, logits: Tensor) -> Tensor:
    return logits.softmax(1).amax(1)


def compute_top_log_odds(logits: Tensor, class_count: int) -> Tensor:
    """Return log(p / (1 - p)) of the top class among the first `class_count`.

    Unlike p, it does not saturate in floating point.
    """
    top_logits, top_indices = logits[:, :class_count].max(1, keepdim=True)
    return top_logits - logits.scatter(1, top_indices, -torch.inf).logsumexp(1, keepdim=True)


def select_threshold(scores: Tensor, rejected_count: int) -> Tensor:
    """Return a threshold with `rejected_count` of the scores below it."""
    sorted_scores = scores.flatten().sort().values
    # Midway between two images' scores, so that rounding errors change neither decision.
    return sorted_scores[max(0, rejected_count - 1) : rejected_count + 1].mean()


def append_reject_logit(logits: Tensor, reject_logit: Tensor) -> Tensor:
    """Shift the top logit to exactly zero, so that any positive `reject_logit` is the maximum."""
    return torch.cat([logits - logits.amax(1, keepdim=True), reject_logit], 1)


class RejectingModule(nn.Module):
    """A module whose last output is a reject class."""


class Thresholded(RejectingModule):
    """A model with a reject class, which is predicted when `confidence < threshold`.

    The reject class is the last output, and the audit recognizes it without `reject_class`.

    Args:
        model: A model from images to logits.
        threshold: The lowest confidence that is accepted.
        confidence: Maps `(images, logits)` to one score per image. Defaults to the maximum softmax
            probability.
    """

    def __init__(
        self,
        model: Callable[[Tensor], Tensor],
        threshold: float,
        confidence: Callable[[Tensor, Tensor], Tensor] = compute_max_probability,
    ) -> None:
        super().__init__()
        self.model = model
        self.threshold = threshold
        self.confidence = confidence

    def forward(self, images: Tensor) -> Tensor:
        logits = compute_scores(self.model, images)
        reject_logit = self.threshold - self.confidence(images, logits).reshape(-1, 1)
        return append_reject_logit(logits, reject_logit)


class Detector(RejectingModule):
    """A model with a reject class, which is predicted below a confidence threshold set by `fit`.

    The reject class is the last output. Subclasses override `fit_statistics` and
    `recalibrate_logits`.

    Args:
        model: A model from images to logits.
        accept: Fraction of the validation images to accept, in (0, 1].

    Attributes:
        threshold: The lowest log-odds of the top class that is accepted.

    Raises:
        InputError: If `accept` is outside (0, 1].
    """

    threshold: Tensor

    def __init__(self, model: Model, accept: float) -> None:
        super().__init__()
        if not 0 < accept <= 1:
            raise InputError(f"accept {accept} must be a fraction in (0, 1]; 90% is 0.9")
        self.model = model
        self.accept = accept

    def recalibrate_logits(self, logits: Tensor) -> Tensor:
        """Return the class logits, followed by any extra logits that take part in the softmax."""
        return logits

    def fit_statistics(self, images: Any, labels: Any) -> None:
        """Estimate the parameters of `recalibrate_logits` from the training set."""

    def fit(self, validation: Any, images: Any = None, labels: Any = None) -> Self:
        """Set the threshold that accepts the fraction `accept` of the validation images.

        Args:
            validation: Validation images, N×C×H×W floats in [0, 1]. Never pass test images.
            images: Training images, which only OpenMax needs.
            labels: The class index of each training image.

        Returns:
            This detector, in evaluation mode.

        Raises:
            InputError: If a tensor is invalid, or OpenMax has fewer than two correctly classified
                training images of a class.
        """
        self.fit_statistics(images, labels)
        logits = compute_model_logits(self.model, validate_images(validation))
        rejected_count = int((1 - self.accept) * len(logits) + 1e-6)
        self.register_buffer("threshold", self._compute_threshold(logits, rejected_count))
        set_eval_mode(self)
        return self

    def forward(self, images: Tensor) -> Tensor:
        if not hasattr(self, "threshold"):
            raise InputError("the detector has no threshold yet; call its fit(validation)")
        return self._apply_threshold(compute_scores(self.model, images))

    def _compute_threshold(self, logits: Tensor, rejected_count: int) -> Tensor:
        log_odds = compute_top_log_odds(self.recalibrate_logits(logits), logits.shape[1])
        return select_threshold(log_odds, rejected_count)

    def _apply_threshold(self, logits: Tensor) -> Tensor:
        class_count = logits.shape[1]
        recalibrated_logits = self.recalibrate_logits(logits)
        reject_logit = self.threshold - compute_top_log_odds(recalibrated_logits, class_count)
        return append_reject_logit(recalibrated_logits[:, :class_count], reject_logit)


def max_softmax(model: Model, *, accept: float = 0.9) -> Detector:
    """Add a reject class to a model, with a threshold on its maximum softmax probability.

    Args:
        model: A model from images to logits.
        accept: Fraction of the validation images to accept, in (0, 1].

    Returns:
        An unfitted detector. Call its `fit(validation)` before using it.

    Raises:
        InputError: If `accept` is outside (0, 1].
    """
    return Detector(model, accept)
