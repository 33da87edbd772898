"""A model's metrics, under the names that they have in every kind of MLflow run and in Tune."""

import statistics
from collections.abc import Sequence

from unmask.evaluation.metrics import RobustnessMetrics
from unmask.reporting.summary import ModelEvaluation, rename_reject_metrics


def average_metrics(seed_results: Sequence[RobustnessMetrics]) -> dict[str, float]:
    def compute_mean(metric: str) -> float:
        return round(statistics.fmean(getattr(result, metric) for result in seed_results), 6)

    metrics = {
        name: compute_mean(name) for name in ("clean_accuracy", "pgd_accuracy", "robust_accuracy")
    }
    metrics["masking_gap"] = round(metrics["pgd_accuracy"] - metrics["robust_accuracy"], 6)
    if seed_results[0].reject_class is not None:
        metrics["clean_rejection"] = compute_mean("clean_rejection")
    return metrics


def build_model_metrics(evaluation: ModelEvaluation) -> dict[str, float]:
    """The standard PGD's result is named `pgd_accuracy`, whatever the attack's name is."""
    metrics = {
        name: value for name, value in evaluation.metrics.items() if name != evaluation.pgd_name
    }
    if evaluation.worst_case.pgd_accuracy is not None:
        metrics = average_metrics([evaluation.worst_case]) | metrics
    return rename_reject_metrics(metrics, evaluation.attacks)
