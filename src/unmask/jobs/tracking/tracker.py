"""Mirror the job store in MLflow: one run per job, written only by the driver.

A background thread does the writes. If MLflow becomes unreachable, the jobs continue and the
command fails at its end, so that the next command logs the missing runs.
"""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from unmask.errors import UnmaskError
from unmask.jobs.config.schema import RunConfig
from unmask.jobs.graph.job import InputFile, Job
from unmask.jobs.hashing.digests import compute_file_digest, compute_value_digest
from unmask.jobs.privacy import redact_credentials
from unmask.jobs.store.records import RECORD, JobResult
from unmask.jobs.tracking.mlflow_client import PARENT_TAG, RunData, RunWriter
from unmask.jobs.tracking.models_view import EVALUATION_TAG, VIEW_NAME, VIEW_TAG
from unmask.jobs.workspace import FULL_RUN_VARIABLE, Workspace

UNPREFIXED_SECTIONS = ("options", "threat", "train")  # logged as `delta`, not `options.delta`


class Tracker:
    def __init__(self, workspace: Workspace, config: RunConfig) -> None:
        self._workspace = workspace
        self._config = config
        self._thread = ThreadPoolExecutor(1)
        self._writer: RunWriter | None = None
        self._error: Exception | None = None
        self._parent_keys: dict[str, str] = {}  # by job key
        self._curve_run_keys = defaultdict[str, set[str]](set)  # by the key of a training job
        # Importing MLflow takes seconds, so a stage of `unmask run` relies on the earlier stages.
        self._is_full_run = FULL_RUN_VARIABLE in os.environ
        self._logged_run_digests = set[str]()
        if self._is_full_run:
            self._logged_run_digests.update(workspace.logged_runs_path.read_text().split())
        self._is_checked = bool(self._logged_run_digests)

    def enqueue_write(self, write: Callable[[RunWriter], object]) -> None:
        """Call `write` on the background thread, unless an earlier write has failed."""

        def write_and_record_error() -> None:
            try:
                if self._error is None:
                    self._writer = self._writer or RunWriter(self._workspace, self._config)
                    write(self._writer)
            except Exception as error:  # MLflow, SQLAlchemy and requests have no common base class
                self._error = error

        self._thread.submit(write_and_record_error)

    def check_connection(self) -> None:
        """Raise `UnmaskError` if MLflow is unusable. Only a command's first call checks this."""
        if not self._is_checked:
            self.enqueue_write(lambda _: None)
            self.flush()
            self._is_checked = True

    def flush(self) -> None:
        """Block until all enqueued writes have run, and raise `UnmaskError` if one failed."""
        self._thread.submit(lambda: None).result()
        if self._error is not None:
            message = redact_credentials(str(self._error).strip().partition("\n")[0])
            raise UnmaskError(
                f"run.tracking_uri: cannot use MLflow at this URI ({message}); finished jobs are "
                "kept, and the next run logs them"
            ) from None

    def close(self) -> None:
        if self._writer:
            self.enqueue_write(RunWriter.close)
        self._thread.shutdown()

    def assign_parent(self, jobs: Iterable[Job], parent_key: str) -> None:
        """Create the runs of `jobs` beneath run `parent_key`, unless they have another parent."""
        for job in jobs:
            self._parent_keys.setdefault(job.key, parent_key)

    def assign_curves(self, training_job: Job, run_key: str) -> None:
        """Log the epochs of `training_job` to run `run_key` as they complete."""
        self._curve_run_keys[training_job.key].add(run_key)

    def log_epochs(self, job: Job, epochs: Iterable[tuple[int, dict[str, float]]]) -> None:
        """A job that trains up to a rung has the full training's key as its `resume_key`."""
        metrics = list(_iter_curve_metrics(epochs))
        run_keys = list(self._curve_run_keys.get(job.resume_key or job.key, ()))

        def write(writer: RunWriter) -> None:
            for run_key in run_keys:
                writer.log_batch(run_key, metrics, {})

        if run_keys:
            self.enqueue_write(write)

    def log_result(self, job_result: JobResult, name: str, seconds: float = 0.0) -> None:
        """Log `job_result`, unless it already has a finished run."""
        record = job_result.record
        metrics = list(_iter_metrics(job_result.result))
        if seconds:
            metrics.append(("seconds", seconds, 0))
        adoption_tags = {f"adopted.{field}": value for field, value in record.adopted.items()}
        files = [
            job_result.directory / file_name
            for file_name in (RECORD, *record.files)
            if not file_name.endswith(".npz")  # DVC stores the datasets
        ]
        run_data = RunData(
            record.key,
            name,
            record.kind,
            flatten_spec(record.spec),
            metrics,
            record.environment | adoption_tags,
            files,
            seconds=seconds,
            parent_key=self._parent_keys.get(record.job_key),
        )
        self._enqueue_if_unfinished(run_data)

    def log_files(self, kind: str, name: str, files: list[Path]) -> None:
        """Log `files` as a separate run, unless one with the same file contents exists."""
        inputs = {file.name: InputFile(file, compute_file_digest(file)) for file in files}
        job = Job(kind, name, {kind: name}, inputs=inputs)
        self._enqueue_if_unfinished(RunData(job.key, name, job.kind, job.spec, files=files))

    def log_failure(self, job: Job, error_message: str) -> None:
        run_data = RunData(
            job.key,
            job.name,
            job.kind,
            flatten_spec(job.spec),
            tags={"cause": redact_credentials(error_message)},
            status="FAILED",
            parent_key=self._parent_keys.get(job.key),
        )
        self.enqueue_write(lambda writer: writer.write_run(run_data))

    def nest_runs(self, children: list[JobResult], parent: JobResult) -> None:
        child_keys = [child.key for child in children]

        def write(writer: RunWriter) -> None:
            for key in child_keys:
                writer.set_parent(key, parent.key)

        if child_keys:
            self.enqueue_write(write)

    def log_evaluation(
        self, model: JobResult, name: str, metrics: dict[str, float], tags: dict[str, Any]
    ) -> None:
        """Add a model's test metrics to the run of the job that produced the model."""
        tags = tags | {"split": "test", VIEW_TAG: VIEW_NAME}
        digest = compute_value_digest([name, metrics, tags])

        def write(writer: RunWriter) -> None:
            if writer.runs_by_key[model.key].tags.get(EVALUATION_TAG) != digest:
                writer.delete_tag(model.key, PARENT_TAG)  # a sweep's trial may have trained it
                writer.rename_run(model.key, name)
                entries = [(metric, value, 0) for metric, value in metrics.items()]
                writer.log_batch(model.key, entries, tags | {EVALUATION_TAG: digest})

        self.enqueue_write(write)

    def _enqueue_if_unfinished(self, run_data: RunData) -> None:
        config = self._config
        digest = compute_value_digest([config.tracking_uri, config.experiment, run_data.key])

        def write(writer: RunWriter) -> None:
            if not writer.has_finished(run_data.key):
                writer.write_run(run_data)
            if self._is_full_run:
                with self._workspace.logged_runs_path.open("a") as file:
                    print(digest, file=file)

        if digest not in self._logged_run_digests:
            self.enqueue_write(write)


