"""Create a `ModelAdapter` by probing a model's outputs, stochasticity and gradients."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from itertools import combinations

import torch
from torch import Tensor, nn

from unmask.errors import InputError
from unmask.models.adapter.batch_size import estimate_min_batch_size, select_batch_size
from unmask.models.adapter.consistency import (
    detect_rng_use,
    have_different_logits,
    is_batch_dependent,
    is_intermittently_stochastic,
)
from unmask.models.adapter.inference_tensors import is_inference_tensor_error
from unmask.models.adapter.logit_recovery import (
    LogitRecorder,
    are_probabilities,
    have_same_ranking,
    replace_nonfinite,
)
from unmask.models.adapter.model_adapter import (
    GradientMode,
    ModelAdapter,
    Readout,
    is_out_of_memory,
)
from unmask.models.adapter.properties import ModelProperties, PassCounter
from unmask.models.backend import fork_seeded_rng, select_inference_memory_format
from unmask.models.exported.onnx_model import OnnxModel, SearchModel
from unmask.models.exported.program import unwrap_program
from unmask.models.isolation import (
    Model,
    copy_to_device,
    get_first_weight,
    use_deterministic_float32,
)

DEFAULT_EOT_SAMPLES = 8
STOCHASTICITY_CALL_COUNT = 4  # calls on the same images that are compared to detect noise
NOISE_COPY_COUNT = 8
# Of the variance over all calls, the fraction that must appear between copies in one call.
MIN_INDEPENDENT_VARIANCE = 0.8

BatchContextFn = Callable[[ModelAdapter], Tensor]


@contextmanager
def adapt_model(
    model: Model,
    probe_images: Tensor,
    batch_size: int | None = None,
    role: str = "model",
    eot_samples: int | None = None,
    known_properties: Collection[str] = (),
    get_batch_context: BatchContextFn | None = None,
    properties: ModelProperties | None = None,
    min_batch_size: int | None = None,
) -> Iterator[ModelAdapter]:
    """Yield an adapter for `model`, and restore the model's state on exit.

    Use it inside `use_deterministic_float32`.

    Args:
        probe_images: A few clean images, on the device that the model will run on.
        batch_size: None estimates it from the memory that a backward pass needs.
        role: The name of the model in error messages, such as "surrogate".
        eot_samples: Used if the model is stochastic; None means `DEFAULT_EOT_SAMPLES`.
        known_properties: Names from `PropertyDiscovered`, which are assumed without a test.
        get_batch_context: Returns `ModelAdapter.batch_context`; None ignores batch dependence.
        properties: The result of an earlier probe of `model`, which is then not repeated.
        min_batch_size: None estimates it from the size of the activations.

    Raises:
        InputError: `model` is not callable, or returns no valid scores for `probe_images`.
    """
    if isinstance(model, type) or not callable(model):
        raise InputError(
            f"the {role} must be a function or module from images to class scores; for a file or "
            "a library's name, pass unmask.load_model(name).model"
        )
    device = probe_images.device
    original_model = copy_to_device(unwrap_program(model), device)
    float32_model = copy_to_device(original_model, device, torch.float32)
    adapter = ModelAdapter(original_model, float32_model, device, batch_size or len(probe_images))
    adapter.tracks_called_modules = not isinstance(original_model, nn.Module)
    try:
        adapter.state.track(original_model)
        adapter.state.track(float32_model)
        # With its own noise, so that later results do not depend on whether the probe ran.
        with fork_seeded_rng(0, device):
            if properties is None:
                _probe_model(adapter, probe_images, role, known_properties, get_batch_context)
            else:
                adapter.properties = properties
                adapter.compute_outputs(probe_images)  # a plain function reveals its modules
                _configure_graph_models(adapter)
                _set_batch_context(adapter, get_batch_context)
        if adapter.properties.is_stochastic:
            adapter.eot_samples = eot_samples or DEFAULT_EOT_SAMPLES
        if batch_size is None and adapter.batch_size == len(probe_images):
            adapter.batch_size = select_batch_size(adapter.properties, device, min_batch_size)
        if static_batch_size := adapter.properties.static_batch_size:
            adapter.batch_size = min(adapter.batch_size, static_batch_size)
            min_batch_size = min_batch_size or static_batch_size
        min_batch_size = min_batch_size or estimate_min_batch_size(adapter.properties, device)
        adapter.min_batch_size = min(min_batch_size, adapter.batch_size)
        yield adapter
    finally:
        adapter.accelerator = None  # a reference cycle, which would keep its graphs' memory
        adapter.state.restore()


def adapt_readout(
    model: ModelAdapter, readout: Readout, probe_images: Tensor, eot_samples: int
) -> ModelAdapter:
    """Return an adapter whose logits are those of `readout`. `model` counts its passes too."""

    def compute_logits(images: Tensor) -> Tensor:
        return model.forward(images, GradientMode(readout=readout))[1]

    adapter = ModelAdapter(
        compute_logits,
        compute_logits,
        model.device,
        model.batch_size,
        ModelProperties(memory_format=model.properties.memory_format),
        model.min_batch_size,
        passes=PassCounter(parent=model.passes),
    )
    adapter.update_properties(class_count=adapter.compute_logits(probe_images[:1]).shape[1])
    if model.properties.is_stochastic:
        _probe_stochasticity(adapter, probe_images)
    _configure_gradients(adapter, probe_images)
    if adapter.properties.is_stochastic:
        adapter.eot_samples = eot_samples
    return adapter


@contextmanager
def adapt_model_on_device(model: Model, images: Tensor, seed: int = 0) -> Iterator[ModelAdapter]:
    """Yield an adapter without EOT on the device of `model`'s weights, or else of `images`."""
    weight = get_first_weight(model)
    device = (images if weight is None else weight).device
    with use_deterministic_float32(seed, device):
        probe_images = images[:8].to(device, torch.float32, copy=True)
        with adapt_model(model, probe_images, eot_samples=1) as adapter:
            yield adapter


