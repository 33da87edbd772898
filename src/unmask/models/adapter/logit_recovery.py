"""Recover logits from a model that ends in a softmax, a sigmoid or an argmax.

Squashing changes no decision, but it flattens the margins that attacks descend, and once it
saturates no logarithm brings them back. So we read what went into it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

SQUASHES = {"softmax", "special_softmax", "sigmoid", "special_expit", "tanh", "argmax"}
HUGE = 1e30


class LogitRecorder(TorchFunctionMode):
    """While active, note the input of every squash that has one row of `classes` per image."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self._classes = classes
        self._inputs: list[Tensor] = []
        self._last_output = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        output = func(*args, **(kwargs or {}))
        if func.__name__ in SQUASHES and args and args[0].shape[1:] == (self._classes,):
            if args[0] is not self._last_output:
                self._inputs.append(args[0])
            self._last_output = output
        return output

    @property
    def logits(self) -> Tensor | None:
        """None if there was no squash, or several, as in an ensemble."""
        return self._inputs[0] if len(self._inputs) == 1 else None


def have_same_ranking(logits: Tensor, outputs: Tensor) -> bool:
    """Whether the outputs could be a rising function of the logits."""
    if logits.shape != outputs.shape:
        return False
    ranked = replace_nonfinite(outputs).gather(1, logits.argsort(1))
    return bool((ranked.diff(dim=1) >= 0).all())


def are_probabilities(outputs: Tensor) -> bool:
    sums = outputs.sum(1)
    return bool((outputs >= 0).all() and torch.allclose(sums, torch.ones_like(sums), atol=0.01))


def replace_nonfinite(scores: Tensor) -> Tensor:
    """NaN becomes the largest score, as it is for `argmax`."""
    return scores.nan_to_num(2 * HUGE, HUGE, -HUGE)
