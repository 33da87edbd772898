"""Graph replay of training steps, proved on a CPU with a `make_fx` trace in place of the graph."""

import copy
import random
import re
import sys
from dataclasses import replace
from functools import wraps

import numpy as np
import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from unmask import registry
from unmask.attacks.threat_model import ThreatModel
from unmask.data.image_dataset import ImageDataset
from unmask.defenses.recipe import Batch, CapturableLoss, Recipe
from unmask.defenses.recipes import feature_scattering
from unmask.models.checkpoint import ModelConfig
from unmask.options import get_parameters
from unmask.training import replay
from unmask.training.api import create_recipe
from unmask.training.config import Training
from unmask.training.data_parallel import SINGLE_PROCESS
from unmask.training.step import TrainingStep
from unmask.training.trainer import Trainer, train_classifier
from unmask.training.validation import BestCheckpointTracker

PIXELS = np.random.default_rng(0).integers(0, 256, (25, 8, 8, 3), dtype=np.uint8)
DATASET = ImageDataset(PIXELS, np.arange(25) % 10, tuple("abcdefghij"))
CONFIG = Training(3, 8, weight_decay=0.01, augment="crop-flip", precision="float32")
RECIPE_NAMES = list(registry.BUILT_IN["recipe"])
RECIPE_OPTIONS = {"steps": 2, "warmup": 0.6, "width": 2, "fast": True, "adversarial": True}
LINF_THREAT = ThreatModel(0.03)


class TracedGraph:
    """Like `CudaGraph`, it repeats the recorded operations in place, and runs no Python."""

    def __init__(self, function, inputs, generators, share_memory_with):
        function(*inputs)
        self._trace = make_fx(lambda *tensors: function(*tensors))(*inputs)

    @torch.no_grad()
    def __call__(self, *inputs):
        return self._trace(*inputs)


class EagerGraph:
    def __init__(self, function, inputs, generators, share_memory_with):
        self._function = function

    def __call__(self, *inputs):
        return self._function(*inputs)


class SynchronizationCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        has_mask = name in ("index", "index_put", "index_put_") and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        self.count += has_mask or name in ("_local_scalar_dense", "nonzero", "masked_select")
        return operator(*args, **(kwargs or {}))


@pytest.fixture(autouse=True)
def use_graph_class(monkeypatch):
    def set_graph_class(graph_class):
        monkeypatch.setitem(replay.GRAPH_CLASSES, "cpu", graph_class)

    set_graph_class(TracedGraph)
    monkeypatch.setattr(feature_scattering, "SINKHORN_MAX_ITERATIONS", 6)  # for a short trace
    # Attacks use a tensor subclass only on a CPU, and `make_fx` cannot trace the conversion.
    monkeypatch.setattr(torch.Tensor, "as_subclass", lambda tensor, _: tensor)
    return set_graph_class


def create_built_in_recipe(name, threat=LINF_THREAT):
    parameters = get_parameters(registry.load_component("recipe", name))
    options = {
        item.name: RECIPE_OPTIONS[item.name] for item in parameters if item.name in RECIPE_OPTIONS
    }
    return create_recipe(name, lambda key: threat if key == "threat" else PIXELS[:4] // 2, options)


def create_trainer(recipe, config=CONFIG, architecture="small-cnn", dataset=DATASET, **options):
    model_config = ModelConfig.from_dataset(
        dataset, architecture, {"width": 2}, bool(recipe.rejects)
    )
    return Trainer(model_config, recipe, dataset, config, **options)


def finish_training(trainer):
    while trainer.completed_epochs < trainer.config.epochs:
        trainer.train_epoch()
    return trainer


def train_eagerly(recipe, *args, **kwargs):
    """Return a finished trainer that has neither captured nor checked a graph."""
    trainer = create_trainer(recipe, *args, **kwargs)
    trainer._replayer.eager_reason = "disabled by the test"
    return finish_training(trainer)


def assert_same_training(trainer, expected_trainer):
    assert trainer.history == expected_trainer.history
    actual, expected = trainer.state_dict()["model"], expected_trainer.state_dict()["model"]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def build_network(shape, outputs, *, width):
    """A user's architecture, with dropout and batch norm."""
    layers = [nn.Flatten(), nn.Dropout(), nn.Linear(192, width), nn.BatchNorm1d(width)]
    return nn.Sequential(*layers, nn.Linear(width, outputs))


def build_capturable_network(shape, outputs, *, width):
    model = build_network(shape, outputs, width=width)
    model.capturable = True
    return model


@pytest.mark.parametrize("name", RECIPE_NAMES)
def test_step_runs_on_meta_device(name, monkeypatch):
    # PyTorch refuses the meta device for autocast and fused optimizers, and has no meta fused SGD.
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: torch.enable_grad())
    adam_module = sys.modules["torch.optim.adam"]
    monkeypatch.setattr(adam_module, "_device_dtype_check_for_fused", lambda *_, **__: None)
    recipe = create_built_in_recipe(name)
    model_config = ModelConfig.from_dataset(DATASET, "small-cnn", {}, bool(recipe.rejects))
    device = torch.device("meta")
    step = TrainingStep(model_config, recipe, DATASET, CONFIG, device, SINGLE_PROCESS, True)
    step.model.train()
    loss = step.run(torch.arange(8, device=device), 0.1, torch.Generator())
    assert loss.is_meta
    assert len(step.optimizer.state) == len(list(step.networks.parameters()))


