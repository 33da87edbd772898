"""Replay a sweep's searcher and scheduler without Ray, to find the stored results of its trials."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from itertools import batched
from types import SimpleNamespace
from typing import Any

from ray.tune.schedulers import TrialScheduler

from unmask.errors import InputError
from unmask.jobs.graph.experiment import Experiment
from unmask.jobs.graph.job import Job, JobsFailedError
from unmask.jobs.sweep import search
from unmask.jobs.sweep.controller import SweepController
from unmask.jobs.sweep.search_space import SearchSpace, TrialParams
from unmask.jobs.sweep.trial_runner import TrialReport, TrialRunner


async def replay_search(space: SearchSpace, runner: TrialRunner) -> list[TrialParams]:
    """Advance the trials one after another. The decisions equal those of `run_tuner`."""
    scheduler: Any = search.create_scheduler(space)  # it uses only the ids of Tune's trials
    all_params: list[TrialParams] = []

    async def run_trial(config: TrialParams) -> TrialReport:
        trial = SimpleNamespace(trial_id=len(all_params))
        all_params.append(params := space.round_config(config))
        scheduler.on_trial_add(None, trial)
        report: TrialReport = {"progress": 0}
        while True:
            report = await runner.advance_trial(space, params, report["progress"])
            if report.get("done", True):  # also after a failure
                return report
            if scheduler.on_trial_result(None, trial, report) == TrialScheduler.STOP:
                return report

    if space.search_method != "optuna":
        for config in search.iter_variants(space):
            await run_trial(config)
        return all_params
    searcher = search.create_optuna_searcher(space)
    searcher.set_search_properties(None, None, search.build_param_space(space))
    trial_ids = map(str, range(space.trial_count))
    for batch in batched(trial_ids, space.settings.at_once, strict=False):
        configs: dict[str, Any] = {trial_id: searcher.suggest(trial_id) for trial_id in batch}
        for trial_id, config in configs.items():
            report = await run_trial(config)
            searcher.on_trial_complete(trial_id, report, error="error_message" in report)
    return all_params


def replay_sweep(experiment: Experiment, visit: Callable[[list[Job]], object]) -> None:
    """Call `visit` with each batch of jobs before the batch is looked up in the store."""

    async def look_up_jobs(jobs: list[Job]) -> None:
        visit(jobs)
        if not all(map(experiment.store.get, jobs)):
            raise JobsFailedError("not in the store")

    with suppress(JobsFailedError, InputError):  # a sweep that cannot run has no jobs
        controller = SweepController(experiment, SearchSpace(experiment), look_up_jobs)
        asyncio.run(controller.run(replay_search))


async def is_search_stored(experiment: Experiment, space: SearchSpace) -> bool:
    """Return whether the store has the results of all jobs that the trials need."""

    async def look_up_jobs(jobs: list[Job]) -> None:
        if not all(map(experiment.store.get, jobs)):
            raise _MissingJobError

    try:
        await replay_search(space, SweepController(experiment, space, look_up_jobs).runner)
    except _MissingJobError:
        return False
    return True


class _MissingJobError(Exception):
    """Unlike `JobsFailedError`, it ends the whole replay."""
