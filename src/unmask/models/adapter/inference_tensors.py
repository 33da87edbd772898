"""Differentiate a function whose weights were created under `torch.inference_mode`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only


class CloneInferenceTensors(TorchFunctionMode):
    """Clones inference tensors, which autograd cannot save for the backward pass."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(Tensor, _clone_if_inference, (args, kwargs or {}))
        return func(*args, **kwargs)


def is_inference_tensor_error(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and "inference tensor" in str(error).lower()


def _clone_if_inference(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.is_inference() else tensor
