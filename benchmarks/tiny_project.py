"""A workspace whose jobs take milliseconds, and whose code reaches files by every usual route."""

import shutil

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file

from benchmarks.commands import create_workspace
from benchmarks.forked_dvc import run_successfully

CLASS_COUNT, SIDE = 3, 4
RECIPE = """\
import importlib
import sys
from pathlib import Path

from torch.nn import functional as F

from neighbor import SHIFT
from unmask.defenses.recipe import Recipe

sys.path.insert(0, str(Path(__file__).parents[1] / "library"))
import inserted
import installed


def scaled(*, gain: float = 1.0):
    offset = float(Path("offset.txt").read_text())
    scale = gain * {value} * inserted.VALUE * installed.VALUE
    scale *= importlib.import_module("plug" + "in").VALUE

    def loss(model, batch):
        return F.cross_entropy(model(scale * batch.images + offset + SHIFT), batch.labels)

    return Recipe(loss)
"""
MODEL = """\
import torch
from safetensors.torch import load_file
from torch import nn

BIAS = torch.load("bias.pt")


def build():
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 3))
    weight = {value} * load_file("weight.safetensors")["w"]
    model.load_state_dict({{"1.weight": weight, "1.bias": BIAS}})
    return model
"""
# Each file's text for a value. `site` stands for PYTHONPATH or an editable installation.
TEXT_FILES = {
    "work/recipe.py": RECIPE,
    "work/model.py": MODEL,
    "work/neighbor.py": "SHIFT = {value} - 1\n",
    "work/plugin.py": "VALUE = {value}\n",
    "library/inserted.py": "VALUE = {value}\n",
    "site/installed.py": "VALUE = {value}\n",
    "work/offset.txt": "{value}e-1\n",
}
WEIGHT_FILES = ("work/bias.pt", "work/weight.safetensors")
PARAMS = {
    "threat__eps": 0.05,
    "data": {"source": "data/images", "test": 30, "validation": 6},
    "outliers": {},
    "model": {"architecture": "mlp", "options": {"width": 8}},
    "train__epochs": 2,
    "train__batch_size": 8,
    "train__lr": 0.05,
    "surrogate": {"beta": []},
    "defend": {"natural": {}, "scaled": {"recipe": "recipe.py:scaled", "gain": 1}},
    "evaluate": {
        "curve": 0,
        "evidence": 0,
        "attacks": {"pgd": {"steps": 2}},
        "imported": {"own": {"model": "model.py:build"}},
    },
}
PROTOTYPES = np.random.default_rng(0).random((CLASS_COUNT, SIDE, SIDE))


class TinyProject:
    def __init__(self, root):
        self.root, self.workspace, self.search_path = root, root / "work", [root / "site"]

    def create(self, **changes):
        create_workspace(self.workspace, **PARAMS | changes)
        for name in (*TEXT_FILES, *WEIGHT_FILES):
            self.write_file(name, 1)
        for index in range(66):
            self.write_image(index % CLASS_COUNT, index, seed=index)
        return self

    def write_file(self, name, value):
        (path := self.root / name).parent.mkdir(exist_ok=True)
        centered = torch.tensor(PROTOTYPES - PROTOTYPES.mean(0), dtype=torch.float32).flatten(1)
        if name in TEXT_FILES:
            path.write_text(TEXT_FILES[name].format(value=value))
        elif path.suffix == ".pt":
            torch.save(torch.tensor([value - 1.0, 0, 0]) - centered.sum(1) / 2, path)
        else:
            save_file({"w": centered.roll(value - 1, 0).contiguous()}, path)

    def write_image(self, label, index, seed):
        pixels = PROTOTYPES[label] + np.random.default_rng(seed).normal(0, 0.25, (SIDE, SIDE))
        (directory := self.workspace / f"data/images/class-{label}").mkdir(
            exist_ok=True, parents=True
        )
        Image.fromarray((255 * pixels.clip(0, 1)).astype(np.uint8)).save(directory / f"{index}.png")

    def run(self, *command):
        return run_successfully(self.workspace, *command, search_path=self.search_path)

    def copy_sources(self, root):
        """Return a copy that has never run."""
        generated = ".unmask", ".git", ".dvc", "artifacts", "results", "prepared", "dvc.lock"
        shutil.copytree(self.root, root, ignore=shutil.ignore_patterns(*generated))
        return TinyProject(root)
