"""Build the HTML report of a run or a sweep from the job store."""

import io
from collections.abc import Iterator, Sequence
from statistics import fmean

from unmask.diagnostics.result import BLACK_BOX
from unmask.evaluation.report_samples import REPORT_SAMPLES_FILE, ReportSamples
from unmask.jobs.config.loader import create_round_trip_yaml
from unmask.jobs.config.schema import Params
from unmask.jobs.graph import kinds
from unmask.jobs.graph.evaluation_jobs import ModelEvaluationJobs
from unmask.jobs.graph.experiment import Experiment
from unmask.jobs.graph.job import Job, has_kind
from unmask.jobs.report_inputs import collect_input_digests
from unmask.jobs.tasks.schemas import TrainingSpec
from unmask.reporting.html_report import HtmlReport
from unmask.reporting.published_results import (
    PublishedMetric,
    compare_with_published,
    normalize_dataset_name,
)
from unmask.reporting.summary import ModelEvaluation, Summary


def build_run_report(
    experiment: Experiment,
    evaluation_jobs: Sequence[ModelEvaluationJobs],
    evaluations: Sequence[ModelEvaluation],
    summary: Summary,
) -> HtmlReport:
    """Each model's sample images are those of its first seed."""
    store = experiment.store
    class_names = store.require_result(experiment.model_jobs.dataset_job).result["classes"]
    samples_by_model = {}
    output_names = {}
    for jobs in evaluation_jobs:
        if jobs.name not in samples_by_model:
            samples_file = store.require_result(jobs.audit_jobs[0]).get_file(REPORT_SAMPLES_FILE)
            samples_by_model[jobs.name] = ReportSamples.load(samples_file.path)
        if has_kind(jobs.model_job, kinds.IMPORTED_MODEL):
            output_indices = store.require_result(jobs.model_job).result["output_by_label"]
            output_names[jobs.name] = dict(zip(output_indices, class_names, strict=True))
    return HtmlReport(
        heading="Robustness evaluation",
        summary=summary,
        evaluations=evaluations,
        samples_by_model=samples_by_model,
        class_names=class_names,
        output_names=output_names,
        command="unmask init DIR && cd DIR && unmask run",
        versions=_collect_versions(experiment, evaluation_jobs),
        input_digests=collect_input_digests(experiment, evaluation_jobs),
        parameters=format_params(experiment.params, "sweep"),
        published_metrics=list(_iter_published_metrics(experiment, evaluation_jobs, summary)),
    )


def format_params(params: Params, *excluded_sections: str) -> str:
    """Return `params` as YAML. The `run` section is emptied, since it may name private hosts."""
    data = params.model_dump(mode="json", exclude_unset=True, exclude={"run", *excluded_sections})
    yaml, stream = create_round_trip_yaml(), io.StringIO()
    yaml.default_flow_style, yaml.width = None, 100
    yaml.dump(data | {"run": {}}, stream)
    return stream.getvalue()


def _collect_versions(
    experiment: Experiment, evaluation_jobs: Sequence[ModelEvaluationJobs]
) -> dict[str, str]:
    """Return each environment entry of the model and audit jobs, with all its distinct values."""
    versions: dict[str, set[str]] = {}
    for jobs in evaluation_jobs:
        for job in (jobs.model_job, *jobs.audit_jobs):
            for name, version in experiment.store.require_result(job).record.environment.items():
                versions.setdefault(name, set()).add(version)
    return {name: " and ".join(sorted(values)) for name, values in sorted(versions.items())}


def _iter_published_metrics(
    experiment: Experiment, evaluation_jobs: Sequence[ModelEvaluationJobs], summary: Summary
) -> Iterator[PublishedMetric]:
    data = experiment.params.data
    if data.keep or data.drop or data.size or data.channels or data.train:
        return  # the papers use the unmodified dataset
    headers = {"clean_accuracy": "Clean", "clean_rejection": "Rejected"} | summary.attack_headers
    for row in summary.rows:
        seed_jobs = [jobs for jobs in evaluation_jobs if jobs.name == row.name]
        model_job = seed_jobs[0].model_job
        if not has_kind(model_job, kinds.TRAINING):
            continue
        measured = {
            header: row.means[name] for name, header in headers.items() if name in row.means
        }
        seed_metrics = [_read_rejection_metrics(jobs, experiment) for jobs in seed_jobs]
        for name in seed_metrics[0]:
            measured[name] = fmean(metrics[name] for metrics in seed_metrics if name in metrics)
        black_box_settings = {}
        if black_box_job := seed_jobs[0].diagnostic_jobs.get(BLACK_BOX):
            black_box_settings = {**black_box_job.spec["threat"], **black_box_job.spec["options"]}
        yield from compare_with_published(
            row.label,
            normalize_dataset_name(data.source),
            model_job.spec,
            measured,
            _list_training_outlier_sets(model_job, experiment.params),
            black_box_settings,
        )


def _list_training_outlier_sets(model_job: Job[TrainingSpec], params: Params) -> list[str]:
    """Return the papers' names of the outlier sets on which `model_job` trains."""
    if "outliers" not in model_job.inputs:
        return []
    return [
        normalize_dataset_name(outlier_set.source)
        for name, outlier_set in params.outliers.items()
        if outlier_set.train and model_job.spec.get("outliers", name) == name
    ]


def _read_rejection_metrics(jobs: ModelEvaluationJobs, experiment: Experiment) -> dict[str, float]:
    """Return outlier rejection rates and black-box errors, named as in `published_results`."""
    store, outlier_sets = experiment.store, experiment.params.outliers
    metrics = {}
    if jobs.rejection_job:
        for name, rate in store.require_result(jobs.rejection_job).result["rejected"].items():
            metrics[f"Rejection rate on {normalize_dataset_name(outlier_sets[name].source)}"] = rate
    if BLACK_BOX in jobs.diagnostic_jobs:
        for row in map(dict, store.require_result(jobs.diagnostic_jobs[BLACK_BOX]).result["table"]):
            metrics[f"Black-box {row['input']} error"] = row["error"]
    return metrics