def compute_model_logits(model: Model, images: Tensor, seed: int = 0) -> Tensor:
    """Return the logits of one call per image, in evaluation mode, leaving `model` unchanged."""
    with adapt_model_on_device(model, images, seed) as adapter:
        chunks = (chunk.to(adapter.device, torch.float32) for chunk in images.split(4096))
        return torch.cat([adapter.compute_logits(chunk) for chunk in chunks])


def probe_gradients(adapter: ModelAdapter, images: Tensor) -> Tensor:
    """Record in `adapter` whether standard gradients at `images` fail or differ from BPDA's.

    Returns:
        The flattened standard gradients; zeros if computing them raises.
    """
    try:
        standard_gradients = _compute_probe_gradients(adapter, images)
    except Exception as error:  # the model has run without gradients, so they are the cause
        if is_out_of_memory(error):
            raise
        if is_inference_tensor_error(error) and not adapter.properties.has_inference_tensors:
            adapter.update_properties(has_inference_tensors=True)
            return probe_gradients(adapter, images)
        adapter.update_properties(has_gradients=False)
        standard_gradients = torch.zeros_like(images).flatten(1)
    # `StraightThrough` fails on some models; the audit then relies on its other strategies.
    with suppress(Exception):
        bpda_gradients = _compute_probe_gradients(adapter, images, straight_through=True)
        is_different = _compute_mismatch_mask(bpda_gradients, standard_gradients)
        adapter.update_properties(
            has_obfuscated_gradients=adapter.properties.has_obfuscated_gradients
            or bool((is_different & bpda_gradients.any(1)).any())
        )
    if adapter.properties.has_obfuscated_gradients or standard_gradients.any():
        adapter.update_properties(has_nonzero_gradients=True)
    return standard_gradients


def _probe_model(
    adapter: ModelAdapter,
    images: Tensor,
    role: str,
    known_properties: Collection[str],
    get_batch_context: BatchContextFn | None,
) -> None:
    _probe_outputs(adapter, images, role)
    is_stateful = "stateful" in known_properties or adapter.state.has_changed()
    adapter.update_properties(is_stateful=is_stateful)
    if get_batch_context and (
        "batch-dependent" in known_properties or is_batch_dependent(adapter, images)
    ):
        adapter.update_properties(is_batch_dependent=True)
    _set_batch_context(adapter, get_batch_context)
    _probe_stochasticity(adapter, images, is_known_stochastic="stochastic" in known_properties)
    _configure_gradients(adapter, images)
    small_batch = images[: min(2, adapter.batch_size)]
    _measure_activations(adapter, small_batch)


def _set_batch_context(adapter: ModelAdapter, get_batch_context: BatchContextFn | None) -> None:
    if get_batch_context and adapter.properties.is_batch_dependent:
        adapter.batch_context = get_batch_context(adapter)
        adapter.batch_size = 1


def _configure_graph_models(adapter: ModelAdapter) -> None:
    """Adapt to the exported graphs that the model has called."""
    graph_models = adapter.state.graph_models
    if any(isinstance(model, OnnxModel) for model in graph_models):
        adapter.float32_model = SearchModel(adapter.float32_model)
    static_batch_size = max((model.static_batch_size or 0 for model in graph_models), default=0)
    adapter.batch_size = min(adapter.batch_size, static_batch_size or adapter.batch_size)
    adapter.update_properties(
        static_batch_size=static_batch_size or None,
        is_black_box=any(model.is_black_box for model in graph_models),
    )


def _probe_outputs(adapter: ModelAdapter, images: Tensor, role: str) -> None:
    """Validate the outputs, and set `class_count`, `memory_format` and `output_type`."""
    try:
        outputs = adapter.compute_outputs(images).float()
    except InputError:
        raise
    except (RuntimeError, AssertionError, TypeError, ValueError) as error:
        shape = "×".join(map(str, images.shape[1:]))
        raise InputError(f"the {role} fails on images of shape {shape}: {error}") from error
    if outputs[0].isnan().any():
        raise InputError(f"the {role} returns NaN for a clean image; check its weights")
    adapter.update_properties(class_count=outputs.shape[1])
    _configure_graph_models(adapter)
    small_batch = images[: min(2, adapter.batch_size)]
    adapter.update_properties(
        memory_format=select_inference_memory_format(adapter.float32_model, small_batch)
    )
    adapter.passes.count_forward(len(small_batch))

    def detect_output_activation(batch: slice) -> tuple[Tensor]:
        with LogitRecorder(adapter.properties.class_count) as recorder:
            scores = adapter.forward(images[batch], GradientMode())[0]
        has_activation = recorder.logits is not None and have_same_ranking(recorder.logits, scores)
        return (torch.tensor([has_activation]),)

    if adapter.map_batches(len(images), detect_output_activation)[0].all():
        adapter.update_properties(output_type="activation")
    elif are_probabilities(outputs):
        adapter.update_properties(output_type="probabilities")


