"""The interface of training recipes, and the losses and inner maximization that they share.

A recipe is a function that matches `RecipeFactory`: it takes its inputs and options, and returns a
`Recipe`, whose loss the trainer minimizes.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from unmask.attacks.gradient_ascent import run_gradient_ascent
from unmask.attacks.threat_model import ThreatModel
from unmask.data.image_dataset import Pixels
from unmask.errors import InputError
from unmask.models.conv_gradient import ImageTensor


@dataclass(frozen=True)
class Batch:
    """The input of one training step. In data-parallel training, it is this process's shard.

    Attributes:
        images: Augmented images, N×C×H×W floats in [0, 1].
        labels: The class index of each image. Images from `Recipe.rejects` have the label
            `classes`.
        generator: Seeded generator on the images' device, for the recipe's noise.
        done: Completed fraction of training, in [0, 1]. It is a float, except for a
            `CapturableLoss` on a GPU, which gets a scalar tensor.
        companion: The network built by `Recipe.companion`, if any.
        classes: Number of classes, excluding the reject class.
        soft_labels: With CutMix, the N×K class probabilities of the mixed images.
        state: The module built by `Recipe.state`, if any.
    """

    images: Tensor
    labels: Tensor
    generator: torch.Generator
    done: float | Tensor = 1.0
    companion: nn.Module | None = None
    classes: int = 0
    soft_labels: Tensor | None = None
    state: Any = None

    @property
    def targets(self) -> Tensor:
        """The target of a cross-entropy: `soft_labels` if there are any, or else `labels`."""
        return self.labels if self.soft_labels is None else self.soft_labels

    @property
    def is_static(self) -> bool:
        """Whether the step may be captured, which rules out data-dependent shapes and branches."""
        return isinstance(self.done, Tensor)


class TrainingLoss(Protocol):
    """The loss function of a `Recipe`."""

    def __call__(self, model: nn.Module, batch: Batch, /) -> Tensor:
        """Compute the loss of one training step, possibly under autocast.

        Args:
            model: The network, in training mode. Leave it in that mode.
            batch: The images and labels of this step.

        Returns:
            A scalar, averaged over the batch. The trainer backpropagates it.
        """


@dataclass(frozen=True)
class CapturableLoss:
    """Decorates a `TrainingLoss`, to declare that a GPU may replay it as a CUDA graph.

    A replay repeats the recorded tensor operations and runs no Python. The loss and its companion
    must therefore keep no state outside the networks' parameters and buffers: no check can detect
    a Python counter that takes effect late in training. The trainer does detect branches on
    tensors, including `Batch.done`, and random numbers from Python or NumPy; it then runs eagerly.

    Attributes:
        compute_loss: The decorated function.
    """

    compute_loss: TrainingLoss

    def __call__(self, model: nn.Module, batch: Batch, /) -> Tensor:
        return self.compute_loss(model, batch)


class CompanionFactory(Protocol):
    """Builds an auxiliary network, such as a GAN, that is trained jointly and then discarded."""

    def __call__(self, shape: tuple[int, int, int], /) -> nn.Module:
        """Build the auxiliary network.

        Args:
            shape: Channels, height and width of the training images.

        Returns:
            The network, which the loss receives as `Batch.companion`.
        """


class TrainingHook(Protocol):
    """A function that the trainer calls, without gradients, at a fixed point of training."""

    def __call__(self, model: nn.Module, state: Any, progress: float, /) -> object:
        """Update the network, its gradients or the recipe's state.

        Args:
            model: The network being trained.
            state: The module built by `Recipe.state`, or None.
            progress: Completed fraction of training, in [0, 1].

        Returns:
            Anything; it is ignored.
        """


class RecipeLog(dict[str, Any]):
    """A dictionary for values that a recipe records, but that do not affect training.

    Changing it is not reported as undeclared state. It is not saved.
    """


@dataclass(frozen=True)
class Fallback:
    """The loss with which training continues after catastrophic overfitting.

    After each epoch, the trainer compares the accuracy under FGSM with that under PGD. If the
    second has collapsed, it restores the state from before that epoch, and switches to `loss`.

    Attributes:
        threat: The threat model of both attacks.
        loss: A multi-step variant of the recipe's loss.
    """

    threat: ThreatModel
    loss: TrainingLoss


@dataclass(frozen=True)
class Recipe:
    """A training method.

    Attributes:
        loss: The loss to minimize.
        rejects: Arrays of extra training images, N×H×W×C, as uint8 or as floats in [0, 1]. If
            there are any, the network gets a reject class as its last output, and they are
            labeled with it.
        companion: Builds an auxiliary network, whose parameters `loss` trains too.
        state: Builds, from the initialized network, a module that holds whatever the recipe keeps
            between steps. Its `state_dict` is saved and restored with the run, and the optimizer
            does not update it. The loss receives it as `Batch.state`.
        after_backward: Called in each step once the gradients are complete, before the update.
        after_step: Called after each update.
        after_epoch: Called after each epoch, before validation.
        accepts_soft_labels: Whether `loss` uses `Batch.targets` instead of `Batch.labels`, which
            CutMix requires.
        fallback: Enables the detection of catastrophic overfitting, and recovery from it.
    """

    loss: TrainingLoss
    rejects: Sequence[Pixels] = ()
    companion: CompanionFactory | None = None
    state: Callable[[nn.Module], nn.Module] | None = None
    after_backward: TrainingHook | None = None
    after_step: TrainingHook | None = None
    after_epoch: TrainingHook | None = None
    accepts_soft_labels: bool = False
    fallback: Fallback | None = None


class RecipeFactory(Protocol):
    """A recipe function, which `params.yaml` and `unmask.train` name as `file.py:function`.

    Example:
        ```python
        def pgd_training(threat, *, steps=10):
            def compute_loss(model, batch):
                adv_images = generate_pgd_examples(model, batch, threat, steps)
                return F.cross_entropy(model(adv_images), batch.labels)

            return Recipe(compute_loss)
        ```
    """

    def __call__(self, *inputs: Any, **options: Any) -> Recipe:
        """Create the recipe.

        Args:
            *inputs: The function requests each input by the name of a positional parameter:
                `threat` is the `ThreatModel`; `outliers`, `interpolations` and `adversaries` are
                image arrays for `Recipe.rejects`.
            **options: The function's keyword-only parameters, which users may set.

        Returns:
            The recipe.

        Raises:
            InputError: If an option is invalid.
        """


def smoothed_cross_entropy(logits: Tensor, labels: Tensor, delta: float = 0.0) -> Tensor:
    """Compute the cross-entropy against smoothed labels.

    Args:
        logits: N×K logits.
        labels: The class index of each image, or N×K class probabilities.
        delta: Label smoothing. The target is 1 - delta for the label, and delta / (K - 1) for each
            other class.

    Returns:
        The mean over the batch, in float32.

    Raises:
        InputError: If `delta` is outside [0, (K - 1) / K).
    """
    class_count = logits.shape[1]
    max_delta = (class_count - 1) / class_count
    if not 0 <= delta < max_delta:
        raise InputError(f"delta {delta:g} must lie in [0, {max_delta:.4g})")
    label_smoothing = delta * class_count / (class_count - 1)
    return F.cross_entropy(logits.float(), labels, label_smoothing=label_smoothing)


def maximize_loss(
    model: nn.Module,
    batch: Batch,
    threat: ThreatModel,
    start: Tensor,
    step_sizes: Sequence[float],
    loss_fn: Callable[[Tensor], Tensor] | None = None,
    momentum: float = 0.0,
    return_best: bool = False,
) -> Tensor:
    """Run the inner maximization of adversarial training, by projected gradient ascent.

    Args:
        model: The network. It is attacked in evaluation mode, and left in training mode.
        batch: The clean images and their labels.
        threat: The ε-ball around `batch.images` onto which each step is projected.
        start: Initial iterate, which may lie outside the ball.
        step_sizes: The size of each step, as a fraction of ε.
        loss_fn: Maps logits to the loss to maximize. Defaults to the cross-entropy.
        momentum: Decay factor of the accumulated gradient.
        return_best: Return each image's iterate of highest loss instead of the last one. Requires
            a `loss_fn` with one value per image.

    Returns:
        The perturbed images.
    """
    iterates: list[Tensor] = []
    iterate_losses: list[Tensor] = []

    def compute_gradient(_: Tensor, adv_images: Tensor) -> tuple[Tensor, None]:
        adv_images = adv_images.detach().requires_grad_()
        inputs = adv_images.as_subclass(ImageTensor) if adv_images.is_cpu else adv_images
        logits = model(inputs).float()
        if loss_fn:
            loss = loss_fn(logits)
        else:
            loss = F.cross_entropy(logits, batch.targets, reduction="sum")
        if return_best:
            iterates.append(adv_images.detach())
            iterate_losses.append(loss.detach())
        return torch.autograd.grad(loss.sum(), adv_images)[0], None

    model.eval()
    with _freeze_parameters(model):
        _, adv_images = run_gradient_ascent(
            threat, batch.images, start, compute_gradient, step_sizes, momentum
        )
    if return_best and loss_fn:
        iterates.append(adv_images)
        with torch.no_grad():
            iterate_losses.append(loss_fn(model(adv_images).float()))
        best_steps = torch.stack(iterate_losses).argmax(0)
        image_indices = torch.arange(len(adv_images), device=adv_images.device)
        adv_images = torch.stack(iterates)[best_steps, image_indices]
    model.train()
    return adv_images


@contextmanager
def _freeze_parameters(model: nn.Module) -> Iterator[None]:
    """A compiled backward pass computes the gradient of every tensor that requires one."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for parameter in parameters:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in parameters:
            parameter.requires_grad_(True)


