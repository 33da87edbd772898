"""Find the layers that compute a classifier's logits, as the model calls them."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

# (index of the head in the forward pass, its input as images × features, its logits) -> new logits
HeadHook = Callable[[int, Tensor, Tensor], Tensor]


class InterceptHeads(TorchFunctionMode):
    """Pass each linear or convolutional layer with one output per class through `hook`."""

    def __init__(self, class_counts: Collection[int], batch_size: int, hook: HeadHook) -> None:
        super().__init__()
        self._shapes = [
            (batch_size, count, *spatial) for count in class_counts for spatial in ((), (1, 1))
        ]
        self._hook, self._head_count = hook, 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        output = func(*args, **(kwargs or {}))
        if func not in (F.linear, torch.conv2d) or output.shape not in self._shapes:
            return output
        self._head_count += 1
        logits = self._hook(self._head_count - 1, args[0].flatten(1), output.flatten(1))
        return logits.to(output).view_as(output)
