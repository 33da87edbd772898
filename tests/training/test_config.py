"""`Training` and the `train` section of params.yaml share their defaults and their validation."""

import re
from dataclasses import fields

import pytest
from pydantic import ValidationError

from unmask.errors import InputError
from unmask.jobs.config.schema import TrainConfig
from unmask.training.config import SETTING_PARSERS, Training


def test_every_setting_has_a_parser():
    assert list(SETTING_PARSERS) == [field.name for field in fields(Training)]


@pytest.mark.parametrize(
    ("name", "value", "expected_message"),
    [
        ("epochs", 0, "must be an integer of at least 1, not 0"),
        ("epochs", 2.5, "must be an integer of at least 1, not 2.5"),
        ("epochs", True, "true is not a number"),
        ("batch_size", 1, "must be an integer of at least 2, not 1"),
        ("optimizer", "adamw", "must be 'adam', 'sgd' or 'muon', not 'adamw'"),
        ("lr", 0, "must be greater than 0, not 0"),
        ("lr", float("nan"), "nan is not a number"),
        ("weight_decay", -1, "must be at least 0, not -1"),
        ("drops", [100, 150], "less than 1, not [100, 150]"),
    ],
)
def test_invalid_setting_has_one_message(name, value, expected_message):
    with pytest.raises(InputError, match=f"{name}: .*{re.escape(expected_message)}"):
        Training(**{name: value})
    with pytest.raises(ValidationError, match=re.escape(expected_message)):
        TrainConfig(**{name: value})


def test_settings_are_normalized_alike():
    settings = {"epochs": "3", "optimizer": "SGD", "lr": "1/4", "drops": 0.5}
    expected_config = Training(epochs=3, optimizer="sgd", lr=0.25, drops=[0.5])
    assert Training(**settings) == expected_config
    assert Training(**TrainConfig(**settings).model_dump(exclude={"workers"})) == expected_config


def test_spec_contains_compile_only_if_it_is_enabled():
    enabled, disabled = TrainConfig(compile=True), TrainConfig(compile=False)
    assert enabled.to_spec(TrainConfig(epochs=2))["compile"] is True
    assert disabled.to_spec(enabled)["compile"] is True
    assert "compile" not in enabled.to_spec(disabled)
    assert "compile" not in TrainConfig().to_spec(None)
