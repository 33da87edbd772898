"""One command's session in a workspace: run each missing job once, and log the results."""

import asyncio
import os
import sys
import time
import traceback
from collections.abc import Coroutine, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from rich.console import Console

from unmask.jobs.config.loader import read_params
from unmask.jobs.execution.cluster import SHARED_RAY_ADDRESS_VARIABLE, connect_to_ray
from unmask.jobs.execution.compute import compute_job, format_error
from unmask.jobs.execution.executor import JobExecutor, connect_to_scheduler
from unmask.jobs.execution.progress import ProgressDisplay, redirect_output
from unmask.jobs.execution.settings import SchedulerSettings
from unmask.jobs.execution.worker import JobEvent
from unmask.jobs.experiment_copy import link_untracked_files
from unmask.jobs.graph.dry_run import iter_planned_jobs
from unmask.jobs.graph.experiment import Experiment
from unmask.jobs.graph.job import Job, JobsFailedError
from unmask.jobs.graph.kinds import DRIVER_KINDS
from unmask.jobs.locking import hold_file_lock
from unmask.jobs.migration.workspace_layout import check_is_upgraded
from unmask.jobs.store.adoption import Adoption
from unmask.jobs.store.dvc_outputs import (
    discard_imported_models,
    iter_exported_results,
    restore_from_outputs,
)
from unmask.jobs.tasks.context import WEIGHTS_CHANGED_MESSAGE
from unmask.jobs.tracking.tracker import Tracker
from unmask.jobs.workspace import Workspace
from unmask.runtime import reduce_gc_frequency

# An NFS client may cache a failed lookup for up to a minute.
VISIBILITY_TIMEOUT_SECONDS = 75
VISIBILITY_POLL_SECONDS = 0.2


