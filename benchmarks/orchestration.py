"""What running jobs through Ray, DVC and MLflow costs and gains. Run it on an idle machine.

python -m benchmarks.orchestration speed-up | overhead [TRIALS ...] | default | startup
"""

import asyncio
import importlib
import multiprocessing
import os
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import torch

from benchmarks.commands import (
    create_workspace,
    load_mlflow_runs,
    parse_finished_jobs,
    set_params,
    start_command,
    wait_for_output,
)
from benchmarks.in_process import create_inline_job_runner
from benchmarks.speed import create_command_workspace, measure_command
from unmask.jobs.execution.cluster import MALLOC_ENVIRONMENT
from unmask.jobs.graph.experiment import Experiment
from unmask.jobs.privacy import disable_telemetry
from unmask.jobs.sweep.controller import SweepController
from unmask.jobs.sweep.replay import replay_search
from unmask.jobs.sweep.search_space import SearchSpace
from unmask.jobs.workspace import Workspace

TRIAL_COUNT, SERIAL_TRIAL_COUNT, TRIAL_SECONDS = 16, 4, 20


def create_sweep_workspace(trial_count, **changes):
    """Undefended models, so that the thorough audit of the finalist is over at once."""
    params = {
        "outliers": {},
        "surrogate__beta": [],
        "defend": {"natural": {}},
        "evaluate": {"images": 20},
        "sweep": {"space": {"delta": [n / 2000 for n in range(trial_count)]}, "finalists": 1},
        "data__validation": 20,
    }
    return create_workspace(Path(tempfile.mkdtemp()) / "work", **params | changes)


def time_serial_sweep(workspace, state_name):
    """Return the seconds of the sweep's jobs, one after another on one core, after all imports."""
    torch.set_num_threads(1)
    with chdir(workspace):
        experiment = Experiment(Workspace(workspace, workspace.parent / state_name))
        run_jobs, seconds = create_inline_job_runner(experiment.store), []

        async def run_timed_jobs(jobs):
            started = time.perf_counter()
            await run_jobs(jobs)
            if jobs and jobs[0].kind in ("train", "audit", "attack"):
                seconds.append(time.perf_counter() - started)

        importlib.import_module("torch._dynamo")  # an optimizer would import it in the first job

        asyncio.run(
            SweepController(experiment, SearchSpace(experiment), run_timed_jobs).run(replay_search)
        )
    return sum(seconds)


def time_in_subprocesses(*calls):
    """Run each `time_serial_sweep` in a new process with a worker's settings, concurrently."""
    os.environ.update(MALLOC_ENVIRONMENT, OMP_NUM_THREADS="1")
    with multiprocessing.get_context("spawn").Pool(len(calls)) as pool:
        return pool.starmap(time_serial_sweep, calls)


def time_sweep_command(workspace):
    """Return the command's duration, its output, and each job's duration."""
    started = time.perf_counter()
    output = start_command(workspace, "unmask", "sweep").communicate()[0]
    seconds = time.perf_counter() - started
    assert "The report is" in output, output
    return (
        seconds,
        output,
        [run.data.metrics.get("seconds", 0) for run in load_mlflow_runs(workspace)[1]],
    )


def measure_speedup():
    (probe,) = time_in_subprocesses((create_sweep_workspace(1, train__epochs=10), "probe"))
    epochs = round(10 * TRIAL_SECONDS / probe)
    startup_seconds, _, _ = time_sweep_command(
        create_sweep_workspace(2, train__epochs=1, data__train=64, sweep__finalists=0)
    )
    workspace = create_sweep_workspace(TRIAL_COUNT, train__epochs=epochs)
    # All trials do the same work, so a part of them gives the time of all.
    (partial_seconds,) = time_in_subprocesses(
        (create_sweep_workspace(SERIAL_TRIAL_COUNT, train__epochs=epochs), "serial")
    )
    serial = partial_seconds * TRIAL_COUNT / SERIAL_TRIAL_COUNT
    seconds, _, _ = time_sweep_command(workspace)
    print(f"{TRIAL_COUNT} trials one after another: {serial:.1f} s; as a sweep: {seconds:.1f} s")
    print(f"start-up, as a sweep of two empty trials: {startup_seconds:.1f} s")
    print(
        f"speedup: {serial / (seconds - startup_seconds):.2f}; with startup {serial / seconds:.2f}"
    )
    pair = create_sweep_workspace(2, train__epochs=epochs)
    pair_seconds = max(time_in_subprocesses((pair, "first"), (pair, "second")))
    print(f"two plain processes at once: {2 * (2 * serial / TRIAL_COUNT) / pair_seconds:.2f}")
    set_params(workspace, sweep__space__delta=[n / 2000 for n in range(TRIAL_COUNT + 1)])
    print(
        "one more value runs:",
        parse_finished_jobs(wait_for_output(start_command(workspace, "unmask", "sweep"))),
    )


def measure_overhead(*trial_counts):
    """A trial is three jobs. What is not spent inside jobs, on either core, is orchestration."""
    tiny = {"model": {"architecture": "mlp", "options": {"width": 4}}, "threat__eps": 1}
    tiny |= {"train__epochs": 1, "data__train": 16, "data__validation": 2}
    for trial_count in map(int, trial_counts or (50, 500)):
        seconds, output, job_seconds = time_sweep_command(
            create_sweep_workspace(trial_count, **tiny)
        )
        jobs, workers = len(parse_finished_jobs(output)), os.cpu_count()
        added = (seconds - sum(job_seconds) / workers) / jobs
        print(
            f"{jobs} jobs: {seconds:.1f} s, of which {sum(job_seconds) / workers:.1f} s in jobs; "
            f"{added:.3f} s added per job, start-up included",
            flush=True,
        )


def measure_default_experiment():
    """A job lasts from its start on a worker, imports included, until its result is stored."""
    workspace, started = create_workspace(Path(tempfile.mkdtemp()) / "work"), time.time()
    print(wait_for_output(start_command(workspace, "unmask", "run")), workspace)
    seconds, spans, job_seconds, covered_until = time.time() - started, [], 0, 0
    for run in load_mlflow_runs(workspace)[1]:
        for record in workspace.glob(f".unmask/store/{run.data.tags['unmask.job']}/record.json"):
            spans.append(((end := record.stat().st_mtime) - run.data.metrics["seconds"], end))
    for begin, end in sorted(spans):
        job_seconds, covered_until = (
            job_seconds + max(0, end - max(begin, covered_until)),
            max(covered_until, end),
        )
    print(f"{seconds:.0f} s; for {1 - job_seconds / seconds:.0%} of them no job was running")


def measure_startup():
    """A `dvc repro` in which every stage has jobs, and the jobs take a few seconds in total."""
    workspace = create_command_workspace(scale=1)
    for label, cell in measure_command(workspace, "dvc", "repro").items():
        print(f"dvc repro{label}: {cell.split()[0]} s")


if __name__ == "__main__":
    disable_telemetry()
    {
        "speed-up": measure_speedup,
        "overhead": measure_overhead,
        "default": measure_default_experiment,
        "startup": measure_startup,
    }[sys.argv[1]](*sys.argv[2:])
