"""Declared and undeclared recipe state, hooks, and recovery from catastrophic overfitting."""

import copy
import itertools
import logging
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from unmask import InputError
from unmask.attacks.threat_model import ThreatModel
from unmask.data.image_dataset import ImageDataset
from unmask.defenses.recipe import Fallback, Recipe, RecipeLog
from unmask.defenses.recipes.madry import madry
from unmask.defenses.recipes.natural import natural
from unmask.defenses.recipes.nuat import compute_nuclear_norm
from unmask.models.checkpoint import ModelConfig
from unmask.training.config import Training
from unmask.training.overfitting import has_overfitted
from unmask.training.trainer import Trainer, train_classifier

PIXELS = np.random.default_rng(0).integers(64, 192, (32, 2, 2, 1), dtype=np.uint8)
DATASET = ImageDataset(PIXELS, np.arange(32) % 2, ("ant", "bee"))
MODEL_CONFIG = ModelConfig("mlp", (1, 2, 2), DATASET.classes, options={"width": 6})
CONFIG = Training(epochs=4, batch_size=16, precision="float32", ema_decay=0.9)
GLOBAL_COUNTS = {"steps": 0}


def train(recipe, **options):
    return train_classifier(MODEL_CONFIG, recipe, DATASET, CONFIG, **options)


def assert_same_result(result, expected_result):
    assert result[1] == expected_result[1]
    actual, expected = result[0].state_dict(), expected_result[0].state_dict()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def create_scaled_recipe(get_scale, **options):
    def compute_loss(model, batch):
        return F.cross_entropy(model(batch.images * get_scale(batch)), batch.labels)

    return Recipe(compute_loss, **options)


