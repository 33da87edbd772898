"""How `unmask audit` loads models, weights and data, and reports invalid input."""

import json
import os
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import Linear
from helpers.image_files import write_class_directories
from safetensors.torch import save_file

from unmask import InputError
from unmask.cli import main
from unmask.models.checkpoint import ModelConfig, save_checkpoint
from unmask.models.legacy_checkpoint import STORAGE_DTYPES
from unmask.models.loading import load_model
from unmask.models.state_dict import read_weights

MODEL_SOURCE = """
from torch import nn

def build():
    return nn.Sequential(nn.Flatten(), nn.Linear(108, 3))

class RequiresWidth(nn.Module):
    def __init__(self, width):
        super().__init__()
"""
BASE_OPTIONS = (
    "--model net.py:build --weights net.pt --mean 0.5 --std 1 --data test.npz --eps 4/255"
)
LEGACY_FORMAT = {"_use_new_zipfile_serialization": False}  # as before PyTorch 1.6


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.fixture
def model(tmp_path, monkeypatch):
    """A linear model's code, weights and images, in the working directory."""
    monkeypatch.chdir(tmp_path)
    model = Linear(classes=3, count=90)
    model.pixels = (model.images * 255).round().byte().permute(0, 2, 3, 1).numpy()
    model.images = (model.images * 255).round() / 255
    model.labels = model(model.images).argmax(1)
    model.tensors = {"1.weight": model.weight.detach(), "1.bias": torch.zeros(3)}
    Path("net.py").write_text(MODEL_SOURCE)
    torch.save(model.tensors, "net.pt")
    np.savez("test.npz", images=model.pixels, labels=model.labels)
    return model


@pytest.fixture
def run_audit(monkeypatch, capsys):
    def run(arguments):
        monkeypatch.setattr(
            sys, "argv", ["unmask", "audit", "--json", "out.json", *arguments.split()]
        )
        Path("out.json").unlink(missing_ok=True)
        with pytest.raises(SystemExit) as exit_info:
            main()
        result = json.loads(Path("out.json").read_text()) if Path("out.json").exists() else None
        return exit_info.value.code, result, "".join(capsys.readouterr())

    return run


def test_help_imports_no_torch():
    code = "import sys; sys.modules['torch'] = None; from unmask.cli import main; main()"
    assert b"--fail-under" in subprocess.check_output(
        [sys.executable, "-c", code, "audit", "--help"]
    )


@pytest.mark.parametrize(
    "options",
    [
        "",
        "--weights nested.pth",
        "--weights legacy.pth",
        "--weights net.safetensors",
        "--model net:build",
        "--mean 0.5 0.5 0.5 --std 1,1,1",
        "--data floats.npz",
        "--surrogate net.py:build --surrogate-weights net.pt",
    ],
)
def test_audit_is_exact_for_every_input_format(options, model, run_audit):
    prefixed = {f"module.{name}": value for name, value in model.tensors.items()}
    nested = {"state_dict": prefixed, "best": np.float64(0.9), "args": Namespace(lr=0.1)}
    torch.save(nested, "nested.pth")
    torch.save(nested, "legacy.pth", **LEGACY_FORMAT)
    save_file(model.tensors, "net.safetensors")
    np.savez("floats.npz", images=model.images, labels=model.labels)
    status, result, _ = run_audit(f"{BASE_OPTIONS} {options}")
    assert (status, result["clean_accuracy"]) == (0, 1)
    assert result["robust"] == model.compute_robust_mask(4 / 255).tolist()


def test_read_weights_preserves_views_and_dtypes_of_legacy_format(tmp_path):
    base = torch.arange(24.0).view(4, 6)
    saved = {
        "transposed": base.T,
        "strided": base[1:, ::2],
        "empty": base[:0].clone(),
        "scalar": base.sum(),
    }
    saved |= {str(dtype): base.to(dtype) for dtype in STORAGE_DTYPES.values()}
    saved["parameter"] = torch.nn.Parameter(base.clone())
    torch.save(saved, tmp_path / "net.pt", **LEGACY_FORMAT)
    torch.testing.assert_close(read_weights(tmp_path / "net.pt"), saved, rtol=0, atol=0)


