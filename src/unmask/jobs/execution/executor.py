"""The driver's interface for running jobs: `submit(job)` returns a future of the job's last event.

Ray Tune blocks its caller, and Ray and its workers take seconds to start. Both therefore belong to
a scheduler process, which all stages of one DVC command share.
"""

import os
import pickle
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from unmask.errors import UnmaskError
from unmask.jobs.execution.cluster import check_platform
from unmask.jobs.execution.progress import ProgressDisplay
from unmask.jobs.execution.settings import SchedulerSettings
from unmask.jobs.execution.worker import JobEvent
from unmask.jobs.graph.job import Job
from unmask.jobs.hashing.code_version import get_package_digest
from unmask.jobs.hashing.digests import compute_value_digest

SCHEDULER_MODULE = "unmask.jobs.execution.scheduler_process"
SCHEDULER_LOG_NAME = "ray"
DVC_STAGE_VARIABLE = "DVC_STAGE"  # set by DVC for a stage's command
CLOSE_TIMEOUT_SECONDS = 35


class JobExecutor:
    """Sends jobs to a scheduler, and resolves their futures from its replies.

    Args:
        scheduler_socket: A socket that is connected to the scheduler.
        display: Receives progress and warnings.
        on_epochs: Receives a job and the numbers and metrics of its newly completed epochs, on the
            receiver thread.
    """

    def __init__(
        self,
        scheduler_socket: socket.socket,
        display: ProgressDisplay,
        on_epochs: Callable[[Job, list[tuple[int, dict[str, float]]]], None] = lambda *_: None,
    ) -> None:
        self._on_epochs = on_epochs
        self._socket = scheduler_socket
        self._connection: Connection = Connection(os.dup(scheduler_socket.fileno()))
        self._display = display
        self._pending: dict[str, tuple[Job, Future[JobEvent]]] = {}  # by job key
        self._fatal_error: UnmaskError | None = None
        self._receiver = threading.Thread(target=self._receive_events, daemon=True)
        self._receiver.start()

    def submit(self, job: Job) -> Future[JobEvent]:
        """Return a future of the job's success or failure event.

        The future raises `UnmaskError` if the scheduler cannot run any job.
        """
        future = Future[JobEvent]()
        future.set_running_or_notify_cancel()
        self._pending[job.key] = job, future
        with suppress(OSError):  # the receiver thread reports why the scheduler has exited
            self._connection.send(job)
        if self._fatal_error:
            self._fail_pending_jobs(self._fatal_error)
        return future

    def close(self) -> None:
        """Disconnect. If a job is unfinished, the scheduler stops all jobs and exits."""
        with suppress(OSError):
            if any(job.worker_count > 1 for job, _ in list(self._pending.values())):
                self._socket.shutdown(socket.SHUT_WR)
                self._receiver.join(CLOSE_TIMEOUT_SECONDS)  # for Ray Train to clean up
            self._socket.shutdown(socket.SHUT_RDWR)
        self._receiver.join()
        self._connection.close()
        self._socket.close()

    def _receive_events(self) -> None:
        message = f"the scheduler process exited; see .unmask/logs/{SCHEDULER_LOG_NAME}.log"
        try:
            while True:
                self._handle_event(*self._connection.recv())
        except UnmaskError as error:
            self._fatal_error = error
        except EOFError, OSError:
            self._fatal_error = UnmaskError(message)
        self._fail_pending_jobs(self._fatal_error)

    def _handle_event(self, job_key: str | None, event: JobEvent) -> None:
        """`job_key` is None for an event that concerns all jobs."""
        if job_key is None:
            if "error_message" in event:
                raise UnmaskError(event["error_message"])
            self._display.warn_once(event["warning"], key=event["warning"])
            return
        job, future = self._pending[job_key]
        if epochs := event.get("epochs"):
            self._on_epochs(job, epochs)
        if "progress" in event:
            self._display.update_job(job.name, event["progress"])
        elif "warning" in event:
            self._display.warn_once(f"{job.name}: {event['warning']}", key=event["warning"])
        else:
            del self._pending[job_key]
            future.set_result(event)

    def _fail_pending_jobs(self, error: UnmaskError) -> None:
        with suppress(KeyError):  # `popitem` is atomic, so both threads may call this
            while True:
                _, (_, future) = self._pending.popitem()
                future.set_exception(error)


def connect_to_scheduler(settings: SchedulerSettings) -> socket.socket:
    """Connect to the scheduler of an earlier stage, or start one. This does not wait for Ray."""
    check_platform()
    owner = _find_owner_process()
    path = _get_socket_path(settings, owner)
    client = socket.socket(socket.AF_UNIX)
    with suppress(FileNotFoundError, ConnectionRefusedError):
        if path.lstat().st_uid == os.getuid():  # its replies are unpickled
            client.connect(str(path))
            return client
    path.unlink(missing_ok=True)
    with (
        socket.socket(socket.AF_UNIX) as listener,
        settings.workspace.prepare_log_path(SCHEDULER_LOG_NAME).open("a") as log_file,
    ):
        listener.bind(str(path))
        path.chmod(0o600)
        listener.listen()
        client.connect(str(path))
        process = subprocess.Popen(
            [sys.executable, "-Pum", SCHEDULER_MODULE, str(listener.fileno()), str(owner.pid)],
            stdin=subprocess.PIPE,
            stdout=log_file,
            stderr=log_file,
            pass_fds=[listener.fileno()],
            start_new_session=True,  # only the driver handles Ctrl-C
        )
    assert process.stdin is not None
    with process.stdin:
        pickle.dump(settings, process.stdin)
    return client


def _find_owner_process() -> psutil.Process:
    """Return the DVC process that runs this stage, or else this process."""
    process = psutil.Process()
    with suppress(psutil.Error):
        while DVC_STAGE_VARIABLE in process.environ() and (parent := process.parent()):
            process = parent
    return process


def _get_socket_path(settings: SchedulerSettings, owner: psutil.Process) -> Path:
    """Drivers share a scheduler only if they would start an identical one."""
    environment = psutil.Process().environ()  # as at the start of this process
    environment.pop(DVC_STAGE_VARIABLE, None)
    identity = [owner.pid, environment, sys.executable, get_package_digest(), repr(settings)]
    return Path(f"/tmp/unmask-{compute_value_digest(identity)[:32]}.sock")
