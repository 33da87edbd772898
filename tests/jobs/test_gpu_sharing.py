"""Training jobs on one logical GPU of a real Ray instance, and the choice of their share."""

import json
import sys

import pytest

from benchmarks.commands import parse_finished_jobs, set_params, start_command, wait_for_output
from benchmarks.fault_injection import FaultInjector
from benchmarks.servers import can_mount, run_ray_cluster
from unmask.jobs.execution import gpu_sharing, resources

RECIPE = """
import time
from dataclasses import replace

import ray
import torch

from unmask.defenses.recipes.madry import madry

def logged(threat, *, delta: float = 0.0, step_log: str = "", delay: float = 0.0):
    recipe = madry(threat, steps=1, delta=delta)

    def loss(model, batch):
        if ray.is_initialized():
            share = ray.tune.get_context().get_trial_resources().required_resources["GPU"]
            with open(step_log, "a") as file:
                print(delta, share, file=file)
            if delta == 0.1 and share < 1 and batch.done > 0.5:
                raise torch.OutOfMemoryError("Tried to allocate 2.00 GiB")
            time.sleep(delay)  # a latency, which does not depend on the batch size
        return recipe.loss(model, batch)

    return replace(recipe, loss=loss)
"""


@pytest.mark.parametrize(
    ("memory_fraction", "busy_fraction", "expected"),
    [(0.01, 0.0, 8), (0.19, 0.0, 4), (0.21, 0.0, 2), (0.5, 0.1, 1), (0.01, 0.3, 2), (0.01, 0.9, 1)],
)
def test_compute_sharing_limit_respects_memory_and_time(memory_fraction, busy_fraction, expected):
    timing = {"memory_fraction": memory_fraction, "busy_fraction": busy_fraction}
    assert gpu_sharing.compute_sharing_limit(timing) == expected


@pytest.mark.parametrize(
    ("cpus", "gpus", "training_count", "expected"),
    [(64, 4, 4, 1), (64, 4, 5, 2), (64, 1, 3, 4), (64, 1, 100, 8), (2, 1, 100, 2), (4, 4, 100, 1)],
)
def test_count_useful_jobs_per_gpu_leaves_no_gpu_idle(
    cpus, gpus, training_count, expected, monkeypatch
):
    node = {"Resources": {"CPU": cpus, "GPU": gpus}}
    monkeypatch.setattr(resources, "list_live_nodes", lambda: [node])
    request = resources.Resources(cpus=1, gpus=1)
    assert gpu_sharing.count_useful_jobs_per_gpu(request, training_count) == expected


@pytest.mark.skipif(not can_mount(), reason="needs user namespaces")
def test_trainings_share_a_gpu_and_retry_after_out_of_memory(tmp_path):
    injector = FaultInjector(tmp_path, epochs=4, delay=0.1, models=2)
    workspace, step_log = injector.workspace, tmp_path / "step_log"
    (workspace / "recipe.py").write_text(RECIPE)
    _, expected_weights = injector.compute_reference()

    def run_stage(name):
        command = sys.executable, f"pipeline/{name}.py"
        environment = cluster.credentials | {"OMP_NUM_THREADS": "1"}
        return wait_for_output(start_command(workspace, *command, **environment))

    with run_ray_cluster(workspace) as cluster:
        cluster.add_node(cpus=2, gpus=1)
        set_params(workspace, run__ray_address=cluster.address, run__store=str(tmp_path / "store"))
        run_stage("prepare")
        output = run_stage("defend")
        steps = step_log.read_text().splitlines()
        assert len(parse_finished_jobs(output)) == 2 and "at most 1 job(s) per GPU" in output
        # The first job's setup is measured on the whole GPU.
        assert set(steps) == {"0.0 1.0", "0.0 0.5", "0.1 0.5", "0.1 1.0"}
        assert steps.count("0.0 0.5") == 20 and steps.count("0.1 1.0") == 10  # it resumed
        records = [
            json.loads(path.read_text()) for path in tmp_path.glob("store/store/*/record.json")
        ]
        weights = [
            record["files"]["model.safetensors"]
            for record in records
            if "train" in record["inputs"]
        ]
        assert sorted(weights) == expected_weights
