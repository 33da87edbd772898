"""The presets of Naseer et al., shrunk, through `unmask init` and the real pipeline."""

import os
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import mark_slow_except
from PIL import Image
from ruamel.yaml import YAML
from timm.data.imagenet_info import ImageNetInfo
from torchvision import transforms
from torchvision.models import resnet18

from benchmarks.commands import (
    load_mlflow_runs,
    read_diagnostic_table,
    read_metrics,
    set_params,
    start_command,
    wait_for_output,
)
from unmask import InputError
from unmask.data.image_dataset import ImageDataset
from unmask.data.sources.file_list import resolve_test_list_path
from unmask.jobs.commands.init_workspace import init_workspace
from unmask.jobs.config.experiment_spec import ExperimentSpec
from unmask.jobs.config.loader import read_params
from unmask.presets import list_preset_names

TINY_MODEL = {"architecture": "small-cnn", "options": {"width": 8, "hidden": 32}}
OTHER_PRESETS = {"imagenet", "cifar10-fast", "cifar10-synthetic"}
OTHER_PRESETS |= {name for name in list_preset_names() if "dustbin" in name}
TRAINING_PRESETS = [name for name in list_preset_names() if name not in OTHER_PRESETS]
SMALL_BUDGETS = {"steps": 2, "queries": 5}
BUDGET_OPTIONS = {  # what each attack or diagnostic is shortened by
    **dict.fromkeys(("square", "guided-square", "noise"), ("queries",)),
    **dict.fromkeys(("autoattack", "aa-rand", "aa-cheap", "cr", "masking-curves", "timing"), ()),
    "sanity": ("steps", "queries"),
}


def shrink_workspace(workspace, classes=10):
    """Tiny networks, images and budgets; the same models, attacks and diagnostics."""
    generator = np.random.default_rng(0)
    labels = np.r_[np.arange(2 * classes) % classes, np.arange(400 + 2 * classes) % 4]
    patterns, test_labels = generator.integers(16, 240, (classes, 8, 8, 3)), np.arange(8) % 4
    images = patterns[labels] + generator.integers(-16, 16, (len(labels), 8, 8, 3))
    # Near a boundary, since robust samples would take minutes to attack.
    borderline = 0.6 * patterns[test_labels] + 0.4 * patterns[test_labels ^ 1]
    (workspace / "images").mkdir()
    np.savez(workspace / "images/train", images=images.astype(np.uint8), labels=labels)
    np.savez(workspace / "images/test", images=borderline.astype(np.uint8), labels=test_labels)
    params = YAML(typ="safe").load(workspace / "params.yaml")
    params["data"] = {"source": "images"}
    params["threat"]["eps"], params["model"] = 0.1, TINY_MODEL
    params["train"] |= {
        "epochs": 4,
        "batch_size": 60,
        "schedule": "constant",
        "augment": "none",
        "optimizer": "adam",
        "lr": 0.01,
        "precision": "float32",
    }
    for entry in (
        params["surrogate"],
        *params["surrogate"]["others"].values(),
        *params["defend"].values(),
    ):
        entry |= {"model": None, "train": {}}
    evaluate = params["evaluate"]
    evaluate["curve"] = 0
    for name, entry in (evaluate["attacks"] | evaluate["diagnostics"]).items():
        entry |= {
            key: SMALL_BUDGETS[key]
            for key in BUDGET_OPTIONS.get(entry.get("attack", name), ["steps"])
        }
    evaluate["diagnostics"]["timing"]["attacks"] = ["g-pga", "audit"]
    evaluate["attacks"].get("cr", {}).update(models=["mart"])  # it has no budget option
    if "autoattack" in evaluate["attacks"]:
        evaluate["attacks"]["autoattack"]["version"] = "rand"
    YAML().dump(params, workspace / "params.yaml")


