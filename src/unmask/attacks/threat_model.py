"""The threat model: the ε-ball around each image, intersected with the pixel range [0, 1]."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from unmask.attacks.projection import (
    LEVEL_TOLERANCE,
    PIXEL_LEVELS,
    is_8_bit,
    project_l1,
    round_inside_ball,
)
from unmask.epsilon import NORM_ORDERS
from unmask.errors import InputError

ROUNDING_TOLERANCE = 1e-6  # float32 cannot represent a point exactly on the ball's boundary
L1_ROUNDING_TOLERANCE = 1e-5  # the rounding errors of all pixels add up
# The ℓ2 length of a full ℓ1 step, relative to the ℓ2 radius of the feasible set.
L1_STEP_LENGTH = 3.0
L1_EXTREME_STEP_SIZE = 16  # a step so long that its projection is nearly a vertex


def compute_norms(vectors: Tensor, order: float = 2) -> Tensor:
    """Return the norm of each sample in an NCHW batch, with shape (N, 1, 1, 1)."""
    # Both special cases are several times faster than vector_norm on a CPU.
    if order == 1:
        return vectors.abs().sum((1, 2, 3), keepdim=True)
    if order == torch.inf:
        return vectors.abs().amax((1, 2, 3), keepdim=True)
    norms: Tensor = torch.linalg.vector_norm(vectors, order, (1, 2, 3), keepdim=True)
    return norms


def normalize_per_sample(vectors: Tensor, order: float = 2) -> Tensor:
    return vectors / compute_norms(vectors, order).clamp_min(1e-30)


def is_within_budget(distances: Tensor, eps: float | Tensor) -> Tensor:
    """Compare `distances` with `eps`, allowing for float32 rounding."""
    return distances <= eps + ROUNDING_TOLERANCE * torch.as_tensor(eps).clamp_min(1)


def select_images(mask: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    """Choose between two NCHW batches for each sample."""
    return if_true.where(mask[:, None, None, None], if_false)


def uniform_like(images: Tensor, generator: torch.Generator) -> Tensor:
    """Sample independent uniform noise on [-1, 1]."""
    return torch.empty_like(images).uniform_(-1, 1, generator=generator)


def normal_like(images: Tensor, generator: torch.Generator) -> Tensor:
    """Sample independent standard normal noise."""
    return torch.empty_like(images).normal_(generator=generator)


@dataclass(frozen=True)
class ThreatModel:
    """The feasible set of an attack: images in [0, 1] within distance ε of the clean image.

    Recipes receive it as `threat`, and attacks as the `threat` of their state. Every image tensor
    has shape (N, C, H, W).

    Attributes:
        eps: The perturbation budget ε, for pixels in [0, 1].
        norm: "linf", "l2" or "l1".
        mask: True where a pixel may change, of shape (1 or N, 1 or C, H, W); None for all pixels.
            If it has one row per image, index the threat model like the images.
        quantize: Whether feasible images have only multiples of 1/255.
        eps_factors: A multiplier of `eps` for each image, of shape (N, 1, 1, 1), or None.
    """

    eps: float
    norm: str = "linf"
    mask: Tensor | None = field(default=None, repr=False)
    quantize: bool = field(default=False, repr=False)
    eps_factors: Tensor | None = field(default=None, repr=False)

    def __getitem__(self, indices: Tensor | slice) -> "ThreatModel":
        """Select images.

        Args:
            indices: Image indices, a mask or a slice.

        Returns:
            The threat model of those images.
        """
        threat = self
        if self.mask is not None and len(self.mask) > 1:
            threat = replace(threat, mask=self.mask[indices])
        if self.eps_factors is not None:
            threat = replace(threat, eps_factors=self.eps_factors[indices])
        return threat

    @property
    def order(self) -> float:
        """The p of the ℓp norm."""
        return NORM_ORDERS[self.norm]

    @cached_property
    def budget(self) -> float | Tensor:
        """The ε of each image. With `quantize` in ℓ∞, it is rounded down to a multiple of 1/255."""
        eps = self.eps if self.eps_factors is None else self.eps * self.eps_factors
        if self.quantize and self.norm == "linf":
            return (eps * PIXEL_LEVELS + LEVEL_TOLERANCE / 10) // 1 / PIXEL_LEVELS
        return eps

    @property
    def is_empty(self) -> bool:
        """Whether only the clean images are feasible."""
        if self.quantize and self.eps_factors is None:
            return self.eps * PIXEL_LEVELS + LEVEL_TOLERANCE / 10 < 1
        return self.eps == 0

    def scaled(self, factor: float) -> "ThreatModel":
        """Scale the perturbation budget.

        Args:
            factor: The multiplier of `eps`.

        Returns:
            A new threat model that differs only in `eps`.
        """
        return replace(self, eps=self.eps * factor)

    def with_epsilons(self, epsilons: Tensor, typical_eps: float = 1.0) -> "ThreatModel":
        """Give each image its own perturbation budget.

        Args:
            epsilons: The budgets, of shape (N,).
            typical_eps: The new `eps`, for what needs one number, such as the size of a square.

        Returns:
            A new threat model, to be indexed like the images.
        """
        factors = epsilons[:, None, None, None] / typical_eps
        return replace(self, eps=typical_eps, eps_factors=factors)

    def apply_mask(self, vectors: Tensor) -> Tensor:
        """Confine gradients or perturbations to `mask`.

        Args:
            vectors: One vector per image.

        Returns:
            `vectors` with zeros where a pixel must not change.
        """
        return vectors if self.mask is None else vectors.where(self._get_mask(vectors), 0)

    def _get_mask(self, images: Tensor) -> Tensor:
        assert self.mask is not None
        if len(self.mask) not in (1, len(images)):
            raise InputError(
                f"the threat model has {len(self.mask)} masks for {len(images)} images; index it "
                "like the images: state.threat[sample_indices]"
            )
        return self.mask

    def project(self, images: Tensor, points: Tensor) -> Tensor:
        """Project perturbed images onto the feasible set.

        Args:
            images: The clean images.
            points: The perturbed images.

        Returns:
            Images in the ε-ball and in [0, 1].
        """
        return self.round(images, self.project_continuous(images, points))

    def project_continuous(self, images: Tensor, points: Tensor) -> Tensor:
        """Project without rounding, so that steps below 1/255 accumulate.

        Args:
            images: The clean images.
            points: The perturbed images.

        Returns:
            Images that are feasible apart from `quantize`.
        """
        if self.mask is not None:
            points = points.where(self._get_mask(images), images)
        if self.norm == "linf":
            return points.clamp(images - self.budget, images + self.budget).clamp_(0, 1)
        if self.norm == "l1":
            return project_l1(images, points.detach(), self.budget * (1 - L1_ROUNDING_TOLERANCE))
        # Clipping first spends none of the budget on saturated pixels.
        perturbations = points.clamp(0, 1) - images
        norms = compute_norms(perturbations).clamp_min(1e-30)
        scales = (self.budget * (1 - ROUNDING_TOLERANCE) / norms).clamp_max(1)
        return torch.addcmul(images, perturbations, scales).clamp_(0, 1)

    def round(self, images: Tensor, points: Tensor) -> Tensor:
        """Apply `quantize`.

        Args:
            images: The clean images.
            points: The result of `project_continuous`.

        Returns:
            Nearby 8-bit images in the ε-ball, or `points` without `quantize`.
        """
        if not self.quantize:
            return points
        return round_inside_ball(images, points, self.budget, self.order)

    def direction(self, gradients: Tensor) -> Tensor:
        """Compute the direction of an ascent step in this norm.

        Args:
            gradients: The gradient of a loss with respect to each image.

        Returns:
            Steps to multiply by a fraction of ε: the sign of each gradient in ℓ∞, or its unit
            vector in ℓ2. In ℓ1 it is a multiple of the gradient, which `project` makes sparse.
        """
        gradients = self.apply_mask(gradients)
        if self.norm == "linf":
            return gradients.sign()
        if self.norm == "l2":
            return normalize_per_sample(gradients)
        # No pixel changes by more than 1, so the ℓ2 radius is the smaller of ε and its root.
        radius_ratios = torch.as_tensor(self.budget).clamp_min(1).rsqrt()
        return normalize_per_sample(gradients).mul_(L1_STEP_LENGTH * radius_ratios)

    def maximize_linear(self, images: Tensor, gradients: Tensor) -> Tensor:
        """Take one step from the clean images to the boundary of the feasible set.

        Args:
            images: The clean images.
            gradients: The gradient of a loss with respect to each image.

        Returns:
            Feasible images that maximize the linearized loss; approximately in ℓ1 and ℓ2.
        """
        length = self.budget * (L1_EXTREME_STEP_SIZE if self.norm == "l1" else 1)
        return self.project(images, images + self.direction(gradients) * length)

    def noise(self, images: Tensor, generator: torch.Generator) -> Tensor:
        """Sample random perturbations inside the ε-ball.

        Args:
            images: The clean images, which determine the shape and device.
            generator: The random number generator.

        Returns:
            Perturbations that are uniform per pixel in ℓ∞, or else `full_noise` with a uniform
            length. Adding them to `images` may leave [0, 1].
        """
        if self.norm == "linf":
            return self.apply_mask(uniform_like(images, generator).mul_(self.budget))
        radii = uniform_like(images[:, :1, :1, :1], generator).abs_() * self.budget
        return normalize_per_sample(self._sample_direction(images, generator), self.order) * radii

    def full_noise(self, images: Tensor, generator: torch.Generator) -> Tensor:
        """Sample random perturbations on the boundary of the ε-ball.

        Args:
            images: The clean images, which determine the shape and device.
            generator: The random number generator.

        Returns:
            Uniform noise in ℓ∞, or else Gaussian noise, scaled to norm ε.
        """
        noise = self._sample_direction(images, generator)
        return noise.mul_(self.budget / compute_norms(noise, self.order).clamp_min(1e-30))

    def _sample_direction(self, images: Tensor, generator: torch.Generator) -> Tensor:
        sample_noise = uniform_like if self.norm == "linf" else normal_like
        return self.apply_mask(sample_noise(images, generator))

    def random_point(self, images: Tensor, generator: torch.Generator) -> Tensor:
        """Sample the random start of PGD.

        Args:
            images: The clean images.
            generator: The random number generator.

        Returns:
            `images` plus `noise`, projected onto the feasible set.
        """
        return self.project(images, images + self.noise(images, generator))

    def random_extreme(self, images: Tensor, generator: torch.Generator) -> Tensor:
        """Sample an extreme point of each ε-ball.

        Args:
            images: The clean images.
            generator: The random number generator.

        Returns:
            A random vertex of the ℓ∞ ball, point on the ℓ2 sphere or sparse point on the ℓ1 sphere,
            in [0, 1].
        """
        return self.maximize_linear(images, self.noise(images, generator))

    def contains(self, images: Tensor, points: Tensor) -> Tensor:
        """Test whether perturbed images are feasible.

        Args:
            images: The clean images.
            points: The perturbed images.

        Returns:
            A mask of shape (N,): true in [0, 1], unchanged outside `mask`, 8-bit with `quantize`,
            and, up to float32 rounding, in the ε-ball.
        """
        perturbations = points - images
        is_in_ball = is_within_budget(compute_norms(perturbations, self.order), self.budget)
        is_feasible = is_in_ball.flatten() & (points.amin((1, 2, 3)) >= 0)
        is_feasible &= points.amax((1, 2, 3)) <= 1
        if self.mask is not None:
            is_feasible &= (self.apply_mask(perturbations) == perturbations).all((1, 2, 3))
        return is_feasible & is_8_bit(points) if self.quantize else is_feasible
