"""The `Trainer` class and the fingerprint of its state."""

import copy
import random
from dataclasses import fields, replace

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import unmask
from unmask.data.image_dataset import ImageDataset
from unmask.defenses.recipe import Recipe
from unmask.models.backend import get_rng_fingerprint
from unmask.models.checkpoint import ModelConfig, WrapperConfig
from unmask.training.config import Training
from unmask.training.state import format_config_fingerprint
from unmask.training.trainer import Trainer, train_classifier

PIXELS = (np.arange(32 * 4) * 37 % 256).astype(np.uint8).reshape(32, 2, 2, 1)
DATASET = ImageDataset(PIXELS, np.arange(32) % 2, ("ant", "bee"))
MODEL_CONFIG = ModelConfig("mlp", (1, 2, 2), DATASET.classes, options={"width": 6})
CONFIG = Training(epochs=4, batch_size=16, precision="float32")
RUN_PROPERTIES = {"image_count": 64, "seed": 0, "device_type": "cpu", "world_size": 1}


def compute_noisy_loss(model, batch):
    """Uses every generator whose state the trainer must keep."""
    global_noise = torch.rand(()) + random.random() + np.random.rand()
    noise = global_noise + torch.rand((), generator=batch.generator)
    return F.cross_entropy(model(batch.images + noise), batch.labels)


ARGUMENTS = (MODEL_CONFIG, Recipe(compute_noisy_loss), DATASET, CONFIG)


def assert_same_weights(model, expected_model):
    torch.testing.assert_close(model.state_dict(), expected_model.state_dict(), rtol=0, atol=0)


def test_train_epoch_is_isolated_from_the_callers_random_state():
    expected_model, expected_history = train_classifier(*ARGUMENTS)
    trainer = Trainer(*ARGUMENTS)
    for _ in range(CONFIG.epochs):
        torch.rand(()), random.random(), np.random.rand()
        rng_fingerprint = get_rng_fingerprint(trainer.device)
        trainer.train_epoch()
        assert get_rng_fingerprint(trainer.device) == rng_fingerprint
    assert trainer.history == expected_history
    assert_same_weights(trainer.model, expected_model)


def test_train_step_is_reproducible_and_follows_the_schedule():
    first, second = Trainer(*ARGUMENTS), Trainer(*ARGUMENTS)
    for progress in (0.1, 0.6):
        loss = first.train_step(torch.arange(8), progress)
        torch.rand(())
        assert second.train_step(torch.arange(8), progress) == loss
        assert first.optimizer.param_groups[0]["lr"] == CONFIG.get_learning_rate(progress)
    assert first.model.training
    assert_same_weights(first.model, second.model)


def test_load_state_dict_resumes_bit_for_bit():
    original, resumed = Trainer(*ARGUMENTS), Trainer(*ARGUMENTS)
    original.train_epoch()
    resumed.load_state_dict(copy.deepcopy(original.state_dict()))
    assert resumed.train_epoch() == original.train_epoch()
    assert resumed.completed_epochs == 2
    assert_same_weights(resumed.model, original.model)


def test_load_state_dict_rejects_another_configuration():
    with pytest.raises(unmask.InputError, match="other settings"):
        Trainer(*ARGUMENTS, seed=1).load_state_dict(Trainer(*ARGUMENTS).state_dict())


def test_state_past_stop_epoch_is_not_overwritten(tmp_path):
    path = tmp_path / "state"
    train_classifier(*ARGUMENTS, resume_path=path, stop_epoch=3)
    expected_bytes = path.read_bytes()
    _, history = train_classifier(*ARGUMENTS, resume_path=path, stop_epoch=1)
    assert len(history) == 1
    assert path.read_bytes() == expected_bytes


def test_fingerprint_keeps_its_stored_format():
    assert format_config_fingerprint(MODEL_CONFIG, CONFIG, **RUN_PROPERTIES) == (
        "(Blueprint(architecture='mlp', shape=(1, 2, 2), classes=('ant', 'bee'), rejects=False, "
        "options={'width': 6}, wrapping=None), Training(epochs=4, batch_size=16, optimizer='adam', "
        "lr=0.003, weight_decay=0.0, schedule='one-cycle', drops=(0.5, 0.75), augment='none', "
        "precision='float32'), 64, 0, 'cpu', 1)"
    )


def test_fingerprint_covers_every_configuration_field():
    wrapper_config = WrapperConfig("input-noise", 0.1)
    model_config = replace(MODEL_CONFIG, wrapping=wrapper_config)
    training_config = replace(CONFIG, compile=True, ema_decay=0.9, extra_fraction=0.5, muon_lr=0.1)
    fingerprint = format_config_fingerprint(model_config, training_config, **RUN_PROPERTIES)
    for config in (MODEL_CONFIG, wrapper_config, training_config):
        for field in fields(config):
            if field.name != "wrapping":
                assert f"{field.name}={getattr(config, field.name)!r}" in fingerprint
