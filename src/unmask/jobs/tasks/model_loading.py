"""Load the trained or imported models that a job's spec describes."""

import torch
from torch import Tensor, nn

from unmask.data.image_dataset import ImageDataset
from unmask.data.tensors import to_tensors
from unmask.errors import UnmaskError
from unmask.jobs.tasks.context import WEIGHTS_CHANGED_MESSAGE, TaskContext
from unmask.jobs.tasks.schemas import EvaluationSpec, ImportedModelSource, ModelDescription
from unmask.models.backend import fork_seeded_rng
from unmask.models.checkpoint import load_checkpoint
from unmask.models.digest import compute_weights_digest
from unmask.models.isolation import Model
from unmask.models.loading import LoadedModel, load_model


def load_job_model(
    context: TaskContext[object], role: str, description: ModelDescription, bare: bool = False
) -> tuple[Model, int | None]:
    """Return the model, on the job's device, and its reject class."""
    if "architecture" in description:
        network, model_config = load_checkpoint(
            context.inputs[role], description["architecture"], description.get("wrapper"), bare
        )
        return network.to(context.device), model_config.reject_class
    model = load_imported_model(description).model
    if compute_weights_digest(model) != description["weights_digest"]:
        raise UnmaskError(
            f"{description['model']} {WEIGHTS_CHANGED_MESSAGE}; run the command again, and if "
            "the error recurs, seed the random values that the model samples at construction"
        )
    return move_to_device(model, context.device), description["reject_class"]


def load_imported_model(source: ImportedModelSource) -> LoadedModel:
    """Load under a fixed seed, so that randomly initialized tensors are equal in every job."""
    with fork_seeded_rng(0, torch.device("cpu")):
        return load_model(
            source["model"],
            source["weights"],
            source["mean"],
            source["std"],
            source["weights_entry"],
        )


def move_to_device(model: Model, device: str) -> Model:
    return model.to(device) if isinstance(model, nn.Module) else model


def load_surrogates(context: TaskContext[EvaluationSpec]) -> dict[str, Model]:
    return {
        name: load_job_model(context, f"surrogate {name}", description)[0]
        for name, description in context.spec["surrogates"]
    }


def get_model_tensors(
    dataset: ImageDataset, description: ModelDescription
) -> tuple[Tensor, Tensor]:
    """Return the images, and the labels as indices of the described model's outputs."""
    images, labels = to_tensors(dataset)
    return images, get_model_labels(labels, description)


def get_model_labels(labels: Tensor, description: ModelDescription) -> Tensor:
    if "output_by_label" in description:
        return torch.tensor(description["output_by_label"])[labels]
    return labels
