"""Idempotent writes of MLflow runs, which are identified by job key."""

import os
import re
import socket
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path
from typing import Any

from unmask.errors import InputError, UnmaskError
from unmask.jobs.config.schema import RunConfig
from unmask.jobs.hashing.digests import compute_value_digest
from unmask.jobs.privacy import disable_telemetry
from unmask.jobs.tracking.mlflow_database import check_schema, prepare_database
from unmask.jobs.tracking.models_view import ensure_models_view
from unmask.jobs.workspace import Workspace

KEY_TAG = "unmask.job"
WRITER_TAG = "unmask.workspace"
PARENT_TAG = "mlflow.parentRunId"
Metrics = Sequence[tuple[str, float, int]]  # name, value, step
SHORT_TIMEOUTS = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2", "MLFLOW_HTTP_REQUEST_TIMEOUT": "30"}
DATABASE_SCHEMES = ("sqlite", "postgresql", "mysql", "mssql")
# By URI scheme: the optional package that MLflow needs to upload artifacts.
ARTIFACT_PACKAGES = {
    "s3": "boto3",
    "r2": "boto3",
    "gs": "google-cloud-storage",
    "wasbs": "azure-storage-blob",
}


@dataclass(frozen=True)
class RunData:
    key: str
    name: str
    kind: str
    params: dict[str, Any] = field(default_factory=dict)
    metrics: Metrics = ()
    tags: dict[str, Any] = field(default_factory=dict)
    files: Sequence[Path] = ()
    status: str = "FINISHED"
    seconds: float = 0.0
    parent_key: str | None = None


@dataclass
class RunInfo:
    id: str
    status: str
    tags: dict[str, str]
    param_names: set[str] = field(default_factory=set)
    metrics: dict[str, float] = field(default_factory=dict)  # the latest values


def get_tracking_uri(workspace: Workspace, config: RunConfig) -> str:
    uri = config.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
    if uri and re.search("[:@]", uri) and not re.match(r"[\w+.-]+://|file:/", uri):
        # Fail before MLflow prints the URI: without a scheme, its password cannot be redacted.
        source = "run.tracking_uri" if config.tracking_uri else "MLFLOW_TRACKING_URI"
        raise InputError(f"{source} has no scheme; start it with one such as https://")
    return uri or f"sqlite:///{workspace.mlflow_database_path}"


def relocate_artifacts(workspace: Workspace) -> None:
    """Update the absolute artifact paths in MLflow's database, in case the workspace has moved."""
    database = workspace.mlflow_database_path
    if not database.exists():
        return
    artifact_root = (workspace.state_directory / "mlartifacts").as_uri()
    parameters = {"root": artifact_root, "suffix": "/.unmask/mlartifacts"}
    statement = """
        UPDATE {table}
        SET {column} = :root || substr({column}, instr({column}, :suffix) + length(:suffix))
        WHERE instr({column}, :suffix) AND instr({column}, :root) != 1
    """
    with closing(sqlite3.connect(database)) as connection, connection:
        tables = {name for (name,) in connection.execute("SELECT name FROM sqlite_master")}
        for table, column in (("experiments", "artifact_location"), ("runs", "artifact_uri")):
            if table in tables:
                connection.execute(statement.format(table=table, column=column), parameters)


@contextmanager
def _use_short_timeouts() -> Iterator[None]:
    """Report an unreachable server in seconds, unless the user has set these variables.

    For metadata requests only: uploads keep MLflow's own 120 s and 7 retries.
    """
    defaults = {name: value for name, value in SHORT_TIMEOUTS.items() if name not in os.environ}
    os.environ.update(defaults)
    try:
        yield
    finally:
        for name in defaults:
            del os.environ[name]


