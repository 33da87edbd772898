"""An exponential moving average of a network's weights and batch-norm statistics."""

import copy

import torch
from torch import Tensor, nn

# The decay of step t is at most t / (t + 9), so that the initial weights leave the average at once.
DECAY_WARMUP_OFFSET = 9


class WeightAverage(nn.Module):
    """Unlike `torch.optim.swa_utils.AveragedModel`, it never synchronizes, so it can be captured.

    Attributes:
        model: A copy of the network that holds the average.
    """

    step_count: Tensor

    def __init__(self, model: nn.Module, decay: float) -> None:
        super().__init__()
        self.model = copy.deepcopy(model)
        self._decay = decay
        device = next(model.parameters()).device
        self.register_buffer("step_count", torch.zeros((), dtype=torch.int64, device=device))

    @torch.no_grad()
    def update(self, model: nn.Module) -> None:
        """Average the parameters and running statistics of `model`, and copy its other buffers."""
        averages: list[Tensor] = list(self.model.parameters())
        values: list[Tensor] = list(model.parameters())
        average_buffers = dict(self.model.named_buffers())
        for name, buffer in model.named_buffers():
            if name.endswith(("running_mean", "running_var")):
                averages.append(average_buffers[name])
                values.append(buffer)
            else:
                average_buffers[name].copy_(buffer)
        weight = DECAY_WARMUP_OFFSET / (self.step_count + DECAY_WARMUP_OFFSET)
        differences = torch._foreach_sub(values, averages)
        torch._foreach_mul_(differences, weight.clamp_min(1 - self._decay))
        torch._foreach_add_(averages, differences)
        self.step_count += 1
