import importlib
import os
import shutil
import subprocess
import sys
import warnings
from contextlib import chdir
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import settings

from benchmarks import zoo
from benchmarks.commands import start_command, wait_for_output
from benchmarks.in_process import compute_stages
from benchmarks.tiny_project import TinyProject
from unmask.attacks.threat_model import ThreatModel
from unmask.data.splits import load_splits
from unmask.data.tensors import to_tensors
from unmask.defenses.recipes.madry import madry
from unmask.jobs.execution.cluster import SHARED_RAY_ADDRESS_VARIABLE, connect_to_ray
from unmask.jobs.graph.experiment import Experiment
from unmask.jobs.privacy import RAY_CLUSTER_MODE_VARIABLE, disable_telemetry
from unmask.jobs.workspace import Workspace
from unmask.models.checkpoint import ModelConfig
from unmask.runtime import reduce_gc_frequency
from unmask.training.trainer import Training, train_classifier

ROOT = Path(__file__).resolve().parents[1]
SHARED_DIRECTORY = ROOT.parent / "shared"
# `make test-quick` leaves these files out.
LONGEST_FILES = (
    "test_audit_internals",
    "test_cluster",
    "test_executor",
    "test_experiments",
    "test_faults",
    "test_pipeline",
    "test_staleness",
)
OTHER_LONG_FILES = (
    "test_audit_consistency",
    "test_audit_masking",
    "test_audit_strength",
    "test_audit_thorough",
    "test_docs",
    "test_dustbin_presets",
    "test_gpu_commands",
    "test_gpu_sharing",
    "test_imported_models",
    "test_ownership",
    "test_package",
    "test_platforms",
    "test_presets",
    "test_storage_backend",
    "test_sweep",
    "test_training_inputs_pipeline",
    "test_upgrade",
    "test_zoo_preprocessing",
)

disable_telemetry()
# Ray reads this on import, and a test module may import it before `connect_to_ray` has set it.
with mock.patch.dict(os.environ, {RAY_CLUSTER_MODE_VARIABLE: "0"}):
    importlib.import_module("ray")
reduce_gc_frequency()
torch.set_num_threads(1)  # the tensors are tiny, and the other core runs other tests
os.environ["HF_HUB_OFFLINE"] = "1"
settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    """Start the longest files first, so that both cores finish together."""
    items.sort(key=lambda item: item.path.stem not in LONGEST_FILES)
    for item in items:
        is_long = item.path.stem in (*LONGEST_FILES, *OTHER_LONG_FILES)
        if not (is_long or item.get_closest_marker("slow")):
            item.add_marker("quick")


def mark_slow_except(fast_names, names):
    """Return `names` as test parameters, with those outside `fast_names` marked as slow."""
    return [
        name if name in fast_names else pytest.param(name, marks=pytest.mark.slow) for name in names
    ]


@pytest.fixture(scope="session")
def digits():
    return load_splits("mnist-5k", test=200)


@pytest.fixture(scope="session")
def digit_tensors(digits):
    images, labels = to_tensors(digits["test"])
    return images.contiguous(), labels


@pytest.fixture(scope="session")
def blueprint(digits):
    return ModelConfig("mlp", (1, 28, 28), digits["train"].classes, options={"width": 64})


@pytest.fixture(scope="session")
def defended(digits, blueprint):
    """A small network that is adversarially trained at ε = 0.1 and does not mask gradients."""
    config = Training(epochs=6, precision="float32")
    return train_classifier(blueprint, madry(ThreatModel(0.1), steps=3), digits["train"], config)[0]


@pytest.fixture(scope="session")
def real_images(tmp_path_factory):
    """A function that unpacks a public dataset from the shared directory and returns its path."""
    if not (SHARED_DIRECTORY / "data/unpack.py").exists():
        pytest.skip("needs the datasets in ../shared/data")
    directory = tmp_path_factory.mktemp("images")

    def unpack_dataset(name):
        command = [sys.executable, SHARED_DIRECTORY / "data/unpack.py", directory, name]
        subprocess.run(command, check=True, capture_output=True)
        return directory / name

    return unpack_dataset


@pytest.fixture
def shared_mnist(real_images, monkeypatch):
    """Configure the benchmark zoo to use the shared MNIST images and published checkpoints."""
    if not (SHARED_DIRECTORY / "models").exists():
        pytest.skip("needs the checkpoints in ../shared/models")
    monkeypatch.setattr(zoo, "DATA_DIRECTORY", real_images("mnist").parent)


@pytest.fixture(scope="module")
def one_ray():
    """The environment variables that make a test module's commands share one Ray cluster."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        with connect_to_ray() as connection:
            yield {SHARED_RAY_ADDRESS_VARIABLE: connection.address}


@pytest.fixture(scope="module")
def run_preset(tmp_path_factory):
    """A function that runs a preset's workspace and returns the output of `dvc repro`.

    A test module's presets share one job store, since they have many jobs in common. The jobs run
    in this process first, since starting workers would take longer than they do.
    """
    store_directory = tmp_path_factory.mktemp("store")

    def run_workspace(directory):
        (directory / ".unmask").mkdir(exist_ok=True)
        (directory / ".unmask/store").symlink_to(store_directory)
        with chdir(directory), warnings.catch_warnings():
            compute_stages(Experiment(Workspace.from_cwd()))
        return wait_for_output(start_command(directory, "dvc", "repro"))

    return run_workspace


@pytest.fixture(scope="session")
def project_snapshot(tmp_path_factory):
    project = TinyProject(tmp_path_factory.mktemp("snapshot") / "project").create()
    project.run("dvc", "repro")
    return project.root


@pytest.fixture
def finished_project(project_snapshot, tmp_path):
    """A tiny project after its first run."""
    root = shutil.copytree(project_snapshot, tmp_path / "project")
    # Jobs also record the absolute path of the snapshot's library, which must not resolve.
    hidden_path = project_snapshot.with_name("hidden")
    project_snapshot.rename(hidden_path)
    yield TinyProject(root)
    hidden_path.rename(project_snapshot)


class Linear(torch.nn.Module):
    """A linear classifier with images near its boundaries, and closed-form worst-case margins."""

    def __init__(self, classes=10, shape=(3, 6, 6), count=200, seed=0, spread=1.0):
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        weight = torch.randn(classes, torch.Size(shape).numel(), generator=generator)
        self.weight = torch.nn.Parameter(weight)
        self.images = 0.5 + spread * (torch.rand(count, *shape, generator=generator) - 0.5)
        self.labels = self(self.images).argmax(1)

    def forward(self, images):
        return torch.nn.functional.linear(images.flatten(1) - 0.5, self.weight)

    @torch.no_grad()
    def compute_worst_margins(self, eps, norm="linf"):
        """Exact in ℓ∞, and in ℓ2 if the ε-ball lies inside [0, 1]."""
        worst_margins = []
        for image, label in zip(self.images.flatten(1), self.labels, strict=True):
            normals = self.weight[label] - self.weight
            if norm == "linf":
                margins = (((image - eps * normals.sign()).clamp(0, 1) - 0.5) * normals).sum(1)
            else:
                margins = normals @ (image - 0.5) - eps * normals.norm(dim=1)
            margins[label] = torch.inf
            worst_margins.append(margins.min())
        return torch.stack(worst_margins)

    def compute_robust_mask(self, eps, norm="linf"):
        return self.compute_worst_margins(eps, norm) > 0