class Session:
    """Runs jobs on the driver or on Ray, which it starts when the first job needs it.

    Args:
        experiment: Provides the workspace, the store and the `run` parameters.
        console: Receives progress lines and warnings.
        stack: Closes the tracker and the executor on exit.
        is_logged: Whether results and failures are logged to MLflow.
    """

    def __init__(
        self, experiment: Experiment, console: Console, stack: ExitStack, is_logged: bool
    ) -> None:
        self.experiment = experiment
        self.store = experiment.store
        self.console = console
        self.max_worker_count = experiment.spec.max_workers
        self.slot_count = 1  # concurrent jobs; updated when a job finishes on Ray
        self.tracker = Tracker(experiment.workspace, experiment.params.run)
        self.adoption = Adoption(
            self.store, iter_exported_results(experiment.workspace, self.store)
        )
        self.exit_stack = stack
        self._is_logged = is_logged
        self._display = ProgressDisplay(console)
        # By job key. A future's result is the job's error message, or None on success.
        self._job_futures: dict[str, asyncio.Future[str | None]] = {}
        stack.callback(self.tracker.close)

    def run_until_complete[Result](self, coroutine: Coroutine[Any, Any, Result]) -> Result:
        # Under `asyncio.run`, Ctrl-C would wait for a download to finish.
        with self._display.progress:
            return self._loop.run_until_complete(coroutine)

    async def run_jobs(self, jobs: Iterable[Job]) -> None:
        """Run those of `jobs` that are not stored. A failure does not cancel the other jobs.

        Raises:
            JobsFailedError: At least one job failed.
        """
        # Of several jobs with one key, the first gives the name.
        jobs_by_key = {job.key: job for job in reversed(list(jobs))}
        unique_jobs = list(reversed(jobs_by_key.values()))
        self.adoption.resolve(unique_jobs)
        for job in unique_jobs:
            if job.key not in self._job_futures:
                is_missing = self.store.get(job) is None
                if is_missing:
                    self._display.job_count += 1
                self._job_futures[job.key] = asyncio.ensure_future(self._run_job(job, is_missing))
        error_messages = await asyncio.gather(*(self._job_futures[job.key] for job in unique_jobs))
        failures = [
            f"{job.name}: {error_message}"
            for job, error_message in zip(unique_jobs, error_messages, strict=True)
            if error_message
        ]
        if failures:
            raise JobsFailedError("\n".join(failures))

    def prestart_ray(self) -> None:
        """Start a local Ray in the background, if one of the pipeline's missing jobs needs it."""
        needs_ray = any(
            not planned.is_stored and planned.job.kind not in DRIVER_KINDS
            for planned in iter_planned_jobs(self.experiment)
        )
        if needs_ray and not self.experiment.params.run.ray_address:
            _ = self._executor

    def join_ray(self) -> Path:
        """Connect this process to the Ray instance that runs the jobs. Call it before any job does.

        Returns:
            A temporary directory that is removed with the connection.
        """
        address = self.experiment.params.run.ray_address
        connection = self.exit_stack.enter_context(connect_to_ray(address))
        if not address:
            os.environ[SHARED_RAY_ADDRESS_VARIABLE] = connection.address  # for the scheduler
        _ = self._executor
        return connection.temp_directory

    def resolve_upgrade(self) -> list[Job]:
        """Adopt the pipeline's stored models before any training, and return the adopted jobs.

        The data jobs must be in the store.

        Raises:
            DecisionRequiredError: The user must first choose between adopting and retraining.
        """
        adopted_jobs: list[Job] = []
        while True:  # adopting a job resolves the keys of its downstream jobs
            planned_jobs = iter_planned_jobs(self.experiment)
            newly_adopted = self.adoption.resolve(planned.job for planned in planned_jobs)
            if not newly_adopted:
                return adopted_jobs
            adopted_jobs += newly_adopted

    async def _run_job(self, job: Job, is_missing: bool) -> str | None:
        """Compute `job` if it is missing, and log it. Return its error message if it failed."""
        event: JobEvent = {"seconds": 0.0}
        if is_missing:
            event = await self._compute_job(job)
        if "error_message" in event:
            self._handle_failure(job, event)
            return str(event["error_message"])
        job_result = self.store.require_result(job)
        if is_missing:
            self._display.finish_job(job.name, f"{event['seconds']:.0f} s")
        for line in job_result.result.get("description", ()):
            self.console.print(f"  {line}")
        for warning in job_result.result.get("warnings", ()):
            self.console.print(f"Warning: {job.name}: {warning}")
        if self._is_logged:
            self.tracker.log_result(job_result, job.name, event["seconds"])
        return None

    async def _compute_job(self, job: Job) -> JobEvent:
        if job.kind in DRIVER_KINDS:
            event = self._compute_on_driver(job)
        else:
            executor = self._executor
            if self._is_logged:
                self.tracker.check_connection()  # while Ray starts, and before any long work
            event = await asyncio.wrap_future(executor.submit(job))
            self.slot_count = event["slot_count"]
        if "error_message" not in event:
            event |= await self._receive_result(event["key"])
        return event

    def _compute_on_driver(self, job: Job) -> JobEvent:
        start_time = time.monotonic()
        try:
            key = compute_job(job, self.store, "cpu", lambda _: None)
        except Exception as error:
            return {"error_message": format_error(error), "traceback": traceback.format_exc()}
        return {"seconds": time.monotonic() - start_time, "key": key}

    async def _receive_result(self, key: str) -> JobEvent:
        """Wait until result `key` is visible on the driver. Return an error if it is unusable."""
        deadline = time.monotonic() + VISIBILITY_TIMEOUT_SECONDS
        while (job_result := self.store.get_by_key(key)) is None:
            if time.monotonic() > deadline:
                return {"error_message": "its result is missing or incomplete in the job store"}
            self.store.revalidate(key)
            await asyncio.sleep(VISIBILITY_POLL_SECONDS)
        self.store.add_to_index(job_result.record)
        if self.store.checker.find_changed(job_result.dependencies):
            self.store.checker.clear_cache()  # the file may have changed before the job read it
        if dependency := self.store.checker.find_changed(job_result.dependencies):
            message = (
                f"{dependency.name} changed after the job read it, or differs on the job's node; "
                "run the command again"
            )
            return {"error_message": message}
        return {}

    def _handle_failure(self, job: Job, event: JobEvent) -> None:
        print(event.get("traceback", ""))  # stdout is redirected to the log file
        self._display.finish_job(job.name, "FAILED")
        if self._is_logged:
            self.tracker.log_failure(job, event["error_message"])
        if WEIGHTS_CHANGED_MESSAGE in event["error_message"]:
            discard_imported_models(self.experiment.workspace, self.store)

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.new_event_loop()

    @cached_property
    def _executor(self) -> JobExecutor:
        settings = SchedulerSettings.from_experiment(self.experiment, self.max_worker_count)
        executor = JobExecutor(
            connect_to_scheduler(settings), self._display, self.tracker.log_epochs
        )
        return self.exit_stack.enter_context(closing(executor))


@contextmanager
def open_session(name: str, is_logged: bool = True) -> Iterator[Session]:
    """Lock the current workspace, and redirect library output to `.unmask/logs/{name}.log`."""
    reduce_gc_frequency()
    with lock_workspace(Workspace.from_cwd()) as experiment, ExitStack() as stack:
        console = stack.enter_context(redirect_output(experiment.workspace.prepare_log_path(name)))
        session = Session(experiment, console, stack, is_logged)
        yield session
        session.tracker.flush()


@contextmanager
def lock_workspace(workspace: Workspace) -> Iterator[Experiment]:
    """Acquire the workspace's job lock, then import the stage outputs into the job store."""
    check_is_upgraded(workspace)
    params = read_params(workspace.params_path)
    link_untracked_files(workspace, params.model_dump(mode="json"))
    experiment = Experiment(workspace, params)
    with hold_file_lock(workspace.state_directory / "locks/jobs", print_lock_wait_message):
        experiment.store.remove_staging_directories()
        restore_from_outputs(workspace, experiment.store)
        yield experiment


def print_lock_wait_message() -> None:
    print("Waiting for another run in this workspace to end", file=sys.stderr, flush=True)
