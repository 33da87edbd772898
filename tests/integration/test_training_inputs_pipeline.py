"""Extra images, initial weights and training warnings through `dvc repro`, and their manual."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from test_docs import read_python_example, read_yaml_example

from benchmarks.commands import create_workspace, set_params
from benchmarks.forked_dvc import run_command
from benchmarks.in_process import compute_stages
from benchmarks.tiny_project import PROTOTYPES, TinyProject
from unmask import InputError
from unmask.jobs.commands.init_workspace import init_workspace
from unmask.jobs.config.experiment_spec import ExperimentSpec
from unmask.jobs.config.loader import read_params
from unmask.jobs.graph.experiment import Experiment
from unmask.jobs.results import read_evaluation
from unmask.jobs.workspace import Workspace
from unmask.models.architectures import mlp

COUNTING_RECIPE = """\
from torch.nn import functional as F
from unmask.defenses.recipe import Recipe

def counting():
    step_count = 0
    def compute_loss(model, batch):
        nonlocal step_count
        step_count += 1
        return F.cross_entropy(model(batch.images), batch.labels) / step_count
    return Recipe(compute_loss)
"""


def test_extra_images_and_initial_weights_are_tracked(tmp_path):
    model = {"architecture": "mlp", "options": {"width": 8}, "weights": "start.pt"}
    mixing = {"extra_fraction": 0.5, "ema_decay": 0.9, "augment": "cutmix", "optimizer": "muon"}
    project = TinyProject(tmp_path).create(
        extra={"source": "extra.npy", "pseudo_label": True},
        defend={
            "nuat": {"train": mixing},
            "frozen": {"recipe": "natural", "model": model, "train": {"lr": 1e-12}},
            "counting": {"recipe": "counting.py:counting"},
        },
        evaluate={"curve": 0, "attacks": {}, "images": 2},
    )
    workspace = project.workspace
    (workspace / "counting.py").write_text(COUNTING_RECIPE)

    def write_inputs(extra_count, output_count=3):
        np.save(workspace / "extra.npy", PROTOTYPES[np.arange(extra_count) % 3])
        weights = mlp.build((1, 4, 4), output_count, width=8).state_dict()
        torch.save(weights, workspace / "start.pt")
        return weights

    def load_weights(name):
        return load_file(workspace / f"artifacts/defend/{name}_seed0/model.safetensors")

    write_inputs(9, output_count=4)
    status, output = run_command(workspace, "dvc", "repro", "prepare")
    assert status != 0
    assert "does not match the model" in output

    trained_weights = []
    for extra_count in (9, 10):
        initial_weights = write_inputs(extra_count)
        project.run("dvc", "repro", *["defend"] * (extra_count - 9))
        torch.testing.assert_close(load_weights("frozen"), dict(initial_weights))
        trained_weights.append(load_weights("nuat"))
    assert not any(
        trained_weights[0][name].equal(value) for name, value in trained_weights[1].items()
    )
    warnings = {
        path.parent.name: " ".join(json.loads(path.read_text())["result"]["warnings"])
        for path in workspace.glob("artifacts/defend/*/record.json")
    }
    assert "undeclared state (step_count)" in warnings["counting_seed0"]
    assert "undeclared" not in warnings["nuat_seed0"]


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"extra": None}, "defend.trades: train.extra_fraction needs images"),
        ({"extra__source": "missing.npz"}, "extra.source: 'missing.npz' is neither"),
        ({"defend__finetuned__model__weights": "missing.pt"}, "missing.pt is not a file"),
        ({"defend__trades__recipe": "mart"}, "mart needs hard labels"),
        ({"extra__pseudo_label": True, "train__extra_fraction": 0.5}, "a surrogate cannot"),
    ],
)
def test_manual_example_is_valid_until_changed(changes, expected_message, tmp_path, monkeypatch):
    monkeypatch.chdir(create_workspace(tmp_path, **read_yaml_example("docs/training.md")))
    for name in ("generated.npz", "pretrained.pt"):
        (tmp_path / name).touch()
    ExperimentSpec(read_params(tmp_path / "params.yaml"))
    set_params(tmp_path, **changes)
    with pytest.raises(InputError, match=expected_message):
        ExperimentSpec(read_params(tmp_path / "params.yaml"))


def test_manual_python_example_trains_a_classifier(digit_tensors):
    images, labels = digit_tensors
    namespace = {"images": images, "labels": labels, "unlabeled_images": images.flip(0)}
    exec(read_python_example("docs/training.md"), namespace)
    assert (namespace["model"](images).argmax(1) == labels).float().mean() > 0.7


@pytest.mark.parametrize(
    ("preset", "changes"),
    [
        ("cifar10-fast", {}),
        (
            "cifar10-synthetic",
            {"model__options__depth": 10, "model__options__width": 1, "defend__trades__steps": 1},
        ),
    ],
)
def test_preset_learns_tiny_images(preset, changes, tmp_path, monkeypatch):
    init_workspace(tmp_path, preset)
    monkeypatch.chdir(tmp_path)
    generator, labels = np.random.default_rng(0), np.arange(128) % 2
    for name in ("images.npz", "data/edm-1m.npz"):
        images = 160 * labels[:, None, None, None] + generator.integers(0, 90, (128, 8, 8, 3))
        np.savez(name, image=images.astype(np.uint8), label=labels)
    data = {"source": "images.npz", "validation": 16, "test": 4}
    set_params(
        tmp_path, data=data, train__epochs=3, train__batch_size=32, evaluate__curve=0, **changes
    )
    experiment = Experiment(Workspace.from_cwd())
    (row,) = compute_stages(experiment)
    assert read_evaluation(experiment, row).audit.robust_accuracy == 1
