"""Real MLflow databases of other versions, artifact stores, timeouts and tracking URIs."""

import json
import shutil
import sqlite3
import time
from contextlib import closing
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
from alembic import command
from conftest import ROOT
from mlflow import MlflowClient, db
from mlflow.environment_variables import (
    MLFLOW_HTTP_REQUEST_MAX_RETRIES,
    MLFLOW_HTTP_REQUEST_TIMEOUT,
)
from mlflow.store.db import utils

from benchmarks.servers import find_free_port
from unmask.errors import UnmaskError
from unmask.jobs.config.schema import RunConfig
from unmask.jobs.privacy import redact_credentials
from unmask.jobs.sweep.outputs import log_sweep
from unmask.jobs.tracking.mlflow_client import SHORT_TIMEOUTS, RunData, RunWriter
from unmask.jobs.tracking.models_view import EVALUATION_TAG, KIND_TAG, SAVED_VIEW_TAG
from unmask.jobs.tracking.tracker import Tracker
from unmask.jobs.workspace import Workspace


def execute_sql(database, statement):
    with closing(sqlite3.connect(database)) as connection, connection:
        return connection.execute(statement).fetchall()


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("MLFLOW_TRACKING_URI", *SHORT_TIMEOUTS):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / ".unmask").mkdir()
    return Workspace(tmp_path, tmp_path / ".unmask")


@pytest.fixture(scope="module")
def old_database(tmp_path_factory):
    """Built by MLflow's own migrations, without the last three."""
    path = tmp_path_factory.mktemp("mlflow") / "old.db"
    engine = utils.create_sqlalchemy_engine(uri := f"sqlite:///{path}")
    utils.InitialBase.metadata.create_all(engine)
    engine.dispose()
    command.upgrade(utils._get_alembic_config(uri), "head-3")
    columns = "experiment_id, name, artifact_location, lifecycle_stage"
    execute_sql(path, f"INSERT INTO experiments ({columns}) VALUES (7, 'old', 's3://b', 'active')")
    return path


def test_run_writer_migrates_its_own_database_with_a_backup(workspace, old_database):
    database = shutil.copy(old_database, workspace.state_directory / "mlflow.db")
    RunWriter(workspace, RunConfig()).write_run(RunData("key", "name", "train"))
    assert RunWriter(workspace, RunConfig()).has_finished("key")
    assert MlflowClient(f"sqlite:///{database}").get_experiment("7").name == "old"
    (backup,) = workspace.state_directory.glob("*.backup")
    for query in ("SELECT * FROM alembic_version", "SELECT * FROM experiments"):
        assert execute_sql(backup, query) == execute_sql(old_database, query)


def test_models_view_lists_the_models_and_trials_of_earlier_releases(workspace, old_database):
    database = shutil.copy(old_database, workspace.state_directory / "mlflow.db")
    writer, client = RunWriter(workspace, RunConfig()), MlflowClient(f"sqlite:///{database}")
    writer.write_run(RunData("model", "model", "train", tags={EVALUATION_TAG: "digest"}))
    writer.write_run(RunData("surrogate", "surrogate", "train"))
    experiment_id = client.get_experiment_by_name("unmask").experiment_id
    client.delete_experiment_tag(experiment_id, SAVED_VIEW_TAG)
    client.set_experiment_tag(experiment_id, KIND_TAG, "genai_development_inferred")

    summary_path = shutil.copy(ROOT / "tests/stored/1/sweep.json", workspace.root / "summary.json")
    record = SimpleNamespace(key="sweep", spec={}, files=[])
    with closing(Tracker(workspace, RunConfig())) as tracker:
        log_sweep(SimpleNamespace(record=record, directory=workspace.root), "old", tracker)
        tracker.flush()

    tags = client.get_experiment(experiment_id).tags
    view = json.loads(json.loads(tags[SAVED_VIEW_TAG])["state"])
    runs = client.search_runs([experiment_id], view["searchFilter"])
    trials = json.loads(summary_path.read_text())["trials"]
    assert tags[KIND_TAG] == "custom_model_development"
    assert {run.info.run_name: run.data.metrics for run in runs} == {"model": {}} | {
        trial["name"]: trial["figures"] for trial in trials
    }


