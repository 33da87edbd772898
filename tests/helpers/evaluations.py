"""Create evaluation results without running a model."""

from dataclasses import replace

from unmask.evaluation.metrics import RobustnessMetrics
from unmask.reporting.summary import ModelEvaluation


def create_metrics(attack, robust_indices, image_count=100, **overrides):
    """Return the result of `attack` on images that are all classified correctly when clean."""
    robust_indices = set(robust_indices)
    metrics = RobustnessMetrics(
        attack=attack,
        eps=0.3,
        norm="linf",
        seed=0,
        classes=10,
        reject_class=None,
        clean_right=[True] * image_count,
        broken_by=["" if index in robust_indices else attack for index in range(image_count)],
    )
    return replace(metrics, **overrides)


def create_evaluation(pgd_robust_indices, audit_robust_indices, name="model", **overrides):
    audit = create_metrics("audit", audit_robust_indices, **overrides)
    attacks = {"pgd": create_metrics("pgd", pgd_robust_indices, **overrides)}
    return ModelEvaluation(name, audit, attacks, rejection_rates={}, pgd_name="pgd")