@pytest.mark.parametrize("name", RECIPE_NAMES)
def test_replayed_training_equals_eager_training(name):
    recipe = create_built_in_recipe(name)
    dataset = DATASET[: 24 - 4 * len(recipe.rejects)]  # one batch size
    trainer = finish_training(create_trainer(recipe, dataset=dataset))
    assert trainer.eager_reason is None
    assert_same_training(trainer, train_eagerly(recipe, dataset=dataset))


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_resumed_replay_equals_uninterrupted_eager_training(optimizer):
    """With two batch sizes, batch norm, dropout and an ℓ2 warm-up."""
    recipe = create_built_in_recipe("noisy-fgsm", ThreatModel(0.5, "l2"))
    arguments = recipe, replace(CONFIG, optimizer=optimizer), f"{__file__}:build_capturable_network"
    original, resumed = create_trainer(*arguments), create_trainer(*arguments)
    original.train_epoch()
    resumed.train_step(torch.arange(8), 0.5)  # this graph must not survive the load
    resumed.load_state_dict(copy.deepcopy(original.state_dict()))
    assert_same_training(finish_training(resumed), train_eagerly(*arguments))
    assert resumed.eager_reason is None


def test_resumed_replay_keeps_the_average_extra_images_muon_and_recipe_state():
    config = replace(CONFIG, optimizer="muon", augment="cutmix", ema_decay=0.9, extra_fraction=0.4)
    arguments = create_built_in_recipe("nuat"), config, f"{__file__}:build_capturable_network"
    options = {"dataset": DATASET[:15], "extra_dataset": DATASET[15:]}
    original, resumed = create_trainer(*arguments, **options), create_trainer(*arguments, **options)
    original.train_epoch()
    resumed.load_state_dict(copy.deepcopy(original.state_dict()))
    expected = train_eagerly(*arguments, **options)
    assert_same_training(finish_training(resumed), expected)
    assert resumed.eager_reason is None
    averages = resumed.output_model.state_dict(), expected.output_model.state_dict()
    torch.testing.assert_close(*averages, rtol=0, atol=0)


def test_replay_calls_no_python_until_the_last_step():
    progress_values = []

    @CapturableLoss
    def compute_loss(model, batch):
        progress_values.append(batch.done)
        return F.cross_entropy(model(batch.images), batch.labels)

    trainer = create_trainer(Recipe(compute_loss))
    trainer.train_epoch()
    progress_values.clear()
    finish_training(trainer)
    assert progress_values == [pytest.approx(8.5 / 9)]


@pytest.mark.parametrize("name", RECIPE_NAMES)
def test_epoch_synchronizes_only_at_its_end(name, use_graph_class):
    use_graph_class(EagerGraph)
    trainer = create_trainer(create_built_in_recipe(name))
    trainer.train_epoch()
    counts = []
    with SynchronizationCounter() as counter:
        trainer.train_epoch(lambda _: counts.append(counter.count))
    assert set(counts) == {0}
    # The loss, whether the weights are finite, and whether they have overfitted.
    assert counter.count == 2 + bool(trainer.recipe.fallback)


@pytest.mark.parametrize(
    ("get_scale", "expected_reason"),
    [
        (lambda batch: 2 if batch.done > 0.9 else 1, "RuntimeError: .*value out of a tracing"),
        (lambda batch: 2 if random.random() > 0.99 else 1, "random numbers in Python or NumPy"),
        (lambda batch: 2 if np.random.rand() > 0.99 else 1, "random numbers in Python or NumPy"),
    ],
)
def test_wrongly_declared_loss_falls_back_to_eager(get_scale, expected_reason, caplog):
    @CapturableLoss
    def compute_loss(model, batch):
        return F.cross_entropy(model(batch.images * get_scale(batch)), batch.labels)

    trainer = finish_training(create_trainer(Recipe(compute_loss)))
    assert re.search(expected_reason, trainer.eager_reason)
    assert trainer.eager_reason in caplog.text
    assert_same_training(trainer, train_eagerly(Recipe(compute_loss)))


