"""Summarize evaluations: each model's worst case over all attacks, averaged over seeds."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

from unmask.errors import check_format_version
from unmask.evaluation.metrics import RobustnessMetrics, merge_worst_case
from unmask.evaluation.robustness_curve import merge_min_distances
from unmask.evaluation.verdict_rule import Verdict, migrate_verdict, select_worst_verdict
from unmask.reporting.formatting import replace_greek_names

FORMAT_VERSION = 3  # 1 had other names for the verdicts; 1 and 2 had only one threat model
ROBUST_ACCURACY, REJECT_ROBUST_ACCURACY = "robust_accuracy", "robust_or_rejected"


@dataclass(frozen=True)
class ModelEvaluation:
    """The results for one model at one seed."""

    name: str
    audit: RobustnessMetrics
    attacks: dict[str, RobustnessMetrics]
    rejection_rates: dict[str, float]  # by outlier set
    pgd_name: str | None = None  # the key of standard PGD in `attacks`
    # The indices of the images that each diagnostic attacked successfully.
    diagnostic_successes: dict[str, list[int]] = field(default_factory=dict)
    ood_metrics: dict[str, float] = field(default_factory=dict)  # AUROC and FPR
    min_distances: Sequence[float] = ()  # of the leading images; infinite where none was found
    # The worst case under each further threat model, by its name.
    threats: dict[str, RobustnessMetrics] = field(default_factory=dict)

    @cached_property
    def worst_case(self) -> RobustnessMetrics:
        """The worst case per image over the audit, attacks, diagnostics and minimum distances."""
        merged = merge_worst_case(self.audit, self.attacks)
        diagnostic_by_index = {
            index: name for name, indices in self.diagnostic_successes.items() for index in indices
        }
        merged = merged.with_successes(
            [diagnostic_by_index.get(index, "") for index in range(len(merged))]
        )
        merged = merge_min_distances(merged, self.min_distances)
        if self.pgd_name is None:
            return merged
        return merged.with_measured_pgd(self.attacks[self.pgd_name])

    @property
    def verdict(self) -> Verdict:
        assert self.worst_case.verdict is not None
        return self.worst_case.verdict

    @property
    def metrics(self) -> dict[str, float]:
        worst_case = self.worst_case
        metrics = {
            "clean_accuracy": worst_case.clean_accuracy,
            **{name: result.robust_accuracy for name, result in self.attacks.items()},
            "audit": self.audit.robust_accuracy,
            "robust_accuracy": worst_case.robust_accuracy,
            **{
                get_threat_metric_name(name): result.robust_accuracy
                for name, result in self.threats.items()
            },
            "masking_suspected": float(worst_case.masking_suspected),
        }
        if worst_case.reject_class is not None:
            metrics["clean_rejection"] = worst_case.clean_rejection
            metrics["worst_case_error"] = worst_case.worst_case_error
        if self.audit.single_draw_accuracy is not None:
            metrics["single_draw_accuracy"] = self.audit.single_draw_accuracy
        metrics |= {f"rejected_{name}": rate for name, rate in self.rejection_rates.items()}
        return metrics | self.ood_metrics


def get_threat_metric_name(threat_name: str) -> str:
    return f"{ROBUST_ACCURACY}_{threat_name}"


def group_by_model(evaluations: Iterable[ModelEvaluation]) -> dict[str, list[ModelEvaluation]]:
    """Return each model's evaluations, one per seed."""
    evaluations_by_model: dict[str, list[ModelEvaluation]] = {}
    for evaluation in evaluations:
        evaluations_by_model.setdefault(evaluation.name, []).append(evaluation)
    return evaluations_by_model


def rename_reject_metrics(
    metrics: dict[str, float], attack_names: Iterable[str]
) -> dict[str, float]:
    """Give the accuracies under attack distinct names if the model has a reject option.

    Such a model is also robust when it rejects the adversarial example. With distinct names,
    sorting a shared column never ranks it against models that cannot reject.
    """
    if "clean_rejection" not in metrics:
        return metrics
    new_names = {name: f"{name}_or_rejected" for name in (*attack_names, "audit")}
    for name in metrics:
        if name.startswith(ROBUST_ACCURACY):  # also under a further threat model
            new_names[name] = name.replace(ROBUST_ACCURACY, REJECT_ROBUST_ACCURACY, 1)
    new_names |= {f"{old}_std": f"{new}_std" for old, new in new_names.items()}
    return {new_names.get(name, name): value for name, value in metrics.items()}


