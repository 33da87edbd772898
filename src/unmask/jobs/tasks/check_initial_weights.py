"""Check that initial weights fit their network, before any training."""

from unmask.jobs.tasks.context import TaskContext
from unmask.jobs.tasks.schemas import InitialWeightsSpec, SizesResult
from unmask.models.checkpoint import ModelConfig
from unmask.training.initial_network import load_initial_network


def run(context: TaskContext[InitialWeightsSpec]) -> SizesResult:
    spec = context.spec
    model_config = ModelConfig.from_dataset(
        context.load_dataset("test"), spec["architecture"], spec["network"], spec["rejects"]
    )
    path = context.inputs["initial weights"]
    network = load_initial_network(model_config, path, spec["weights_entry"])
    return {"sizes": {"parameters": sum(parameter.numel() for parameter in network.parameters())}}
