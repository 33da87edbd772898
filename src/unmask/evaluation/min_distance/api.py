"""`unmask.find_min_distances`."""

from typing import Any

from torch import Tensor

from unmask.evaluation.audit.strategies import UserLoss
from unmask.evaluation.input_validation import Devices
from unmask.evaluation.min_distance.config import DEFAULT_DISTANCE_CONFIG, THOROUGH_DISTANCE_CONFIG
from unmask.evaluation.min_distance.curve import DistanceCurve
from unmask.evaluation.min_distance.search import (
    create_search_runner,
    make_distance_spec,
    measure_curve,
)
from unmask.evaluation.runner import AttackRunner
from unmask.evaluation.user_inputs import evaluate_user_data, read_user_data
from unmask.models.isolation import Model


def find_min_distances(
    model: Model,
    images: Any,
    labels: Any = None,
    *,
    norm: str = "linf",
    targets: Any = None,
    mask: Any = None,
    quantize: bool = False,
    surrogate: Model | None = None,
    reject_class: int | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    min_batch_size: int | None = None,
    device: Devices | None = None,
    progress: bool | None = None,
    thorough: bool = False,
    loss: UserLoss | None = None,
    stand_in: Model | None = None,
    starts: Tensor | None = None,
) -> DistanceCurve:
    """Find each image's closest adversarial example, which gives the robust accuracy at every ε.

    The model, the tensors and the global random state are unchanged afterwards.

    Args:
        model: A callable from images to class scores. It runs in evaluation mode.
        images: A tensor or array of N×C×H×W floats in [0, 1]. Or a `DataLoader`, `Dataset` or other
            iterable of labeled images, which is read once, without `shuffle` and `drop_last`.
        labels: The class index of each image; omitted if `images` supplies them.
        norm: The norm of the distances: `"linf"`, `"l2"` or `"l1"`.
        targets: As in `unmask.audit`.
        mask: As in `unmask.audit`.
        quantize: As in `unmask.audit`.
        surrogate: As in `unmask.audit`.
        reject_class: As in `unmask.audit`.
        seed: As in `unmask.audit`.
        batch_size: As in `unmask.audit`.
        min_batch_size: As in `unmask.audit`.
        device: As in `unmask.audit`.
        progress: As in `unmask.audit`.
        thorough: Whether to audit every image just below its distance, until that fails. It costs
            10 to 30 times as much, and finds closer examples on a model that masks gradients.
        loss: As in `unmask.audit`.
        stand_in: As in `unmask.audit`.
        starts: Known adversarial examples in the shape of `images`, such as an audit's
            `result.adversarial`. No distance will exceed theirs.

    Returns:
        The distances, and a verified adversarial example at each.

    Raises:
        InputError: If an argument is invalid, or `model` does not return class scores for `images`.
    """
    runner = AttackRunner(
        model=model,
        eps=0,
        norm=norm,
        targets=targets,
        mask=mask,
        quantize=quantize,
        surrogate=surrogate,
        reject_class=reject_class,
        seed=seed,
        batch_size=batch_size,
        min_batch_size=min_batch_size,
        device=device,
    )
    config = THOROUGH_DISTANCE_CONFIG if thorough else DEFAULT_DISTANCE_CONFIG
    spec = make_distance_spec(starts, loss, stand_in, config)
    data = read_user_data(runner, spec, images, labels, starts)
    result = evaluate_user_data(create_search_runner(runner, data.chunks), spec, data, progress)
    return measure_curve(result, data.chunks)
