"""`unmask run` and `unmask ui`: start DVC and MLflow with the workspace's configuration."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from rich.console import Console

from unmask.errors import UnmaskError
from unmask.jobs.config.loader import read_params
from unmask.jobs.locking import hold_file_lock
from unmask.jobs.migration.workspace_layout import check_is_upgraded
from unmask.jobs.privacy import disable_telemetry
from unmask.jobs.results import print_results
from unmask.jobs.session import print_lock_wait_message
from unmask.jobs.tracking.mlflow_client import (
    DATABASE_SCHEMES,
    get_tracking_uri,
    relocate_artifacts,
)
from unmask.jobs.tracking.mlflow_database import check_schema, prepare_database
from unmask.jobs.tracking.models_view import ensure_models_view, format_view_path
from unmask.jobs.workspace import FULL_RUN_VARIABLE, SUMMARY, Workspace
from unmask.reporting.summary import Summary


def run_pipeline(workspace: Workspace) -> int:
    """Run `dvc repro`, print the results table, and return DVC's exit code."""
    disable_telemetry()
    check_is_upgraded(workspace)
    read_params(workspace.params_path)  # DVC's own message for invalid YAML is less clear
    with hold_file_lock(workspace.state_directory / "locks/run", print_lock_wait_message):
        workspace.logged_runs_path.write_text("")
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
        stage_environment = {"PATH": path, FULL_RUN_VARIABLE: "1"}
        exit_code = _wait_for_dvc(
            subprocess.Popen(
                [sys.executable, "-m", "dvc", "repro"], env=os.environ | stage_environment
            )
        )
        if exit_code == 0:
            summary = json.loads((workspace.results_directory / SUMMARY).read_text())
            print_results(Summary.from_dict(summary), Console())
    return exit_code


def serve_ui(workspace: Workspace, port: int) -> None:
    config = read_params(workspace.params_path).run
    uri = get_tracking_uri(workspace, config)
    if uri.startswith(("http", "databricks")):
        raise UnmaskError("the runs are on a tracking server; open run.tracking_uri in a browser")
    if uri.startswith("sqlite:///") and not Path(uri.removeprefix("sqlite:///")).exists():
        raise UnmaskError("there are no runs here yet; start with: unmask run")
    disable_telemetry()
    database = workspace.mlflow_database_path
    if uri == f"sqlite:///{database}":
        prepare_database(database)
    elif uri.startswith(DATABASE_SCHEMES):
        check_schema(uri)
    relocate_artifacts(workspace)
    os.environ.update(MLFLOW_BACKEND_STORE_URI=uri, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false")
    link = f"http://127.0.0.1:{port}{_prepare_models_view(uri, config.experiment)}"
    print(f"In a few seconds, the models will be at\n{link}", flush=True)
    options = ["--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    os.execv(sys.executable, [sys.executable, "-m", "mlflow", "ui", *options])


def _prepare_models_view(uri: str, experiment_name: str) -> str:
    """Return the path of the experiment's view, or of the list of experiments if it has no runs."""
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    experiment = client.get_experiment_by_name(experiment_name)
    if experiment is None or experiment.lifecycle_stage == "deleted":
        return "/#/experiments"
    ensure_models_view(client, experiment)
    return format_view_path(experiment.experiment_id)


def _wait_for_dvc(process: subprocess.Popen[bytes]) -> int:
    """Forward SIGTERM, which reaches only this process, and ignore Ctrl-C, which reaches all.

    The stage stops its jobs when DVC exits, and reports Ctrl-C before that.
    """
    signal.signal(signal.SIGTERM, lambda *_: process.terminate())
    while True:
        try:
            return process.wait()
        except KeyboardInterrupt:
            continue
