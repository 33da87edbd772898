"""Run jobs as the trials of one Ray Tune experiment, which reads them from a queue."""

import os
import tempfile
from pathlib import Path
from typing import Any, Protocol

from ray import tune
from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from unmask.jobs.execution.worker import JobEvent, JobRequest, execute_request

MAX_RETRIES = 2  # after a worker or node failure; an exception in the job is not retried


class JobQueue(Protocol):
    def poll(self) -> None: ...
    def pop_request(self, block: bool) -> JobRequest | None: ...
    def should_release_workers(self) -> bool: ...
    def should_stop(self) -> bool: ...
    def handle_event(self, request: JobRequest, event: JobEvent) -> None: ...


def run_tune_jobs(queue: JobQueue, slot_count: int, temp_directory: Path) -> None:
    """Run jobs until `queue` signals a stop. Workers are reused, so each imports PyTorch once."""
    os.environ["TUNE_MAX_PENDING_TRIALS_PG"] = str(max(1, slot_count))
    with tempfile.TemporaryDirectory(dir=temp_directory) as storage_path:
        tune.Tuner(
            tune.with_resources(_run_trial, _get_trial_resources),
            tune_config=tune.TuneConfig(
                search_alg=_QueueSearcher(queue),
                scheduler=_WorkerPreservingScheduler(slot_count),
                num_samples=-1,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: str(trial.trial_id),
            ),
            run_config=tune.RunConfig(
                storage_path=storage_path,
                verbose=0,
                callbacks=[_EventForwarder(queue)],
                stop=_PollingStopper(queue),
                failure_config=tune.FailureConfig(max_failures=MAX_RETRIES),
            ),
        ).fit()


def make_failure_event(error: object) -> JobEvent:
    first_line = str(error or "no message").strip().partition("\n")[0]
    message = f"its worker died, possibly out of memory ({first_line})"
    return {"error_message": message, "traceback": str(error)}


def _get_trial_resources(config: dict[str, JobRequest]) -> tune.PlacementGroupFactory:
    return tune.PlacementGroupFactory([config["request"].resources.get_bundle()])


def _run_trial(config: dict[str, JobRequest]) -> None:
    request = config["request"]

    def send_event(event: JobEvent) -> None:
        tune.report(event)  # blocks until the driver has received it
        if request.resources.gpus and "error_message" in event:
            # After a device-side error, every CUDA call in this process fails.
            os._exit(1)

    execute_request(request, send_event)


class _QueueClient:
    def __init__(self, queue: JobQueue) -> None:
        super().__init__()
        self._queue = queue
        self._live_trial_count = 0

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles these objects to resume; jobs resume from the job store instead


class _QueueSearcher(_QueueClient, Searcher):
    def suggest(self, trial_id: str) -> Any:
        # With no live trial, Tune would sleep for a second before polling again.
        request = self._queue.pop_request(block=not self._live_trial_count)
        if request is None:
            if not self._live_trial_count or self._queue.should_release_workers():
                return self.FINISHED
            return None
        self._live_trial_count += 1
        return {"request": request}

    def on_trial_complete(self, *_: Any, **__: Any) -> None:
        self._live_trial_count -= 1

    def save_to_dir(self, *_: Any, **__: Any) -> None:
        pass


class _WorkerPreservingScheduler(FIFOScheduler):
    """Gives an idle worker to the oldest trial whose own worker is not already starting.

    Tune would kill that starting worker, so a run of short jobs would never get a second one.
    """

    def __init__(self, slot_count: int) -> None:
        super().__init__()
        self._slot_count = slot_count

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        trials = tune_controller.get_trials()
        pending_trials = [trial for trial in trials if trial.status == Trial.PENDING]
        running_count = sum(trial.status == Trial.RUNNING for trial in trials)
        starting_count = max(0, self._slot_count - running_count - 1)
        return next(iter(pending_trials[starting_count:] or pending_trials), None)


class _EventForwarder(_QueueClient, tune.Callback):
    def on_trial_result(self, *, trial: Any, result: JobEvent, **_: Any) -> None:  # type: ignore[override]
        if "error_message" in result:
            trial.max_failures = 0  # the worker may exit now, which must not retry the job
        if not result.get("done"):  # Tune repeats the last result
            self._queue.handle_event(trial.config["request"], result)

    def on_trial_error(self, *, trial: Any, **_: Any) -> None:  # type: ignore[override]
        if "error_message" not in trial.last_result:
            self._queue.handle_event(trial.config["request"], make_failure_event(trial.get_error()))


class _PollingStopper(_QueueClient, tune.Stopper):
    """Tune calls `stop_all` at each step of its event loop."""

    def __call__(self, trial_id: str, result: JobEvent) -> bool:
        return False

    def stop_all(self) -> bool:
        self._queue.poll()
        return self._queue.should_stop()