@dataclass(frozen=True)
class SummaryRow:
    """One model's metrics over all seeds."""

    name: str
    verdict: str  # the worst over seeds
    means: dict[str, float]
    deviations: dict[str, float]  # sample standard deviations; empty for a single seed
    outlier_sets: list[str]
    warnings: list[str]

    @property
    def label(self) -> str:
        return replace_greek_names(self.name)

    @property
    def may_reject(self) -> bool:
        return "clean_rejection" in self.means

    def to_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "verdict": self.verdict,
            "means": dict(self.means),
            "deviations": dict(self.deviations),
            "outlier_sets": list(self.outlier_sets),
            "warnings": list(self.warnings),
        }

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        return cls(
            name=data["name"],
            verdict=migrate_verdict(data["verdict"]),
            means=data["means"],
            deviations=data["deviations"],
            outlier_sets=data["outlier_sets"],
            warnings=data["warnings"],
        )


@dataclass(frozen=True)
class Summary:
    """The results table of a run, with one row per model."""

    eps: float
    norm: str
    image_count: int
    seed_count: int
    attack_headers: dict[str, str]  # column headers, by attack name
    pgd_name: str | None  # the key of standard PGD in `attack_headers`
    rows: list[SummaryRow]
    threat_headers: dict[str, str] = field(default_factory=dict)  # by further threat model's name
    threat_qualifiers: Sequence[str] = ()  # of the main threat model, such as "targeted"

    @classmethod
    def from_evaluations(
        cls,
        evaluations: list[ModelEvaluation],
        attack_headers: dict[str, str],
        threat_headers: dict[str, str] | None = None,
    ) -> Self:
        evaluations_by_model = group_by_model(evaluations)
        first = evaluations[0]
        return cls(
            eps=first.audit.eps,
            norm=first.audit.norm,
            image_count=len(first.audit),
            seed_count=len(evaluations_by_model[first.name]),
            attack_headers=attack_headers,
            pgd_name=first.pgd_name,
            rows=[_aggregate_seeds(group) for group in evaluations_by_model.values()],
            threat_headers=threat_headers or {},
            threat_qualifiers=first.audit.threat_qualifiers,
        )

    def group_by_reject_option(self) -> dict[bool, list[SummaryRow]]:
        """Group the rows by `may_reject`, with False first. Empty groups are omitted."""
        groups: dict[bool, list[SummaryRow]] = {False: [], True: []}
        for row in self.rows:
            groups[row.may_reject].append(row)
        return {may_reject: rows for may_reject, rows in groups.items() if rows}

    def get_metrics(self) -> dict[str, dict[str, float]]:
        """Return each model's means, and its standard deviations with the suffix `_std`."""
        return {
            row.name: row.means | {f"{name}_std": value for name, value in row.deviations.items()}
            for row in self.rows
        }

    def to_dict(self) -> dict[str, Any]:
        return {
            "format": FORMAT_VERSION,
            "eps": self.eps,
            "norm": self.norm,
            "images": self.image_count,
            "seeds": self.seed_count,
            "attacks": dict(self.attack_headers),
            "plain": self.pgd_name,
            "threats": dict(self.threat_headers),
            "qualifiers": list(self.threat_qualifiers),
            "lines": [row.to_dict() for row in self.rows],
        }

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        check_format_version(data["format"], FORMAT_VERSION, "this summary")
        return cls(
            eps=data["eps"],
            norm=data["norm"],
            image_count=data["images"],
            seed_count=data["seeds"],
            attack_headers=data["attacks"],
            pgd_name=data["plain"],
            rows=[SummaryRow.from_dict(row) for row in data["lines"]],
            threat_headers=data.get("threats", {}),
            threat_qualifiers=tuple(data.get("qualifiers", ())),
        )


def _aggregate_seeds(evaluations: list[ModelEvaluation]) -> SummaryRow:
    """Combine one model's evaluations. A metric that some seed lacks is omitted."""
    seed_metrics = [evaluation.metrics for evaluation in evaluations]
    means, deviations = {}, {}
    for name in seed_metrics[0]:
        if all(name in metrics for metrics in seed_metrics):
            values = [metrics[name] for metrics in seed_metrics]
            means[name] = round(statistics.mean(values), 6)
            if len(values) > 1:
                deviations[name] = round(statistics.stdev(values), 6)
    warnings = (text for evaluation in evaluations for text in evaluation.worst_case.warnings)
    return SummaryRow(
        name=evaluations[0].name,
        verdict=str(select_worst_verdict(evaluation.verdict for evaluation in evaluations)),
        means=means,
        deviations=deviations,
        outlier_sets=list(evaluations[0].rejection_rates),
        warnings=list(dict.fromkeys(warnings)),
    )
