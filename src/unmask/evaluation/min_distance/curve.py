"""The return type of `unmask.find_min_distances`."""

from dataclasses import dataclass

import torch
from torch import Tensor

from unmask.attacks.threat_model import is_within_budget
from unmask.epsilon import parse_epsilon
from unmask.evaluation.result import Result


@dataclass(frozen=True, repr=False, eq=False)
class DistanceCurve:
    """Each image's smallest adversarial distance that was found, with a verified example.

    `print(curve)` gives a summary, and `len(curve)` the number of images.

    Attributes:
        distances: One upper bound per image: 0 if the clean image is not classified correctly, and
            infinite if no adversarial example was found.
        result: The same search as an attack whose ε spans the whole pixel range. It has the
            passes in `tally`, the `protocol`, and `save_adversarial`.
    """

    distances: Tensor
    result: Result

    @property
    def adversarial(self) -> Tensor:
        """For each image its closest verified adversarial example, or else the clean image."""
        return self.result.adversarial

    @property
    def labels(self) -> Tensor:
        """The class index of each image."""
        return self.result.labels

    @property
    def norm(self) -> str:
        """The norm of `distances`."""
        return self.result.norm

    def get_robust_mask(self, eps: float | str) -> Tensor:
        """Test which images are robust at one perturbation budget.

        Args:
            eps: The perturbation budget, as a number or a string such as `"8/255"`.

        Returns:
            Whether each image is classified correctly and has no example within `eps`.
        """
        eps = parse_epsilon(eps, self.norm)
        return ~is_within_budget(self.distances, eps) if eps else self.distances > 0

    def get_robust_accuracy(self, eps: float | str) -> float:
        """Read the curve at one perturbation budget.

        Args:
            eps: The perturbation budget, as a number or a string such as `"8/255"`.

        Returns:
            The fraction of robust images; an upper bound on the true value.
        """
        return int(self.get_robust_mask(eps).sum()) / len(self)

    def __len__(self) -> int:
        return len(self.distances)

    def __repr__(self) -> str:
        distances = self.distances[self.distances > 0].sort().values
        lines = [
            f"minimum distances: {len(self):,} images, {self.norm}",
            f"  clean accuracy   {self.get_robust_accuracy(0):.1%}",
        ]
        if len(distances):
            positions = (torch.tensor([0.25, 0.5, 0.75]) * (len(distances) - 1)).long()
            lower, median, upper = distances[positions].tolist()
            lines.append(f"  median distance  {median:.4g}  (quartiles {lower:.4g}, {upper:.4g})")
        if missing_count := int(distances.isinf().sum()):
            lines.append(f"  no adversarial example was found for {missing_count:,} image(s)")
        return "\n".join(lines)
