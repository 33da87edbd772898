"""One optimizer step: augmentation, the recipe's loss, backpropagation and the update."""

import copy
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from unmask.data.image_dataset import ImageDataset
from unmask.data.tensors import to_nchw_float
from unmask.defenses.recipe import Batch, CapturableLoss, Recipe, TrainingHook
from unmask.errors import InputError
from unmask.models.backend import (
    select_training_dtype,
    select_training_memory_format,
    use_mixed_precision,
)
from unmask.models.checkpoint import ModelConfig
from unmask.registry import ARCHITECTURES
from unmask.training.augmentation import apply_cutmix, augment_batch
from unmask.training.averaging import WeightAverage
from unmask.training.compilation import CompiledForward
from unmask.training.config import Training
from unmask.training.data import initialize_from_images, load_training_tensors
from unmask.training.data_parallel import DataParallelGroup
from unmask.training.extra_images import ExtraBatchLoader
from unmask.training.optimizer import create_optimizer


class TrainingStep:
    """Owns the networks, the optimizer and the training set, and updates the weights.

    Attributes:
        model: The classifier, a copy of `initial_network` or initialized from the global generator.
        networks: The classifier and the recipe's companion, if it has one.
        average: The moving average of `model`, if `config.ema_decay` is set.
        recipe_state: The module built by `recipe.state`, if any.
        auxiliary_modules: Those two, by their keys in a resume state.
        compute_loss: The recipe's loss, or its fallback.
        extra_loader: Holds the extra images of the next step, if there are any.
        image_count: Size of the data set plus `recipe.rejects`.
        is_static: Whether the step is meant for capture. Every value that changes between steps is
            then a tensor, and built-in recipes neither synchronize nor vary their shapes.
        eager_reason: Why it is not, although the device `supports_graphs`.
    """

    def __init__(
        self,
        model_config: ModelConfig,
        recipe: Recipe,
        dataset: ImageDataset,
        config: Training,
        device: torch.device,
        group: DataParallelGroup,
        supports_graphs: bool,
        initial_network: nn.Module | None = None,
        extra_dataset: ImageDataset | None = None,
    ) -> None:
        if config.augment == "cutmix" and not recipe.accepts_soft_labels:
            raise InputError(
                "augment: cutmix needs a recipe that accepts soft labels, and this one does not "
                "set accepts_soft_labels; use augment: crop-flip"
            )
        self.compute_loss = recipe.loss
        self._recipe, self._config, self._device, self._group = recipe, config, device, group
        self._class_count = len(dataset.classes)
        self._pixels, self._labels = load_training_tensors(dataset, recipe, device)
        self.image_count = len(self._labels)
        self._dtype = select_training_dtype(device, config.precision)

        self.extra_loader = None
        if extra_dataset is not None:
            self.extra_loader = ExtraBatchLoader(
                extra_dataset, config.extra_batch_size, self._pixels, group
            )

        if initial_network is None:
            self.model = model_config.build_network().to(device).eval()
            initialize_from_images(self.model, self._pixels[: len(dataset)])
        else:
            self.model = copy.deepcopy(initial_network).to(device).eval()
        sample_images = to_nchw_float(self._pixels[:2])
        self._memory_format = select_training_memory_format(self.model, sample_images)
        self.model.to(memory_format=self._memory_format)
        self._use_forward = CompiledForward(self.model).install if config.compile else nullcontext
        self._companion: nn.Module | None = None
        self.networks: nn.Module = self.model
        if recipe.companion:
            self._companion = recipe.companion(model_config.shape).to(device)
            self.networks = nn.ModuleList([self.model, self._companion])
        self.average = WeightAverage(self.model, config.ema_decay) if config.ema_decay else None
        self.recipe_state = _build_recipe_state(recipe, self.model, device)
        modules = {"average": self.average, "recipe_state": self.recipe_state}
        self.auxiliary_modules = {key: value for key, value in modules.items() if value is not None}

        self.eager_reason = None
        if supports_graphs:
            self.eager_reason = _find_eager_reason(model_config, self.model, recipe, group)
        self.is_static = supports_graphs and not self.eager_reason
        self.optimizer = create_optimizer(self.model, self._companion, config, self.is_static)

    def create_schedule_values(self, progress: float) -> tuple[Tensor, Tensor]:
        """Return `progress` and its learning rate as scalar tensors, without synchronization."""
        learning_rate = self._config.get_learning_rate(progress)
        return (
            torch.full((), progress, dtype=torch.float32, device=self._device),
            torch.full((), learning_rate, dtype=torch.float32, device=self._device),
        )

    def run(self, indices: Tensor, progress: float, generator: torch.Generator) -> Tensor:
        """Take the step that `Trainer.train_step` describes, eagerly."""
        if self.is_static:
            return self.update_weights(indices, *self.create_schedule_values(progress), generator)
        learning_rate = self._config.get_learning_rate(progress)
        return self.update_weights(indices, progress, learning_rate, generator)

    def update_weights(
        self,
        indices: Tensor,
        progress: float | Tensor,
        learning_rate: float | Tensor,
        generator: torch.Generator,
    ) -> Tensor:
        """The part of `run` that a CUDA graph captures."""
        shard = self._group.get_shard(indices)
        pixels, labels, batch_size = self._pixels[shard], self._labels[shard], len(indices)
        if self.extra_loader:
            pixels = torch.cat([pixels, self.extra_loader.pixels])
            labels = torch.cat([labels, self.extra_loader.labels])
            batch_size += self._config.extra_batch_size
        pixels, soft_labels = augment_batch(pixels, self._config.augment, generator), None
        if self._config.augment == "cutmix":
            output_count = self._class_count + bool(self._recipe.rejects)
            pixels, soft_labels = apply_cutmix(pixels, labels, output_count, generator)
        images = to_nchw_float(pixels).contiguous(memory_format=self._memory_format)
        if self._memory_format == torch.contiguous_format:
            # With one channel, `contiguous` keeps strides that convolutions take for channels-last.
            images = images.clone(memory_format=torch.contiguous_format)
        batch = Batch(
            images=images,
            labels=labels,
            generator=generator,
            done=progress,
            companion=self._companion,
            classes=self._class_count,
            soft_labels=soft_labels,
            state=self.recipe_state,
        )
        with self._use_forward():
            with use_mixed_precision(self._device, self._dtype):
                loss = self.compute_loss(self.model, batch) * (len(labels) / batch_size)
            self.optimizer.zero_grad()
            torch.autograd.backward(loss)
        self._group.all_reduce_gradients(self.networks)
        self.call_hook(self._recipe.after_backward, progress)
        for parameter_group in self.optimizer.param_groups:
            parameter_group["lr"] = learning_rate
        self.optimizer.step()
        self.call_hook(self._recipe.after_step, progress)
        if self.average:
            self.average.update(self.model)
        return loss.detach()

    def call_hook(self, hook: TrainingHook | None, progress: float | Tensor) -> None:
        if hook:
            with torch.no_grad():
                hook(self.model, self.recipe_state, float(progress))


def _build_recipe_state(recipe: Recipe, model: nn.Module, device: torch.device) -> nn.Module | None:
    if recipe.state is None:
        return None
    state = recipe.state(model)
    if not isinstance(state, nn.Module):
        raise InputError(f"Recipe.state must return an nn.Module, not a {type(state).__name__}")
    return state.to(device)


def _find_eager_reason(
    model_config: ModelConfig, model: nn.Module, recipe: Recipe, group: DataParallelGroup
) -> str | None:
    """Users' code must declare itself capturable, because its Python state cannot be checked."""
    losses = [recipe.loss, recipe.fallback.loss] if recipe.fallback else [recipe.loss]
    if not all(isinstance(loss, CapturableLoss) for loss in losses):
        return "the recipe's loss is not a CapturableLoss"
    if recipe.after_backward or recipe.after_step or recipe.after_epoch:
        return "the recipe has hooks"
    if model_config.architecture not in ARCHITECTURES and not getattr(model, "capturable", False):
        return "the network does not set capturable = True"
    if group.world_size > 1:
        return "data-parallel steps are not captured"
    return None
