"""What probing has found out about a model, and the counters of its passes."""

from dataclasses import dataclass
from typing import Literal

import torch

# "activation": the outputs come from a softmax, sigmoid, tanh or argmax whose input is recordable.
OutputType = Literal["logits", "activation", "probabilities"]


@dataclass(frozen=True, kw_only=True)
class ModelProperties:
    """The properties of a model on images of one shape and device.

    Attributes:
        class_count: The number of outputs, including any reject class.
        output_type: What the model returns, which determines how its logits are recovered.
        memory_format: The memory format in which the model receives its input.
        static_batch_size: The only batch size that the model's exported graph accepts, if any.
        is_stochastic: Whether repeated calls on one input return different outputs.
        call_margin_std: The standard deviation of a margin over such calls.
        has_independent_noise: Whether copies of an image in one batch get independent noise.
        is_batch_dependent: Whether an image's outputs depend on the other images in its batch.
        is_stateful: Whether calls modify the model's tensors.
        has_gradients: Whether computing input gradients succeeds without an exception.
        is_black_box: Whether the file format of the model, and not a defense, prevents gradients.
        has_nonzero_gradients: Whether any standard or BPDA gradient is nonzero.
        has_obfuscated_gradients: Whether BPDA gradients differ from standard gradients.
        supports_smoothing: Whether the backward pass succeeds under `SmoothedBackward`.
        uses_fast_conv_gradient: Whether `ImageTensor` is used; it must give equal gradients.
        is_discontinuous: Whether the model masks activations by a comparison.
        has_inference_tensors: Whether its weights were created under `torch.inference_mode`.
        activation_bytes: The bytes per image that autograd saves for the backward pass.
        activation_count: The number of tensors that hold them.
    """

    class_count: int = 0
    output_type: OutputType = "logits"
    memory_format: torch.memory_format = torch.contiguous_format
    static_batch_size: int | None = None
    is_stochastic: bool = False
    call_margin_std: float = 0.0
    has_independent_noise: bool = False
    is_batch_dependent: bool = False
    is_stateful: bool = False
    has_gradients: bool = True
    is_black_box: bool = False
    has_nonzero_gradients: bool = False
    has_obfuscated_gradients: bool = False
    supports_smoothing: bool = True
    uses_fast_conv_gradient: bool = False
    is_discontinuous: bool = False
    has_inference_tensors: bool = False
    activation_bytes: int = 0
    activation_count: int = 0


@dataclass
class PassCounter:
    """The number of images in a model's forward passes, and in its backward passes.

    Attributes:
        parent: The counter of a model that this one wraps. That model counts the forward passes
            itself, but does not see the backward passes.
    """

    forward: int = 0
    backward: int = 0
    parent: "PassCounter | None" = None

    @property
    def total(self) -> int:
        return self.forward + self.backward

    def count_forward(self, image_count: int) -> None:
        self.forward += image_count

    def count_backward(self, image_count: int) -> None:
        self.backward += image_count
        if self.parent is not None:
            self.parent.count_backward(image_count)
