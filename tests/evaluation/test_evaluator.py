"""An evaluator probes a model once, and its findings do not change a result."""

from dataclasses import replace

import pytest
import torch
from conftest import Linear

import unmask
from unmask.evaluation.evaluator import Evaluator
from unmask.models.adapter import probing

EPS = 0.02


def test_evaluator_probes_each_model_once(monkeypatch):
    linear, probed_roles, probe_model = Linear(count=40), [], probing._probe_model

    def record_probe(adapter, images, role, *arguments):
        probed_roles.append(role)
        probe_model(adapter, images, role, *arguments)

    monkeypatch.setattr(probing, "_probe_model", record_probe)
    evaluator = Evaluator(model=linear, eps=EPS, surrogate=Linear(seed=1))
    data = linear.images, linear.labels
    evaluator.predict(*data)
    evaluator.run_attack("pgd", *data)
    replace(evaluator, eps=EPS / 2).run_audit(*data)
    assert probed_roles == ["model", "surrogate"]


def test_result_of_randomized_model_does_not_depend_on_earlier_calls():
    linear = Linear(count=40)
    model, data = unmask.input_noise(linear, EPS), (linear.images, linear.labels)
    evaluator = Evaluator(model=model, eps=EPS)
    first, second = (evaluator.run_attack("pgd", *data, {"steps": 3}) for _ in range(2))
    assert torch.equal(first.adversarial, second.adversarial)
    assert first.single_draw_accuracy == second.single_draw_accuracy


def test_probe_on_one_image_does_not_hide_batch_dependence():
    linear = Linear(count=40)
    evaluator = Evaluator(
        model=lambda images: linear(images + images.std(0, correction=0)), eps=EPS
    )
    evaluator.probe(linear.images[:1])
    assert evaluator.probe(linear.images)[0].is_batch_dependent


def test_verify_accepts_only_misclassified_candidates_in_the_ball():
    linear = Linear(count=60)
    evaluator, data = Evaluator(model=linear, eps=EPS), (linear.images, linear.labels)
    audit_result = evaluator.run_audit(*data)
    verified = evaluator.verify(*data, audit_result.adversarial)
    assert torch.equal(verified.robust, linear.compute_robust_mask(EPS))
    with pytest.warns(UserWarning, match="outside the ε-ball"):
        assert replace(evaluator, eps=EPS / 2).verify(*data, audit_result.adversarial).robust.all()
    assert evaluator.predict(*data).clean_predictions == linear.labels.tolist()
