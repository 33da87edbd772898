"""Train one model."""

from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from unmask.attacks.threat_model import ThreatModel
from unmask.data.image_dataset import ImageDataset
from unmask.data.tensors import to_nhwc_array
from unmask.defenses.recipe import CapturableLoss, Recipe, RecipeLog, TrainingLoss
from unmask.jobs.tasks.context import TaskContext
from unmask.jobs.tasks.schemas import TrainingResult, TrainingSpec
from unmask.models import BEST_CHECKPOINT_FILENAME, CHECKPOINT_FILENAME
from unmask.models.backend import select_training_dtype
from unmask.models.checkpoint import ModelConfig, load_checkpoint, save_checkpoint
from unmask.reporting.image_grid import GRID_COLUMN_COUNT, save_image_grid
from unmask.training.api import create_recipe
from unmask.training.config import Training
from unmask.training.data_parallel import DataParallelGroup
from unmask.training.extra_images import assign_pseudo_labels
from unmask.training.initial_network import load_initial_network
from unmask.training.state import History
from unmask.training.trainer import train_classifier
from unmask.training.validation import BestCheckpointTracker, find_best_epoch, get_validation_score

MAX_VALIDATION_DROP = 0.15  # from the best epoch to the last; a larger drop gives a warning


def run(context: TaskContext[TrainingSpec]) -> TrainingResult:
    example_batches = RecipeLog()
    eager_reasons: list[str] = []
    warnings: list[str] = []
    model, model_config, history, best_tracker = run_training(
        context, example_batches, on_eager_fallback=eager_reasons.append, on_warning=warnings.append
    )
    save_checkpoint(context.output_directory / CHECKPOINT_FILENAME, model, model_config)
    if best_tracker and find_best_epoch(history) < len(history):
        model.load_state_dict(best_tracker.weights)
        save_checkpoint(context.output_directory / BEST_CHECKPOINT_FILENAME, model, model_config)
    grid_rows = {name: to_nhwc_array(images) for name, images in example_batches.items()}
    save_image_grid(context.output_directory / "examples.png", grid_rows)
    dtype = select_training_dtype(torch.device(context.device), context.spec["train"]["precision"])
    result: TrainingResult = {
        "curves": history,
        "reject_class": model_config.reject_class,
        "precision": str(dtype),
    }
    if eager_reasons:
        result["eager_reason"] = eager_reasons[0]
    if best_tracker:
        result["best_epoch"], result["warnings"] = _describe_best_epoch(history)
    if warnings:
        result["warnings"] = [*warnings, *result.get("warnings", [])]
    return result


def run_training(
    context: TaskContext[TrainingSpec],
    example_batches: RecipeLog | None = None,
    stop_epoch: int | None = None,
    on_eager_fallback: Callable[[str], None] = lambda _: None,
    on_warning: Callable[[str], None] = lambda _: None,
) -> tuple[nn.Module, ModelConfig, History, BestCheckpointTracker | None]:
    """Train the job's model. If given, `example_batches` receives images of the last step."""
    spec = context.spec
    dataset, recipe, model_config, config = prepare_training(context)
    threat_model = ThreatModel(**spec["threat"]) if "threat" in spec else None
    validation_set = context.load_dataset("validation")
    best_tracker = BestCheckpointTracker(validation_set, threat_model) if validation_set else None
    if example_batches is not None:
        recipe = _add_batch_recording(recipe, example_batches)
    initial_network = None
    if path := context.inputs.get("initial weights"):
        initial_network = load_initial_network(model_config, path, spec.get("weights_entry"))
    model, history = train_classifier(
        model_config,
        recipe,
        dataset,
        config,
        best_tracker=best_tracker,
        seed=spec["seed"],
        device=context.device,
        on_progress=context.report_progress,
        on_epoch=context.report_epoch,
        resume_path=context.resume_path,
        on_state_saved=context.on_resume_state_saved,
        on_eager_fallback=on_eager_fallback,
        stop_epoch=stop_epoch,
        group=DataParallelGroup(context.rank, spec["train"]["workers"]),
        initial_network=initial_network,
        extra_dataset=_load_extra_dataset(context),
        on_warning=on_warning,
    )
    return model, model_config, history, best_tracker


def prepare_training(
    context: TaskContext[TrainingSpec],
) -> tuple[ImageDataset, Recipe, ModelConfig, Training]:
    spec = context.spec
    dataset = context.load_dataset("train")

    def load_recipe_input(name: str) -> Any:
        if name == "threat":
            return ThreatModel(**spec["threat"])
        input_dataset = context.load_dataset(name)
        if name == "outliers" and "outliers" in spec:
            return input_dataset.group_by_class()[spec["outliers"]]
        return input_dataset.images

    recipe = create_recipe(spec["recipe"], load_recipe_input, spec["options"])
    model_config = ModelConfig.from_dataset(
        dataset, spec["architecture"], spec["network"], bool(recipe.rejects)
    )
    hyperparameters = {name: value for name, value in spec["train"].items() if name != "workers"}
    return dataset, recipe, model_config, Training(**hyperparameters)


def _load_extra_dataset(context: TaskContext[TrainingSpec]) -> ImageDataset | None:
    if "extra" not in context.inputs:
        return None
    dataset = context.load_dataset("extra")
    if description := context.spec.get("labeler"):
        labeler, _ = load_checkpoint(context.inputs["labeler"], description["architecture"])
        return assign_pseudo_labels(dataset, labeler.to(context.device), context.device)
    return dataset


def _describe_best_epoch(history: History) -> tuple[int, list[str]]:
    """Return the best epoch, and a warning if the last one is much worse."""
    best_epoch = find_best_epoch(history)
    best_score = get_validation_score(history[best_epoch - 1])
    last_score = get_validation_score(history[-1])
    warnings = []
    if best_score - last_score > MAX_VALIDATION_DROP:
        warnings.append(
            f"validation accuracy dropped from {best_score:.0%} after epoch {best_epoch} to "
            f"{last_score:.0%}; set checkpoint: best in the defense's entry to evaluate that epoch "
            "without retraining"
        )
    return best_epoch, warnings


def _add_batch_recording(recipe: Recipe, example_batches: RecipeLog) -> Recipe:
    """Return a recipe that records its latest batch and model input in `example_batches`."""

    def record_model_input(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        example_batches["trained on"] = inputs[0][:GRID_COLUMN_COUNT].detach().float()

    def wrap_loss(loss: TrainingLoss) -> TrainingLoss:
        @wraps(loss.compute_loss if isinstance(loss, CapturableLoss) else loss, updated=())
        def compute_loss(model: nn.Module, batch: Any) -> Tensor:
            example_batches["last batch"] = batch.images[:GRID_COLUMN_COUNT]
            with model.register_forward_pre_hook(record_model_input):
                return loss(model, batch)

        is_capturable = isinstance(loss, CapturableLoss)  # the last step is always eager
        return CapturableLoss(compute_loss) if is_capturable else compute_loss

    fallback = recipe.fallback and replace(recipe.fallback, loss=wrap_loss(recipe.fallback.loss))
    return replace(recipe, loss=wrap_loss(recipe.loss), fallback=fallback)
