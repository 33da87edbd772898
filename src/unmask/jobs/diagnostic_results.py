"""Combine the results of a diagnostic's jobs into one table and one figure."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from unmask.diagnostics.result import (
    DIAGNOSTICS_WITH_AUDIT_ROW,
    MASKING_CURVES,
    OUTLIERS,
    Findings,
    masking_curves,
)
from unmask.evaluation.metrics import RobustnessMetrics
from unmask.jobs.config.evaluation_spec import DiagnosticConfig
from unmask.jobs.graph.diagnostic_jobs import TableJob
from unmask.jobs.graph.evaluation_jobs import ModelEvaluationJobs
from unmask.jobs.graph.experiment import Experiment
from unmask.jobs.hashing.digests import compute_value_digest
from unmask.jobs.tasks.schemas import TrainingSpec
from unmask.reporting.diagnostic_images import IMAGE_KINDS
from unmask.reporting.diagnostic_plots import get_image_path, save_findings
from unmask.reporting.figures import list_figure_paths

WorstCases = Sequence[tuple[ModelEvaluationJobs, RobustnessMetrics]]  # one per model and seed
_MaskingCurveData = dict[tuple[float, float, int], RobustnessMetrics]  # by eta, delta and steps


def save_diagnostic(
    config: DiagnosticConfig, worst_cases: WorstCases, experiment: Experiment, directory: Path
) -> list[Path]:
    """Write the diagnostic's table, chart and images to `directory`, and return their paths."""
    worst_cases = [(jobs, metrics) for jobs, metrics in worst_cases if jobs.name in config.models]
    if config.name == MASKING_CURVES:
        return save_findings(_build_masking_curves(worst_cases), directory)
    findings_by_model: dict[str, list[Findings]] = {}
    image_paths = []

    def load_findings(model: str, job: TableJob) -> Findings:
        """Read the job's table. For the model's first seed, also copy its images."""
        job_result = experiment.store.require_result(job)
        is_first_seed = not findings_by_model.get(model)
        for kind in IMAGE_KINDS:
            if is_first_seed and f"{kind}.png" in job_result.record.files:
                image_path = get_image_path(directory, config.name, model, kind)
                for path in list_figure_paths(image_path):
                    shutil.copyfile(job_result.directory / f"{kind}{path.suffix}", path)
                image_paths.append(image_path)
        rows = [dict(row) for row in job_result.result["table"]]
        return Findings(config.name, job_result.result["images"], rows)

    for job in experiment.evaluation_jobs.list_standalone_jobs(config.name):
        findings = load_findings("", job)
        findings_by_model.setdefault("", []).append(findings)
    for jobs, worst_case in worst_cases:
        if config.name == OUTLIERS and jobs.rejection_job:
            findings = load_findings(jobs.name, jobs.rejection_job)
        else:
            findings = load_findings(jobs.name, jobs.diagnostic_jobs[config.name])
        if config.name in DIAGNOSTICS_WITH_AUDIT_ROW:
            findings = findings.append_audit_row(worst_case)
        findings_by_model.setdefault(jobs.name, []).append(findings)
    return save_findings(findings_by_model, directory) + image_paths


def _build_masking_curves(worst_cases: WorstCases) -> dict[str, list[Findings]]:
    """Return the curves for each seed, by group of models.

    The models of a group share the network and the training settings. If there are several groups,
    each is labeled with the name of its first model.
    """
    group_name_by_digest: dict[str, str] = {}
    groups: dict[str, dict[int, _MaskingCurveData]] = {}
    for jobs, worst_case in worst_cases:
        spec: TrainingSpec = jobs.model_job.spec
        digest = compute_value_digest([spec["architecture"], spec["network"], spec["train"]])
        group_name = group_name_by_digest.setdefault(digest, jobs.name)
        curve_data = groups.setdefault(group_name, {}).setdefault(jobs.seed, {})
        options = spec["options"]
        curve_data[options["eta"], options["delta"], options["steps"]] = worst_case
    curves = {}
    for group_name, data_by_seed in groups.items():
        label = f"trained like {group_name}" if len(groups) > 1 else ""
        curves[label] = [masking_curves(curve_data) for curve_data in data_by_seed.values()]
    return curves
