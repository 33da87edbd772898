"""The training loop of every recipe. Recipes differ only in their loss and their extra images."""

import copy
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from unmask.data.image_dataset import ImageDataset
from unmask.defenses.recipe import Fallback, Recipe
from unmask.errors import InputError, UnmaskError
from unmask.models.backend import (
    fork_seeded_rng,
    use_deterministic_kernels,
)
from unmask.models.checkpoint import ModelConfig
from unmask.training.config import Training
from unmask.training.data_parallel import SINGLE_PROCESS, DataParallelGroup
from unmask.training.extra_images import validate_extra_dataset
from unmask.training.optimizer import load_optimizer_state
from unmask.training.overfitting import FALLBACK_KEY, PROBE_IMAGE_COUNT, has_overfitted
from unmask.training.replay import GRAPH_CLASSES, StepReplayer
from unmask.training.state import (
    History,
    format_config_fingerprint,
    get_global_rng_states,
    load_resume_state,
    save_resume_state,
    set_global_rng_states,
)
from unmask.training.step import TrainingStep
from unmask.training.undeclared_state import UndeclaredStateDetector, compute_checksum
from unmask.training.validation import BestCheckpointTracker

UNDECLARED_STATE_MESSAGE = (
    "the recipe changes undeclared state ({}), so training cannot resume from this epoch or "
    "a later one; keep that state in Recipe.state"
)
FALLBACK_MESSAGE = (
    "catastrophic overfitting in epoch {}; that epoch was repeated, and training continued with a "
    "multi-step attack"
)

logger = logging.getLogger(__name__)


