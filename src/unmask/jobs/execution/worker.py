"""Execute one job request on a worker, and send its events to the driver."""

import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from unmask.jobs.execution.compute import compute_job, format_error
from unmask.jobs.execution.job_files import CorruptInputError, JobFiles, fetch_job_files
from unmask.jobs.execution.resources import Resources
from unmask.jobs.execution.user_code import get_node_path
from unmask.jobs.graph.job import Job
from unmask.jobs.store.job_store import JobStore
from unmask.jobs.store.storage_backend import StorageBackend
from unmask.jobs.workspace import Workspace
from unmask.runtime import reduce_gc_frequency

PROGRESS_INTERVAL_SECONDS = 1.0
NO_CUDA_WARNING = "Ray assigned a GPU that PyTorch cannot use, so the job runs on the CPU"

# An event has one of these sets of keys. The last two complete the job.
#   progress: the completed fraction
#   warning
#   seconds, key: the duration and the result's key; also the result, for a measurement
#   error_message, traceback, and optionally has_corrupt_input
# The scheduler adds slot_count, the number of concurrent jobs, to these two.
# A progress or success event also has `epochs`: the metrics of each epoch since the last event.
JobEvent = dict[str, Any]


@dataclass(frozen=True, repr=False)
class JobRequest:
    job: Job
    workspace: Workspace
    shared_store: str | None
    resources: Resources
    files: JobFiles | None = None  # only on a cluster
    import_path: tuple[Path, ...] = ()  # the driver's
    is_measurement: bool = False  # if so, the result is sent instead of stored
    home_directory: Path = field(default_factory=Path.home)


def is_final_event(event: JobEvent) -> bool:
    return "seconds" in event or "error_message" in event


def execute_request(
    request: JobRequest, send_event: Callable[[JobEvent], object], rank: int = 0
) -> None:
    """Compute the job. Any rank sends a failure event; only rank 0 sends progress and success."""
    reduce_gc_frequency()
    start_time = last_progress_time = time.monotonic()
    pending_epochs: dict[int, dict[str, float]] = {}  # batched, since sending an event blocks

    def report_progress(fraction: float) -> None:
        nonlocal last_progress_time
        if rank == 0 and time.monotonic() - last_progress_time > PROGRESS_INTERVAL_SECONDS:
            send_event({"progress": fraction, "epochs": list(pending_epochs.items())})
            pending_epochs.clear()
            last_progress_time = time.monotonic()

    try:
        with ExitStack() as stack:
            job = request.job
            state_directory = request.workspace.state_directory
            shared = StorageBackend(request.shared_store) if request.shared_store else None
            if request.files and shared:
                job, state_directory = stack.enter_context(
                    fetch_job_files(job, request.files, shared)
                )
                sys.path[:0] = _list_new_directories(map(get_node_path, request.import_path))
            else:
                os.chdir(request.workspace.root)  # paths in the parameters are relative to it
                os.environ["HOME"] = str(request.home_directory)  # for the download caches
                sys.path += _list_new_directories(request.import_path)
            store = JobStore(state_directory, shared)
            if request.is_measurement:
                store = JobStore(Path(stack.enter_context(tempfile.TemporaryDirectory())))
            device = stack.enter_context(_use_device(request.resources.gpus, send_event))
            key = compute_job(job, store, device, report_progress, rank, pending_epochs.__setitem__)
            outcome: JobEvent = {"key": key, "epochs": list(pending_epochs.items())}
            if request.is_measurement and key and (job_result := store.get_by_key(key)):
                outcome["result"] = job_result.result
    except Exception as error:
        event = {"error_message": format_error(error), "traceback": traceback.format_exc()}
        send_event(event | {"has_corrupt_input": isinstance(error, CorruptInputError)})
    else:
        if rank == 0:
            send_event({"seconds": time.monotonic() - start_time} | outcome)


def _list_new_directories(paths: Iterable[Path]) -> list[str]:
    return [str(path) for path in paths if str(path) not in sys.path and path.is_dir()]


@contextmanager
def _use_device(gpus: float, send_event: Callable[[JobEvent], object]) -> Iterator[str]:
    if not gpus:
        yield "cpu"
        return
    import torch

    if not torch.cuda.is_available():
        send_event({"warning": NO_CUDA_WARNING})
        yield "cpu"
        return
    if gpus < 1:  # Ray does not limit the memory of jobs that share a GPU
        torch.cuda.set_per_process_memory_fraction(float(gpus))
    yield "cuda"
    torch.cuda.empty_cache()  # this worker may now idle while another DVC stage needs the GPU
