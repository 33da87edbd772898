"""Read the evaluation jobs' results, write them to `results/`, and log them to MLflow."""

import json
import math
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console

from unmask.evaluation.metrics import (
    RobustnessMetrics,
    concatenate_metrics,
    find_pgd_name,
    merge_worst_case,
)
from unmask.jobs.config.evaluation_spec import AttackConfig
from unmask.jobs.diagnostic_results import save_diagnostic
from unmask.jobs.graph.evaluation_jobs import ModelEvaluationJobs
from unmask.jobs.graph.experiment import Experiment
from unmask.jobs.graph.threat_jobs import ThreatJobs
from unmask.jobs.report_builder import build_run_report
from unmask.jobs.store.job_store import JobStore
from unmask.jobs.store.manifest import ManagedDirectory
from unmask.jobs.tasks.schemas import Serialized
from unmask.jobs.tracking.model_metrics import build_model_metrics
from unmask.jobs.workspace import DIAGNOSTICS, FULL_RUN_VARIABLE, REPORT, SUMMARY
from unmask.reporting.formatting import format_threat
from unmask.reporting.plots import draw_summary
from unmask.reporting.summary import ModelEvaluation, Summary
from unmask.reporting.table_export import write_csv
from unmask.reporting.tables import build_csv_rows, format_summary_latex, print_summary

if TYPE_CHECKING:
    from unmask.jobs.session import Session
    from unmask.jobs.stage import Stage


PAPER = "paper"  # the directory of further tables and figures
STEP_COUNT_ATTACKS = ("pgd", "cw", "g-pga", "i-fgs")  # their headers look like PGD-20
ATTACK_HEADERS = {
    "deepfool": "DeepFool",
    "cw-l2": "C&W-L2",
    "transfer": "Transfer",
    "square": "Square",
}


def publish(stage: Stage) -> None:
    """Write the results to a staging directory, then copy them to the workspace's `results/`."""
    session = stage.session
    workspace = session.experiment.workspace
    with session.store.create_staging_directory() as staging_directory:
        summary = write_results(session, staging_directory)
        files = {
            path.relative_to(staging_directory).as_posix(): path
            for path in staging_directory.rglob("*")
            if path.is_file()
        }
        ManagedDirectory(workspace, workspace.results_directory).write(files, session.console.print)
        session.tracker.flush()  # the tracker uploads from the staging directory
    if FULL_RUN_VARIABLE not in os.environ:  # `unmask run` prints the table when it ends
        print_results(summary, session.console)


def print_results(summary: Summary, console: Console) -> None:
    print_summary(summary, console)
    console.print(f"The report is results/{REPORT}", highlight=False)


def write_results(session: Session, directory: Path) -> Summary:
    """Write the tables, the plots and the report to `directory`, and log them to MLflow."""
    experiment = session.experiment
    evaluation_jobs = experiment.evaluation_jobs.list_model_evaluations()
    evaluations = [read_and_log_evaluation(session, jobs, experiment) for jobs in evaluation_jobs]
    summary = summarize_evaluations(evaluations, experiment)

    (directory / SUMMARY).write_text(json.dumps(summary.to_dict(), indent=1) + "\n")
    (directory / "metrics.json").write_text(json.dumps(summary.get_metrics(), indent=1) + "\n")
    write_csv(directory / "table.csv", build_csv_rows(summary))
    (directory / "table.tex").write_text(format_summary_latex(summary), "utf-8")
    paper_directory = directory / PAPER
    paper_directory.mkdir()
    draw_summary(summary, [directory / "robustness.png", paper_directory / "robustness.pdf"])

    (directory / DIAGNOSTICS).mkdir()
    (directory / DIAGNOSTICS / ".keep").touch()  # DVC warns about an empty output
    worst_cases = [
        (jobs, evaluation.worst_case)
        for jobs, evaluation in zip(evaluation_jobs, evaluations, strict=True)
    ]
    images = []
    for diagnostic in experiment.spec.diagnostics:
        paths = save_diagnostic(diagnostic, worst_cases, experiment, directory / DIAGNOSTICS)
        session.tracker.log_files("diagnostic", diagnostic.name, paths)
        images += [(path.stem.replace("_", " "), path) for path in paths if path.suffix == ".png"]

    report = build_run_report(experiment, evaluation_jobs, evaluations, summary)
    report = replace(report, diagnostic_images=images)
    (directory / REPORT).write_text(report.render(), "utf-8")
    for name, content in report.exports.files.items():
        (paper_directory / name).write_bytes(content)
    report_paths = [directory / name for name in (REPORT, "table.csv", "table.tex")]
    report_paths += sorted(paper_directory.iterdir())
    session.tracker.log_files("report", "report", report_paths)
    return summary


