"""Compute one job in this process, and commit its result to the store."""

import importlib
from collections.abc import Callable

from unmask.errors import UnmaskError
from unmask.jobs.graph.job import Job
from unmask.jobs.graph.kinds import DRIVER_KINDS, get_task_module
from unmask.jobs.hashing.dependency_recorder import (
    DependencyRecorder,
    check_inputs,
    check_unmask_code,
)
from unmask.jobs.store.job_store import JobStore
from unmask.jobs.store.resume_state import ResumeState
from unmask.jobs.tasks.context import EpochReporter, TaskContext
from unmask.runtime import get_environment_info


def compute_job(
    job: Job,
    store: JobStore,
    device: str,
    report_progress: Callable[[float], None],
    rank: int = 0,
    report_epoch: EpochReporter = lambda *_: None,
) -> str | None:
    """Return the result's key. Only rank 0 stores a result; other ranks return None."""
    check_unmask_code(job.code)
    task_module = importlib.import_module(get_task_module(job.kind))
    inputs = {name: file.path for name, file in job.inputs.items()}
    recorder = DependencyRecorder(job, store.state_directory)
    resume_state = ResumeState(store, job, device)
    recorder.add_dependencies(resume_state.restore())
    with store.create_staging_directory() as staging_directory:
        context = TaskContext(
            job.spec,
            inputs,
            staging_directory,
            device,
            report_progress,
            resume_state.path,
            on_resume_state_saved=lambda: resume_state.publish(recorder.get_dependencies()),
            rank=rank,
            track_file=recorder.track_file,
            report_epoch=report_epoch,
        )
        with recorder.record():
            result = task_module.run(context)
        if rank != 0:
            return None
        check_unmask_code(job.code)
        if job.kind in DRIVER_KINDS:  # all other jobs read their inputs from the store
            check_inputs(job, store.state_directory / "digests")
        key = store.commit(
            job,
            staging_directory,
            result,
            get_environment_info(device),
            recorder.get_dependencies(),
        )
    if not job.resume_key:
        resume_state.remove()
    return key


def format_error(error: BaseException) -> str:
    return str(error) if isinstance(error, UnmaskError) else f"{type(error).__name__}: {error}"
