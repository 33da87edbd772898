"""The executor on a growing Ray cluster, with logical GPUs and scripted jobs. Order-dependent."""

import os
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from benchmarks.servers import can_mount, run_ray_cluster, wait_until
from unmask.errors import UnmaskError
from unmask.jobs.config.schema import RunConfig
from unmask.jobs.execution import cluster as cluster_module
from unmask.jobs.execution import worker as worker_module
from unmask.jobs.execution.driver_channel import DriverChannel
from unmask.jobs.execution.executor import JobExecutor
from unmask.jobs.execution.settings import SchedulerSettings
from unmask.jobs.workspace import Workspace

pytestmark = pytest.mark.skipif(not can_mount(), reason="needs user namespaces")
DEVICE_ERROR = "CUDA error: device-side assert triggered"
TIMEOUT = 120


@dataclass
class ScriptedJob:
    """Replaces the computation in the worker that unpickles it, and logs where it ran."""

    key: str
    directory: Path
    worker_count: int = 1
    name: str = "job"
    kind: str = "scripted"
    spec: dict = field(default_factory=dict)
    driver_pid: int = field(default_factory=os.getpid)

    def __setstate__(self, state):
        vars(self).update(state)
        if os.getpid() != self.driver_pid:
            worker_module.compute_job = lambda job, _, device, __, rank, ___: job.run(device, rank)
            worker_module._use_device = lambda gpus, _: nullcontext("cuda" if gpus else "cpu")

    def run(self, device, rank):
        with (self.directory / self.key).open("a") as log:
            log.write(f"{os.getpid()} {device}\n")
        if self.key == "slow-on-cpu" and device == "cpu":
            time.sleep(TIMEOUT)
        if self.key == "too-large":
            raise RuntimeError("CUDA out of memory")
        if self.key == "asserts":
            os.environ["CUDA_CONTEXT_IS_CORRUPT"] = "1"
        if "CUDA_CONTEXT_IS_CORRUPT" in os.environ:  # as CUDA does, until the process ends
            raise RuntimeError(DEVICE_ERROR)
        if self.key == "asserts-in-collective":
            if rank == 0:
                time.sleep(TIMEOUT)
            while len(self.read_attempts()) < 2:
                time.sleep(0.05)
            exec(compile(f"raise RuntimeError({DEVICE_ERROR!r})", "torch/distributed/c.py", "exec"))

    def read_attempts(self):
        path = self.directory / self.key
        lines = path.read_text().splitlines() if path.exists() else []
        return [(int(pid), device) for pid, device in map(str.split, lines)]


def has_exited(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    # Ray keeps the first token that a process reads, so use that of this process's other tests.
    auth_environment = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": cluster_module._AUTH_TOKEN}
    with (
        pytest.MonkeyPatch.context() as patch,
        run_ray_cluster(tmp_path_factory.mktemp("hidden"), **auth_environment) as nodes,
    ):
        for name, value in auth_environment.items():
            patch.setenv(name, value)
        with cluster_module.connect_to_ray(nodes.address):
            from ray import cloudpickle

            cloudpickle.register_pickle_by_value(sys.modules[__name__])
            yield nodes


@pytest.fixture
def warnings():
    return []


@pytest.fixture
def open_executor(cluster, warnings, tmp_path, monkeypatch):
    """A function that returns an executor whose scheduler runs in a thread of this process."""
    from unmask.jobs.execution import scheduler

    monkeypatch.setattr(scheduler, "NODE_POLL_SECONDS", 0.5)
    display = SimpleNamespace(warn_once=lambda text, key: warnings.append(text))

    def run_scheduler(settings, scheduler_socket):
        with Connection(scheduler_socket.detach()) as connection:
            channel = DriverChannel(item for item in [connection])
            try:
                scheduler.Scheduler(settings, channel, tmp_path).run()
            except UnmaskError as error:
                channel.send_fatal_error(str(error))

    @contextmanager
    def create_executor(worker_count=1, **run_params):
        config = RunConfig(ray_address=cluster.address, **run_params)
        workspace = Workspace(tmp_path, tmp_path / ".unmask")
        settings = SchedulerSettings(workspace, config, max_worker_count=worker_count)
        driver_socket, scheduler_socket = socket.socketpair()
        with ThreadPoolExecutor() as threads:
            scheduler_future = threads.submit(run_scheduler, settings, scheduler_socket)
            with closing(JobExecutor(driver_socket, display)) as executor:
                yield executor
            scheduler_future.result()

    return create_executor


def test_executor_times_out_if_no_gpu_node_joins(open_executor, monkeypatch, tmp_path):
    monkeypatch.setattr("unmask.jobs.execution.scheduler.NODE_TIMEOUT_SECONDS", 0.5)
    with open_executor(gpus_per_job=1) as executor:
        for key in ("before the error", "after the error"):
            with pytest.raises(UnmaskError, match=r"no nodes for 1 worker.* 1 GPU"):
                executor.submit(ScriptedJob(key, tmp_path)).result(TIMEOUT)


def test_executor_waits_for_nodes_and_moves_jobs_to_late_gpus(
    cluster, open_executor, warnings, tmp_path
):
    from ray.util import placement_group_table

    with open_executor() as executor:
        future = executor.submit(job := ScriptedJob("slow-on-cpu", tmp_path))
        wait_until(lambda: "PENDING" in [row["state"] for row in placement_group_table().values()])
        cluster.add_node()
        wait_until(job.read_attempts)
        assert "waiting for nodes" in warnings[0] and "no GPU now" in warnings[-1]
        cluster.add_node(gpus=1)
        assert "seconds" in future.result(TIMEOUT)
        (cpu_pid, first_device), (_, second_device) = job.read_attempts()
        assert (first_device, second_device) == ("cpu", "cuda")
        wait_until(lambda: has_exited(cpu_pid))


def test_executor_replaces_a_worker_after_a_device_error(open_executor, tmp_path):
    jobs = [ScriptedJob(key, tmp_path) for key in ("before", "asserts", "after")]
    with open_executor(gpus_per_job=1) as executor:
        events = [future.result(TIMEOUT) for future in list(map(executor.submit, jobs))]
    error_messages = [event.get("error_message") for event in events]
    assert error_messages == [None, f"RuntimeError: {DEVICE_ERROR}", None]
    ((before_pid, _),), ((failed_pid, _),), ((after_pid, _),) = map(ScriptedJob.read_attempts, jobs)
    assert before_pid == failed_pid != after_pid
    assert has_exited(failed_pid)


def test_executor_keeps_an_explicit_gpu_share_after_out_of_memory(open_executor, tmp_path):
    job = ScriptedJob("too-large", tmp_path, kind="train")
    with open_executor(gpus_per_job=0.5) as executor:
        assert "out of memory" in executor.submit(job).result(TIMEOUT)["error_message"]
    assert len(job.read_attempts()) == 1


def test_executor_stops_train_workers_after_a_device_error(open_executor, tmp_path):
    job = ScriptedJob("asserts-in-collective", tmp_path, worker_count=2)
    with open_executor(worker_count=2, gpus_per_job=0) as executor:
        assert (
            executor.submit(job).result(TIMEOUT)["error_message"] == f"RuntimeError: {DEVICE_ERROR}"
        )
        assert len(job.read_attempts()) == 2
        wait_until(lambda: all(has_exited(pid) for pid, _ in job.read_attempts()))
        assert "seconds" in executor.submit(ScriptedJob("after", tmp_path)).result(TIMEOUT)
