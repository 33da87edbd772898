"""The audit's tuned constants and strategy names."""

import re
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest
import torch
from conftest import Linear

import unmask
from unmask.evaluation.audit import phases
from unmask.evaluation.audit.config import AuditConfig
from unmask.evaluation.evaluator import Evaluator
from unmask.evaluation.strategy_names import StrategyName

EPS = 0.01


def run_audit(model, linear, config):
    spec = phases.make_audit_spec(config=config)
    return Evaluator(model=model, eps=EPS).evaluate_tensors(spec, linear.images, linear.labels)


def test_default_config_matches_public_audit():
    linear = Linear(count=40)
    expected = unmask.audit(linear, linear.images, linear.labels, EPS)
    result = run_audit(linear, linear, AuditConfig())
    assert result.to_dict().items() <= expected.to_dict().items()  # the API adds the provenance


@pytest.mark.parametrize(
    ("overrides", "postprocess"),
    [
        ({"calibration_sqrt_factor": 10}, torch.clone),  # the scheduler
        ({"coarse_steps": 48}, torch.clone),  # a strategy
        ({"min_passes": 10_000}, torch.clone),  # the diversified restarts
        ({"internal_step_counts": (64,)}, torch.round),  # the attack on internal logits
    ],
)
def test_config_field_changes_pass_count(overrides, postprocess):
    linear = Linear(count=40)

    def model(images):
        return postprocess(linear(images))

    default = run_audit(model, linear, AuditConfig())
    varied = run_audit(model, linear, AuditConfig(**overrides))
    assert varied.tally.forward_passes > default.tally.forward_passes


def test_config_has_no_unused_field():
    source = "".join(path.read_text() for path in Path(phases.__file__).parent.glob("*.py"))
    used_names = set(re.findall(r"config\.(\w+)", source))
    assert {field.name for field in fields(AuditConfig)} <= used_names


def test_result_labels_are_strategy_names_as_plain_strings():
    linear = Linear(count=40)
    result = unmask.audit(linear, linear.images, linear.labels, EPS)
    assert "initial pgd" in result.found_by
    assert set(result.found_by) <= set(StrategyName)
    assert {type(label) for label in result.broken_by} == {str}


def test_config_and_strategy_names_import_without_torch():
    code = (
        "import sys, unmask.evaluation.audit.config, unmask.evaluation.strategy_names; "
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