def apply_epsilon_warmup(threat: ThreatModel, batch: Batch, warmup: float) -> ThreatModel:
    """Return `threat` with ε rising linearly from zero over the first `warmup` of training."""
    if not isinstance(batch.done, Tensor):
        return threat.scaled(batch.done / warmup) if batch.done < warmup else threat
    if not warmup:
        return threat
    # ε becomes a scalar tensor, which the arithmetic of `ThreatModel` accepts.
    return threat.scaled(cast(float, (batch.done / warmup).clamp_max(1)))


def generate_pgd_examples(
    model: nn.Module, batch: Batch, threat: ThreatModel, steps: int
) -> Tensor:
    """Run PGD on the cross-entropy, from a random start.

    Args:
        model: The network. It is attacked in evaluation mode, and left in training mode.
        batch: The clean images and their labels.
        threat: The threat model.
        steps: Number of steps, each of size max(0.25, 1.25 / steps) ε.

    Returns:
        The perturbed images.
    """
    start = threat.random_point(batch.images, batch.generator)
    return maximize_loss(model, batch, threat, start, make_training_step_sizes(steps))


def make_training_step_sizes(step_count: int) -> list[float]:
    """Return steps of 0.25 ε, or longer ones if they would sum to less than 1.25 ε."""
    return [max(0.25, 1.25 / step_count)] * step_count
