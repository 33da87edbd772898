"""Run a sweep's trials with a Ray Tune `Tuner`."""

import asyncio
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile
from pathlib import Path
from typing import Any

from ray import tune
from ray.tune.experiment import Trial

from unmask.errors import UnmaskError
from unmask.jobs.execution.resources import count_max_concurrent_jobs
from unmask.jobs.execution.tune_runner import MAX_RETRIES
from unmask.jobs.session import Session
from unmask.jobs.sweep import search
from unmask.jobs.sweep.replay import is_search_stored, replay_search
from unmask.jobs.sweep.search_space import SearchSpace, TrialParams
from unmask.jobs.sweep.server_process import create_listener
from unmask.jobs.sweep.trainable import SweepTrainable, create_trainable_class
from unmask.jobs.sweep.trial import FULL_PROGRESS
from unmask.jobs.sweep.trial_runner import TrialReport, TrialRunner
from unmask.jobs.sweep.trial_server import serve_trials

NODE_SHARE = 0.001  # pins a trial to the driver's node
RUNG_POLL_SECONDS = 0.05


async def run_search(
    session: Session, space: SearchSpace, runner: TrialRunner
) -> list[TrialParams]:
    """Start Ray only if a trial has a job to run."""
    if await is_search_stored(session.experiment, space):
        return await replay_search(space, runner)
    return await run_tuner(session, space, runner)


async def run_tuner(session: Session, space: SearchSpace, runner: TrialRunner) -> list[TrialParams]:
    """Return the parameters of all trials, in the order in which the searcher suggested them."""
    temp_directory = session.join_ray()
    session.tracker.check_connection()
    concurrency = _count_concurrent_trials(session, space)
    monitor = _TrialMonitor()

    async def handle_request(request: dict[str, Any]) -> TrialReport:
        params = space.round_config(request["config"])
        report = await runner.advance_trial(space, params, request["progress"])
        if "error_message" in report:
            monitor.disable_retries(request["trial_id"])
        elif report["progress"] < FULL_PROGRESS:
            await monitor.wait_for_earlier_trials(request["trial_id"], report["progress"])
        return report

    # `Tuner.fit` blocks, and the main thread has to serve the trials and handle Ctrl-C.
    thread = session.exit_stack.enter_context(ThreadPoolExecutor(1))
    session.exit_stack.callback(monitor.stop_event.set)
    listener = create_listener(temp_directory)
    trainable = create_trainable_class(listener.getsockname(), NODE_SHARE)
    tuner = _create_tuner(trainable, space, concurrency, monitor, temp_directory)
    await serve_trials(listener, handle_request, asyncio.wrap_future(thread.submit(tuner.fit)))
    monitor.check_trials(space.trial_count)
    return [space.round_config(trial.config) for trial in monitor.trials]


def _count_concurrent_trials(session: Session, space: SearchSpace) -> int:
    """One trial more than there are workers, so that a job is always queued."""
    at_once, config = space.settings.at_once, session.experiment.params.run
    if space.search_method == "optuna":
        return at_once
    trial_count = count_max_concurrent_jobs(config, session.max_worker_count) + 1
    return max(trial_count, at_once) if config.ray_address else trial_count  # a cluster may grow


def _create_tuner(
    trainable: type[SweepTrainable],
    space: SearchSpace,
    concurrency: int,
    monitor: _TrialMonitor,
    temp_directory: Path,
) -> tune.Tuner:
    os.environ["TUNE_MAX_PENDING_TRIALS_PG"] = str(concurrency)  # a whole batch starts at once
    searcher = (
        search.create_optuna_searcher(space)
        if space.search_method == "optuna"
        else search.create_variant_generator(space, concurrency)
    )
    return tune.Tuner(
        trainable,
        param_space=search.build_param_space(space),
        tune_config=tune.TuneConfig(
            search_alg=searcher,
            scheduler=search.create_scheduler(space),
            num_samples=1 if space.search_method == "grid" else space.trial_count,
            reuse_actors=True,
            trial_dirname_creator=lambda trial: str(trial.trial_id),
        ),
        run_config=tune.RunConfig(
            storage_path=str(temp_directory / "sweep"),
            verbose=0,
            callbacks=[monitor],
            stop=monitor,
            failure_config=tune.FailureConfig(max_failures=MAX_RETRIES),
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        ),
    )


class _TrialMonitor(tune.Callback, tune.Stopper):
    """Gives the main thread access to the Tuner's trials, and lets it stop them."""

    def __init__(self) -> None:
        self.trials: list[Trial] = []
        self.stop_event = threading.Event()
        self._failed_trial_ids: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles this object to resume; a sweep resumes from the job store instead

    def on_step_begin(self, iteration: int, trials: list[Trial], **_: Any) -> None:
        self.trials = trials

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        return self.stop_event.is_set()

    def disable_retries(self, trial_id: str) -> None:
        """A trial whose job has failed would fail again."""
        self._failed_trial_ids.add(trial_id)
        next(trial for trial in self.trials if trial.trial_id == trial_id).max_failures = 0

    async def wait_for_earlier_trials(self, trial_id: str, progress: int) -> None:
        """ASHA compares a report with those before it, so they must arrive in the trials' order."""
        for trial in list(takewhile(lambda trial: trial.trial_id != trial_id, self.trials)):
            metadata = trial.run_metadata  # `trial.last_result` is not thread-safe
            while not trial.is_finished() and metadata.last_result.get("progress", 0) < progress:
                await asyncio.sleep(RUNG_POLL_SECONDS)

    def check_trials(self, expected_count: int) -> None:
        """`Tuner.fit` also returns normally if a trial's process has died repeatedly."""
        completed_count = sum(
            trial.status == Trial.TERMINATED or trial.trial_id in self._failed_trial_ids
            for trial in self.trials
        )
        if completed_count < expected_count:
            raise UnmaskError(
                f"Ray Tune completed {completed_count} of {expected_count} trials; finished jobs "
                "are kept; see .unmask/logs/sweep.log"
            )