def test_run_writer_keeps_the_database_if_migration_is_interrupted(
    workspace, old_database, monkeypatch
):
    def interrupt_upgrade(url):
        execute_sql(url.removeprefix("sqlite:///"), "DROP TABLE runs")
        raise OSError("disk full")

    database = shutil.copy(old_database, workspace.state_directory / "mlflow.db")
    monkeypatch.setattr(db.upgrade, "callback", interrupt_upgrade)
    with pytest.raises(OSError, match="disk full"):
        RunWriter(workspace, RunConfig())
    assert database.read_bytes() == old_database.read_bytes()


def test_run_writer_refuses_another_outdated_database_unchanged(workspace, old_database):
    database = shutil.copy(old_database, workspace.root / "team.db")
    with pytest.raises(UnmaskError, match=r"older MLflow.*mlflow db upgrade"):
        RunWriter(workspace, RunConfig(tracking_uri=f"sqlite:///{database}"))
    assert database.read_bytes() == old_database.read_bytes()


def test_run_writer_refuses_the_database_of_a_newer_mlflow(workspace, old_database):
    database = shutil.copy(old_database, workspace.state_directory / "mlflow.db")
    execute_sql(database, "UPDATE alembic_version SET version_num = 'future'")
    with pytest.raises(UnmaskError, match="newer MLflow; pip install --upgrade mlflow"):
        RunWriter(workspace, RunConfig())


@pytest.mark.skipif(find_spec("boto3") is not None, reason="boto3 is installed")
def test_run_writer_asks_for_boto3_before_any_upload(workspace, old_database):
    shutil.copy(old_database, workspace.state_directory / "mlflow.db")
    with pytest.raises(UnmaskError, match="pip install boto3"):
        RunWriter(workspace, RunConfig(experiment="old"))


def test_run_writer_uploads_with_mlflows_own_timeout_and_retries(workspace, monkeypatch):
    limits = []

    def record_limits(*_):
        limits.append((MLFLOW_HTTP_REQUEST_TIMEOUT.get(), MLFLOW_HTTP_REQUEST_MAX_RETRIES.get()))

    for method in ("log_batch", "log_artifact"):
        monkeypatch.setattr(MlflowClient, method, record_limits)
    writer = RunWriter(workspace, RunConfig())
    run_data = RunData(
        "key", "name", "train", metrics=[("loss", 1, 0)], files=[workspace.params_path]
    )
    writer.write_run(run_data)
    assert limits == [(30, 2), (120, 7)]
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "900")
    writer.write_run(run_data)
    assert limits[2:] == [(900, 2), (900, 7)]


def get_connection_error(workspace):
    with (
        closing(Tracker(workspace, RunConfig())) as tracker,
        pytest.raises(UnmaskError) as error_info,
    ):
        tracker.check_connection()
    return str(error_info.value)


def test_tracker_reports_an_unreachable_server_quickly(workspace, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{find_free_port()}")
    start_time = time.monotonic()
    assert "cannot use MLflow" in get_connection_error(workspace)
    assert time.monotonic() - start_time < 30


@pytest.mark.parametrize(
    "prefix", ["me:hunter2", "//me:hunter2", "http:/me:hunter2", "me:hunter2 x", "me:hunter2://x"]
)
def test_tracker_hides_the_password_of_a_uri_without_scheme(
    prefix, workspace, monkeypatch, capfd, caplog
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"{prefix}@127.0.0.1:1")
    message = get_connection_error(workspace)
    assert "MLFLOW_TRACKING_URI has no scheme" in message
    assert "hunter2" not in message + caplog.text + "".join(capfd.readouterr())


def test_redact_credentials_needs_no_scheme():
    assert redact_credentials("got 'me:p@ss@host:5000' here") == "got 'host:5000' here"
    assert redact_credentials("see model.py:build, or me@host") == "see model.py:build, or me@host"
