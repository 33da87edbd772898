"""Inject faults into a small experiment, and check the invariants afterwards."""

import itertools
import json
import os
import re
import shutil
import signal
import time
import uuid
from collections import Counter
from contextlib import chdir, contextmanager, suppress

import psutil

from benchmarks.commands import (
    create_workspace,
    load_mlflow_runs,
    read_metrics,
    start_command,
    wait_for_output,
)
from benchmarks.in_process import compute_metrics
from benchmarks.servers import (
    PROCESS_TAG_VARIABLE,
    kill_processes,
    list_tagged_processes,
    wait_until,
)
from unmask.jobs.graph.experiment import Experiment
from unmask.jobs.workspace import Workspace

STEPS_PER_EPOCH = 5
RECIPE = """
import os, time
from dataclasses import replace
from pathlib import Path

import torch

from unmask.defenses.recipes.madry import madry

def logged(threat, *, delta: float = 0.0, step_log: str = "", delay: float = 0.0):
    recipe = madry(threat, steps=1, delta=delta)

    def loss(model, batch):
        is_rank_zero = not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0
        if is_rank_zero and Path(step_log).exists():
            with open(step_log, "a") as file:
                print(delta, batch.done, os.getpid(), file=file)
            time.sleep(1000 if Path(step_log + ".hang").exists() else delay)
        return recipe.loss(model, batch)

    return replace(recipe, loss=loss)
"""
# Starts `dvc repro` on a disk of its own, which fills when the file `fill` appears.
SMALL_DISK_SCRIPT = """
mkdir ../disk && mount -t tmpfs -o size=40m none ../disk && cp -a . ../disk && here=$PWD &&
mount --bind ../disk . && cd "$here" || exit 2
(until [ -e ../fill ]; do sleep 0.05; done; cat /dev/zero > filler) 2> /dev/null &
dvc repro; status=$?
touch ../fill; wait; rm filler ../fill; cd ..; umount -l "$here"
rm -r "$here"; cp -a disk "$here"; umount disk; rmdir disk; exit $status
"""