class RunWriter:
    """Writes the runs of one MLflow experiment.

    The constructor marks this workspace's RUNNING runs as KILLED, so the caller must hold the
    workspace lock.
    """

    @_use_short_timeouts()
    def __init__(self, workspace: Workspace, config: RunConfig) -> None:
        disable_telemetry()
        from mlflow import MlflowClient

        uri = get_tracking_uri(workspace, config)
        self._is_workspace_database = uri == f"sqlite:///{workspace.mlflow_database_path}"
        if self._is_workspace_database:
            prepare_database(workspace.mlflow_database_path)
            relocate_artifacts(workspace)
        elif uri.startswith(DATABASE_SCHEMES):
            check_schema(uri)
        self._client = MlflowClient(uri)
        writer_identity = [socket.gethostname(), str(workspace.state_directory)]
        self._writer_id = compute_value_digest(writer_identity)[:16]
        artifact_location = None  # a tracking server chooses it
        if not uri.startswith(("http", "databricks")):
            artifact_location = (workspace.state_directory / "mlartifacts").as_uri()
        self._experiment_id = self._ensure_experiment(config.experiment, artifact_location)
        experiment = self._client.get_experiment(self._experiment_id)
        _check_artifact_package(experiment.artifact_location)
        ensure_models_view(self._client, experiment)
        self.runs_by_key: dict[str, RunInfo] = {}
        for run in self._iter_runs():
            data = run.data
            run_info = RunInfo(
                run.info.run_id, run.info.status, dict(data.tags), set(data.params), data.metrics
            )
            self._mark_killed_if_running(run_info)
            self.runs_by_key[run_info.tags.get(KEY_TAG, "")] = run_info

    def close(self) -> None:
        """Mark the runs that an interruption or an error has left unfinished."""
        for run in self.runs_by_key.values():
            self._mark_killed_if_running(run)

    def _mark_killed_if_running(self, run: RunInfo) -> None:
        is_from_workspace = KEY_TAG in run.tags and (
            self._is_workspace_database or run.tags.get(WRITER_TAG) == self._writer_id
        )
        if is_from_workspace and run.status == "RUNNING":
            self.set_status(run, "KILLED")

    def has_finished(self, key: str) -> bool:
        return key in self.runs_by_key and self.runs_by_key[key].status == "FINISHED"

    def write_run(self, run_data: RunData) -> None:
        """Create the run, or complete an existing one that failed or was only partly logged."""
        run = self._write_metadata(run_data)
        for file in run_data.files:
            self._client.log_artifact(run.id, str(file))
        self.set_status(run, run_data.status)

    @_use_short_timeouts()
    def _write_metadata(self, run_data: RunData) -> RunInfo:
        run = self.runs_by_key.get(run_data.key)
        if run is None:
            tags = {KEY_TAG: run_data.key, WRITER_TAG: self._writer_id, "kind": run_data.kind}
            if run_data.parent_key:
                tags[PARENT_TAG] = self.runs_by_key[run_data.parent_key].id
            start_time_ms = int((time.time() - run_data.seconds) * 1000)
            created_run = self._client.create_run(
                self._experiment_id, start_time_ms, tags, run_data.name[:250]
            )
            run = self.runs_by_key[run_data.key] = RunInfo(created_run.info.run_id, "RUNNING", tags)
        else:
            self.delete_tag(run_data.key, "cause")
        self.log_batch(run_data.key, run_data.metrics, run_data.tags, run_data.params)
        return run

    @_use_short_timeouts()
    def log_batch(
        self, key: str, metrics: Metrics, tags: dict[str, Any], params: dict[str, Any] | None = None
    ) -> None:
        """Skip the unchanged tags, and the params that the run has, since they are immutable."""
        from mlflow.entities import Metric, Param, RunTag

        run = self.runs_by_key[key]
        timestamp_ms = int(time.time() * 1000)
        new_tags = {
            name: text
            for name, value in tags.items()
            if (text := str(value)[:4000]) != run.tags.get(name)
        }
        new_params = {
            logged_name: str(value)[:6000]
            for name, value in (params or {}).items()
            if (logged_name := _sanitize_name(name)) not in run.param_names
        }
        entries = [
            Metric(_sanitize_name(name), float(value), timestamp_ms, step)
            for name, value, step in metrics
        ]
        if entries or new_params or new_tags:
            self._client.log_batch(
                run.id,
                entries,
                [Param(name, value) for name, value in new_params.items()],
                [RunTag(name, value) for name, value in new_tags.items()],
            )
        run.tags |= new_tags
        run.param_names |= set(new_params)
        run.metrics |= {entry.key: entry.value for entry in entries}

    def set_parent(self, key: str, parent_key: str) -> None:
        self.log_batch(key, (), {PARENT_TAG: self.runs_by_key[parent_key].id})

    @_use_short_timeouts()
    def delete_tag(self, key: str, name: str) -> None:
        run = self.runs_by_key[key]
        if run.tags.pop(name, None) is not None:
            self._client.delete_tag(run.id, name)

    @_use_short_timeouts()
    def rename_run(self, key: str, name: str) -> None:
        self._client.update_run(self.runs_by_key[key].id, name=name[:250])

    @_use_short_timeouts()
    def set_status(self, run: RunInfo, status: str) -> None:
        if status == run.status:
            return
        if status == "RUNNING":
            self._client.update_run(run.id, status)
        else:
            self._client.set_terminated(run.id, status)
        run.status = status

    def _ensure_experiment(self, name: str, artifact_location: str | None) -> str:
        experiment = self._client.get_experiment_by_name(name)
        if experiment is None:
            return str(self._client.create_experiment(name, artifact_location))
        if experiment.lifecycle_stage == "deleted":
            self._client.restore_experiment(experiment.experiment_id)
        return str(experiment.experiment_id)

    def _iter_runs(self) -> Iterator[Any]:
        page = self._client.search_runs([self._experiment_id])
        yield from page
        while page.token:
            page = self._client.search_runs([self._experiment_id], page_token=page.token)
            yield from page


def _check_artifact_package(location: str) -> None:
    """Fail early: MLflow would only report the missing package after the first job finishes."""
    scheme = location.partition("://")[0]
    if package := ARTIFACT_PACKAGES.get(scheme):
        try:
            distribution(package)
        except PackageNotFoundError:
            raise UnmaskError(
                f"the experiment's artifacts go to {scheme}://, for which MLflow needs: "
                f"pip install {package}"
            ) from None


def _sanitize_name(name: str) -> str:
    return re.sub(r"[^\w .-]|\.\.", "_", name)[:250]
