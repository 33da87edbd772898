"""Run the drivers' jobs on Ray Tune, or on Ray Train if they have several workers.

The scheduler has one thread. While Tune runs, it calls `Scheduler.poll` at each of its steps.
"""

import time
from collections import deque
from dataclasses import replace
from pathlib import Path

from ray.util import placement_group, remove_placement_group

from unmask.errors import UnmaskError
from unmask.jobs.execution import gpu_sharing
from unmask.jobs.execution.distributed_training import DistributedRun
from unmask.jobs.execution.driver_channel import DriverChannel
from unmask.jobs.execution.job_files import publish_job_files
from unmask.jobs.execution.resources import Resources, has_cuda_gpu, resolve_job_resources
from unmask.jobs.execution.settings import SchedulerSettings
from unmask.jobs.execution.store_check import check_store_is_shared
from unmask.jobs.execution.tune_runner import run_tune_jobs
from unmask.jobs.execution.worker import JobEvent, JobRequest, is_final_event
from unmask.jobs.graph import kinds
from unmask.jobs.graph.job import Job
from unmask.jobs.store.storage_backend import StorageBackend

POLL_SECONDS = 0.2
NODE_POLL_SECONDS = 10
NODE_TIMEOUT_SECONDS = 600
CPU_FALLBACK_WARNING = (
    "the cluster has no GPU now, so jobs run on CPUs until a GPU node joins; "
    "set run.gpus_per_job to 1 to request GPU nodes and wait for them, or to 0 to stay on CPUs"
)


