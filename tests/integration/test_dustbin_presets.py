"""The dustbin presets, shrunk, through `unmask init` and the real pipeline."""

import json
from pathlib import Path

import numpy as np
import pytest
from conftest import mark_slow_except
from ruamel.yaml import YAML

from benchmarks.commands import (
    load_mlflow_runs,
    read_diagnostic_table,
    read_metrics,
    start_command,
    wait_for_output,
)
from unmask.data.class_lists import CLASS_LISTS
from unmask.data.image_dataset import ImageDataset
from unmask.data.tensors import to_tensors
from unmask.jobs.config.experiment_spec import ExperimentSpec
from unmask.jobs.config.loader import read_params
from unmask.models.checkpoint import load_checkpoint
from unmask.presets import list_preset_names

SHAPE = (8, 8, 3)
PRESETS = [name for name in list_preset_names() if "dustbin" in name]
SMALL_BUDGETS = {
    "cw_images": 2,
    "cw_steps": 10,
    "steps": 3,
    "relative_step_size": 0.5,
    "confidence": 1,
}


def shrink_workspace(workspace):
    """Tiny networks, images and budgets; the same models, filters and diagnostics.

    The outliers that come first resemble every class, and the others only one.
    """
    generator, labels = np.random.default_rng(0), np.arange(500) % 4
    patterns = generator.integers(60, 200, (4, *SHAPE))

    def save_dataset(name, images, **arrays):
        noisy = images + generator.integers(-16, 16, images.shape)
        np.savez(workspace / name, images=noisy.astype(np.uint8), **arrays)
        return f"{name}.npz"

    params = YAML(typ="safe").load(workspace / "params.yaml")
    mixing_weights = generator.uniform(0, 0.55, (500, 1, 1, 1))  # so that some should be rejected
    images = (1 - mixing_weights) * patterns[labels] + mixing_weights * patterns[labels ^ 1]
    source = save_dataset("task", images, labels=labels)
    params["data"] = {"source": source, "validation": 100, "test": 12}
    # Named by index, so that presets share their jobs.
    entries = sorted(params["outliers"].values(), key=lambda entry: not entry.get("train"))[:2]
    params["outliers"] = {f"set{index}": entry for index, entry in enumerate(entries)}
    for index, (name, entry) in enumerate(params["outliers"].items()):
        images = patterns[labels * (index == 0)]
        images[:, :2] = 20 + 220 * index
        (dropped,) = entry.setdefault("drop", ["trees"])
        source = save_dataset(
            name, images, labels=np.arange(500) // 250, classes=[CLASS_LISTS[dropped][0], "a"]
        )
        entry |= {"source": source, "train": min(100, entry.get("train", 0)), "test": 20}
        entry["invert"] = False
    params["seeds"], params["threat"]["eps"] = params["seeds"][:2], 0.1
    params["evaluate"] |= {"thorough": False, "curve": 0}
    params["model"] = {"architecture": "small-cnn", "options": {"width": 8, "hidden": 32}}
    params["train"] = {"epochs": 8, "lr": 0.01, "precision": "float32"}
    params["interpolate"] = {"count": 100}
    if "robust-dustbin" in params["defend"]:  # or else it learns only to reject
        params["threat"]["eps"], params["train"]["epochs"] = 0.02, 20
        params["defend"]["robust-dustbin"]["wrap"] = {"dustbin-threshold": {"accept": 0.8}}
        params["defend"]["robust-dustbin"]["model"]["options"] = params["model"]["options"]
    for name, entry in params["defend"].items():
        entry |= {"train": {}} | ({"width": 1} if name == "calibrated" else {})
    params["evaluate"]["diagnostics"].get("church-windows", {}).update(count=1)
    for name in ("black-box", "white-box"):
        params["evaluate"]["diagnostics"].get(name, {}).update(SMALL_BUDGETS)
    YAML().dump(params, workspace / "params.yaml")


def read_record(workspace, job):
    return json.loads((workspace / f"artifacts/{job}/record.json").read_text())


def assert_equal_rejection(workspace, *models):
    images, _ = to_tensors(ImageDataset.load(workspace / "data/prepared/task/validation.npz"))
    loaded = (
        load_checkpoint(workspace / f"artifacts/defend/{name}/model.safetensors") for name in models
    )
    first, second = ((model(images).argmax(1) == 4).sum() for model, _ in loaded)
    assert 0 < first == second < len(images)


@pytest.mark.parametrize("preset", mark_slow_except(["mnist-dustbin"], PRESETS))
def test_dustbin_preset_runs(preset, tmp_path, run_preset, monkeypatch):
    wait_for_output(start_command(tmp_path, "unmask", "init", ".", "--preset", preset))
    monkeypatch.chdir(tmp_path)
    shrink_workspace(tmp_path)
    spec = ExperimentSpec(read_params(Path("params.yaml")))
    run_preset(tmp_path)

    metrics, first_set = read_metrics(tmp_path), next(iter(spec.params.outliers))
    assert list(metrics) == [entry.name for entry in spec.defenses]
    for entry in spec.defenses:
        assert ("clean_rejection" in metrics[entry.name]) == (
            entry.has_dustbin or entry.is_detector
        )
        if "outliers" in entry.inputs and entry.outliers != "worst":
            assert metrics[entry.name][f"rejected_{first_set}"] > 0.5
            assert metrics[entry.name][f"auroc_{first_set}"] > 0.7

    client, runs = load_mlflow_runs(tmp_path, preset)
    assert {run.info.status for run in runs} == {"FINISHED"}
    published = {run.info.run_name: run for run in runs if run.data.tags["kind"] == "diagnostic"}
    for entry in spec.diagnostics:
        files = {item.path for item in client.list_artifacts(published[entry.name].info.run_id)}
        assert {f"{entry.name}.csv", f"{entry.name}.png"} <= files
        if entry.name in ("church-windows", "feature-space", "two-moons", "outlier-ranking"):
            assert len(files) == 2 + max(1, len(entry.models))
        if entry.name in ("outliers", "black-box", "white-box"):
            rows = [
                row
                for row in read_diagnostic_table(tmp_path, entry.name)
                if row["input"] == "audit"
            ]
            audited = {row["model"]: float(row["error"]) for row in rows}
            assert list(audited) == entry.models
            for model, error in audited.items():
                expected_error = metrics[model].get(
                    "worst_case_error", 1 - metrics[model]["robust_accuracy"]
                )
                assert error == pytest.approx(expected_error, abs=1e-5)
    for run in runs:
        is_ranked = "robust_accuracy" in run.data.metrics
        assert not (is_ranked and "clean_rejection" in run.data.metrics)

    if preset == "mnist-robust-dustbin":
        assert_equal_rejection(tmp_path, "robust-dustbin_seed1", "madry_seed1")
    if spec.needs_outlier_ranking:
        ranked = [row["set"] for row in read_diagnostic_table(tmp_path, "outlier-ranking")]
        assert ranked[0] == first_set != ranked[-1]
        for choice, name in (("auto", ranked[0]), ("worst", ranked[-1])):
            assert (
                read_record(tmp_path, f"defend/only_outliers{choice}_seed0")["spec"]["outliers"]
                == name
            )
