"""Check that a library architecture accepts the dataset's image size, before any training."""

import torch

from unmask.errors import InputError
from unmask.jobs.tasks.context import TaskContext
from unmask.jobs.tasks.schemas import NetworkSpec, SizesResult
from unmask.models.checkpoint import ModelConfig


def run(context: TaskContext[NetworkSpec]) -> SizesResult:
    model_config = ModelConfig.from_dataset(
        context.load_dataset("train"), context.spec["architecture"], context.spec["network"]
    )
    _, height, width = model_config.shape
    try:
        network = model_config.build_network()
        with torch.no_grad():
            network(torch.zeros(2, *model_config.shape))
    except (RuntimeError, AssertionError) as error:
        raise InputError(
            f"the architecture does not accept images of {height}×{width}; set data.size ({error})"
        ) from error
    return {"sizes": {"parameters": sum(parameter.numel() for parameter in network.parameters())}}
