"""Rank the candidate outlier sets for dustbin training, using their training splits."""

from unmask.diagnostics.outlier_detection import rank_outliers
from unmask.jobs.tasks.context import TaskContext
from unmask.jobs.tasks.diagnostic_io import load_outlier_tensors, save_diagnostic_result
from unmask.jobs.tasks.model_loading import load_job_model
from unmask.jobs.tasks.schemas import NaiveModelSpec, TableResult


def run(context: TaskContext[NaiveModelSpec]) -> TableResult:
    naive_model, _ = load_job_model(context, "naive", context.spec["naive"])
    findings = rank_outliers(naive_model, load_outlier_tensors(context))
    return save_diagnostic_result(context, findings)
