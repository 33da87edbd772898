"""Replace the operators of an exported graph with the Python functions that a module calls.

BPDA, logit recovery and the search for heads recognize functions, and not ATen overloads.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

Operator = Callable[..., Any]

# `torch.NAME` or `Tensor.NAME` takes the arguments of each of these overloads.
SAME_NAME_OVERLOADS = frozenset(
    {
        f"{name}{suffix}.default"
        for name in ("round", "floor", "ceil", "trunc", "sign", "sgn", "detach", "relu")
        for suffix in ("", "_")
    }
    | {"round.decimals", "sigmoid.default", "tanh.default", "argmax.default", "matmul.default"}
    | {"floor_divide.default", "fake_quantize_per_tensor_affine.default"}
)
# They compare with the sizes, dtypes and device of the export; see `GraphModel.check_image_shape`.
ASSERTION_PREFIXES = ("_assert_tensor_metadata.", "_assert_scalar.", "sym_constrain_range")


def translate_operator(operator: Any) -> Operator:
    """Return a function with the arguments and results of `operator`."""
    if isinstance(operator, torch._ops.HigherOrderOperator):
        return HIGHER_ORDER_FUNCTIONS.get(operator.name(), operator)
    name = get_aten_name(operator)
    if name in SAME_NAME_OVERLOADS:
        function_name = name.partition(".")[0]
        return getattr(torch, function_name, None) or getattr(Tensor, function_name)  # type: ignore[no-any-return]
    if name.startswith(ASSERTION_PREFIXES):
        return _skip_assertion
    return ATEN_FUNCTIONS.get(name, operator)


def get_aten_name(operator: Any) -> str:
    """Return `NAME.OVERLOAD`, or an empty string if `operator` is not an ATen overload."""
    is_aten = isinstance(operator, torch._ops.OpOverload) and operator.namespace == "aten"
    return operator.__name__ if is_aten else ""


def _skip_assertion(*args: Any, **kwargs: Any) -> None:
    return None


def _call_conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = (1, 1),
    padding: Any = (0, 0),
    dilation: Any = (1, 1),
    groups: int = 1,
) -> Tensor:
    """Pass every argument by position, as `ImageTensor` requires."""
    return torch.conv2d(input, weight, bias, stride, padding, dilation, groups)


def _call_convolution(input: Tensor, *args: Any) -> Tensor:
    weight, bias, stride, padding, dilation, is_transposed, _, groups = args
    if input.ndim == 4 and not is_transposed:
        return torch.conv2d(input, weight, bias, stride, padding, dilation, groups)
    return torch.convolution(input, *args)


def _call_addmm(bias: Tensor, input: Tensor, weight: Tensor, **scales: Any) -> Tensor:
    if scales or bias.ndim != 1:
        return torch.addmm(bias, input, weight, **scales)
    return F.linear(input, weight.T, bias)


def _call_softmax(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    return torch.softmax(input, dim, dtype=dtype)


def _call_with_grad_mode(is_enabled: bool, function: Operator, *args: Any) -> Any:
    with torch.set_grad_enabled(is_enabled):
        return function(*args)


def _call_with_autocast(
    device_type: str,
    dtype: torch.dtype | None,
    is_enabled: bool,
    uses_cache: bool | None,
    function: Operator,
    *args: Any,
) -> Any:
    with torch.autocast(device_type, dtype, is_enabled, uses_cache):
        return function(*args)


def _call_branch(condition: Any, if_true: Operator, if_false: Operator, operands: Any) -> Any:
    return (if_true if condition else if_false)(*operands)


ATEN_FUNCTIONS: dict[str, Operator] = {
    "conv2d.default": _call_conv2d,
    "conv2d.padding": _call_conv2d,
    "convolution.default": _call_convolution,
    "linear.default": F.linear,
    "addmm.default": _call_addmm,
    "softmax.int": _call_softmax,
    "special_softmax.default": _call_softmax,
    "_softmax.default": lambda input, dim, half_to_float: torch.softmax(input, dim),
    "special_expit.default": torch.sigmoid,
    # The export has fixed the choice between a view and a copy for its own strides.
    "view.default": lambda input, size: input.reshape(size),
}
HIGHER_ORDER_FUNCTIONS: dict[str, Operator] = {
    "wrap_with_set_grad_enabled": _call_with_grad_mode,
    "wrap_with_autocast": _call_with_autocast,
    "cond": _call_branch,
}
