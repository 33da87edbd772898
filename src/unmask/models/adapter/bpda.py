"""Backward pass differentiable approximation (BPDA; Athalye, Carlini and Wagner 2018).

These modes leave the values of a forward pass unchanged, and replace its backward pass. They
intercept PyTorch calls made from Python, so they have no effect inside a TorchScript module.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

STEP_FUNCTIONS = {
    "round",
    "floor",
    "ceil",
    "trunc",
    "sign",
    "sgn",
    "fake_quantize_per_tensor_affine",
}
FLOOR_DIVISIONS = {"floor_divide", "__floordiv__"}
NUMPY_CONVERSIONS = {"numpy", "__array__"}
WEIGHT_FUNCTIONS = {"conv2d", "linear", "matmul", "__matmul__"}
SMOOTHED_ACTIVATIONS = {"relu", "relu_", "sigmoid", "tanh"}


def replace_gradient(value: Tensor, proxy: Tensor) -> Tensor:
    """Return a tensor that equals `value` and has the gradient of `proxy`."""
    return value.detach() + (proxy - proxy.detach())


class StraightThrough(TorchFunctionMode):
    """Bypass `no_grad`, `detach`, rounding, gradient hooks, custom backward passes and NaNs.

    If the graph is still disconnected (by NumPy, integers or comparisons), everything between
    `images` and the first layer is differentiated as the identity.
    """

    def __init__(self, images: Tensor) -> None:
        super().__init__()
        self._images = images
        # Each output, referenced so that its id stays unique, and a clone that keeps its graph.
        self._clones_by_id: dict[int, tuple[Tensor, Tensor]] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = func.__name__
        if name == "__get__" and func != Tensor.data.__get__:  # type: ignore[attr-defined]
            return func(*args)
        if name == "_set_grad_enabled" or not args:
            return func(*args, **(kwargs or {}))
        if name in ("grad", "backward"):  # the attack's backward pass will share this graph
            return func(*args, **(kwargs or {}) | {"retain_graph": True})
        was_grad_disabled = not torch.is_grad_enabled()
        with torch.inference_mode(False), torch.enable_grad():
            restored_args = [self.restore_graph(arg) for arg in args]
            output = self._call_differentiably(name, func, restored_args, kwargs or {})
            if isinstance(output, Tensor) and output.grad_fn is not None:
                output.grad_fn.register_hook(_zero_nonfinite_gradients)
                if was_grad_disabled:  # a custom Function may overwrite the output's `grad_fn`
                    self._clones_by_id[id(output)] = (output, output.clone())
        return output

    def restore_graph(self, value: Any) -> Any:
        """Replace a custom Function's output with equal values that bypass its backward pass."""
        if not (isinstance(value, Tensor) and isinstance(value.grad_fn, BackwardCFunction)):
            return value
        if id(value) in self._clones_by_id:
            return self._clones_by_id[id(value)][1]
        base = value._base  # set if the Function returned its input
        if base is not None and base.shape == value.shape and base.requires_grad:
            return base
        return value

    def _call_differentiably(
        self, name: str, func: Callable[..., Any], args: list[Any], kwargs: Any
    ) -> Any:
        operand = args[0]
        if not isinstance(operand, Tensor):
            return func(*args, **kwargs)
        if not operand.requires_grad:
            images = self._images
            has_image_size = operand.numel() == images.numel() and len(operand) == len(images)
            if name in WEIGHT_FUNCTIONS and has_image_size and operand.is_floating_point():
                args[0] = replace_gradient(operand, images.reshape(operand.shape).to(operand))
            return func(*args, **kwargs)
        if name in ("detach", "detach_", "__get__", "requires_grad_"):
            return operand
        if name == "register_hook":
            return func(operand, lambda _: None)
        if name in NUMPY_CONVERSIONS:
            return func(operand.detach(), *args[1:], **kwargs)
        if name in FLOOR_DIVISIONS or kwargs.get("rounding_mode"):
            return replace_gradient(func(*args, **kwargs), operand / args[1])
        if name.removesuffix("_") in STEP_FUNCTIONS:
            output = replace_gradient(func(operand.detach().clone(), *args[1:], **kwargs), operand)
            return operand.copy_(output) if name.endswith("_") else output
        return func(*args, **kwargs)


def _zero_nonfinite_gradients(
    gradients: tuple[Tensor | None, ...], _: object
) -> tuple[Tensor | None, ...]:
    return tuple(
        None if gradient is None else gradient.nan_to_num(0, 0, 0) for gradient in gradients
    )


class SmoothedBackward(TorchFunctionMode):
    """Propagate gradients through inactive ReLUs and saturated sigmoid and tanh units.

    A unit's gradient decreases with its distance from the active region.

    Args:
        smoothing: The smoothing width, relative to the mean absolute activation of each channel
            within one image; one value, or one for each image.
    """

    def __init__(self, smoothing: float | Tensor) -> None:
        super().__init__()
        self._smoothing = smoothing

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        if name not in SMOOTHED_ACTIVATIONS or not (args and args[0].requires_grad):
            return func(*args, **kwargs)
        inputs = args[0]
        if inputs.ndim < 2:
            return func(*args, **kwargs)
        dims = (2, 3) if inputs.ndim == 4 else (-1,)
        smoothing = self._smoothing
        if isinstance(smoothing, Tensor) and len(smoothing) == len(inputs):
            smoothing = smoothing.view(-1, *[1] * (inputs.ndim - 1))
        elif isinstance(smoothing, Tensor):  # the model has rearranged its batch
            smoothing = smoothing.mean()
        width = inputs.detach().abs().mean(dims, keepdim=True).mul_(smoothing)
        width.clamp_min_(torch.finfo(width.dtype).tiny)
        if name in ("sigmoid", "tanh"):
            return replace_gradient(func(inputs), func(inputs / width.clamp_min(1)))
        output = _SmoothedRelu.apply(inputs, width)
        return inputs.copy_(output) if name == "relu_" or kwargs.get("inplace") else output


class _SmoothedRelu(torch.autograd.Function):
    """ReLU whose derivative is `sigmoid(inputs / width)`."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, width: Tensor) -> Tensor:
        ctx.save_for_backward((inputs / width).sigmoid_())
        return F.relu(inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.saved_tensors[0], None
