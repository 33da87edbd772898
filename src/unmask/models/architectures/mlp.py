"""A multilayer perceptron with two hidden layers."""

import math

from torch import nn


def build(shape: tuple[int, int, int], outputs: int, *, width: int = 200) -> nn.Module:
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(math.prod(shape), width),
        nn.ReLU(),
        nn.Linear(width, width),
        nn.ReLU(),
        nn.Linear(width, outputs),
    )
