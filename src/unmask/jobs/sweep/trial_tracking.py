"""Log each trial as one MLflow run, from its start, with its jobs as child runs."""

from dataclasses import replace

from unmask.jobs.graph.job import KEY_LENGTH, Job
from unmask.jobs.hashing.digests import compute_value_digest
from unmask.jobs.sweep.ranking import summarize_trial
from unmask.jobs.sweep.search_space import SearchSpace
from unmask.jobs.sweep.trial import SweepTrial
from unmask.jobs.tracking.mlflow_client import PARENT_TAG, RunData, RunWriter
from unmask.jobs.tracking.models_view import EVALUATION_TAG, VIEW_NAME, VIEW_TAG
from unmask.jobs.tracking.tracker import Tracker, flatten_spec
from unmask.reporting.summary import rename_reject_metrics
from unmask.reporting.sweep_summary import TrialSummary

EVALUATED_TAG = "unmask.evaluated"  # the run has the metrics of the fully trained model


def identify_trial(trial: SweepTrial, space: SearchSpace) -> None:
    """Set the trial's key, and its hyperparameters under the names of a pipeline model's run."""
    identity: list[object] = [trial.name]
    trial.model_params, dimensions = {}, space.dimensions
    if jobs := trial.jobs:
        params, base_params = jobs.experiment.params, jobs.base_params
        identity += [
            [job.key for job in jobs.list_training_jobs()],
            params.model_dump(mode="json", exclude={"run", "sweep"}),
            base_params.threat.model_dump(mode="json"),
            base_params.sweep.images,
        ]
        model_job = jobs.experiment.model_jobs.create_defense_job(jobs.model_spec, space.seed)
        trial.model_params = flatten_spec(model_job.spec)
        del trial.model_params["seed"]
        dimensions = [dimension for dimension in dimensions if not dimension.is_in_model_spec]
    for dimension in dimensions:
        short_name = dimension.path[-1]  # `beta` for `surrogate.beta`
        name = dimension.name if short_name in trial.model_params else short_name
        trial.model_params[name] = trial.params[dimension.name]
    trial.key = compute_value_digest(identity)[:KEY_LENGTH]


class TrialTracker:
    """Logs nothing if `tracker` is None."""

    def __init__(self, tracker: Tracker | None) -> None:
        self._tracker = tracker
        self._unchanged_keys: set[str] = set()  # of trials that an earlier command has evaluated

    def assign_jobs(self, trial: SweepTrial, jobs: list[Job]) -> None:
        if self._tracker:
            self._tracker.assign_parent(jobs, trial.key)

    def log_start(self, trial: SweepTrial) -> None:
        if not (self._tracker and trial.jobs):
            return
        run_data = replace(_build_run(summarize_trial(trial)), metrics=(), status="RUNNING")
        run_data.tags["verdict"] = "running"
        is_stored = trial.jobs.is_evaluation_stored()

        def write(writer: RunWriter) -> None:
            # The logged metrics may include a thorough audit, which the quick one must not replace.
            if is_stored and _is_evaluated(writer, run_data.key):
                self._unchanged_keys.add(run_data.key)
            else:
                writer.write_run(run_data)

        self._tracker.enqueue_write(write)
        first_seed_job, *_ = trial.jobs.list_training_jobs()
        self._tracker.assign_curves(first_seed_job, trial.key)

    def log_report(self, trial: SweepTrial, metrics: dict[str, float], epoch: int = 0) -> None:
        """The run counts as stopped at a rung until `log_start` is called again."""
        if not self._tracker:
            return
        run_data = _build_run(summarize_trial(trial))
        entries = [
            (name, value, epoch) for name, value in rename_reject_metrics(metrics, ()).items()
        ]

        def write(writer: RunWriter) -> None:
            if run_data.key not in self._unchanged_keys:
                writer.write_run(replace(run_data, metrics=entries))

        self._tracker.enqueue_write(write)


def write_ranked_trial(writer: RunWriter, trial: TrialSummary, sweep_name: str) -> None:
    """Update or create the trial's run with its result after the ranking."""
    run_data = _build_run(trial)
    run_data.tags["sweep"] = sweep_name
    if run := writer.runs_by_key.get(trial.key):
        writer.delete_tag(trial.key, PARENT_TAG)  # earlier releases nested it beneath the sweep
        changed_metrics = [
            entry for entry in run_data.metrics if run.metrics.get(entry[0]) != entry[1]
        ]
        run_data = replace(run_data, metrics=changed_metrics)
    if trial.metrics or trial.error_message or not _is_evaluated(writer, trial.key):
        writer.write_run(run_data)
    for key in trial.job_keys:
        job_run = writer.runs_by_key.get(key)
        if job_run and not job_run.tags.keys() & {PARENT_TAG, EVALUATION_TAG}:
            writer.set_parent(key, trial.key)


def _is_evaluated(writer: RunWriter, key: str) -> bool:
    return writer.has_finished(key) and EVALUATED_TAG in writer.runs_by_key[key].tags


def _build_run(trial: TrialSummary) -> RunData:
    tags = {VIEW_TAG: VIEW_NAME, "split": "validation", "verdict": trial.outcome}
    if trial.error_message:
        tags["cause"] = trial.error_message
    if trial.metrics:
        tags[EVALUATED_TAG] = "true"
    epoch = trial.model_params.get("epochs", 0)
    return RunData(
        trial.key,
        trial.name,
        "trial",
        trial.model_params,
        [(name, value, epoch) for name, value in rename_reject_metrics(trial.metrics, ()).items()],
        tags,
        status="FAILED" if trial.error_message else "FINISHED",
    )
