"""The threat models and exports of `unmask audit`, and `unmask verify` on its evidence."""

import csv
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import Linear
from helpers.image_files import write_class_directories
from PIL import Image

from unmask.cli import main
from unmask.data.tensors import to_nchw_float
from unmask.evaluation.evidence.export import save_evidence
from unmask.evaluation.runner import AttackRunner
from unmask.models.checkpoint import ModelConfig, save_checkpoint

MODEL_SOURCE = "from conftest import Linear\n\ndef build():\n    return Linear(classes=3)\n"
INPUTS = "--model net.py:build --data test.npz"
AUDIT = f"audit {INPUTS} --eps 8/255"


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = Linear(classes=3, count=40)
    model.pixels = (model.images * 255).round().byte().permute(0, 2, 3, 1)
    model.images = to_nchw_float(model.pixels)
    model.labels = model(model.images).argmax(1)
    Path("net.py").write_text(MODEL_SOURCE)
    np.savez("test.npz", images=model.pixels, labels=model.labels)
    Image.fromarray(np.arange(36).reshape(6, 6) >= 12).save("mask.png")
    return model


@pytest.fixture
def run_command(model, monkeypatch, capsys):
    def run(command, expected_status=0):
        monkeypatch.setattr(sys, "argv", ["unmask", *command.split()])
        with pytest.raises(SystemExit) as exit_info:
            main()
        output = "".join(capsys.readouterr())
        assert exit_info.value.code == expected_status, output
        return output

    return run


def test_verify_accepts_evidence_and_refuses_other_model(run_command):
    threat = "--norm l1 --eps 3 --targets random --mask mask.png --quantize"
    output = run_command(f"{AUDIT} {threat} --adversarial a.npz --attacked-only --json a.json")
    assert "l1 3, targeted, masked, 8-bit" in output
    stored = json.loads(Path("a.json").read_text())
    assert (stored["model"]["name"], stored["data"]["name"]) == ("net.py:build", "test.npz")
    Path("test.npz").rename("renamed.npz")
    command = "verify a.npz --model net.py:build --data renamed.npz"
    output = run_command(f"{command} --eps 0")
    assert f"at most {stored['robust_accuracy']:.2%}" in output and stored["robust_accuracy"] < 1
    assert "at 0: at most 100.00%" in output
    assert "another model" in run_command(f"{command} --mean 0 --std 0.5", 1)
    assert "does not state" in run_command(command.replace("a.npz", "renamed.npz"), 2)


def test_png_evidence_of_sample_verifies_and_is_data_source(model, run_command):
    write_class_directories(Path("pets"), model.pixels.numpy(), model.labels, ["0", "1", "2"])
    for _ in range(2):
        run_command(f"{AUDIT} --data pets --count 20 --adversarial adv.png --json a.json")
    accuracy = json.loads(Path("a.json").read_text())["robust_accuracy"]
    output = run_command(f"verify adv.png {INPUTS} --data pets")
    assert "only 20 of 40 images" in output and f"at most {accuracy:.2%}" in output
    assert "Clean accuracy      0.0%" in run_command(f"{AUDIT} --data adv --eps 0")


def test_verify_accepts_checkpoint_and_unsorted_subset(model, run_command):
    config = ModelConfig("mlp", (3, 6, 6), ("0", "1", "2"), rejects=True)
    torch.manual_seed(0)
    network, indices = config.build_network().eval(), [7, 30, 2, 11]
    Path("m").mkdir()
    save_checkpoint(Path("m/model.safetensors"), network, config)
    runner, images = AttackRunner(model=network, eps=1, reject_class=3), model.images[indices]
    result = runner.verify(images, model.labels[indices], 1 - images)
    options = {"model_name": "m", "data_name": "test", "data_indices": indices}
    save_evidence(Path("a.npz"), runner, images, result, **options)
    output = run_command("verify a.npz --model m --data test.npz")
    assert f"at most {result.robust_accuracy:.2%}" in output and "Reject class" in output


def test_audit_writes_distances_curves_and_robustbench_entry(model, run_command):
    outputs = "--distances d.csv --curve c.csv --curve c.pdf --robustbench r.json"
    for _ in range(2):
        run_command(f"{AUDIT} {outputs}")
    expected = model.compute_robust_mask(8 / 255).tolist()
    rows = csv.DictReader(Path("d.csv").read_text().splitlines())
    assert [float(row["distance"]) > 8 / 255 for row in rows] == expected
    assert Path("c.pdf").read_bytes().startswith(b"%PDF")
    entry = json.loads(Path("r.json").read_text())
    assert float(entry["reported"]) == pytest.approx(100 * np.mean(expected))
    Path("r.json").write_text(json.dumps(entry | {"authors": "A. Author"}))
    assert "not an earlier output" in run_command(f"{AUDIT} {outputs}", 2)


def test_report_accepts_targets_and_masks_per_image(model, run_command, monkeypatch):
    monkeypatch.setattr("unmask.cli.audit_output.REPORT_IMAGE_COUNT", 20)
    np.save("targets.npy", (model.labels + 1) % 3)
    np.save("masks.npy", model.images[:, 0] > 0.2)
    run_command(f"{AUDIT} --targets targets.npy --mask masks.npy --report r.html")
    assert "targeted" in Path("r.html").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--targets cat", "must be a class index"),
        ("--targets 3", "has 3 outputs"),
        ("--mask net.py", "cannot read the mask"),
        ("--mask gray.png", "only 0 and 255"),
        ("--mask small.png", "mask has shape"),
        ("--mask mask.png --curve mask.png", "the input mask.png"),
        ("--curve c.svg", "must end in"),
        ("--curve gray.png", "not an earlier output"),
        ("--norm l1 --robustbench r.json", "requires norm linf or l2"),
        ("--adversarial a.jpg", "only as .npz or .png"),
        ("--adversarial ./", "neither an empty directory"),
        ("--data floats.npz --adversarial a.png", "8-bit clean images"),
        ("--data floats.npz --quantize", "8-bit clean images"),
        ("--attacked-only", "requires --adversarial"),
    ],
)
def test_bad_option_is_refused_before_search(options, message, model, run_command, monkeypatch):
    monkeypatch.setattr("unmask.evaluation.audit.phases.search_examples", pytest.fail)
    Image.new("L", (6, 6), 128).save("gray.png")
    Image.new("L", (4, 4), 255).save("small.png")
    np.savez("floats.npz", images=model.images * 0.999, labels=model.labels)
    output = run_command(f"{AUDIT} {options}", 2)
    assert message in output