class Scheduler:
    """Serves `channel` on the Ray instance that this process is connected to.

    Args:
        settings: The workspace and its `run` parameters.
        channel: Provides the jobs, and receives their events.
        temp_directory: For Tune's files.
    """

    def __init__(
        self, settings: SchedulerSettings, channel: DriverChannel, temp_directory: Path
    ) -> None:
        self._settings = settings
        self._channel = channel
        self._temp_directory = temp_directory
        self._resources = resolve_job_resources(settings.config, settings.max_worker_count)
        self._slot_count = self._resources.count_slots()
        self._shared_store = settings.shared_store
        self._cluster_store: StorageBackend | None = None
        if settings.user_code:
            self._shared_store = settings.shared_store or str(settings.workspace.state_directory)
            self._cluster_store = StorageBackend(self._shared_store)
        self._tune_queue = deque[Job]()
        self._distributed_queue = deque[Job]()
        self._distributed_runs: list[DistributedRun] = []
        self._reuploaded_keys: set[str] = set()  # of jobs that got a corrupt input
        # By training setup: the most jobs per GPU, and the jobs that wait for that measurement.
        self._sharing_limits: dict[str, int] = {}
        self._unmeasured_jobs: dict[str, list[Job]] = {}
        self._gpu_resources: Resources | None = None  # replaces a CPU fallback at the next restart
        self._last_node_poll_time = time.monotonic()
        self._shortage_start_time: float | None = None

    def run(self) -> None:
        """Return when the channel has closed and all jobs have stopped."""
        while not (self._channel.unfinished_jobs or self._channel.is_closed):
            self._channel.receive_jobs(None)
        self._wait_for_nodes()
        self._gpu_resources = self._find_gpu_resources()
        while not self._channel.is_closed:
            self._resources, self._gpu_resources = self._gpu_resources or self._resources, None
            try:
                self._run_until_stopped()
            finally:
                while self._distributed_runs:
                    self._distributed_runs.pop().stop()

    def poll(self, timeout: float | None = 0) -> None:
        """Queue new jobs, and advance the multi-worker jobs."""
        for job in self._channel.receive_jobs(timeout):
            self._enqueue(job)
        if self.should_stop():
            return
        for run in self._distributed_runs[:]:
            for event in run.receive_events():
                self.handle_event(run.request, event)
            if run.is_finished:
                self._distributed_runs.remove(run)
                run.stop()
        max_run_count = max(1, self._slot_count // 2)
        while self._distributed_queue and len(self._distributed_runs) < max_run_count:
            request = self._create_request(self._distributed_queue.popleft())
            self._distributed_runs.append(DistributedRun(request))
        if time.monotonic() - self._last_node_poll_time > NODE_POLL_SECONDS:
            self._poll_nodes()

    def pop_request(self, block: bool) -> JobRequest | None:
        while block and not (self._tune_queue or self.should_release_workers()):
            self.poll(None)
        while self._tune_queue and not self.should_stop():
            if request := self._create_tune_request(self._tune_queue.popleft()):
                return request
        return None

    def should_release_workers(self) -> bool:
        """A running Tuner keeps an idle worker, whose slot a multi-worker job may need."""
        return self.should_stop() or bool(self._distributed_queue or self._distributed_runs)

    def should_stop(self) -> bool:
        return self._channel.is_closed or self._gpu_resources is not None

    def handle_event(self, request: JobRequest, event: JobEvent) -> None:
        job = request.job
        if request.is_measurement:
            if is_final_event(event):  # after a failure, the jobs themselves report the cause
                setup = gpu_sharing.get_setup_digest(job)
                timing = event.get("result")
                limit = gpu_sharing.compute_sharing_limit(timing) if timing else 1
                self._sharing_limits[setup] = limit
                self._tune_queue += self._unmeasured_jobs.pop(setup)
        elif request.resources.gpus < self._resources.gpus and gpu_sharing.is_out_of_memory(event):
            self._retry_with_larger_share(request)
        elif event.get("has_corrupt_input") and job.key not in self._reuploaded_keys:
            self._reuploaded_keys.add(job.key)
            self._enqueue(job)
        elif is_final_event(event):
            self._channel.send_event(job, event | {"slot_count": self._slot_count})
        else:
            self._channel.send_event(job, event)

    def _run_until_stopped(self) -> None:
        """Start all unfinished jobs with the current resources, and serve further jobs."""
        self._slot_count = self._resources.count_slots()
        if self._resources.is_cpu_fallback:
            self._channel.send_warning(CPU_FALLBACK_WARNING)
        if self._cluster_store:
            check_store_is_shared(self._cluster_store, self._resources)
        self._tune_queue.clear()
        self._distributed_queue.clear()
        self._unmeasured_jobs.clear()
        for job in self._channel.unfinished_jobs.values():
            self._enqueue(job)
        while not self.should_stop():
            if self._tune_queue:
                run_tune_jobs(self, self._slot_count, self._temp_directory)
            else:
                self.poll(POLL_SECONDS)

    def _enqueue(self, job: Job) -> None:
        (self._tune_queue if job.worker_count == 1 else self._distributed_queue).append(job)

    def _create_tune_request(self, job: Job) -> JobRequest | None:
        """A training that could share a GPU first waits for a measurement of its setup.

        Returns:
            The request of the job or of that measurement, or None if the latter is running.
        """
        job_count = self._count_useful_jobs_per_gpu(job)
        if job_count == 1:
            return self._create_request(job)
        setup = gpu_sharing.get_setup_digest(job)
        if limit := self._sharing_limits.get(setup):
            resources = replace(self._resources, gpus=1 / min(job_count, limit))
            return replace(self._create_request(job), resources=resources)
        waiting_jobs = self._unmeasured_jobs.setdefault(setup, [])
        waiting_jobs.append(job)
        if len(waiting_jobs) > 1:
            return None
        timing_job = replace(job, kind=kinds.TIMING.name, resume_key=None)
        return replace(self._create_request(timing_job), is_measurement=True)

    def _count_useful_jobs_per_gpu(self, job: Job) -> int:
        is_automatic = self._settings.config.gpus_per_job is None and self._resources.gpus
        if not is_automatic or job.kind != kinds.TRAINING.name:
            return 1
        training_count = sum(
            other.kind == job.kind and other.worker_count == 1
            for other in self._channel.unfinished_jobs.values()
        )
        return gpu_sharing.count_useful_jobs_per_gpu(self._resources, training_count)

    def _retry_with_larger_share(self, request: JobRequest) -> None:
        """Halve the jobs per GPU for the job's setup. The job resumes from its last epoch."""
        job, setup = request.job, gpu_sharing.get_setup_digest(request.job)
        limit = min(self._sharing_limits[setup], round(1 / request.resources.gpus) // 2)
        self._sharing_limits[setup] = limit
        warning = f"out of memory on a shared GPU; retrying with at most {limit} job(s) per GPU"
        self._channel.send_event(job, {"warning": warning})
        self._enqueue(job)

    def _create_request(self, job: Job) -> JobRequest:
        settings, files = self._settings, None
        if self._cluster_store and settings.user_code:
            is_forced = job.key in self._reuploaded_keys
            files = publish_job_files(
                job, settings.workspace, settings.user_code, self._cluster_store, is_forced
            )
        return JobRequest(
            job,
            settings.workspace,
            self._shared_store,
            self._resources,
            files,
            settings.import_path,
        )

    def _poll_nodes(self) -> None:
        self._last_node_poll_time = time.monotonic()
        worker_counts = (job.worker_count for job in self._channel.unfinished_jobs.values())
        self._check_slots(max(worker_counts, default=0))
        self._gpu_resources = self._find_gpu_resources()
        if self._gpu_resources:
            self._channel.send_warning("GPU nodes joined; unfinished jobs restart there")

    def _find_gpu_resources(self) -> Resources | None:
        """Return the request that replaces a CPU fallback, once enough GPUs have joined."""
        if not self._resources.is_cpu_fallback:
            return None
        request = replace(self._resources, gpus=1, is_cpu_fallback=False)
        gpu_nodes = filter(has_cuda_gpu, request.list_eligible_nodes())
        slot_count = sum(map(request.count_node_slots, gpu_nodes))
        return request if slot_count >= request.min_slot_count else None

    def _wait_for_nodes(self) -> None:
        slot_count = self._resources.min_slot_count
        if self._channel.is_closed or self._check_slots(slot_count):
            return
        # An autoscaler starts nodes for a pending placement group.
        pending_group = placement_group([self._resources.get_bundle()] * slot_count)
        try:
            while not (self._channel.is_closed or self._check_slots(slot_count)):
                self._channel.receive_jobs(1)
        finally:
            remove_placement_group(pending_group)

    def _check_slots(self, slot_count: int) -> bool:
        """Return whether the nodes have `slot_count` slots; raise after NODE_TIMEOUT_SECONDS."""
        if self._resources.count_slots() >= slot_count:
            self._shortage_start_time = None
            return True
        self._shortage_start_time = self._shortage_start_time or time.monotonic()
        request = f"{slot_count} worker(s) of {self._resources.describe()}"
        if time.monotonic() - self._shortage_start_time > NODE_TIMEOUT_SECONDS:
            raise UnmaskError(
                f"for {NODE_TIMEOUT_SECONDS} s, the cluster had no nodes for {request}; "
                "finished jobs are kept"
            )
        self._channel.send_warning(f"waiting for nodes that can run {request}")
        return False
