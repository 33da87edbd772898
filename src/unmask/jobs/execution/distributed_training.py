"""Train one model on several workers, through Ray Train."""

import re
import tempfile
from collections.abc import Iterator
from typing import Any

import ray
from ray.util.queue import Queue

from unmask.jobs.execution.resources import get_node_affinity_options
from unmask.jobs.execution.tune_runner import MAX_RETRIES, make_failure_event
from unmask.jobs.execution.worker import JobEvent, JobRequest, execute_request, is_final_event

ABORT_TIMEOUT_SECONDS = 30
DEVICE_ERROR = re.compile(r"AcceleratorError|(CUDA|HIP) (error|failure)", re.IGNORECASE)


class DistributedRun:
    """Runs Ray Train inside a Ray task, which can be canceled and which exits with this process.

    The training workers exit with the task, so a worker that had a CUDA error is never reused.
    """

    def __init__(self, request: JobRequest) -> None:
        self.request = request
        self.is_finished = False
        options = get_node_affinity_options()
        self._events = Queue(actor_options=options)
        fit_task = ray.remote(max_retries=0, max_calls=1, **options)(_fit_trainer)
        self._fit_ref = fit_task.remote(request, self._events)

    def receive_events(self) -> Iterator[JobEvent]:
        """Yield the events that have arrived, up to the first final one."""
        has_exited = bool(ray.wait([self._fit_ref], timeout=0)[0])
        while not (self.is_finished or self._events.empty()):
            event = self._events.get_nowait()
            self.is_finished = is_final_event(event)
            yield event
        if has_exited and not self.is_finished:
            self.is_finished = True
            yield make_failure_event(_get_task_error(self._fit_ref))

    def stop(self) -> None:
        # This interrupts Ray Train, which then frees its placement group. If it is only killed,
        # the group keeps its CPUs and GPUs, unless Ray's dashboard runs.
        ray.cancel(self._fit_ref, recursive=False)
        _, unfinished_refs = ray.wait([self._fit_ref], timeout=ABORT_TIMEOUT_SECONDS)
        if unfinished_refs:  # killing a task while it finishes can abort this process
            ray.cancel(self._fit_ref, force=True)
        self._events.shutdown(force=True)


def _get_task_error(task_ref: Any) -> Exception | None:
    try:
        ray.get(task_ref)
    except Exception as error:
        return error
    return None


def _is_peer_failure(event: JobEvent) -> bool:
    """CUDA errors are asynchronous, so a worker's own error is often raised by a collective."""
    is_collective = "torch/distributed" in event.get("traceback", "")
    return is_collective and not DEVICE_ERROR.search(event["error_message"])


def _fit_trainer(request: JobRequest, events: Queue) -> None:
    from ray import train
    from ray.train.torch import TorchTrainer

    def run_worker() -> None:
        def send_event(event: JobEvent) -> None:
            if _is_peer_failure(event):
                raise ConnectionError(event["error_message"])  # Ray Train restarts all workers
            events.put(event)

        execute_request(request, send_event, train.get_context().get_world_rank())

    with tempfile.TemporaryDirectory() as storage_path:
        TorchTrainer(
            run_worker,
            scaling_config=train.ScalingConfig(
                num_workers=request.job.worker_count,
                use_gpu=bool(request.resources.gpus),
                resources_per_worker=request.resources.get_bundle(),
            ),
            run_config=train.RunConfig(
                storage_path=storage_path,
                failure_config=train.FailureConfig(max_failures=MAX_RETRIES),
            ),
        ).fit()
