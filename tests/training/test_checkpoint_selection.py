"""Per-epoch validation and selection of the best checkpoint."""

from functools import partial

import pytest
import torch

import unmask
from benchmarks.commands import create_workspace, set_params
from benchmarks.in_process import compute_stages
from unmask.attacks.threat_model import ThreatModel
from unmask.data.tensors import to_tensors
from unmask.defenses.recipes.noisy_fgsm import noisy_fgsm
from unmask.jobs.graph.experiment import Experiment
from unmask.jobs.results import read_evaluation
from unmask.jobs.workspace import Workspace
from unmask.training.config import Training
from unmask.training.trainer import train_classifier
from unmask.training.validation import BestCheckpointTracker

COLLAPSING_RECIPE_SOURCE = """
import torch
from torch.nn import functional as F

from unmask.defenses.recipe import Recipe

def collapsing(threat):
    def compute_loss(model, batch):
        labels = batch.labels if batch.done < 0.5 else torch.zeros_like(batch.labels)
        return F.cross_entropy(model(batch.images), labels)

    return Recipe(compute_loss)
"""


def test_best_checkpoint_precedes_late_collapse(tmp_path, monkeypatch, digits):
    params = {
        "outliers": {},
        "surrogate__beta": [],
        "evaluate": {"images": 50, "curve": 0},
        "threat__eps": 0.02,
        "train__epochs": 4,
        "data__train": 1000,
        "model": {"architecture": "mlp"},
    }
    monkeypatch.chdir(create_workspace(tmp_path, **params))
    (tmp_path / "custom.py").write_text(COLLAPSING_RECIPE_SOURCE)
    entries = {
        name: {"recipe": "custom.py:collapsing", "checkpoint": name} for name in ("last", "best")
    }
    set_params(tmp_path, defend=entries)
    experiment = Experiment(Workspace.from_cwd())
    last_jobs, best_jobs = compute_stages(experiment)
    assert read_evaluation(experiment, last_jobs).worst_case.robust_accuracy < 0.2
    assert read_evaluation(experiment, best_jobs).worst_case.robust_accuracy > 0.6
    training_result = experiment.store.require_result(last_jobs.model_job)
    assert best_jobs.model_job.inputs["best"] == training_result.get_file("best.safetensors")
    assert training_result.result["best_epoch"] == 2
    assert "checkpoint: best" in training_result.result["warnings"][0]

    images, labels = to_tensors(digits["train"][:1000])
    model = unmask.train(
        "custom.py:collapsing",
        images,
        labels,
        0.02,
        validation=(images[:99], labels[:99]),
        architecture="mlp",
        training=Training(epochs=4),
    )
    assert (model(images).argmax(1) == labels).float().mean() > 0.7


def test_tracker_does_not_affect_training_and_resumes(blueprint, digits, tmp_path):
    threat = ThreatModel(0.1)
    train = partial(
        train_classifier, blueprint, noisy_fgsm(threat), digits["train"][:500], Training(epochs=3)
    )
    create_tracker = partial(BestCheckpointTracker, digits["test"], threat)
    tracked_model, history = train(best_tracker=create_tracker())
    untracked_model, _ = train()
    torch.testing.assert_close(
        tracked_model.state_dict(), untracked_model.state_dict(), rtol=0, atol=0
    )
    assert all(epoch["validation_attacked"] < epoch["validation_accuracy"] for epoch in history)

    paused_tracker, resumed_tracker = create_tracker(), create_tracker()
    train(best_tracker=paused_tracker, resume_path=tmp_path / "state", stop_epoch=2)
    train(best_tracker=resumed_tracker, resume_path=tmp_path / "state", stop_epoch=2)
    torch.testing.assert_close(resumed_tracker.weights, paused_tracker.weights, rtol=0, atol=0)


def test_noisy_fgsm_is_about_as_robust_as_madry(blueprint, digits, digit_tensors, defended):
    config = Training(epochs=6, precision="float32")
    model, _ = train_classifier(blueprint, noisy_fgsm(ThreatModel(0.1)), digits["train"], config)
    accuracy = unmask.audit(model, *digit_tensors, 0.1).robust_accuracy
    madry_accuracy = unmask.audit(defended, *digit_tensors, 0.1).robust_accuracy
    assert accuracy == pytest.approx(madry_accuracy, abs=0.07)
