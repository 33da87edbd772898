"""Extract a classifier's internal features and Grad-CAM heat maps."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from unmask.errors import InputError
from unmask.models.adapter.model_adapter import STANDARD_GRADIENT, ModelAdapter
from unmask.models.adapter.probing import adapt_model_on_device
from unmask.models.heads import InterceptHeads
from unmask.models.outputs import compute_scores


class _ActivationRecorder(InterceptHeads):
    """Records activations up to the model's first head, in one call on `image_count` images."""

    def __init__(self, model: ModelAdapter, image_count: int) -> None:
        class_counts = {model.properties.class_count}
        super().__init__(class_counts, model.get_call_size(image_count), self._record_head)
        # After the last convolution's norm, shortcut and ReLU.
        self.feature_maps: Tensor | None = None
        self.features: Tensor | None = None
        self.logits: Tensor | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        output = super().__torch_function__(func, types, args, kwargs)
        if self.logits is not None or not isinstance(output, Tensor):
            return output
        if func is torch.conv2d or (
            self.feature_maps is not None and output.shape == self.feature_maps.shape
        ):
            self.feature_maps = output
        return output

    def _record_head(self, index: int, features: Tensor, logits: Tensor) -> Tensor:
        if index == 0:
            self.features, self.logits = features, logits
        return logits


def extract_pre_logit_features(model: ModelAdapter, images: Tensor) -> Tensor:
    """Return the input of the linear layer that computes the logits."""

    def process_batch(batch: slice) -> tuple[Tensor]:
        with _ActivationRecorder(model, len(images[batch])) as recorder:
            model.forward(images[batch], STANDARD_GRADIENT)
        if recorder.features is None:
            raise InputError("feature extraction requires a linear layer that outputs the logits")
        return (recorder.features,)

    return model.map_batches(len(images), process_batch)[0]


def compute_grad_cam(model: ModelAdapter, images: Tensor, labels: Tensor) -> Tensor:
    """Return Grad-CAM (Selvaraju et al. 2017) for `labels`, at image size and scaled to [0, 1]."""

    def process_batch(batch: slice) -> tuple[Tensor]:
        with torch.enable_grad():
            with _ActivationRecorder(model, len(images[batch])) as recorder:
                _, scores = model.forward(
                    images[batch].detach().requires_grad_(), STANDARD_GRADIENT
                )
            logits = scores if recorder.logits is None else recorder.logits
            label_logit_sum = logits.gather(1, labels[batch, None]).sum()
        feature_maps = recorder.feature_maps
        if feature_maps is None or not (
            feature_maps.requires_grad and label_logit_sum.requires_grad
        ):
            raise InputError("Grad-CAM requires a network with differentiable convolutions")
        (gradients,) = torch.autograd.grad(label_logit_sum, feature_maps, materialize_grads=True)
        channel_weights = gradients.mean((2, 3), keepdim=True)
        heat_maps = (channel_weights * feature_maps.detach()).sum(1, keepdim=True)
        heat_maps = F.interpolate(heat_maps.relu(), images.shape[2:], mode="bilinear")
        heat_maps -= heat_maps.amin((2, 3), keepdim=True)
        return (heat_maps / heat_maps.amax((2, 3), keepdim=True).clamp_min(1e-30),)

    return model.map_batches(len(images), process_batch)[0]


def extract_features(model: nn.Module, images: Tensor) -> tuple[Tensor, Tensor]:
    """Run `compute_logits_and_features` in batches and in evaluation mode."""
    with adapt_model_on_device(model, images) as adapter:
        network = adapter.float32_model
        assert isinstance(network, nn.Module)

        def process_batch(batch: slice) -> tuple[Tensor, Tensor]:
            inputs = images[batch].to(adapter.device, torch.float32)
            inputs = inputs.clone(memory_format=adapter.properties.memory_format)
            return compute_logits_and_features(network, inputs)

        logits, features = adapter.map_batches(len(images), process_batch)
    return logits, features


@torch.no_grad()
def compute_logits_and_features(model: nn.Module, images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the outputs, and the input of the first linear layer after the last convolution.

    For a transformer or a network without convolutions, it is that of the last linear layer.
    """
    layer_inputs: list[Tensor | None] = []  # None marks a convolution

    def record_input(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        layer_inputs.append(inputs[0] if isinstance(module, nn.Linear) else None)

    layers = [module for module in model.modules() if isinstance(module, nn.Linear | nn.Conv2d)]
    hooks = [layer.register_forward_pre_hook(record_input) for layer in layers]
    try:
        logits = compute_scores(model, images)
    finally:
        for hook in hooks:
            hook.remove()
    convolution_indices = [index for index, tensor in enumerate(layer_inputs) if tensor is None]
    start = convolution_indices[-1] + 1 if convolution_indices else -1
    head_inputs = [tensor for tensor in layer_inputs[start:] if tensor is not None]
    if not head_inputs:
        raise InputError("feature extraction requires a network that ends in an nn.Linear layer")
    has_tokens = head_inputs[0].ndim > 2  # a transformer's first linear layer receives raw patches
    features = head_inputs[-1] if has_tokens else head_inputs[0]
    return logits, features.flatten(1)
