"""What recording a job's dependencies adds to it, in processor time on one core.

python -m benchmarks.recording [--repeats 9]
"""

import argparse
import statistics
import tempfile
import time
from contextlib import chdir, nullcontext
from pathlib import Path
from unittest.mock import patch

import torch

from benchmarks.commands import create_workspace
from benchmarks.in_process import compute_missing_jobs
from unmask.jobs.execution import compute
from unmask.jobs.graph.experiment import Experiment
from unmask.jobs.hashing.dependency_recorder import DependencyRecorder
from unmask.jobs.workspace import Workspace

USER_CODE = """
import importlib

from torch import nn
from torch.nn import functional as F

from unmask.defenses.recipe import Recipe


class Network(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.hidden, self.head = nn.Linear(784, 64), nn.Linear(64, outputs)

    def forward(self, images):
        return self.head(F.relu(self.hidden(images.flatten(1))))


def network(shape, outputs):
    return Network(outputs)


def noisy(threat):
    scale = float(open("scale.txt").read()) * importlib.import_module("helper").SCALE

    def loss(model, batch):
        noise = scale * threat.noise(batch.images, batch.generator)
        return F.cross_entropy(model(batch.images + noise), batch.labels)

    return Recipe(loss)
"""


class NoRecorder(DependencyRecorder):
    def record(self):
        return nullcontext()


def time_job(job, store, is_recorded):
    replaced = {"DependencyRecorder": NoRecorder, "check_unmask_code": lambda _: None}
    with nullcontext() if is_recorded else patch.multiple(compute, **replaced):
        start = time.process_time()
        compute.compute_job(job, store, "cpu", lambda _: None)
        return time.process_time() - start


def report_overhead(label, job, store, repeats):
    """Alternate which goes first, since the machine's speed drifts."""
    time_job(job, store, True)
    orders = [(False, True) if index % 2 else (True, False) for index in range(repeats)]
    pairs = [{mode: time_job(job, store, mode) for mode in order} for order in orders]
    seconds = statistics.median(pair[False] for pair in pairs)
    low, median, high = statistics.quantiles(pair[True] / pair[False] - 1 for pair in pairs)
    print(f"{label}: {seconds:.2f} s, {median:+.1%} (quartiles {low:+.1%} to {high:+.1%})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=9)
    repeats = parser.parse_args().repeats
    torch.set_num_threads(1)
    defend = {
        "mlp": {"recipe": "mine.py:noisy", "model": {"architecture": "mine.py:network"}},
        "cnn": {"recipe": "mine.py:noisy", "train": {"epochs": 4}},
    }
    changes = {"defend": defend, "surrogate__beta": [], "evaluate": {}, "threat__eps": 0.05}
    with (
        tempfile.TemporaryDirectory() as directory,
        chdir(create_workspace(Path(directory), **changes)),
    ):
        for name, text in {
            "mine.py": USER_CODE,
            "helper.py": "SCALE = 1",
            "scale.txt": "1",
        }.items():
            Path(name).write_text(text)
        experiment = Experiment(Workspace.from_cwd())
        for jobs in experiment.iter_data_job_batches():
            compute_missing_jobs(jobs, experiment.store)
        for job in next(experiment.iter_job_batches("defend")):
            report_overhead(f"training {job.name}", job, experiment.store, repeats)
        (audit,) = experiment.evaluation_jobs.list_model_evaluations()[0].audit_jobs
        report_overhead(audit.name, audit, experiment.store, repeats)


if __name__ == "__main__":
    main()