@pytest.mark.parametrize("preset", mark_slow_except(["cifar10-cpu"], TRAINING_PRESETS))
def test_training_preset_runs(preset, tmp_path, run_preset):
    wait_for_output(start_command(tmp_path, "unmask", "init", "new", "--preset", preset))
    workspace = tmp_path / "new"
    source = ExperimentSpec(read_params(workspace / "params.yaml")).params.data.source
    assert source == preset.removesuffix("-cpu")
    shrink_workspace(workspace)
    with chdir(workspace):
        spec = ExperimentSpec(read_params(workspace / "params.yaml"))
    run_preset(workspace)

    metrics = read_metrics(workspace)
    assert list(metrics) == [entry.name for entry in spec.defenses]
    assert sum(item["clean_accuracy"] for item in metrics.values()) > 0.4 * len(metrics)
    assert any(item["robust_accuracy"] < item["clean_accuracy"] for item in metrics.values())
    for attack in spec.attacks:
        assert [name for name in metrics if attack.name in metrics[name]] == sorted(
            attack.models, key=list(metrics).index
        )
        assert all(
            metrics[model]["robust_accuracy"] <= metrics[model][attack.name]
            for model in attack.models
        )
    assert "single_draw_accuracy" in metrics["input-noise"]

    client, runs = load_mlflow_runs(workspace, preset)
    assert {run.info.status for run in runs} == {"FINISHED"}
    published = {run.info.run_name: run for run in runs if run.data.tags["kind"] == "diagnostic"}
    assert len(spec.diagnostics) == len(published) == 9
    for entry in spec.diagnostics:
        files = {item.path for item in client.list_artifacts(published[entry.name].info.run_id)}
        assert {f"{entry.name}.csv", f"{entry.name}.png"} <= files
        if entry.name != "masking-curves":
            assert {row["model"] for row in read_diagnostic_table(workspace, entry.name)} == set(
                entry.models
            )
    assert {
        row["training_steps"] for row in read_diagnostic_table(workspace, "masking-curves")
    } == {
        "1",
        "10",
    }
    assert any("pgd.feature_distortion" in run.data.metrics for run in runs)


@pytest.mark.slow
def test_imagenet_preset_runs(tmp_path, run_preset, monkeypatch):
    """RobustBench's own list and loader; stand-ins for the images and the weights."""
    init_workspace(tmp_path, "imagenet")
    monkeypatch.chdir(tmp_path)
    names = resolve_test_list_path("robustbench").read_text().split()
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (50, 70, 3), np.uint8))
    image.save("one.jpeg")
    for file in (Path("imagenet/val", name) for name in names):
        file.parent.mkdir(parents=True, exist_ok=True)
        os.link("one.jpeg", file)
    data = ExperimentSpec(read_params(Path("params.yaml"))).params.data
    assert (data.size, 224 / data.crop) == ((224, 224), 256)

    Path("models/imagenet/Linf").mkdir(parents=True)
    weights = resnet18().state_dict()
    torch.save(weights, "natural.pt")
    torch.save(weights, "models/imagenet/Linf/Salman2020Do_R18.pt")
    set_params(
        tmp_path,
        data__size=28,
        surrogate__imported={"natural": {"model": "timm/resnet18", "weights": "natural.pt"}},
        evaluate__images=2,
        evaluate__curve=0,
        evaluate__imported={
            "salman": {
                "model": "robustbench/imagenet/Linf/Salman2020Do_R18",
                "preprocessing": "data",
            }
        },
    )
    run_preset(tmp_path)
    assert set(read_metrics(tmp_path)["salman"]) >= {"pgd-20", "g-pga-20", "autoattack", "audit"}
    assert len(read_diagnostic_table(tmp_path, "timing")) == 5

    test, wordnet_ids = (
        ImageDataset.load(Path("data/prepared/task/test.npz")),
        ImageNetInfo().label_names(),
    )
    assert test.labels.tolist() == [wordnet_ids.index(name.split("/")[0]) for name in names]
    expected = transforms.CenterCrop(28)(transforms.Resize(32)(Image.open("one.jpeg")))
    assert np.array_equal(test.images[0], expected)


def test_init_overwrites_nothing_and_names_the_presets(tmp_path):
    with pytest.raises(InputError, match="did you mean 'cifar10'"):
        init_workspace(tmp_path / "new", "cifar-10")
    (tmp_path / ".gitignore").write_text("mine")
    with pytest.raises(InputError, match="gitignore exists already"):
        init_workspace(tmp_path)
    assert [item.name for item in tmp_path.iterdir()] == [".gitignore"]
    help_text = wait_for_output(start_command(tmp_path, "unmask", "init", "--help"))
    assert all(name in help_text for name in list_preset_names())
