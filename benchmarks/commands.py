"""Run the real commands in a workspace, and read what they leave. The tests use these too."""

import copy
import csv
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from ruamel.yaml import YAML

from unmask.jobs.commands.init_workspace import init_workspace

BIN_DIRECTORY = Path(sys.executable).parent


def create_workspace(folder, **changes):
    """A new workspace, with some parameters changed."""
    init_workspace(folder)
    set_params(folder, **changes)
    return folder


def set_params(folder, **changes):
    """`threat__eps=0.2` sets threat.eps."""
    yaml = YAML()
    params = yaml.load(folder / "params.yaml")
    for path, value in changes.items():
        *parents, key = path.split("__")
        section = params
        for parent in parents:
            section = section[parent]
        section[key] = copy.deepcopy(value)
    yaml.dump(params, folder / "params.yaml")


def start_command(workspace, *command, **environment):
    path = {"PATH": f"{BIN_DIRECTORY}{os.pathsep}{os.environ['PATH']}"}
    return subprocess.Popen(
        command,
        cwd=workspace,
        env=os.environ | path | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        # A shell's background job ignores Ctrl-C, and so would its children.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def wait_for_output(process, status=0):
    output = process.communicate(timeout=400)[0]
    assert (process.returncode == 0) == (status == 0), output
    return output


def parse_finished_jobs(output):
    return sorted(re.findall(r"\[\d+/\d+\] (.*): \d+ s", output))


def load_mlflow_runs(workspace, experiment="unmask", uri=None):
    from mlflow import MlflowClient  # slow, and most tests never need it

    client = MlflowClient(uri or f"sqlite:///{workspace}/.unmask/mlflow.db")
    found = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
    return client, found


def read_metrics(workspace):
    return json.loads((workspace / "results/metrics.json").read_text())


def read_diagnostic_table(folder, name):
    return list(csv.DictReader((folder / f"results/diagnostics/{name}.csv").open()))