def test_audit_streams_image_directory_and_adversarial_examples(model, run_audit, monkeypatch):
    monkeypatch.setattr("unmask.evaluation.runner.MAX_CHUNK_VALUES", 108 * 8)
    write_class_directories(Path("pets"), model.pixels, model.labels, ["ant", "bee", "cat"])
    _, result, _ = run_audit(f"{BASE_OPTIONS} --data pets --adversarial adversarial.npz")
    order = model.labels.argsort(stable=True)
    assert result["robust"] == model.compute_robust_mask(4 / 255)[order].tolist()
    assert (
        np.abs(np.load("adversarial.npz")["images"] - model.pixels[order] / 255).max() < 4.001 / 255
    )
    _, second_result, _ = run_audit(f"{BASE_OPTIONS} --data adversarial.npz --eps 0")
    assert second_result["robust"] == result["robust"]


def test_count_samples_every_class_of_sorted_dataset(model, run_audit):
    write_class_directories(Path("pets"), model.pixels, model.labels, ["0", "1", "2"])
    run_audit(f"{BASE_OPTIONS} --data pets --count 9 --adversarial adversarial.npz")
    assert set(np.load("adversarial.npz")["labels"]) == {0, 1, 2}


@pytest.mark.parametrize(
    ("min_accuracy", "expected_status"), [("0.1", 0), ("10%", 0), ("0.99", 1), ("99", 1)]
)
def test_fail_under_sets_exit_status(min_accuracy, expected_status, model, run_audit):
    status, result, _ = run_audit(f"{BASE_OPTIONS} --fail-under {min_accuracy}")
    assert status == expected_status
    assert result["images"] == 90


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--eps 8", "write 8/255"),
        ("--model net.py:biuld", "did you mean 'build'"),
        ("--model net.py:RequiresWidth", "needs arguments"),
        ("--model nowhere.py:build", "does not exist"),
        ("--model net.pt", "name the code"),
        ("--model resnet81", "unknown model"),
        ("--weights extra.pt", "1 unexpected (2.weight)"),
        ("--weights short.pt", "1 missing (1.bias)"),
        ("--weights narrow.pt", "size mismatch"),
        ("--weights payload.pt", "pickled objects"),
        ("--weights legacy-payload.pt", "pickled objects"),
        ("--weights truncated.pt", "the file is truncated"),
        ("--weights none.pt", "none.pt"),
        ("--data cifar-10", "did you mean 'cifar10'"),
        ("--data two", "name each directory by its class number"),
        ("--mean 0.5,0.5", "3 channel"),
        ("--mean 125 --std 60", "divide by 255"),
        ("--size 9", "fails on images of shape 3×9×9"),
        ("--adversarial test.npz", "would overwrite"),
        ("--adversarial missing/adversarial.npz", "does not exist"),
        ("--fail-under 200", "must be an accuracy"),
    ],
)
def test_audit_reports_invalid_input_in_one_line(options, message, model, run_audit):
    torch.save(model.tensors | {"2.weight": torch.zeros(1)}, "extra.pt")
    torch.save({"1.weight": model.weight}, "short.pt")
    torch.save(model.tensors | {"1.bias": torch.zeros(2)}, "narrow.pt")
    torch.save({"state_dict": model.tensors, "extra": Payload()}, "payload.pt")
    torch.save(
        {"state_dict": model.tensors, "extra": Payload()}, "legacy-payload.pt", **LEGACY_FORMAT
    )
    torch.save(model.tensors, "truncated.pt", **LEGACY_FORMAT)
    os.truncate("truncated.pt", Path("truncated.pt").stat().st_size - 1)
    write_class_directories(Path("two"), model.pixels[:2], [0, 1], ["ant", "cat"])
    status, result, output = run_audit(f"{BASE_OPTIONS} {options}")
    assert (status, result, output.count("\n")) == (2, None, 1)
    assert message in output
    assert not Path("ran").exists()


def test_audit_reads_shape_classes_and_reject_class_from_checkpoint(model, run_audit):
    config = ModelConfig("mlp", (1, 4, 4), ("ant", "bee", "cat"), rejects=True)
    Path("dustbin").mkdir()
    save_checkpoint(Path("dustbin/model.safetensors"), config.build_network(), config)
    write_class_directories(Path("pets"), model.pixels[:2], [0, 2], config.classes)
    status, result, _ = run_audit(
        "--model dustbin --data pets --eps 0.1 --adversarial adversarial.npz"
    )
    assert (status, result["reject_class"]) == (0, 3)
    assert np.load("adversarial.npz")["labels"].tolist() == [0, 2]
    assert np.load("adversarial.npz")["images"].shape == (2, 4, 4, 1)


