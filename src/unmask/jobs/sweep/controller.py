"""Run a sweep: the trials, a thorough audit of the finalists, and the test of the winner."""

import asyncio
from collections.abc import Awaitable, Callable

from unmask.jobs.graph.evaluation_jobs import ModelEvaluationJobs
from unmask.jobs.graph.experiment import Experiment
from unmask.jobs.graph.job import JobsFailedError
from unmask.jobs.sweep.ranking import TrialRanking
from unmask.jobs.sweep.search_space import SearchSpace, TrialParams
from unmask.jobs.sweep.trial import SweepTrial
from unmask.jobs.sweep.trial_runner import JobRunner, TrialRunner
from unmask.jobs.sweep.trial_tracking import TrialTracker
from unmask.jobs.tracking.model_metrics import average_metrics
from unmask.jobs.tracking.tracker import Tracker

# Runs the trials, and returns their parameters in the searcher's order.
SearchRunner = Callable[[SearchSpace, TrialRunner], Awaitable[list[TrialParams]]]


class SweepController:
    def __init__(
        self,
        experiment: Experiment,
        space: SearchSpace,
        run_jobs: JobRunner,
        tracker: Tracker | None = None,
    ) -> None:
        self._experiment = experiment
        self._space = space
        self._settings = space.settings
        self.runner = TrialRunner(
            experiment, run_jobs, TrialTracker(tracker), space.settings.early_stopping
        )
        self.trials: list[SweepTrial] = []

    def rank_trials(self) -> TrialRanking:
        return TrialRanking(self.trials, self._settings.objective)

    async def run(self, run_search: SearchRunner) -> list[ModelEvaluationJobs]:
        """Return the winner's completed test jobs for each seed, or none if there is a tie."""
        await self.runner.run_batches(self._experiment.iter_data_job_batches())
        names = map(self._space.format_trial_name, await run_search(self._space, self.runner))
        self.trials = [self.runner.trials_by_name[name] for name in dict.fromkeys(names)]
        await self._audit_finalists()
        best_trials = self.rank_trials().best_trials
        if not best_trials:
            message = next(trial.error_message for trial in self.trials if trial.error_message)
            raise JobsFailedError(f"no trial finished; the first failure was {message}")
        return await self._evaluate_on_test_split(best_trials[0]) if len(best_trials) == 1 else []

    async def _audit_finalists(self) -> None:
        """Audit the top trials thoroughly, then others until the winner or a tie is confirmed."""
        pending_trials = self.rank_trials().ranked_trials[: self._settings.finalists]
        while pending_trials:
            await asyncio.gather(*map(self._audit_finalist, pending_trials))
            top_trials = self.rank_trials().best_trials[:2]
            pending_trials = [trial for trial in top_trials if not trial.thorough_evaluations]

    async def _audit_finalist(self, trial: SweepTrial) -> None:
        try:
            trial.thorough_evaluations = await self.runner.evaluate_on_validation_split(
                trial, thorough=True
            )
        except JobsFailedError as error:
            trial.error_message = str(error)

    async def _evaluate_on_test_split(self, trial: SweepTrial) -> list[ModelEvaluationJobs]:
        """Use the thorough audit if the quick one missed adversarial examples for this model."""
        quick_metrics = average_metrics(trial.quick_worst_cases)
        pooled_metrics = average_metrics(self.rank_trials().get_worst_cases(trial))
        is_overestimated = self._settings.finalists > 0 and pooled_metrics != quick_metrics
        thorough = is_overestimated or self._experiment.params.evaluate.thorough
        return await self.runner.run_evaluation_jobs(trial, "test", thorough)
