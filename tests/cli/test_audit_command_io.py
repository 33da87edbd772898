"""What `unmask audit` reads and prints, which files it may overwrite, and its exit status."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers.image_files import write_tree
from PIL import Image

from unmask.cli import main
from unmask.data.splits import load_test_split
from unmask.evaluation.evaluator import Evaluator
from unmask.evaluation.streaming import open_test_stream
from unmask.models.checkpoint import ModelConfig, save_checkpoint
from unmask.models.loading import LoadedModel
from unmask.models.preprocessing import Preprocessing

MODEL_SOURCE = """
import sys
import torch

def pair(images):
    return images.flatten(1)[:, :2] + torch.tensor([1.0, 0.0])

def imagenet(images):
    means = torch.zeros(1000).index_put([torch.tensor([1, 281, 999])], torch.tensor([10., 11, 12]))
    return -(255 * images.mean((1, 2, 3))[:, None] - means).abs()

def fail():
    raise KeyError("unexpected")

def stop():
    sys.exit(1)
"""


@pytest.fixture
def run_audit(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("net.py").write_text(MODEL_SOURCE)
    write_tree(tmp_path, "t.npz pets/cat/x.png pets/dog/x.png")

    def run(options):
        command = f"unmask audit --model net.py:pair --data t.npz --eps 0 {options}"
        monkeypatch.setattr(sys, "argv", command.split())
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, capsys.readouterr().err

    return run


def read_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--model m --json m/record.json", "the input m"),
        ("--surrogate m --json m/new.json", "the input m"),
        ("--model m --json link-to-m/new.json", "the input m"),
        ("--data=~/t.npz --adversarial t.npz", "the input"),
        ("--adversarial=~/t.npz", "the input t.npz"),
        ("--data adv.npz --adversarial symbolic.npz", "the input adv.npz"),
        ("--data adv.npz --adversarial hard.npz", "the input adv.npz"),
        ("--data linked --adversarial adv.npz", "the input linked"),
        ("--data pets --report pets/cat/new.html", "the input pets"),
        ("--json net.py", "the input net.py"),
        ("--model net:pair --json net.py", "not an earlier output"),
        ("--weights m/model.safetensors --json m/model.safetensors", "the input"),
        ("--json m/record.json", "not an earlier output"),
        ("--report notes.html", "not an earlier output"),
        ("--json adv.npz", "not an earlier output"),
        ("--data pets --adversarial t.npz", "not an earlier output"),
        ("--json new --report ./new", "the output of --json"),
    ],
)
def test_audit_refuses_to_overwrite_other_files(options, message, run_audit):
    config = ModelConfig("mlp", (1, 4, 4), ("0", "1"))
    write_tree(Path(), "m/ linked/")
    save_checkpoint(Path("m/model.safetensors"), config.build_network(), config)
    Path("m/record.json").write_text('{"format": 1, "result": {}}')
    Path("notes.html").write_text("<!doctype html><title>Audit of my notes</title>")
    assert run_audit("--adversarial adv.npz")[0] == 0
    os.link("adv.npz", "hard.npz")
    Path("symbolic.npz").symlink_to("adv.npz")
    Path("linked/test.npz").symlink_to("../adv.npz")
    Path("link-to-m").symlink_to("m")
    files = read_files()
    status, errors = run_audit(options)
    assert (status, read_files()) == (2, files)
    assert message in errors


def test_audit_replaces_its_earlier_outputs(run_audit):
    options = "--json=~/out.json --report out.html --adversarial out.npz"
    assert run_audit(options)[0] == 0
    assert run_audit(f"{options} --count 1")[0] == 0
    assert json.loads(Path("out.json").read_text())["images"] == 1
    assert np.load("out.npz")["labels"].tolist() == [0]
    assert run_audit(f"--json {os.devnull}")[0] == 0


@pytest.mark.parametrize(("name", "error"), [("fail", "KeyError"), ("stop", "SystemExit")])
def test_audit_exits_with_3_on_unexpected_error(name, error, run_audit):
    status, errors = run_audit(f"--model net.py:{name} --fail-under 0.5")
    assert status == 3 and "Traceback" in errors and error in errors


def test_audit_prints_classes_and_splits(run_audit):
    write_tree(Path("data"), "training/a/x.png training/b/x.png testing/b/x.png notes/x.txt")
    assert run_audit("--data data --adversarial out.npz")[1].splitlines() == [
        "Classes (2): a, b",
        "Found: 2 train images in training/; 1 test images in testing/",
        "Used: 1 test",
        "Ignored (no images): notes/",
    ]
    assert np.load("out.npz")["labels"].tolist() == [1]


def test_audit_maps_wordnet_ids_for_any_model_with_1000_outputs(run_audit):
    write_tree(Path("val"), "n01443537/x.png n02123045/x.png n15075141/x.png")
    for options in ("--data val --adversarial out.npz", "--data out.npz"):
        assert run_audit(f"--model net.py:imagenet --fail-under 100% {options}")[0] == 0
    assert np.load("out.npz")["labels"].tolist() == [1, 281, 999]


def test_audit_keeps_labels_of_adversarial_file_for_model_with_classes_from_1(run_audit):
    config = ModelConfig("mlp", (1, 4, 4), ("1", "2", "3"))
    save_checkpoint(Path("m.safetensors"), config.build_network(), config)
    write_tree(Path("data"), "2/x.png 3/x.png")
    for source, output in (("data", "first.npz"), ("first.npz", "second.npz")):
        run_audit(f"--model m.safetensors --data {source} --adversarial {output}")
        assert np.load(output)["labels"].tolist() == [1, 2]


@pytest.mark.parametrize("applies_exif_orientation", [False, True])
def test_open_test_stream_preprocesses_like_pipeline(applies_exif_orientation, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 3
    for name in ("train/0", "train/1", "test/1"):
        (tmp_path / name).mkdir(parents=True)
        Image.fromarray(pixels).save(tmp_path / name / "x.png", exif=exif)
    np.savez(tmp_path / "arrays.npz", images=pixels[None], labels=[0])
    expected = pixels[::-1, ::-1] if applies_exif_orientation else pixels

    def transform(image):
        return image.crop((0, 0, 5, 4))

    preprocessing = Preprocessing(
        transform, (4, 5), applies_exif_orientation=applies_exif_orientation
    )
    loaded = LoadedModel(torch.nn.Flatten(), preprocessing=preprocessing)

    def read_image(source, **options):
        stream, _, _ = open_test_stream(
            str(source), loaded, Evaluator(model=loaded.model, eps=0), **options
        )
        return stream.load().images[0]

    assert np.array_equal(read_image(tmp_path), expected[:4, :5])
    test = load_test_split(transform, applies_exif_orientation, str(tmp_path))
    assert np.array_equal(test.images[0], expected[:4, :5])
    assert np.array_equal(read_image(tmp_path, size=(6, 6)), expected[:, 1:7])
    assert np.array_equal(read_image(tmp_path / "arrays.npz"), pixels)
