"""Test whether a model's output depends on anything but the image: noise, the batch, or state.

The tests run before an evaluation, and again whenever two evaluations of one input disagree.
"""

import torch
from torch import Tensor

from unmask.models.adapter.model_adapter import ModelAdapter, is_out_of_memory
from unmask.models.adapter.sampling import select_evenly
from unmask.models.backend import fork_seeded_rng, get_rng_fingerprint

RELATIVE_TOLERANCE = 1e-4  # of the spread of the logits
HALF_PRECISION_TOLERANCE = 0.05  # above the rounding error of 16-bit arithmetic
REPEAT_COUNT = 256  # calls; noise in one call of 50 is missed with probability 0.6%
MAX_INVESTIGATIONS = 8  # rounding alone makes a half-precision model disagree repeatedly
CONTEXT_SIZE = 31  # clean images that fill the batch of a model that needs batch statistics
MIN_SINGLE_IMAGE_AGREEMENT = 0.9


class PropertyDiscovered(Exception):
    """The model has a property that the evaluation so far has ignored, so it must restart.

    Attributes:
        name: "stochastic", "batch-dependent" or "stateful".
    """

    def __init__(self, name: str) -> None:
        super().__init__(f"the model is {name}")
        self.name = name


def have_different_logits(
    first: Tensor, second: Tensor, tolerance: float = RELATIVE_TOLERANCE
) -> bool:
    spread = (first.amax(1) - first.median(1).values).median()
    return bool((first - second).abs().max() > tolerance * spread)


def is_intermittently_stochastic(model: ModelAdapter, images: Tensor) -> bool:
    """Whether any of `REPEAT_COUNT` calls on the same `images` differs from the first."""
    expected = model.compute_logits(images)
    return any(
        have_different_logits(expected, model.compute_logits(images)) for _ in range(REPEAT_COUNT)
    )


def detect_rng_use(model: ModelAdapter, images: Tensor) -> tuple[bool, Tensor]:
    """Return whether a call advances a global random number generator, and the call's logits."""
    fingerprint = get_rng_fingerprint(model.device)
    logits = model.compute_logits(images)
    return fingerprint != get_rng_fingerprint(model.device), logits


def is_batch_dependent(model: ModelAdapter, images: Tensor) -> bool:
    """Whether the logits of the first or last image change in a batch of its copies.

    The batch keeps its size, because rounding may depend on the size in any model.
    """

    def compute_seeded_logits(batch: Tensor, seed: int = 0) -> Tensor:
        with fork_seeded_rng(seed, model.device):
            return model.compute_logits(batch)

    def compute_logits_among_copies() -> Tensor:
        return torch.stack(
            [compute_seeded_logits(images[index].expand_as(images))[index] for index in (0, -1)]
        )

    expected, actual = compute_seeded_logits(images)[[0, -1]], compute_logits_among_copies()
    if not have_different_logits(expected, actual):
        return False
    # An equal seed does not ensure equal noise, so the difference must exceed that of repetitions.
    repetition_differences = [
        compute_seeded_logits(images, seed)[[0, -1]] - expected for seed in (1, 2, 3)
    ]
    repetition_differences.append(compute_logits_among_copies() - actual)
    return bool(
        (actual - expected).abs().max() > 4 * torch.stack(repetition_differences).abs().max()
    )


def select_batch_context(model: ModelAdapter, images: Tensor) -> Tensor:
    """Return the indices of the `images` that share each call of a batch-dependent model.

    The result is empty if the predictions for single images agree with those for a batch.
    """
    indices = select_evenly(torch.arange(len(images)), CONTEXT_SIZE)
    context = images[indices].to(model.device, torch.float32)
    expected = model.compute_logits(context).argmax(1)
    try:
        predictions = torch.cat([model.compute_logits(image[None]) for image in context]).argmax(1)
    except (ValueError, RuntimeError) as error:  # batch statistics of a single image
        if is_out_of_memory(error):
            raise
        return indices
    agreement = (predictions == expected).float().mean()
    return indices[:0] if agreement >= MIN_SINGLE_IMAGE_AGREEMENT else indices


def check_state_unchanged(model: ModelAdapter) -> None:
    if not model.properties.is_stateful and model.state.has_changed():
        raise PropertyDiscovered("stateful")


def investigate_mismatch(model: ModelAdapter, images: Tensor) -> None:
    """Determine why `images` produced different results in two evaluations.

    Raises:
        PropertyDiscovered: The cause is not rounding error.
    """
    if model.investigation_count >= MAX_INVESTIGATIONS:
        return
    model.investigation_count += 1
    check_state_unchanged(model)
    # Inverted copies, since a single image would have no other image to depend on.
    batch = torch.cat([images[:4], 1 - images[:4]])
    if model.batch_context is None and is_batch_dependent(model, batch):
        raise PropertyDiscovered("batch-dependent")
    if is_intermittently_stochastic(model, batch[:2]):
        raise PropertyDiscovered("stochastic")


def recheck_logits(model: ModelAdapter, images: Tensor, logits: Tensor, indices: Tensor) -> None:
    """Evaluate `images[indices]` again, and compare with the `logits` that all `images` had.

    Raises:
        PropertyDiscovered: They changed because of noise, the batch or the model's state.
    """
    check_state_unchanged(model)
    if model.properties.is_stochastic:
        return
    repeated_logits = model.compute_logits(images[indices])
    if not have_different_logits(logits[indices], repeated_logits):
        return
    investigate_mismatch(model, images[indices])
    if have_different_logits(logits, model.compute_logits(images)):  # the same batches as before
        raise PropertyDiscovered("stochastic")
    exceeds_rounding = have_different_logits(
        logits[indices], repeated_logits, HALF_PRECISION_TOLERANCE
    )
    if exceeds_rounding and model.batch_context is None:
        raise PropertyDiscovered("batch-dependent")
