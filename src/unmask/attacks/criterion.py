"""The success criterion of an attack, and the margins that measure progress toward it."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class Criterion:
    """Misclassification: the predicted class is neither the label nor the reject class.

    Attributes:
        labels: The true class of each sample, of shape (N,).
        reject_class: The index of the model's reject class, or None.
        targets: For a targeted attack, the one wrong class of each sample that counts as an error.
            A sample whose target is its label has none.
    """

    labels: Tensor
    reject_class: int | None = None
    targets: Tensor | None = None

    def __getitem__(self, indices: Tensor | slice) -> "Criterion":
        """Select samples.

        Args:
            indices: Sample indices, a mask or a slice.

        Returns:
            The criterion for those samples.
        """
        targets = None if self.targets is None else self.targets[indices]
        return replace(self, labels=self.labels[indices], targets=targets)

    @property
    def is_attackable(self) -> Tensor:
        """A mask of shape (N,) that is false where the target is the label."""
        if self.targets is None:
            return torch.ones_like(self.labels, dtype=torch.bool)
        return self.targets != self.labels

    def count_target_classes(self, output_count: int) -> int:
        """Count the classes that are an error for any one sample.

        Args:
            output_count: The number of model outputs.

        Returns:
            `output_count` without the label and the reject class, or 1 with `targets`.
        """
        if self.targets is not None:
            return 1
        if self.reject_class is None:
            return output_count - 1
        return output_count - 2

    def is_rejection(self, predictions: Tensor) -> Tensor:
        """Test for the reject class.

        Args:
            predictions: One predicted class per sample.

        Returns:
            A mask of shape (N,), all false without a reject class.
        """
        return predictions == (-1 if self.reject_class is None else self.reject_class)

    def is_error(self, predictions: Tensor) -> Tensor:
        """Test for misclassification.

        Args:
            predictions: One predicted class per sample.

        Returns:
            A mask of shape (N,), true where the class is neither the label nor the reject class.
            With `targets`, it must also be the target.
        """
        if self.targets is not None:
            return (predictions == self.targets) & self.is_attackable
        return (predictions != self.labels) & ~self.is_rejection(predictions)

    def get_reference_logit(self, logits: Tensor) -> Tensor:
        """Select the logit that a wrong class must exceed.

        Args:
            logits: A tensor of shape (N, classes).

        Returns:
            The larger of the label's and the reject class's logit, of shape (N, 1). With `targets`,
            the largest logit other than the target's.
        """
        if self.targets is not None:
            return logits.scatter(1, self.targets[:, None], -torch.inf).amax(1, keepdim=True)
        label_logits = logits.gather(1, self.labels[:, None])
        if self.reject_class is None:
            return label_logits
        return label_logits.maximum(logits[:, self.reject_class, None])

    def compute_logit_differences(self, logits: Tensor, target_classes: Tensor) -> Tensor:
        """Compute the negated margins of selected classes.

        Args:
            logits: A tensor of shape (N, classes).
            target_classes: K classes per sample, of shape (N, K).

        Returns:
            Their logits minus the reference logit, of shape (N, K).
        """
        return logits.gather(1, target_classes) - self.get_reference_logit(logits)

    def compute_class_margins(self, logits: Tensor) -> Tensor:
        """Compute the margin of every class.

        Args:
            logits: A tensor of shape (N, classes).

        Returns:
            The reference logit minus `logits`; infinite for a class that is no error.
        """
        margins = self.get_reference_logit(logits) - logits
        margins = margins.scatter(1, self.labels[:, None], torch.inf)
        if self.reject_class is not None:
            margins[:, self.reject_class] = torch.inf
        if self.targets is not None:
            classes = torch.arange(logits.shape[1], device=logits.device)
            margins = margins.masked_fill(classes != self.targets[:, None], torch.inf)
        return margins

    def compute_margin(self, logits: Tensor, targets: Tensor | None = None) -> Tensor:
        """Compute one margin per sample.

        Args:
            logits: A tensor of shape (N, classes).
            targets: One class per sample; by default, the wrong class with the largest logit.

        Returns:
            The reference logit minus the logit of that class, of shape (N,).
        """
        if targets is None:
            return self.compute_class_margins(logits).min(1).values
        return -self.compute_logit_differences(logits, targets[:, None]).flatten()

    def compute_soft_margin(self, logits: Tensor, temperatures: Tensor) -> Tensor:
        """Compute a smooth upper bound on the margin of `targets`, which must be set.

        The optimum of a targeted attack ties several other classes, among which the gradient of
        their maximum would alternate.

        Args:
            logits: A tensor of shape (N, classes).
            temperatures: One positive width per sample, in units of logits.

        Returns:
            The log-sum-exp of the other logits minus the target's logit, of shape (N,).
        """
        assert self.targets is not None
        differences = logits - logits.gather(1, self.targets[:, None])
        scaled = (differences / temperatures[:, None]).scatter(1, self.targets[:, None], -torch.inf)
        return temperatures * scaled.logsumexp(1)
