"""Save a sweep's summary in the job store, export it to `results/sweep`, and log it to MLflow."""

import json
from collections.abc import Callable
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from unmask.jobs.graph.job import KEY_LENGTH, Job
from unmask.jobs.hashing.code_version import CodeVersion
from unmask.jobs.hashing.digests import compute_file_digest, compute_value_digest
from unmask.jobs.store.job_store import JobStore
from unmask.jobs.store.manifest import ManagedDirectory
from unmask.jobs.store.records import JobResult
from unmask.jobs.sweep.trial_tracking import write_ranked_trial
from unmask.jobs.tracking.mlflow_client import RunData, RunWriter
from unmask.jobs.tracking.tracker import Tracker
from unmask.jobs.workspace import REPORT, SUMMARY, Workspace
from unmask.reporting.formatting import sanitize_file_name
from unmask.reporting.heat_maps import draw_heat_maps
from unmask.reporting.html_report import HtmlReport
from unmask.reporting.summary import rename_reject_metrics
from unmask.reporting.sweep_summary import (
    METRIC_HEADERS,
    SweepSummary,
    TrialSummary,
    render_tie_report,
)
from unmask.reporting.table_export import write_csv
from unmask.runtime import get_environment_info

SWEEP_JOB_KIND = "sweep"


def create_summary_job(data: dict[str, Any]) -> Job:
    """The job's key includes the digest of the summary `data`, so a repeated sweep has the same."""
    spec = {name: data[name] for name in ("defence", "objective", "search")}
    code = CodeVersion(compute_value_digest(data))
    return Job(SWEEP_JOB_KIND, f"sweep {data['defence']}", spec, code)


def store_sweep_summary(
    summary: SweepSummary, report: HtmlReport | None, store: JobStore
) -> JobResult:
    """Store the summary, its tables and heat maps, and the winner's `report` if there is one."""
    job = create_summary_job(summary.to_dict())
    if store.get(job) is None:
        with store.create_staging_directory() as directory:
            (directory / SUMMARY).write_text(json.dumps(summary.to_dict(), indent=1) + "\n")
            write_csv(directory / "table.csv", summary.build_csv_rows())
            (directory / "table.tex").write_text(summary.format_latex(), "utf-8")
            heat_maps_path = directory / "heat-maps.png"
            draw_heat_maps(summary, heat_maps_path)
            if report:
                html = replace(report, sweep=summary, heat_maps_path=heat_maps_path).render()
            else:
                html = render_tie_report(summary, heat_maps_path)
            (directory / REPORT).write_text(html, "utf-8")
            store.commit(job, directory, {}, get_environment_info("cpu"))
    return store.require_result(job)


def export_sweep(
    result: JobResult, workspace: Workspace, name: str | None, notify: Callable[[str], object]
) -> Path:
    """Copy the result's files to `results/sweep/NAME`, and return that directory.

    Without a `name`, the directory is chosen so that no other sweep's files are replaced.
    """
    if name:
        directory = workspace.sweep_results_directory / name
    else:
        directory = _find_default_directory(result, workspace)
    files = {file_name: result.directory / file_name for file_name in result.record.files}
    ManagedDirectory(workspace, directory).write(files, notify)
    return directory


def _find_default_directory(result: JobResult, workspace: Workspace) -> Path:
    """Return the first of `DEFENSE`, `DEFENSE-2`, ... that is unused or holds this same sweep."""
    stem = sanitize_file_name(result.record.spec["defence"])
    digest = result.record.files[SUMMARY]
    names = (f"{stem}-{suffix}" if suffix > 1 else stem for suffix in count(1))
    paths = (workspace.sweep_results_directory / name for name in names)
    return next(
        path
        for path in paths
        if not path.exists()
        or ManagedDirectory(workspace, path).read_manifest().get(SUMMARY) == digest
    )


def find_sweep_name(result: JobResult, workspace: Workspace) -> str:
    """Return the name under which the sweep was exported, or else its defense's name."""
    for path in sorted(workspace.sweep_results_directory.glob(f"*/{SUMMARY}")):
        if compute_file_digest(path) == result.record.files[SUMMARY]:
            return path.parent.name
    return str(result.record.spec["defence"])


def log_sweep(result: JobResult, name: str, tracker: Tracker) -> None:
    """Log a run with the sweep's files and test result, and each trial's result after ranking."""
    record = result.record
    summary = SweepSummary.from_dict(json.loads((result.directory / SUMMARY).read_text()))
    trials = [_identify_earlier_trial(trial, summary, record.key) for trial in summary.trials]
    params, metrics, tags = dict(record.spec), summary.test_metrics, {"sweep": name}
    if test_summary := summary.test_summary:
        params |= trials[0].model_params
        tags |= {"split": "test", "verdict": test_summary.rows[0].verdict}
        means = test_summary.rows[0].means
        metrics = metrics or {metric: means[metric] for metric in METRIC_HEADERS if metric in means}
    sweep_run = RunData(
        record.key,
        f"sweep {name}",
        SWEEP_JOB_KIND,
        params,
        [(metric, value, 0) for metric, value in rename_reject_metrics(metrics, ()).items()],
        tags,
        [result.directory / file_name for file_name in record.files],
    )

    def write_runs(writer: RunWriter) -> None:
        for trial in trials:
            write_ranked_trial(writer, trial, name)
        if not writer.has_finished(record.key):
            writer.write_run(sweep_run)
        elif writer.runs_by_key[record.key].tags.get("sweep") != name:
            writer.rename_run(record.key, sweep_run.name)
            writer.log_batch(record.key, sweep_run.metrics, tags)

    tracker.enqueue_write(write_runs)


def _identify_earlier_trial(
    trial: TrialSummary, summary: SweepSummary, sweep_key: str
) -> TrialSummary:
    """Before format 3, a trial's run had a key that was specific to its sweep."""
    if trial.key:
        return trial
    key = compute_value_digest([sweep_key, trial.name])[:KEY_LENGTH]
    return replace(trial, key=key, model_params=summary.shorten_param_names(trial.params))
