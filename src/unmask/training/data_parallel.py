"""Data-parallel training: each process computes the gradient of its shard of every batch.

Recipes call the network many times in one step, and compute input gradients. Parameter gradients
are therefore all-reduced here once per step, not by `DistributedDataParallel` in every pass.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, distributed, nn

from unmask.models.backend import fork_seeded_rng


@dataclass(frozen=True)
class DataParallelGroup:
    """This process's view of the default process group. With `world_size` 1, none is needed."""

    rank: int = 0
    world_size: int = 1

    def get_shard(self, indices: Tensor) -> Tensor:
        return indices.tensor_split(self.world_size)[self.rank]

    @contextmanager
    def fork_rank_generator(self, shared_generator: torch.Generator) -> Iterator[torch.Generator]:
        """Seed a new generator, and the global ones, differently on each rank.

        The seeds derive from `shared_generator`, so the resume state of rank 0 serves every rank.
        """
        if self.world_size == 1:
            yield shared_generator
            return
        device = shared_generator.device
        seed = int(torch.randint(2**31, (), generator=shared_generator, device=device)) + self.rank
        with fork_seeded_rng(seed, device):
            yield torch.Generator(device).manual_seed(seed)

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        """Sum `tensor` over all ranks, in place, and return it."""
        if self.world_size > 1:
            distributed.all_reduce(tensor)
        return tensor

    def all_reduce_gradients(self, model: nn.Module) -> None:
        if self.world_size == 1:
            return
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        gradients = [
            torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            for parameter in parameters
        ]
        flat_sum = self.all_reduce_sum(torch.cat([gradient.reshape(-1) for gradient in gradients]))
        sums = flat_sum.split([gradient.numel() for gradient in gradients])
        for parameter, gradient, gradient_sum in zip(parameters, gradients, sums, strict=True):
            # Copied, to keep the parameter's memory format.
            parameter.grad = gradient.copy_(gradient_sum.view(parameter.shape))

    def average_state(self, model: nn.Module) -> None:
        """Average the floating-point state, whose batch-norm statistics differ between ranks.

        Any other tensor gets the value of rank 0, whose state is the one that is saved.
        """
        if self.world_size == 1:
            return
        for tensor in model.state_dict().values():
            if not isinstance(tensor, Tensor):  # from `get_extra_state`
                continue
            if tensor.is_floating_point():
                tensor.copy_(self.all_reduce_sum(tensor.contiguous().double()) / self.world_size)
            else:
                tensor.copy_(self.all_reduce_sum(tensor.contiguous().long() * (self.rank == 0)))


SINGLE_PROCESS = DataParallelGroup()