def _iter_curve_metrics(
    epochs: Iterable[tuple[int, dict[str, float]]],
) -> Iterator[tuple[str, float, int]]:
    return ((name, value, epoch) for epoch, row in epochs for name, value in row.items())


def _iter_metrics(result: dict[str, Any]) -> Iterator[tuple[str, float, int]]:
    """Yield the name, value and step of each metric in a job's result."""
    yield from _iter_curve_metrics(enumerate(result.get("curves", ()), 1))
    for row in map(dict, result.get("table", ())):
        step = row.pop("step", 0)
        row_labels = [value for value in row.values() if isinstance(value, str)]
        for name, value in row.items():
            if not isinstance(value, str):
                yield ".".join([*row_labels, name]), value, step
    for group in ("sizes", "rejected"):
        yield from ((f"{group}.{name}", value, 0) for name, value in result.get(group, {}).items())
    for name, value in result.items():
        if isinstance(value, dict) and "robust_accuracy" in value:
            yield f"shard.{name}", value["robust_accuracy"], 0


def flatten_spec(spec: dict[str, Any]) -> dict[str, Any]:
    """Return a run's params. A job's spec gives the same ones as its stored record."""
    return dict(_iter_params(json.loads(json.dumps(spec, sort_keys=True))))


def _iter_params(spec: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in spec.items():
        if not isinstance(value, dict):
            yield prefix + name, value
        elif name in UNPREFIXED_SECTIONS and not spec.keys() & value.keys():
            yield from _iter_params(value, prefix)
        else:
            yield from _iter_params(value, f"{prefix}{name}.")
