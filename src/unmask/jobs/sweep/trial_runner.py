"""Run a trial's jobs up to its next report: the audit at a rung, or the final evaluation."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from typing import Any

from unmask.errors import InputError
from unmask.evaluation.metrics import RobustnessMetrics
from unmask.jobs.graph.evaluation_jobs import ModelEvaluationJobs, iter_evaluation_batches
from unmask.jobs.graph.experiment import Experiment
from unmask.jobs.graph.job import Job, JobsFailedError
from unmask.jobs.results import read_evaluation
from unmask.jobs.sweep.ranking import compute_score
from unmask.jobs.sweep.search_space import SearchSpace, TrialParams
from unmask.jobs.sweep.trial import FULL_PROGRESS, SweepTrial, TrialJobs
from unmask.jobs.sweep.trial_tracking import TrialTracker, identify_trial
from unmask.jobs.tracking.model_metrics import average_metrics
from unmask.reporting.summary import ModelEvaluation

# Ensures that the store has a result for each job, or raises JobsFailedError.
JobRunner = Callable[[list[Job]], Awaitable[None]]
# The metrics, `score`, `epoch`, `progress` and `done`; or only `error_message`.
TrialReport = dict[str, Any]


class TrialRunner:
    """Holds the state of all trials. Trials with equal parameters share theirs.

    Args:
        experiment: Has the parameters of params.yaml.
        run_jobs: Computes the missing jobs, each once.
        tracker: Logs each trial to MLflow while it runs.
        has_rungs: Whether trials also report before the end of their training.
    """

    def __init__(
        self, experiment: Experiment, run_jobs: JobRunner, tracker: TrialTracker, has_rungs: bool
    ) -> None:
        self._experiment = experiment
        self._run_jobs = run_jobs
        self._tracker = tracker
        self._has_rungs = has_rungs
        self._may_reject: bool | None = None  # as in the first trial
        self.trials_by_name: dict[str, SweepTrial] = {}
        self.used_job_keys: set[str] = set()  # including the keys of partial trainings

    async def advance_trial(
        self, space: SearchSpace, params: TrialParams, progress: int
    ) -> TrialReport:
        """Return the trial's first report after `progress`, in percent of its epochs."""
        name = space.format_trial_name(params)
        trial = self.trials_by_name.setdefault(name, SweepTrial(name, params))
        try:
            jobs = await self._prepare_trial(trial, space)
            self._tracker.log_start(trial)
            rung = self._find_next_rung(jobs, progress)
            if rung is None:
                epoch, seed_results = jobs.epoch_count, await self._complete_trial(trial, jobs)
            else:
                epoch = jobs.list_rungs()[rung]
                seed_results = await self._audit_at_epoch(trial, jobs, epoch)
        except (JobsFailedError, InputError) as error:
            trial.error_message = str(error)
            identify_trial(trial, space)
            self._tracker.log_report(trial, {})
            return {"error_message": trial.error_message}
        metrics = average_metrics(seed_results)
        self._tracker.log_report(trial, metrics, epoch)
        return metrics | {
            "score": compute_score(seed_results, space.settings.objective),
            "epoch": epoch,
            "progress": rung or FULL_PROGRESS,
            "done": rung is None,
        }

    async def evaluate_on_validation_split(
        self, trial: SweepTrial, thorough: bool
    ) -> dict[str, ModelEvaluation]:
        """Return each seed's evaluation, by the key of its model's job."""
        assert trial.jobs is not None
        return {
            seed_jobs.model_job.key: read_evaluation(trial.jobs.experiment, seed_jobs)
            for seed_jobs in await self.run_evaluation_jobs(trial, "validation", thorough)
        }

    async def run_evaluation_jobs(
        self, trial: SweepTrial, split: str, thorough: bool
    ) -> list[ModelEvaluationJobs]:
        assert trial.jobs is not None
        list_evaluations = partial(trial.jobs.list_evaluation_jobs, split, thorough)
        await self.run_batches(iter_evaluation_batches(list_evaluations), trial)
        return list_evaluations()

    async def run_batches(
        self, batches: Iterable[list[Job]], owner: SweepTrial | None = None
    ) -> None:
        """Run the batches in order, and record their keys even if a job fails."""
        for batch in batches:
            if owner:
                self._tracker.assign_jobs(owner, batch)
            try:
                await self._run_jobs(batch)
            finally:
                keys = {(self._experiment.store.get(job) or job).key for job in batch}
                self.used_job_keys |= keys | {job.resume_key for job in batch if job.resume_key}
                if owner:
                    owner.job_keys |= keys

    async def _prepare_trial(self, trial: SweepTrial, space: SearchSpace) -> TrialJobs:
        if trial.jobs is None:
            jobs = TrialJobs(*space.build_experiment(trial.params), self._experiment.params)
            may_reject = jobs.model_spec.has_dustbin or jobs.model_spec.is_detector
            if self._may_reject not in (None, may_reject):
                raise InputError("only some trials may reject, so they are not comparable")
            self._may_reject = may_reject
            await self.run_batches(jobs.iter_job_batches("prepare", "interpolate"))
            trial.jobs = jobs
            identify_trial(trial, space)
        return trial.jobs

    def _find_next_rung(self, jobs: TrialJobs, progress: int) -> int | None:
        rungs = jobs.list_rungs() if self._has_rungs else {}
        rung = next((rung for rung in rungs if rung > progress), None)
        store = self._experiment.store
        if rung is None or all(map(store.get, jobs.list_intermediate_audit_jobs(rungs[rung]))):
            return rung
        # If another run has trained the model, stopping the trial would save nothing.
        return None if all(map(store.get, jobs.list_training_jobs())) else rung

    async def _audit_at_epoch(
        self, trial: SweepTrial, jobs: TrialJobs, epoch: int
    ) -> Sequence[RobustnessMetrics]:
        audit_jobs = jobs.list_intermediate_audit_jobs(epoch)
        await self.run_batches([audit_jobs], trial)
        trial.last_rung_epoch = max(epoch, trial.last_rung_epoch or 0)
        results = map(self._experiment.store.require_result, audit_jobs)
        return [RobustnessMetrics.from_dict(result.result["audit"]) for result in results]

    async def _complete_trial(
        self, trial: SweepTrial, jobs: TrialJobs
    ) -> Sequence[RobustnessMetrics]:
        await asyncio.gather(
            self.run_batches(jobs.iter_job_batches("surrogate")),
            self.run_batches(jobs.iter_job_batches("defend"), trial),
        )
        trial.quick_evaluations = await self.evaluate_on_validation_split(trial, thorough=False)
        return trial.quick_worst_cases
