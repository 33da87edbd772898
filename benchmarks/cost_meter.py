"""Count a model's passes from outside, in the same way for every attack."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn


@dataclass
class Cost:
    forward: int = 0
    backward: int = 0
    seconds: float = 0.0
    cpu_seconds: float = 0.0

    @property
    def passes(self) -> int:
        return self.forward + self.backward

    def __deepcopy__(self, memo: dict[int, Any]) -> Cost:
        return self  # a copy of the model must run up the same bill


class PassCounter(nn.Module):
    def __init__(self, model: nn.Module, cost: Cost) -> None:
        super().__init__()
        self.model, self.cost = model, cost

    def forward(self, images: Tensor) -> Tensor:
        scores = self.model(images)
        self.cost.forward += len(images)
        if scores.grad_fn is not None:
            scores.grad_fn.register_prehook(lambda _: self._count_backward(len(images)))
        return scores

    def _count_backward(self, count: int) -> None:
        self.cost.backward += count


def measure_cost(model: nn.Module, work: Callable[[nn.Module], Any]) -> tuple[Any, Cost]:
    """Return what `work(model)` gives, and what it cost."""
    cost = Cost()
    wall, cpu = time.perf_counter(), time.process_time()
    outcome = work(PassCounter(model, cost).eval())
    cost.seconds, cost.cpu_seconds = time.perf_counter() - wall, time.process_time() - cpu
    return outcome, cost