class Trainer:
    """Builds a network and trains it with a recipe, one step or one epoch at a time.

    The trainer has private states of the global random generators, which are swapped in while one
    of its methods runs. Training is thus reproducible whatever the caller does between calls, and
    the caller's random state is unchanged. On a GPU, steps are replayed as CUDA graphs if possible.

    Args:
        model_config: The network to build.
        recipe: The loss, and the images of the reject class.
        dataset: Training images and labels.
        config: Hyperparameters.
        best_tracker: Validates the network after every epoch, and keeps the best weights.
        seed: Seed of the initial weights, the batch order and all noise.
        device: Device that holds the network and the whole data set.
        group: This process's rank in data-parallel training.
        initial_network: A copy of it is trained, instead of a newly initialized network.
        extra_dataset: Images that fill `config.extra_fraction` of each batch. They stay on the
            host, and may be memory-mapped.

    Attributes:
        model: The network being trained.
        output_model: The network to validate and store: the average of `model`, or `model`.
        history: The metrics of each completed epoch.
        config_fingerprint: Identifies this training run in its `state_dict`.

    Raises:
        InputError: If a rank would get fewer than two images of a batch, or if the recipe or
            `extra_dataset` does not fit `config`.
    """

    def __init__(
        self,
        model_config: ModelConfig,
        recipe: Recipe,
        dataset: ImageDataset,
        config: Training,
        *,
        best_tracker: BestCheckpointTracker | None = None,
        seed: int = 0,
        device: torch.device | str = "cpu",
        group: DataParallelGroup = SINGLE_PROCESS,
        initial_network: nn.Module | None = None,
        extra_dataset: ImageDataset | None = None,
    ) -> None:
        validate_extra_dataset(extra_dataset, dataset, config)
        self.model_config = model_config
        self.recipe = recipe
        self.config = config
        self.best_tracker = best_tracker
        self.seed = seed
        self.device = torch.device(device)
        self.group = group
        self.history: History = []

        self._generator = torch.Generator(self.device).manual_seed(seed)
        with fork_seeded_rng(seed, self.device):
            self._rng_states = get_global_rng_states(self.device)
        self._is_in_context = False
        with self._use_training_context():
            supports_graphs = self.device.type in GRAPH_CLASSES
            self._step = TrainingStep(
                model_config,
                recipe,
                dataset,
                config,
                self.device,
                group,
                supports_graphs,
                initial_network,
                extra_dataset,
            )
        self._replayer = StepReplayer(self._step, self._generator)
        self.model, self.optimizer = self._step.model, self._step.optimizer
        self.output_model = self._step.average.model if self._step.average else self.model
        self._state_detector = UndeclaredStateDetector(
            recipe, self._step.recipe_state, self._step.networks
        )
        self._probe_dataset = dataset[:: max(1, len(dataset) // PROBE_IMAGE_COUNT)]

        image_count = self._step.image_count
        # Batches of nearly equal size, because batch norm cannot train on a last batch of one.
        images_per_step = config.batch_size - config.extra_batch_size
        self.steps_per_epoch = max(1, round(image_count / images_per_step))
        part_sizes = image_count // self.steps_per_epoch, config.extra_batch_size
        if group.world_size > 1 and sum(size // group.world_size for size in part_sizes) < 2:
            raise InputError(
                f"{group.world_size} workers need batches of {2 * group.world_size} images or "
                "more, with at least two for each"
            )
        input_checksums = {}
        if initial_network is not None:
            input_checksums["initial_network"] = compute_checksum(initial_network.state_dict())
        if extra_dataset is not None:
            input_checksums["extra_labels"] = compute_checksum(extra_dataset.labels)
        self.config_fingerprint = format_config_fingerprint(
            model_config,
            config,
            image_count=image_count,
            seed=seed,
            device_type=self.device.type,
            world_size=group.world_size,
            input_checksums=input_checksums,
        )

    @property
    def completed_epochs(self) -> int:
        return len(self.history)

    @property
    def eager_reason(self) -> str | None:
        """Why steps on a GPU run eagerly instead of as a CUDA graph, or None."""
        return self._replayer.eager_reason

    @property
    def fallback_epoch(self) -> int | None:
        """The first epoch, counted from 1, that used the loss of `recipe.fallback`, or None."""
        epochs = (epoch for epoch, row in enumerate(self.history, 1) if FALLBACK_KEY in row)
        return next(epochs, None)

    def train_step(
        self, indices: Tensor, progress: float, generator: torch.Generator | None = None
    ) -> Tensor:
        """Take one optimizer step.

        Args:
            indices: The batch, as indices into the data set followed by `recipe.rejects`. Every
                rank passes the whole batch.
            progress: Completed fraction of training, which sets the learning rate.
            generator: Source of the augmentation's and the recipe's noise. Defaults to the
                generator that shuffles the data set. With any other, the step runs eagerly.

        Returns:
            This rank's term of the batch's loss. It stays on the device, to avoid synchronization.
        """
        generator = generator or self._generator
        if not self._is_in_context:  # otherwise `train_epoch` has set the mode
            self.model.train()
        with self._use_training_context():
            return self._run_step(indices, progress, generator, generator is self._generator)

    def _run_step(
        self, indices: Tensor, progress: float, generator: torch.Generator, may_replay: bool
    ) -> Tensor:
        if self._step.extra_loader:
            self._step.extra_loader.load_batch(self.seed, progress)
        if may_replay:
            return self._replayer.run(indices, progress)
        return self._step.run(indices, progress, generator)

    def train_epoch(self, on_step: Callable[[int], None] = lambda _: None) -> dict[str, float]:
        """Train for one epoch, validate, and append the epoch's metrics to `history`.

        An epoch that ends in catastrophic overfitting is repeated with `recipe.fallback`.

        Args:
            on_step: Called after each step with the number of steps since the start of training.

        Returns:
            The mean loss, the last learning rate and the accuracies from `best_tracker`.

        Raises:
            UnmaskError: If the loss or a weight is no longer finite.
        """
        fallback = None if self.fallback_epoch else self.recipe.fallback
        previous_state = copy.deepcopy(self._get_state()) if fallback else {}
        metrics = self._run_epoch(on_step)
        if fallback and self._has_overfitted(fallback):
            self._set_state(previous_state)
            self._step.compute_loss = fallback.loss
            metrics = self._run_epoch(on_step)
        self.history.append(metrics)
        if self.best_tracker:
            with self._use_training_context():
                self._validate(self.best_tracker)
        return metrics

    def _has_overfitted(self, fallback: Fallback) -> bool:
        with fork_seeded_rng(self.seed, self.device), use_deterministic_kernels():
            is_detected = has_overfitted(self.model, self._probe_dataset, fallback.threat)
        # Reduced, because ranks with different hardware must not disagree.
        return bool(self.group.all_reduce_sum(is_detected.float()))

    def _run_epoch(self, on_step: Callable[[int], None]) -> dict[str, float]:
        first_step = self.completed_epochs * self.steps_per_epoch
        total_steps = self.config.epochs * self.steps_per_epoch
        with self._use_training_context():
            self.model.train()
            loss_sum = torch.zeros((), device=self.device)
            order = torch.randperm(
                self._step.image_count, generator=self._generator, device=self.device
            )
            batches = order.tensor_split(self.steps_per_epoch)
            with self.group.fork_rank_generator(self._generator) as generator:
                for step, indices in enumerate(batches, first_step):
                    progress = (step + 0.5) / total_steps
                    if step + 1 < total_steps:
                        loss_sum += self.train_step(indices, progress, generator)
                    else:  # eager, so that hooks observe the last batch and no graph outlives it
                        self._replayer.release_graphs()
                        loss_sum += self._run_step(indices, progress, generator, may_replay=False)
                    on_step(step + 1)
                completed_fraction = (self.completed_epochs + 1) / self.config.epochs
                self._step.call_hook(self.recipe.after_epoch, completed_fraction)
            for module in (self._step.networks, *self._step.auxiliary_modules.values()):
                self.group.average_state(module)
            loss = self.group.all_reduce_sum(loss_sum).item() / self.steps_per_epoch
            self._check_finite(loss)
        metrics = {"loss": loss, "lr": self.config.get_learning_rate(progress)}
        if self._step.compute_loss is not self.recipe.loss:
            metrics[FALLBACK_KEY] = 1.0
        return metrics

    def state_dict(self) -> dict[str, Any]:
        """Return the state from which training resumes bit for bit. Call it between epochs.

        As in PyTorch, the weights and the optimizer's tensors are references, not copies. The keys
        are a stored format: `purpose` is the fingerprint, and `curves` the history.
        `undeclared` names any state of the recipe that has changed but is not included.
        """
        return {**self._get_state(), "undeclared": self._state_detector.list_changes()}

    def _get_state(self) -> dict[str, Any]:
        modules = self._step.auxiliary_modules
        return {
            **{key: module.state_dict() for key, module in modules.items()},
            "purpose": self.config_fingerprint,
            "curves": list(self.history),
            "model": self._step.networks.state_dict(),
            "best": self.best_tracker.weights if self.best_tracker else {},
            "optimizer": self.optimizer.state_dict(),
            "generator": self._generator.get_state(),
            **self._rng_states,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`.

        Raises:
            InputError: If `state` has another configuration fingerprint, or lacks state that the
                recipe changed without declaring it.
        """
        if state["purpose"] != self.config_fingerprint:
            raise InputError("the state belongs to a training run with other settings")
        if state.get("undeclared"):
            raise InputError(UNDECLARED_STATE_MESSAGE.format(", ".join(state["undeclared"])))
        self._set_state(state)

    def _set_state(self, state: dict[str, Any]) -> None:
        self.history = list(state["curves"])
        fallback = self.recipe.fallback if self.fallback_epoch else None
        self._step.compute_loss = (fallback or self.recipe).loss
        for key, module in self._step.auxiliary_modules.items():
            module.load_state_dict(state[key])
        self._step.networks.load_state_dict(state["model"])
        if self.best_tracker:
            self.best_tracker.weights = state["best"]
        self._replayer.release_graphs()  # they hold the addresses of the optimizer's old state
        load_optimizer_state(self.optimizer, state["optimizer"])
        self._generator.set_state(state["generator"])
        self._rng_states = {name: state[name] for name in self._rng_states}

    @contextmanager
    def _use_training_context(self) -> Iterator[None]:
        """Swap in the trainer's global RNG states and select deterministic kernels. Reentrant."""
        if self._is_in_context:
            yield
            return
        with fork_seeded_rng(self.seed, self.device), use_deterministic_kernels():
            set_global_rng_states(self._rng_states, self.device)
            self._is_in_context = True
            try:
                yield
            finally:
                self._is_in_context = False
            self._rng_states = get_global_rng_states(self.device)

    def _validate(self, best_tracker: BestCheckpointTracker) -> None:
        try:
            # Forked, so that validating a stochastic model does not change the training noise.
            with fork_seeded_rng(self.seed, self.device):
                best_tracker.update(self.output_model, self.history, self.model_config.rejects)
            return
        except torch.OutOfMemoryError:
            if not self._replayer.is_enabled:
                raise
        self._replayer.disable("the graph leaves too little memory for validation")
        self._validate(best_tracker)

    def _check_finite(self, loss: float) -> None:
        is_finite = torch.stack([weight.isfinite().all() for weight in self.model.parameters()])
        if not (math.isfinite(loss) and is_finite.all()):
            epoch = self.completed_epochs + 1
            raise UnmaskError(f"training diverged in epoch {epoch}; lower train.lr")


def train_classifier(
    model_config: ModelConfig,
    recipe: Recipe,
    dataset: ImageDataset,
    config: Training,
    *,
    best_tracker: BestCheckpointTracker | None = None,
    seed: int = 0,
    device: torch.device | str = "cpu",
    on_progress: Callable[[float], None] = lambda _: None,
    on_epoch: Callable[[int, dict[str, float]], None] = lambda *_: None,
    resume_path: Path | None = None,
    on_state_saved: Callable[[], None] = lambda: None,
    on_eager_fallback: Callable[[str], None] = lambda _: None,
    stop_epoch: int | None = None,
    group: DataParallelGroup = SINGLE_PROCESS,
    initial_network: nn.Module | None = None,
    extra_dataset: ImageDataset | None = None,
    on_warning: Callable[[str], None] = logger.warning,
) -> tuple[nn.Module, History]:
    """Run a `Trainer` to the end of its schedule. Arguments not listed here are the trainer's.

    Args:
        on_progress: Called after each step with the completed fraction of `stop_epoch` epochs.
        on_epoch: Called after each epoch with its number, counted from 1, and its metrics.
        resume_path: File to resume from, if it exists. The state is saved there after every epoch
            except the last of the schedule.
        on_state_saved: Called after each save.
        on_eager_fallback: Called at the end with `Trainer.eager_reason`, if there is one.
        stop_epoch: Pause after this many epochs, without shortening the schedule.
        on_warning: Called if the run cannot resume, or has recovered from catastrophic overfitting.

    Returns:
        The network or its average, in evaluation mode, and the metrics of each epoch.

    Raises:
        InputError: If the state in `resume_path` has another configuration fingerprint.
        UnmaskError: If training diverges.
    """
    trainer = Trainer(
        model_config,
        recipe,
        dataset,
        config,
        best_tracker=best_tracker,
        seed=seed,
        device=device,
        group=group,
        initial_network=initial_network,
        extra_dataset=extra_dataset,
    )
    stop_epoch = stop_epoch or config.epochs
    save_path = None
    if resume_path and _resume_from_file(trainer, resume_path, stop_epoch):
        save_path = resume_path
    step_count = stop_epoch * trainer.steps_per_epoch
    while trainer.completed_epochs < stop_epoch:
        metrics = trainer.train_epoch(lambda step: on_progress(step / step_count))
        on_epoch(trainer.completed_epochs, metrics)
        if save_path and group.rank == 0 and trainer.completed_epochs < config.epochs:
            state = trainer.state_dict()
            if state["undeclared"]:  # any earlier state is complete, and stays
                on_warning(UNDECLARED_STATE_MESSAGE.format(", ".join(state["undeclared"])))
                save_path = None
            else:
                save_resume_state(save_path, state)
                on_state_saved()
    if trainer.fallback_epoch:
        on_warning(FALLBACK_MESSAGE.format(trainer.fallback_epoch))
    if trainer.eager_reason:
        on_eager_fallback(trainer.eager_reason)
    return trainer.output_model.eval().to(memory_format=torch.contiguous_format), trainer.history


def _resume_from_file(trainer: Trainer, path: Path, stop_epoch: int) -> bool:
    """Load the state in `path`, if any, and return whether the file may be overwritten.

    A state that is past `stop_epoch` is neither loaded nor overwritten: a longer run needs it.
    """
    state = load_resume_state(path)
    if state is None:
        return True
    if state["purpose"] != trainer.config_fingerprint:
        raise InputError(f"{path} belongs to a training run with other settings; remove it")
    if len(state["curves"]) > stop_epoch:
        return False
    trainer.load_state_dict(state)
    return True
