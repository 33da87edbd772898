"""Break the pipeline in every way, and then at random; it must end as if nothing had happened.

python -m benchmarks.kills [--each] [--random 100]
"""

import argparse
import random
import signal
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import torch

from benchmarks.commands import set_params
from benchmarks.fault_injection import STEPS_PER_EPOCH, FaultInjector
from benchmarks.servers import (
    find_free_port,
    kill_processes,
    run_mlflow_server,
    run_ray_cluster,
    wait_until,
)
from unmask.jobs.privacy import disable_telemetry

KILL_ACTIONS = {
    "a worker": lambda ordeal, _: kill_processes(ordeal.own("ray::Impl")[:1]),
    "the stage": lambda ordeal, _: ordeal.kill_stage(),
    "the command": lambda _, process: process.kill(),
    "SIGKILL to all": lambda ordeal, process: ordeal.signal_all(process),
    "Ctrl-C": lambda ordeal, process: ordeal.signal_all(process, signal.SIGINT),
}
MAX_CONSECUTIVE_KILLS = 10


def inject_fault(name, ordeal, stack):
    """Gives MLflow's address, if it is a server."""
    uri = None
    if name == "a node":
        cluster = stack.enter_context(run_ray_cluster(ordeal.workspace))
        stop, ordeal.environment = cluster.add_node(), cluster.access
        set_params(ordeal.workspace, run__ray_address=cluster.address, run__store="../store")
    elif name == "MLflow away":
        folder, uri = ordeal.workspace.parent, f"http://127.0.0.1:{(port := find_free_port())}"
        stop = stack.enter_context(run_mlflow_server(folder, port))
        set_params(ordeal.workspace, run__tracking_uri=uri)
    process = ordeal.start_on_small_disk() if name == "a full disk" else ordeal.start()
    ordeal.wait_for_steps(process, 5 * STEPS_PER_EPOCH)
    if name in ("a node", "MLflow away"):
        stop()
    if name == "a node":
        cluster.add_node()
    elif name == "a full disk":
        ordeal.fill_disk()
    elif name == "two runs":
        ordeal.start().communicate()
    elif name in KILL_ACTIONS:
        KILL_ACTIONS[name](ordeal, process)
    ordeal.settle(process)
    if name == "MLflow away":
        stack.enter_context(run_mlflow_server(folder, port))
    elif name == "a truncated result":
        ordeal.truncate("model.safetensors")
    return uri


def wait_for_random_progress(ordeal, process, chance):
    """By the clock alone, nearly every kill would hit a start-up."""

    def progress():
        return len(ordeal.steps()), len(list(ordeal.workspace.glob(".unmask/store/*")))

    if chance.random() < 0.3:
        time.sleep(chance.uniform(0, 8))
        return
    (steps, results), more = progress(), chance.randint(1, 4 * STEPS_PER_EPOCH)
    wait_until(
        lambda: (
            process.poll() is not None or progress()[0] >= steps + more or progress()[1] > results
        )
    )
    time.sleep(chance.choice([0.1, 0.1, 2]) * chance.random())


def inject_random_kills(ordeal, chance, most):
    """Kill at any moment, start again, and go on until a run comes through."""
    done = Counter()
    while done.total() < most:
        process = ordeal.start(*chance.choice([["dvc", "repro"], ["unmask", "run"]]))
        while done.total() < most:
            wait_for_random_progress(ordeal, process, chance)
            if process.poll() is not None:
                break
            present = {
                "a worker": ordeal.own("ray::Impl"),
                "the stage": ordeal.own("pipeline/"),
            }
            names = [each for each in KILL_ACTIONS if present.get(each, True)]
            name = chance.choices(names, [1 + 2 * (each == "a worker") for each in names])[0]
            with suppress(ProcessLookupError, psutil.Error):
                KILL_ACTIONS[name](ordeal, process)
                done[name] += 1
            if name != "a worker":
                break
        ordeal.settle(process)
        if process.returncode == 0:
            break
    return done


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--each", nargs="*", help="faults to try one by one; by default all")
    parser.add_argument("--random", type=int, default=0, help="how many kills")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    disable_telemetry()
    torch.set_num_threads(1)
    others = ["a node", "a full disk", "a truncated result", "MLflow away", "two runs"]
    names = [] if given.each is None else given.each or [*KILL_ACTIONS, *others]
    folder, chance, done = Path(tempfile.mkdtemp()), random.Random(given.seed), Counter()
    print(f"Working in {folder}")
    unbroken = FaultInjector(folder / "unbroken").unbroken()
    for number, name in enumerate(names):
        with ExitStack() as stack:
            ordeal = FaultInjector(folder / f"fault-{number}")
            ordeal.check_recovery(unbroken, inject_fault(name, ordeal, stack))
        print(
            f"{name}: recovered; {ordeal.most_redone()} of an epoch's {STEPS_PER_EPOCH} steps redone",
            flush=True,
        )
    while done.total() < given.random:
        ordeal = FaultInjector(folder / f"random-{done.total()}-{chance.getrandbits(16)}")
        done += inject_random_kills(
            ordeal, chance, min(MAX_CONSECUTIVE_KILLS, given.random - done.total())
        )
        ordeal.check_recovery(unbroken)
        print(f"recovered after {done.total()} kills in all: {dict(done)}", flush=True)


if __name__ == "__main__":
    main()