def summarize_evaluations(evaluations: list[ModelEvaluation], experiment: Experiment) -> Summary:
    headers = {attack.name: _format_attack_header(attack) for attack in experiment.spec.attacks}
    threat_headers = {
        str(threat.name): format_threat(threat.norm, threat.eps, threat.qualifiers)
        for threat in experiment.spec.threats
    }
    # Threat models that differ only in their mask, targets or attacks need distinct headers.
    header_counts = Counter(threat_headers.values())
    for name, header in threat_headers.items():
        if header_counts[header] > 1:
            threat_headers[name] = f"{header} ({name})"
    return Summary.from_evaluations(evaluations, headers, threat_headers)


def read_and_log_evaluation(
    session: Session, jobs: ModelEvaluationJobs, experiment: Experiment
) -> ModelEvaluation:
    """Read one model's evaluation, and log its jobs as children of the model's MLflow run."""
    tracker, threat = session.tracker, session.experiment.params.threat
    evaluation = read_evaluation(experiment, jobs)
    all_jobs = [jobs.model_job, *jobs.jobs]
    results = [session.store.require_result(job) for job in all_jobs]
    for job, result in zip(all_jobs, results, strict=True):
        tracker.log_result(result, job.name)
    model_result, *child_results = results
    tracker.nest_runs(child_results, model_result)
    tags = {
        "verdict": evaluation.verdict,
        "evaluated.eps": threat.eps,
        "evaluated.norm": threat.norm,
    }
    metrics = build_model_metrics(evaluation)
    tracker.log_evaluation(model_result, f"{jobs.name} seed={jobs.seed}", metrics, tags)
    return evaluation


def read_evaluation(experiment: Experiment, jobs: ModelEvaluationJobs) -> ModelEvaluation:
    """Assemble one model's evaluation from the stored results of `jobs`."""
    store = experiment.store
    audit, attacks = _read_attacks(store, jobs)
    rejection = store.require_result(jobs.rejection_job).result if jobs.rejection_job else None
    pgd_name = find_pgd_name(
        [{**shard_jobs[0].spec, "name": name} for name, shard_jobs in jobs.attack_jobs.items()]
    )
    diagnostic_successes = {
        name: store.require_result(job).result["broken"]
        for name, job in jobs.diagnostic_jobs.items()
    }
    if pgd_name is not None:
        audit = audit.with_measured_pgd(attacks[pgd_name])
    return ModelEvaluation(
        name=jobs.name,
        audit=audit,
        attacks=attacks,
        rejection_rates=rejection["rejected"] if rejection else {},
        pgd_name=pgd_name,
        diagnostic_successes=diagnostic_successes,
        ood_metrics=rejection["separation"] if rejection else {},
        min_distances=[
            math.inf if distance is None else distance
            for job in jobs.distance_jobs
            for distance in store.require_result(job).result["distances"]
        ],
        threats={
            name: merge_worst_case(*_read_attacks(store, threat_jobs))
            for name, threat_jobs in jobs.threat_jobs.items()
        },
    )


def _read_attacks(
    store: JobStore, jobs: ThreatJobs
) -> tuple[RobustnessMetrics, dict[str, RobustnessMetrics]]:
    """Return the metrics of the audit, and those of each attack by its name."""

    def merge_shards(results: Iterable[Serialized]) -> RobustnessMetrics:
        return concatenate_metrics([RobustnessMetrics.from_dict(result) for result in results])

    audit = merge_shards(store.require_result(job).result["audit"] for job in jobs.audit_jobs)
    return audit, {
        name: merge_shards(store.require_result(job).result["attack"] for job in shard_jobs)
        for name, shard_jobs in jobs.attack_jobs.items()
    }


def _format_attack_header(config: AttackConfig) -> str:
    """Return the conventional spelling of an attack's name. A custom name is kept."""
    steps = config.options.get("steps", "")
    has_default_name = config.name in (config.attack, f"{config.attack}-{steps}")
    if config.attack in STEP_COUNT_ATTACKS and has_default_name:
        header = f"{config.attack.upper()}-{steps}"
        restarts = config.options.get("restarts", 1)
        return header if restarts == 1 else f"{header} ×{restarts}"
    return ATTACK_HEADERS.get(config.name, config.name)