class TeacherState(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.teacher, self.epoch_count = copy.deepcopy(model), 0

    def get_extra_state(self):
        return self.epoch_count

    def set_extra_state(self, state):
        self.epoch_count = state


def create_teacher_recipe():
    def compute_loss(model, batch):
        logits, targets = model(batch.images), batch.state.teacher(batch.images).detach()
        penalty = batch.state.epoch_count * F.mse_loss(logits, targets)
        return F.cross_entropy(logits, batch.labels) + penalty

    def update_teacher(model, state, progress):
        for average, weight in zip(state.teacher.parameters(), model.parameters(), strict=True):
            average.lerp_(weight, 0.1)

    def count_epoch(model, state, progress):
        state.epoch_count += 1

    return Recipe(
        compute_loss, state=TeacherState, after_step=update_teacher, after_epoch=count_epoch
    )


def test_declared_state_resumes_bit_for_bit(tmp_path):
    options = {"resume_path": tmp_path / "state", "on_warning": pytest.fail}
    train(create_teacher_recipe(), stop_epoch=2, **options)
    progress_values = []
    resumed = train(create_teacher_recipe(), on_progress=progress_values.append, **options)
    assert len(progress_values) == 4
    assert_same_result(resumed, train(create_teacher_recipe()))


def test_hooks_run_in_order_and_can_change_gradients():
    calls = []

    def zero_gradients(model, state, progress):
        calls.append(("backward", progress))
        for parameter in model.parameters():
            parameter.grad.zero_()

    recipe = replace(
        natural(),
        after_backward=zero_gradients,
        after_step=lambda model, state, progress: calls.append(("step", progress)),
        after_epoch=lambda model, state, progress: calls.append(("epoch", progress)),
    )
    trainer = Trainer(MODEL_CONFIG, recipe, DATASET, CONFIG)
    initial_weights = copy.deepcopy(trainer.model.state_dict())
    trainer.train_epoch()
    step_calls = [(name, step / 16) for step in (1, 3) for name in ("backward", "step")]
    assert calls == [*step_calls, ("epoch", 0.25)]
    torch.testing.assert_close(trainer.model.state_dict(), initial_weights, rtol=0, atol=0)


def create_closure_recipe():
    average = 0.0

    def get_scale(batch):
        nonlocal average
        average = 0.9 * average + 0.1 * float(batch.images.mean())
        return average

    return create_scaled_recipe(get_scale)


def create_tensor_recipe():
    average = torch.zeros(())
    return create_scaled_recipe(lambda batch: average.lerp_(batch.images.mean(), 0.1))


def create_global_recipe():
    GLOBAL_COUNTS["steps"] = 0

    def get_scale(_):
        GLOBAL_COUNTS["steps"] += 1
        return GLOBAL_COUNTS["steps"]

    return create_scaled_recipe(get_scale)


def create_object_recipe():
    class Schedule:
        __slots__ = ("scale",)

        def __call__(self, _):
            self.scale = getattr(self, "scale", 1) * 0.9
            return self.scale

    return create_scaled_recipe(Schedule())


def create_iterator_recipe():
    counter = itertools.count(1)
    return create_scaled_recipe(lambda _: next(counter))


def create_generator_recipe():
    generator = random.Random(0)
    return create_scaled_recipe(lambda _: generator.random())


def create_unregistered_attribute_recipe():
    def get_scale(batch):
        batch.state.scale = getattr(batch.state, "scale", 1) * 0.9
        return batch.state.scale

    return create_scaled_recipe(get_scale, state=lambda _: nn.Module())


@pytest.mark.parametrize(
    ("create_recipe", "expected_name"),
    [
        (create_closure_recipe, "average"),
        (create_tensor_recipe, "average"),
        (create_global_recipe, "GLOBAL_COUNTS"),
        (create_object_recipe, "scale"),
        (create_iterator_recipe, "counter"),
        (create_generator_recipe, "generator"),
        (create_unregistered_attribute_recipe, "scale"),
    ],
)
def test_undeclared_state_warns_and_restarts(create_recipe, expected_name, tmp_path):
    warnings, path = [], tmp_path / "state"
    train(create_recipe(), resume_path=path, stop_epoch=2, on_warning=warnings.append)
    (warning,) = warnings
    assert f"undeclared state ({expected_name})" in warning
    assert_same_result(train(create_recipe(), resume_path=path), train(create_recipe()))


def test_load_state_dict_rejects_undeclared_state():
    trainer = Trainer(MODEL_CONFIG, create_closure_recipe(), DATASET, CONFIG)
    trainer.train_epoch()
    with pytest.raises(InputError, match=r"undeclared state \(average\)"):
        trainer.load_state_dict(trainer.state_dict())


def test_logging_is_not_undeclared_state(tmp_path):
    log, logger = RecipeLog(), logging.getLogger(__name__)

    def get_scale(batch):
        log["progress"] = batch.done
        logger.debug("%s", batch.done)
        return random.random()

    train(create_scaled_recipe(get_scale), resume_path=tmp_path / "state", on_warning=pytest.fail)
    assert (tmp_path / "state").exists()


class SingleStepRobust(nn.Module):
    """Predicts class 0 at distances of 0 and ε from gray, and class 1 at ε / 2."""

    def __init__(self, frequency):
        super().__init__()
        self.frequency = nn.Parameter(torch.tensor(frequency))

    def forward(self, images):
        margins = (self.frequency * (images[:, 0, 0, 0] - 0.49)).cos()
        return torch.stack([margins, -margins], 1)


@pytest.mark.parametrize(("frequency", "expected"), [(20 * torch.pi, True), (1.0, False)])
def test_has_overfitted_compares_fgsm_with_pgd(frequency, expected):
    dataset = ImageDataset(np.full((16, 2, 2, 1), 0.5, np.float32), np.zeros(16, int), ("a", "b"))
    assert has_overfitted(SingleStepRobust(frequency), dataset, ThreatModel(0.1)) == expected


def test_overfitted_epoch_is_repeated_with_the_fallback(tmp_path, monkeypatch):
    threat = ThreatModel(0.1)
    single_step_loss, fallback_loss = natural().loss, madry(threat, steps=2).loss
    recipe = Recipe(single_step_loss, fallback=Fallback(threat, fallback_loss))
    detections = iter([False, True])  # and no probe afterwards
    monkeypatch.setattr(
        "unmask.training.trainer.has_overfitted", lambda *_: torch.tensor(next(detections))
    )
    warnings, path = [], tmp_path / "state"
    train(recipe, resume_path=path, stop_epoch=3)
    model, history = train(recipe, resume_path=path, on_warning=warnings.append)
    assert [metrics.pop("fallback", 0) for metrics in history] == [0, 1, 1, 1]
    assert "catastrophic overfitting in epoch 2" in warnings[0]

    def compute_expected_loss(model, batch):
        return (single_step_loss if batch.done < 0.25 else fallback_loss)(model, batch)

    assert_same_result((model, history), train(Recipe(compute_expected_loss)))


def test_nuclear_norm_and_its_gradient_match_the_svd():
    matrix = torch.randn(64, 10, generator=torch.Generator().manual_seed(0))
    matrix = (matrix * torch.logspace(0, -2, 10)).requires_grad_()
    norms = compute_nuclear_norm(matrix), torch.linalg.matrix_norm(matrix, "nuc")
    torch.testing.assert_close(*norms)
    gradients = (torch.autograd.grad(norm, matrix) for norm in norms)
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=0)
    assert compute_nuclear_norm(torch.zeros(4, 3)) == 0