def test_audit_does_not_import_code_named_by_checkpoint(model, run_audit):
    Path("payload.py").write_text("open('ran', 'w')")
    save_checkpoint(
        Path("payload.safetensors"), model, ModelConfig("payload.py:build", (3, 6, 6), ("a", "b"))
    )
    status, _, output = run_audit("--model payload.safetensors --data test.npz --eps 0.1")
    assert (status, Path("ran").exists()) == (2, False)
    assert "if you trust it" in output


@pytest.mark.parametrize("name", ["resnet18", "torchvision/resnet18", "timm/resnet18.a1_in1k"])
@pytest.mark.parametrize("class_count", [7, 1000])
def test_load_model_loads_local_weights_into_library_network(name, class_count, tmp_path):
    from torchvision.models import resnet18

    reference, images = resnet18(num_classes=class_count).eval(), torch.rand(1, 3, 32, 32)
    torch.save(reference.state_dict(), tmp_path / "net.pt")
    normalization = (
        () if class_count == 1000 else ([0.0], [1.0])
    )  # unknown for a fine-tuned network
    loaded = load_model(name, tmp_path / "net.pt", *normalization)
    if class_count == 1000:
        mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
        assert loaded.preprocessing.size == (224, 224)
    expected = reference((images - mean) / std if class_count == 1000 else images)
    assert torch.allclose(loaded.model.eval()(images), expected, atol=1e-4)


@pytest.mark.parametrize("save_options", [{}, LEGACY_FORMAT])
def test_load_model_reads_local_robustbench_checkpoint(save_options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="Nobody2099"):
        load_model("robustbench/cifar10/Linf/Nobody2099")
    from robustbench.model_zoo.cifar10 import linf

    reference, images = linf["Wong2020Fast"]["model"]().eval(), torch.rand(2, 3, 32, 32)
    Path("models/cifar10/Linf").mkdir(parents=True)
    torch.save(reference.state_dict(), "models/cifar10/Linf/Wong2020Fast.pt", **save_options)
    loaded = load_model("robustbench/cifar10/Linf/Wong2020Fast")
    assert torch.equal(loaded.model(images), reference(images))
    torch.save(Payload(), "models/cifar10/Linf/Wong2020Fast.pt", **save_options)
    with pytest.raises(InputError, match="pickled objects"):
        load_model("robustbench/cifar10/Linf/Wong2020Fast")


@pytest.mark.parametrize("entry", ["state_dict_ema", "ema.module"])
def test_checkpoint_with_two_state_dicts_needs_entry(entry, model, run_audit):
    other = {name: -tensor for name, tensor in model.tensors.items()}
    average = {"module": model.tensors, "decay": 0.99} if "." in entry else model.tensors
    torch.save({"state_dict": other, entry.partition(".")[0]: average}, "net.pt")
    status, _, output = run_audit(BASE_OPTIONS)
    assert status == 2 and f"(state_dict, {entry}); choose one with --weights-entry" in output
    status, _, output = run_audit(f"{BASE_OPTIONS} --weights-entry state_dic")
    assert status == 2 and "did you mean 'state_dict'" in output
    status, result, _ = run_audit(f"{BASE_OPTIONS} --weights-entry {entry}")
    assert (status, result["robust"]) == (0, model.compute_robust_mask(4 / 255).tolist())


def test_checkpoint_with_copy_and_unrelated_tensors_needs_no_entry(model):
    extras = {"best": model.tensors, "loss": {"class_weights": torch.ones(3)}}
    torch.save({"state_dict": model.tensors, **extras}, "net.pt")
    assert read_weights(Path("net.pt")).keys() == model.tensors.keys()


@pytest.mark.parametrize(
    "option", ["--weights bad.pt", "--weights bad.safetensors", "--model bad.safetensors"]
)
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n\n<!DOCTYPE html>\n<html><title>Sign in</title>", "is a web page"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        ("Entry not found", "is text"),
    ],
)
def test_audit_identifies_failed_download(option, content, message, model, run_audit):
    Path(option.split()[1]).write_text(content)
    status, _, output = run_audit(f"--model net.py:build --data test.npz --eps 0.1 {option}")
    assert status == 2 and message in output
