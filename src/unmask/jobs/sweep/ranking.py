"""Rank a sweep's trials by the worst case over all attacks on their models."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from unmask.evaluation.metrics import RobustnessMetrics, merge_worst_case
from unmask.evaluation.verdict_rule import select_worst_verdict
from unmask.jobs.privacy import redact_credentials
from unmask.jobs.sweep.trial import SweepTrial
from unmask.jobs.tracking.model_metrics import average_metrics
from unmask.reporting.summary import ModelEvaluation
from unmask.reporting.sweep_summary import TrialSummary


def compute_score(seed_results: Sequence[RobustnessMetrics], objective: str) -> float:
    """Return the mean of `objective`, minus 1 if any seed's accuracy is near chance.

    A model that has learned nothing is hard to attack, so the penalty ranks it last.
    """
    score = average_metrics(seed_results)[objective]
    if any(result.is_near_chance for result in seed_results):
        score -= 1
    return score


class TrialRanking:
    """The completed trials, best first.

    Trials that differ only in their attacks share a model. Each is scored by that model's worst
    case over all those trials; otherwise the trial with the weakest attack would rank first.
    """

    def __init__(self, trials: Iterable[SweepTrial], objective: str) -> None:
        self._objective = objective
        trials = list(trials)
        results_by_model = defaultdict[str, list[RobustnessMetrics]](list)
        for trial in trials:
            for evaluations in (trial.quick_evaluations, trial.thorough_evaluations):
                for model_key, evaluation in evaluations.items():
                    results_by_model[model_key].append(evaluation.worst_case)
        self._worst_case_by_model = {
            model_key: merge_worst_case(
                first, {f"trial {index}": result for index, result in enumerate(others)}
            )
            for model_key, (first, *others) in results_by_model.items()
        }
        keyed_trials = [
            (self._compute_sort_key(trial), trial) for trial in trials if trial.is_ranked
        ]
        keyed_trials.sort(key=lambda pair: (pair[0], not pair[1].thorough_evaluations))
        self.ranked_trials = [trial for _, trial in keyed_trials]
        # The winner, or all trials that are tied for the first rank.
        self.best_trials = [trial for key, trial in keyed_trials if key == keyed_trials[0][0]]

    def get_evaluations(self, trial: SweepTrial) -> list[ModelEvaluation]:
        """Return each seed's evaluation, merged with all other results for the same model."""
        evaluations = []
        for model_key, evaluation in trial.quick_evaluations.items():
            pooled_results = {"other audits": self._worst_case_by_model[model_key]}
            audit = merge_worst_case(evaluation.audit, pooled_results)
            evaluations.append(replace(evaluation, audit=audit))
        return evaluations

    def get_worst_cases(self, trial: SweepTrial) -> list[RobustnessMetrics]:
        return [evaluation.worst_case for evaluation in self.get_evaluations(trial)]

    def _compute_sort_key(self, trial: SweepTrial) -> tuple[float, ...]:
        """Of equal scores, the higher clean accuracy ranks first, then the stronger attack."""
        score = compute_score(self.get_worst_cases(trial), self._objective)
        metrics = average_metrics(trial.quick_worst_cases)
        return -score, -metrics["clean_accuracy"], metrics["robust_accuracy"]


def summarize_trial(trial: SweepTrial, ranking: TrialRanking | None = None) -> TrialSummary:
    """Without a `ranking`, the metrics are those of the trial's own quick evaluation."""
    summary = TrialSummary(
        trial.name,
        trial.params,
        {},
        f"stopped after epoch {trial.last_rung_epoch}",
        key=trial.key,
        model_params=trial.model_params,
        job_keys=sorted(trial.job_keys),
    )
    if trial.error_message:
        return replace(
            summary, outcome="failed", error_message=redact_credentials(trial.error_message)
        )
    if not trial.quick_evaluations:
        return summary
    evaluations = ranking.get_evaluations(trial) if ranking else trial.quick_evaluations.values()
    return replace(
        summary,
        metrics=average_metrics([evaluation.worst_case for evaluation in evaluations]),
        outcome=str(select_worst_verdict(evaluation.verdict for evaluation in evaluations)),
        is_finalist=bool(trial.thorough_evaluations),
    )
