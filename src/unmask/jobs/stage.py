"""Run a DVC stage: compute its missing jobs, and export their results to its output."""

import asyncio
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from unmask.errors import INTERRUPTION_LINE, UnmaskError, format_error_line
from unmask.jobs.graph.fingerprints import (
    get_stage_results,
    write_all_fingerprints,
    write_fingerprint,
)
from unmask.jobs.graph.job import Job
from unmask.jobs.graph.stages import STAGE_GRAPH, STAGES
from unmask.jobs.session import Session, lock_workspace, open_session
from unmask.jobs.store.dvc_outputs import (
    assign_directory_names,
    check_can_write_results,
    export_results,
    get_output_directory,
    write_dvcignore_files,
)
from unmask.jobs.workspace import FULL_RUN_VARIABLE, Workspace


@dataclass(frozen=True)
class Stage:
    name: str
    session: Session

    def run_jobs(self) -> None:
        """Run the stage's missing jobs, then write its output and its fingerprint."""
        experiment = self.session.experiment
        if self.name == STAGES[0]:
            self.session.prestart_ray()
        else:
            self.session.resolve_upgrade()
        self.session.run_until_complete(self._run_stages())
        results = get_stage_results(experiment, self.name)
        export_results(experiment.workspace, self.name, results, self.session.console.print)
        write_fingerprint(experiment, self.name, results)

    def _list_stages_to_run(self) -> list[str]:
        """DVC runs one stage at a time, so most workers would idle while a surrogate trains.

        In a full run, a stage that trains models therefore also trains those of later stages.
        """
        if FULL_RUN_VARIABLE not in os.environ or not STAGE_GRAPH[self.name].trains_models:
            return [self.name]
        remaining_stages = STAGES[STAGES.index(self.name) :]
        return [stage for stage in remaining_stages if STAGE_GRAPH[stage].trains_models]

    async def _run_stages(self) -> None:
        """Run the stages concurrently, and raise the first error only after all have finished."""
        tasks: dict[str, asyncio.Task[None]] = {}
        for stage in self._list_stages_to_run():
            upstream = [tasks[name] for name in STAGE_GRAPH[stage].upstream if name in tasks]
            tasks[stage] = asyncio.create_task(self._run_stage(stage, upstream))
        for error in await asyncio.gather(*tasks.values(), return_exceptions=True):
            if error is not None:
                raise error

    async def _run_stage(self, stage: str, upstream: list[asyncio.Task[None]]) -> None:
        for task in upstream:
            await task
        for jobs in self.session.experiment.iter_job_batches(stage):
            if jobs:
                await self._run_batch(stage, jobs)

    async def _run_batch(self, stage: str, jobs: list[Job]) -> None:
        session = self.session
        directory = get_output_directory(session.experiment.workspace, stage)
        directory.check_can_write(assign_directory_names(jobs))
        missing_keys = {job.key for job in jobs if session.store.get(job) is None}
        is_current_stage = stage == self.name
        if missing_keys or is_current_stage:
            session.console.print(f"{stage}: {len(missing_keys)} of {len(jobs)} job(s) to run")
        await session.run_jobs(job for job in jobs if is_current_stage or job.key in missing_keys)


@contextmanager
def open_stage(name: str) -> Iterator[Stage]:
    with _exit_on_expected_error(), open_session(name) as session:
        yield Stage(name, session)


def write_fingerprints() -> None:
    """Validate the parameters, and expose code and file changes that DVC does not track."""
    workspace = Workspace.from_cwd()
    with _exit_on_expected_error(), lock_workspace(workspace) as experiment:
        write_dvcignore_files(workspace)
        check_can_write_results(workspace)
        write_all_fingerprints(experiment)


@contextmanager
def _exit_on_expected_error() -> Iterator[None]:
    """Exit with a one-line message instead of a traceback."""
    try:
        yield
    except (UnmaskError, OSError) as error:
        sys.exit(format_error_line(error))
    except KeyboardInterrupt:
        sys.exit(INTERRUPTION_LINE)