def _probe_stochasticity(
    adapter: ModelAdapter, images: Tensor, is_known_stochastic: bool = False
) -> None:
    """Set `is_stochastic` and `call_margin_std` if repeated calls differ."""
    uses_rng, first_logits = detect_rng_use(adapter, images)
    repeated_logits = [adapter.compute_logits(images) for _ in range(STOCHASTICITY_CALL_COUNT - 1)]
    samples = torch.stack([first_logits, *repeated_logits])
    if (
        is_known_stochastic
        or any(have_different_logits(first_logits, logits) for logits in samples[1:])
        or (uses_rng and is_intermittently_stochastic(adapter, images[-2:]))
    ):
        # The interquartile mean in `compute_logits` removes noise that most calls lack.
        is_intermittent = any(torch.equal(*pair) for pair in combinations(samples, 2))
        single_call_std = 0.0 if is_intermittent else float(samples.diff(dim=2).std(0).median())
        adapter.update_properties(is_stochastic=True, call_margin_std=single_call_std)
        adapter.update_properties(has_independent_noise=_has_independent_noise(adapter, images))


def _has_independent_noise(adapter: ModelAdapter, images: Tensor) -> bool:
    """Whether the noise differs within a batch, unlike that of a random resizing of the batch."""
    if adapter.batch_size < NOISE_COPY_COUNT:
        return False
    copies = images[-1].expand(NOISE_COPY_COUNT, -1, -1, -1)
    samples = torch.stack([adapter.compute_logits(copies) for _ in range(NOISE_COPY_COUNT)])
    within_call_variance, total_variance = samples.var(1).mean(), samples.var((0, 1)).mean()
    return bool(within_call_variance > MIN_INDEPENDENT_VARIANCE * total_variance)


def _configure_gradients(adapter: ModelAdapter, images: Tensor) -> None:
    standard_gradients = probe_gradients(adapter, images)
    if images.is_cpu and adapter.properties.has_gradients:
        _probe_fast_conv_gradient(adapter, images, standard_gradients)


def _probe_fast_conv_gradient(
    adapter: ModelAdapter, images: Tensor, expected_gradients: Tensor
) -> None:
    """Enable `uses_fast_conv_gradient` if it reproduces `expected_gradients`."""
    adapter.update_properties(uses_fast_conv_gradient=True)
    is_equivalent = False
    with suppress(Exception):  # code outside PyTorch may reject a subclass of Tensor
        gradients = _compute_probe_gradients(adapter, images)
        is_equivalent = not _compute_mismatch_mask(expected_gradients, gradients).any()
    adapter.update_properties(uses_fast_conv_gradient=is_equivalent)


def _compute_probe_gradients(
    adapter: ModelAdapter, images: Tensor, straight_through: bool = False
) -> Tensor:
    """Return the flattened gradients of a fixed linear combination of logits, at a fixed seed."""
    generator = torch.Generator().manual_seed(0)
    weights = torch.randn(len(images), adapter.properties.class_count, generator=generator).to(
        images.device
    )

    def weight_logits(logits: Tensor, _: Tensor, batch: slice) -> Tensor:
        return replace_nonfinite(logits) * weights[batch]

    mode = GradientMode(use_logits=True, straight_through=straight_through)
    with fork_seeded_rng(0, images.device):
        _, gradients = adapter.compute_gradients(images, weight_logits, mode)
    return gradients.flatten(1)


def _compute_mismatch_mask(reference: Tensor, other: Tensor) -> Tensor:
    """Return, for each row, whether `other` has a relative ℓ2 error above 1%."""
    mismatch_mask: Tensor = (reference - other).norm(dim=1) > 0.01 * reference.norm(dim=1)
    return mismatch_mask


def _measure_activations(adapter: ModelAdapter, images: Tensor) -> None:
    """Set `activation_bytes` and `activation_count`."""
    bytes_by_address = {}

    def record_size(tensor: Tensor) -> Tensor:
        if tensor.grad_fn is not None:
            bytes_by_address[tensor.data_ptr()] = tensor.nbytes
        return tensor.detach()

    hooks = torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor)
    with torch.enable_grad(), hooks:
        adapter.forward(images.clone().requires_grad_(), adapter.best_gradient_mode)
    adapter.update_properties(
        activation_bytes=max(sum(bytes_by_address.values()), 16 * images.nbytes) // len(images),
        activation_count=len(bytes_by_address),
    )