@pytest.mark.parametrize("frozen_index", [0, 1, 2], ids=["indices", "progress", "learning rate"])
def test_graph_with_a_frozen_input_is_rejected(frozen_index, use_graph_class):
    class FrozenGraph(EagerGraph):
        def __init__(self, function, inputs, **options):
            def call_with_frozen_input(*tensors):
                tensors = list(tensors)
                tensors[frozen_index] = inputs[frozen_index]
                return function(*tensors)

            super().__init__(call_with_frozen_input, inputs, **options)

    use_graph_class(FrozenGraph)
    recipe = create_built_in_recipe("madry")
    trainer = finish_training(create_trainer(recipe))
    assert "replayed and eager steps differ" in trainer.eager_reason
    assert_same_training(trainer, train_eagerly(recipe))


def test_replaced_buffer_falls_back_to_eager():
    def build_companion(_):
        companion = nn.Linear(1, 1)
        companion.register_buffer("scale", torch.ones(()))
        return companion

    @CapturableLoss
    def compute_loss(model, batch):
        batch.companion.scale = batch.companion.scale * 0.9
        return F.cross_entropy(model(batch.images * batch.companion.scale), batch.labels)

    recipe = Recipe(compute_loss, companion=build_companion)
    trainer = finish_training(create_trainer(recipe))
    assert "replaces 1.scale" in trainer.eager_reason
    assert_same_training(trainer, train_eagerly(recipe))


def test_undeclared_loss_is_called_once_per_step_with_a_float():
    """Even if it wraps a built-in loss, since it may count its calls."""
    built_in_loss = create_built_in_recipe("madry").loss
    progress_values, reasons = [], []

    @wraps(built_in_loss)
    def compute_loss(model, batch):
        progress_values.append(batch.done)
        return built_in_loss(model, batch)

    model_config = ModelConfig.from_dataset(DATASET, "small-cnn", {})
    recipe = Recipe(compute_loss)
    train_classifier(model_config, recipe, DATASET, CONFIG, on_eager_fallback=reasons.append)
    assert progress_values == [(step + 0.5) / 9 for step in range(9)]
    assert {type(value) for value in progress_values} == {float}
    assert reasons == ["the recipe's loss is not a CapturableLoss"]


def test_undeclared_network_runs_eagerly():
    trainer = create_trainer(create_built_in_recipe("natural"), CONFIG, f"{__file__}:build_network")
    assert trainer.eager_reason == "the network does not set capturable = True"


def test_validation_out_of_memory_releases_the_graphs(use_graph_class):
    class ExhaustedTracker(BestCheckpointTracker):
        def update(self, *args):
            if trainer.eager_reason is None:
                raise torch.OutOfMemoryError
            super().update(*args)

    use_graph_class(EagerGraph)
    recipe = create_built_in_recipe("natural")
    trainer = create_trainer(recipe, best_tracker=ExhaustedTracker(DATASET))
    expected_trainer = train_eagerly(recipe, best_tracker=BestCheckpointTracker(DATASET))
    assert_same_training(finish_training(trainer), expected_trainer)
    assert "too little memory" in trainer.eager_reason


@pytest.mark.parametrize("name", ["madry", "noisy-fgsm", "feature-scattering", "robust-dustbin"])
@pytest.mark.parametrize("labels", [[0, 10, 3, 10, 10, 7], [10] * 6], ids=["mixed", "outliers"])
def test_static_loss_equals_dynamic_loss(name, labels, monkeypatch):
    monkeypatch.setattr(feature_scattering, "SINKHORN_MAX_ITERATIONS", 100)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Flatten(), nn.Linear(192, 16), nn.Tanh(), nn.Linear(16, 11))
        images = torch.rand(6, 3, 8, 8)
    recipe = create_built_in_recipe(name)
    for progress in (0.3, 0.9):
        dynamic_loss, static_loss = (
            recipe.loss(
                model,
                Batch(
                    images, torch.tensor(labels), torch.Generator().manual_seed(0), done, classes=10
                ),
            )
            for done in (progress, torch.tensor(progress))
        )
        torch.testing.assert_close(static_loss, dynamic_loss)
