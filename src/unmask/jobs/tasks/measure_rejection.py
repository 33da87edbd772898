"""Measure a model's rejection rates on the full test set and on each held-out outlier set."""

from unmask.diagnostics.api import run_diagnostic
from unmask.diagnostics.context import DiagnosticContext
from unmask.diagnostics.result import OUTLIERS
from unmask.evaluation.evaluator import Evaluator
from unmask.jobs.tasks.context import TaskContext
from unmask.jobs.tasks.diagnostic_io import load_outlier_tensors, save_diagnostic_result
from unmask.jobs.tasks.model_loading import get_model_tensors, load_job_model
from unmask.jobs.tasks.schemas import RejectionResult, RejectionSpec

OOD_COLUMN_BY_METRIC = {"auroc": "auroc", "fpr95": "fpr_at_95_tpr"}


def run(context: TaskContext[RejectionSpec]) -> RejectionResult:
    spec = context.spec
    model, reject_class = load_job_model(context, "model", spec["model"])
    evaluator = Evaluator(model=model, eps=0, reject_class=reject_class, seed=spec["seed"])
    outliers = load_outlier_tensors(context)
    images, labels = get_model_tensors(context.load_dataset("test"), spec["model"])
    diagnostic_context = DiagnosticContext(evaluator, images, labels, {}, outliers)
    findings = run_diagnostic(OUTLIERS, diagnostic_context, {})
    rows_by_set = dict(zip(outliers, findings.rows[1:], strict=True))  # row 0 is the test set
    rejection_rates = {}
    if reject_class is not None:
        rejection_rates = {name: row["rejection"] for name, row in rows_by_set.items()}
    ood_metrics = {
        f"{metric}_{name}": row[column]
        for name, row in rows_by_set.items()
        for metric, column in OOD_COLUMN_BY_METRIC.items()
    }
    result = save_diagnostic_result(context, findings)
    return {**result, "rejected": rejection_rates, "separation": ood_metrics}
