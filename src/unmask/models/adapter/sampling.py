"""Select the images on which a model is probed."""

import torch
from torch import Tensor


def select_evenly(values: Tensor, max_count: int) -> Tensor:
    """Return evenly spaced rows, since a test set may be sorted by class."""
    count = min(max_count, len(values))
    return values[torch.linspace(0, max(0, len(values) - 1), count, dtype=torch.float64).long()]
