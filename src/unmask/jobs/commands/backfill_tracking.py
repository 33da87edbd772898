"""`unmask track`: log every stored result that has no MLflow run."""

import tempfile
from pathlib import Path

from unmask.jobs.graph.dry_run import iter_planned_jobs
from unmask.jobs.results import write_results
from unmask.jobs.session import open_session
from unmask.jobs.sweep.outputs import SWEEP_JOB_KIND, find_sweep_name, log_sweep


def backfill_tracking() -> None:
    with open_session("track") as session, tempfile.TemporaryDirectory() as temp_directory:
        store, tracker = session.store, session.tracker
        planned_jobs = list(iter_planned_jobs(session.experiment))
        current_names = {}
        for planned in planned_jobs:
            if job_result := store.get(planned.job):
                current_names[job_result.key] = planned.job.name
        results = list(filter(None, map(store.get_by_key, store.list_local_keys())))
        for job_result in results:
            record = job_result.record
            if record.kind != SWEEP_JOB_KIND:
                name = current_names.get(record.key) or record.name or record.kind
                tracker.log_result(job_result, name)
        sweeps = [result for result in results if result.record.kind == SWEEP_JOB_KIND]
        for sweep in sorted(sweeps, key=lambda result: result.directory.stat().st_mtime):
            log_sweep(sweep, find_sweep_name(sweep, session.experiment.workspace), tracker)
        if all(planned.is_stored for planned in planned_jobs):
            write_results(session, Path(temp_directory))
        tracker.flush()
        session.console.print(f"MLflow has a run for each of the store's {len(results):,} results.")
