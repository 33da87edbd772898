"""Choose the fast paths of a search, each after a check against eager float32."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from unmask.attacks.criterion import Criterion
from unmask.attacks.threat_model import ThreatModel
from unmask.models.adapter.accelerator import Accelerator, Precision
from unmask.models.adapter.model_adapter import ModelAdapter
from unmask.models.adapter.sampling import select_evenly
from unmask.models.backend import fork_seeded_rng
from unmask.models.cuda_graph import CudaGraph, format_error_summary

# By device type. A CPU gains little from either, and its results then depend on no CPU feature.
SUPPORTED_PRECISIONS = {"cuda": {Precision.FLOAT16, Precision.TF32}}
GRAPH_TYPES: dict[str, type[CudaGraph[Any]]] = {"cuda": CudaGraph}

CHECK_IMAGE_COUNT = 32
# Of the median margin, or of its median first-order reduction within ε if that is smaller.
MAX_MARGIN_ERROR = 0.02
# Of the first-order reduction by a float32 step, for all but `OUTLIER_FRACTION` of the images.
MIN_STEP_EFFICIENCY = 0.95
OUTLIER_FRACTION = 0.1
ERROR_SAFETY_FACTOR = 2  # the check sees only a few of the search's images


def add_accelerator(
    model: ModelAdapter,
    devices: Sequence[torch.device],
    precisions: Sequence[Precision],
    images: Tensor,
    threat: ThreatModel,
) -> None:
    """Give `model` the fast paths that its devices offer, and that pass a check on `images`.

    Args:
        precisions: The candidates, fastest first.
    """
    device_type, properties = model.device.type, model.properties
    supported = SUPPORTED_PRECISIONS.get(device_type, set())
    precisions = [precision for precision in precisions if precision in supported]
    graph_type = GRAPH_TYPES.get(device_type)
    if not (precisions or graph_type or len(devices) > 1) or _get_unsupported_reason(model):
        return
    if properties.is_stochastic:  # a graph would freeze noise from Python; a copy has no seed
        accelerator = Accelerator(model, devices[:1], None)
        accelerator.fallback_reasons.append("no CUDA graphs or copies of a randomized model")
    else:
        accelerator = Accelerator(model, devices, graph_type)
    model.accelerator = accelerator
    images = select_evenly(images, CHECK_IMAGE_COUNT).to(model.device, torch.float32)
    accelerator.check_replicas(images)
    if precisions:
        generator = torch.Generator(model.device).manual_seed(0)
        _select_precision(
            model, accelerator, precisions, threat.random_point(images, generator), threat
        )


def describe_execution(model: ModelAdapter) -> str:
    """Describe how the search has run, with the reason against each faster path."""
    clauses = [f"search in {Precision.FLOAT32}"]
    if isinstance(model.accelerator, Accelerator):
        clauses = model.accelerator.describe_paths()
    elif model.device.type in GRAPH_TYPES and (reason := _get_unsupported_reason(model)):
        clauses.append(f"no faster path, since {reason}")
    return "; ".join([f"min_batch_size {model.min_batch_size}", *clauses])


def _get_unsupported_reason(model: ModelAdapter) -> str | None:
    """Return why `model` must run eagerly in float32, on one device."""
    properties = model.properties
    if properties.is_batch_dependent or properties.is_stateful:
        return "the model is batch-dependent or stateful"
    if properties.has_obfuscated_gradients or not properties.has_gradients:
        return "the model's gradients are missing or obfuscated"
    return None


def _select_precision(
    model: ModelAdapter,
    accelerator: Accelerator,
    precisions: Sequence[Precision],
    images: Tensor,
    threat: ThreatModel,
) -> None:
    """Set the first of `precisions` that reproduces margins and steps, and its `search_error`."""
    with model.use_exact_path():
        predictions = model.compute_logits(images).argmax(1)

    def compute_margins_and_gradients() -> tuple[Tensor, Tensor]:
        with fork_seeded_rng(0, model.device):
            logits, gradients = model.compute_gradients(
                images,
                lambda logits, _, batch: Criterion(predictions[batch]).compute_margin(logits),
                model.best_gradient_mode,
            )
        return Criterion(predictions).compute_margin(logits), gradients

    with model.use_exact_path():
        exact_margins, exact_gradients = compute_margins_and_gradients()

    def predict_reductions(gradients: Tensor) -> Tensor:
        steps = threat.eps * threat.direction(gradients)
        if threat.norm == "l1":  # only the projection makes the step sparse
            steps = threat.maximize_linear(images, gradients) - images
        return (exact_gradients * steps).sum((1, 2, 3))

    exact_reductions = predict_reductions(exact_gradients)
    scale = float(exact_reductions.median().minimum(exact_margins.abs().median()))
    for precision in precisions:
        accelerator.precision = precision
        try:
            margins, gradients = compute_margins_and_gradients()
        except RuntimeError as error:  # in the backward pass
            accelerator.reject_precision(f"it raised {format_error_summary(error)}")
            continue
        if accelerator.precision is not precision:  # it raised, and has recorded that
            continue
        margin_error = float((margins - exact_margins).abs().max())
        efficiencies = predict_reductions(gradients) / exact_reductions.clamp_min(1e-30)
        efficiency = float(efficiencies.quantile(OUTLIER_FRACTION))
        if margin_error <= MAX_MARGIN_ERROR * scale and efficiency >= MIN_STEP_EFFICIENCY:
            model.search_error = ERROR_SAFETY_FACTOR * margin_error
            return
        accelerator.reject_precision(
            f"margins differ by {margin_error:.2g}, and steps have {efficiency:.0%} of the effect"
        )
