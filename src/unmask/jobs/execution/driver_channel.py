"""The scheduler's end of its connections to successive drivers."""

from collections.abc import Generator
from contextlib import suppress
from multiprocessing.connection import Connection

from unmask.jobs.execution.worker import JobEvent, is_final_event
from unmask.jobs.graph.job import Job

BATCH_GAP_SECONDS = 0.005  # jobs that arrive in closer succession are scheduled together


class DriverChannel:
    """Closes when `connections` is exhausted, or when a driver leaves with unfinished jobs."""

    def __init__(self, connections: Generator[Connection]) -> None:
        self._connections = connections
        self._connection = next(connections)
        self.unfinished_jobs: dict[str, Job] = {}  # by key
        self.is_closed = False

    def receive_jobs(self, timeout: float | None) -> list[Job]:
        """Return the new jobs, if any arrive within `timeout` seconds."""
        jobs: list[Job] = []
        try:
            while not self.is_closed and self._connection.poll(timeout):
                job = self._connection.recv()
                self.unfinished_jobs[job.key] = job
                jobs.append(job)
                timeout = BATCH_GAP_SECONDS
        except EOFError, OSError:
            if self.unfinished_jobs:
                self._connections.close()
            if connection := next(self._connections, None):
                self._connection.close()
                self._connection = connection
            else:
                self.is_closed = True
        return jobs

    def send_event(self, job: Job, event: JobEvent) -> None:
        if job.key in self.unfinished_jobs:
            self._send(job.key, event)
            if is_final_event(event):
                del self.unfinished_jobs[job.key]

    def send_warning(self, text: str) -> None:
        self._send(None, {"warning": text})

    def send_fatal_error(self, message: str) -> None:
        """Report `message` to the first driver that has a job, and accept no further drivers."""
        while not (self.unfinished_jobs or self.is_closed):
            self.receive_jobs(None)
        self._connections.close()
        self._send(None, {"error_message": message})

    def _send(self, job_key: str | None, event: JobEvent) -> None:
        with suppress(OSError):  # `receive_jobs` handles the disconnection
            self._connection.send((job_key, event))