class FaultInjector:
    def __init__(self, directory, epochs=8, delay=0.05, models=2, **changes):
        self.workspace, self._step_log = directory / "work", directory / "step_log"
        self._epochs, self._process_tag, self.environment = epochs, uuid.uuid4().hex, {}
        defense = {"recipe": "recipe.py:logged", "step_log": str(self._step_log), "delay": delay}
        params = {
            "threat__eps": 0.05,
            "data": {"source": "mnist-5k", "train": 64 * STEPS_PER_EPOCH, "test": 90},
            "outliers": {},
            "model": {"architecture": "mlp", "options": {"width": 32}},
            "train__epochs": epochs,
            "surrogate__beta": [],
            "defend": {"logged": defense | {"delta": [n / 10 for n in range(models)]}},
            "evaluate": {"shard": 30, "curve": 0, "evidence": 0, "attacks": {"pgd": {"steps": 5}}},
        }
        create_workspace(self.workspace, **params | changes)
        (self.workspace / "recipe.py").write_text(RECIPE)
        self._record_times = {}

    def compute_reference(self):
        """Return the metrics and the weights' digests of a serial run without faults."""
        with chdir(self.workspace):
            experiment = Experiment(Workspace(self.workspace, self.workspace.parent / "reference"))
            expected_metrics = compute_metrics(experiment)
            models = [
                experiment.store.require_result(jobs.model_job)
                for jobs in experiment.evaluation_jobs.list_model_evaluations()
            ]
        return expected_metrics, sorted(
            model.get_file("model.safetensors").digest for model in models
        )

    def start(self, *command):
        self._step_log.touch()
        self._seen_step_count = len(self.read_step_log())
        environment = self.environment | {PROCESS_TAG_VARIABLE: self._process_tag, "SPT_NOENV": "1"}
        environment |= {"OMP_NUM_THREADS": "1"}  # the last bits of a sum depend on it
        return start_command(self.workspace, *command or ["dvc", "repro"], **environment)

    def start_on_small_disk(self):
        return self.start("unshare", "-rm", "sh", "-c", SMALL_DISK_SCRIPT)

    def read_step_log(self):
        """Return the model's delta, the step index and the pid for each step that has begun."""
        lines = [line.split() for line in self._step_log.read_text().split("\n")[:-1]]
        return [
            (delta, int(float(progress) * STEPS_PER_EPOCH * self._epochs), int(pid))
            for delta, progress, pid in lines
        ]

    def wait_for_steps(self, process, count):
        """Wait until `count` more steps have begun."""
        wait_until(
            lambda: (
                process.poll() is not None
                or len(self.read_step_log()) >= self._seen_step_count + count
            )
        )
        assert process.poll() is None, process.stdout.read()
        self._seen_step_count = len(self.read_step_log())

    def find_processes(self, command_part):
        def has_command_part(process):
            with suppress(psutil.Error):
                return command_part in " ".join(process.cmdline())

        return list(filter(has_command_part, list_tagged_processes(self._process_tag)))

    @contextmanager
    def block_training(self):
        (flag_file := self._step_log.with_suffix(".hang")).touch()
        time.sleep(1)  # for a step to begin
        yield
        flag_file.unlink()

    def fill_disk(self):
        (self.workspace.parent / "fill").touch()

    def kill_worker(self):
        kill_processes([psutil.Process(self.read_step_log()[-1][2])])

    def kill_stage(self):
        kill_processes(self.find_processes("python pipeline/"))

    def signal_process_group(self, process, signal_number=signal.SIGKILL):
        os.killpg(process.pid, signal_number)

    def truncate_stored_file(self, name):
        """Truncate every copy, so that the job must be recomputed."""
        stored_file = next(self.workspace.glob(f".unmask/store/*/{name}"))
        content = stored_file.read_bytes()
        self._record_times.pop(stored_file.parent.name, None)
        for file in self.workspace.rglob(name):
            if "mlartifacts" not in file.parts and file.read_bytes() == content:
                file.write_bytes(content[: len(content) // 2])
        shutil.rmtree(self.workspace / ".dvc/cache")
        self._step_log.write_text("")

    def wait_for_exit(self, process):
        """Return the output. No process may remain, and no finished job may be recomputed."""
        output = process.communicate(timeout=400)[0]
        wait_until(lambda: not list_tagged_processes(self._process_tag), 30)
        # DVC takes a killed DVC for alive until the system has reaped it.
        for lock in self.workspace.glob(".dvc/tmp/rwlock"):
            holder_pids = set(map(int, re.findall(r'"pid": (\d+)', lock.read_text())))
            wait_until(lambda pids=holder_pids: not any(map(psutil.pid_exists, pids)), 30)
        for record in self.workspace.glob(".unmask/store/*/record.json"):
            mtime = record.stat().st_mtime_ns
            assert self._record_times.setdefault(record.parent.name, mtime) == mtime, record
        return output

    def count_repeated_steps(self):
        """Return the most steps that one fault made a training repeat."""
        by_model = itertools.groupby(
            sorted(self.read_step_log(), key=lambda s: s[0]), lambda s: s[0]
        )
        pairs = (pair for _, steps in by_model for pair in itertools.pairwise(steps))
        return max([0, *(before[1] + 1 - after[1] for before, after in pairs)])

    def check_recovery(self, reference, uri=None):
        output = wait_for_output(self.start())
        self.check_outcome(reference, uri)
        return output

    def check_outcome(self, reference, uri=None):
        wait_until(lambda: not list_tagged_processes(self._process_tag), 30)
        records = self.workspace.glob("artifacts/defend/*/record.json")
        weights = [json.loads(path.read_text())["files"]["model.safetensors"] for path in records]
        assert (read_metrics(self.workspace), sorted(weights)) == reference
        assert self.count_repeated_steps() <= STEPS_PER_EPOCH
        runs = load_mlflow_runs(self.workspace, uri=uri)[1]
        assert {run.info.status for run in runs} == {"FINISHED"}
        stored_keys = [path.name for path in self.workspace.glob(".unmask/store/*")]
        logged_keys = [run.data.tags["unmask.job"] for run in runs if run.info.run_name != "report"]
        assert Counter(logged_keys) == Counter(stored_keys) and len(runs) == len(stored_keys) + 1
        assert not list(self.workspace.glob(".unmask/unfinished/*"))
