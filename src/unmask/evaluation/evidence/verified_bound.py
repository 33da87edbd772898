"""The return type of `unmask.verify_evidence`."""

from dataclasses import dataclass
from statistics import median_low

import torch

from unmask.attacks.threat_model import is_within_budget
from unmask.epsilon import parse_epsilon
from unmask.evaluation.metrics import HEADING_WIDTH, RobustnessMetrics


@dataclass(frozen=True, kw_only=True, repr=False)
class Verification:
    """What an evidence file proves on the given model and data. `print` gives a summary.

    Attributes:
        claimed: The metrics that the file states, with its threat model.
        clean_accuracy: The measured fraction of clean images that are classified correctly.
        distances: For each image the measured distance of its verified example; 0 if the clean
            image is not classified correctly, and infinite without an example.
        verified_count: The number of examples that are adversarial.
        borderline_count: The number of examples that miss by no more than rounding error or a
            vote's noise. They prove nothing, and do not fail the verification.
        omitted_count: The number of examples that the file claims but declares as not stored.
        protocol: How each example was verified.
        is_curve: Whether the file is that of a minimum-distance search.
    """

    claimed: RobustnessMetrics
    clean_accuracy: float
    distances: list[float]
    verified_count: int
    borderline_count: int
    omitted_count: int
    protocol: str
    is_curve: bool

    @property
    def robust_accuracy(self) -> float:
        """The upper bound on the robust accuracy that the file proves in its threat model."""
        return self.distances.count(torch.inf) / len(self.distances)

    def get_robust_accuracy(self, eps: float | str) -> float:
        """Compute the upper bound that the file proves at another perturbation budget.

        Args:
            eps: The perturbation budget, as a number or a string such as `"8/255"`.

        Returns:
            The fraction of images that are correct and have no verified example within `eps`.
        """
        eps, distances = parse_epsilon(eps, self.claimed.norm), torch.tensor(self.distances)
        is_robust = ~is_within_budget(distances, eps) if eps else distances > 0
        return int(is_robust.sum()) / len(distances)

    def __repr__(self) -> str:
        claimed, distances = self.claimed, [value for value in self.distances if value]
        threat = claimed.threat_description
        rows = [("Clean accuracy", f"{self.clean_accuracy:.2%}")]
        if self.is_curve:
            threat = ", ".join([f"minimum distances in {claimed.norm}", *claimed.threat_qualifiers])
            rows.append(("Median distance", f"at most {median_low(distances or [0]):.4g}"))
        else:
            bound = f"at most {self.robust_accuracy:.2%}"
            if self.robust_accuracy > claimed.robust_accuracy:
                bound += f"; the claimed {claimed.robust_accuracy:.2%} is NOT proven"
            rows.append(("Robust accuracy", bound))
        largest = max((value for value in distances if value < torch.inf), default=0)
        rows.append(("Examples", f"{self.verified_count:,} verified, within {largest:.6g}"))
        if self.borderline_count:
            rows.append(("", f"{self.borderline_count:,} not counted: on the decision boundary"))
        if self.omitted_count:
            rows.append(("", f"{self.omitted_count:,} not counted: omitted from the file"))
        if claimed.reject_class is not None:
            rows.append(("Reject class", str(claimed.reject_class)))
        rows.append(("Verification", self.protocol))
        lines = [f"verified: {len(claimed):,} images, {threat}"]
        return "\n".join(lines + [f"{heading:{HEADING_WIDTH}}{text}" for heading, text in rows])
