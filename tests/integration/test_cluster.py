"""The pipeline on a real cluster whose nodes see neither the workspace nor Unmask's source, with
an S3 server and an MLflow server. The tests share all of it, in order."""

import json
import shutil
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from benchmarks.commands import parse_finished_jobs, read_metrics, set_params, wait_for_output
from benchmarks.fault_injection import STEPS_PER_EPOCH, FaultInjector
from benchmarks.servers import (
    SEAWEEDFS_EXECUTABLE,
    can_mount,
    find_free_port,
    run_mlflow_server,
    run_ray_cluster,
    run_s3_server,
)
from unmask.jobs.hashing.digests import compute_file_digest
from unmask.jobs.store.storage_backend import StorageBackend

pytestmark = pytest.mark.skipif(
    not (SEAWEEDFS_EXECUTABLE and can_mount()),
    reason="needs SeaweedFS (`weed`) and user namespaces",
)
PASSWORD = "a-password-for-mlflow"
NETWORK = """
from torch import nn

from sizes import PIXELS

def build():
    return nn.Sequential(nn.Flatten(), nn.Linear(PIXELS, 10))
"""


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    directory, port = tmp_path_factory.mktemp("servers"), find_free_port()
    injector = FaultInjector(tmp_path_factory.mktemp("cluster"), epochs=12)
    reference = injector.compute_reference()
    with ExitStack() as stack:
        uri, credentials = stack.enter_context(run_s3_server(directory))
        cluster = stack.enter_context(run_ray_cluster(injector.workspace, **credentials))
        nodes = [cluster.add_node(gpus=1) for _ in range(2)]
        stop_mlflow = stack.enter_context(run_mlflow_server(directory, port))
        tracking = f"http://someone:{PASSWORD}@127.0.0.1:{port}"
        injector.environment = cluster.credentials | {"MLFLOW_TRACKING_URI": tracking}
        set_params(injector.workspace, run__ray_address=cluster.address)
        yield SimpleNamespace(**locals())


def test_invalid_cluster_settings_are_refused_before_training(deployment):
    workspace = deployment.injector.workspace
    set_params(workspace, run__gpus_per_job=2)
    assert "which no machine has" in wait_for_output(deployment.injector.start(), 1)
    set_params(workspace, run__gpus_per_job=0.5)
    assert "run.store: the node" in wait_for_output(deployment.injector.start(), 1)
    assert not deployment.injector.read_step_log()
    set_params(workspace, run__store=deployment.uri)


def test_run_recovers_from_node_and_mlflow_failure(deployment):
    injector, process = deployment.injector, deployment.injector.start()
    while len({model for model, step, _ in injector.read_step_log() if step > STEPS_PER_EPOCH}) < 2:
        injector.wait_for_steps(process, 1)
    deployment.nodes[0]()
    deployment.stop_mlflow()
    output = injector.wait_for_exit(process)
    assert "cannot use MLflow" in output and PASSWORD not in output
    assert "a GPU that PyTorch cannot use" in output  # it got half of a logical one
    assert len(parse_finished_jobs(output)) == 2
    deployment.cluster.add_node(gpus=1)
    deployment.stack.enter_context(run_mlflow_server(deployment.directory, deployment.port))
    output = injector.check_recovery(deployment.reference, deployment.tracking)
    assert [job.split()[0] for job in parse_finished_jobs(output)] == ["attack"] * 6 + ["audit"] * 6


def test_each_node_has_one_copy_of_the_training_images(deployment):
    (record,) = deployment.injector.workspace.glob("data/prepared/task/record.json")
    digest = json.loads(record.read_text())["files"]["train.npz"]
    copies = list(deployment.cluster.directory.glob(f"session_2*/*/{digest}"))
    assert len(copies) == len({copy.parent for copy in copies}) == 2


def test_second_workspace_reuses_the_shared_store(deployment, tmp_path):
    workspace, other_injector = deployment.injector.workspace, FaultInjector(tmp_path)
    shutil.copy(workspace / "params.yaml", other_injector.workspace)
    other_injector.environment = deployment.injector.environment
    # The data set was prepared before the shared store was configured.
    assert parse_finished_jobs(wait_for_output(other_injector.start())) == ["task"]
    assert read_metrics(other_injector.workspace) == read_metrics(workspace)
    set_params(other_injector.workspace, defend__logged__delta=[0.0])
    shutil.rmtree(other_injector.workspace / "artifacts")
    output = wait_for_output(other_injector.start("unmask", "store", "--shared", "--free", "--yes"))
    assert "Removed 7 item(s)" in output  # the second model, and two jobs for each of three shards
    assert output.count(" input ") == 3  # the splits of that data set, which are in use


def test_data_parallel_training_runs_and_user_files_reach_nodes(deployment, monkeypatch):
    import torch

    workspace = deployment.injector.workspace
    (workspace / "network.py").write_text(NETWORK)
    (workspace / "sizes.py").write_text("PIXELS = 784\n")
    torch.save({"1.weight": torch.eye(10, 784), "1.bias": torch.zeros(10)}, workspace / "net.pt")
    # A corrupt copy of the weights in the shared store must be replaced.
    for name, value in deployment.credentials.items():
        monkeypatch.setenv(name, value)
    store = StorageBackend(deployment.uri)
    weights_name = f"inputs/{compute_file_digest(workspace / 'net.pt')}"
    store.upload(workspace / "sizes.py", weights_name)
    set_params(
        workspace,
        run__gpus_per_job=0,
        defend__logged__delta=[0.0],
        defend__parallel={"recipe": "madry", "steps": 1, "train": {"workers": 2}},
        evaluate__imported={"own": {"model": f"{workspace}/network.py:build", "weights": "net.pt"}},
    )
    assert "parallel seed=0" in parse_finished_jobs(wait_for_output(deployment.injector.start()))
    metrics = read_metrics(workspace)
    assert (
        metrics["parallel"]["robust_accuracy"]
        > metrics["logged delta=0"]["robust_accuracy"] - 0.1
        > 0.2
    )
    assert metrics["own"]["clean_accuracy"] < 0.3
    assert store.read(weights_name) == (workspace / "net.pt").read_bytes()


def test_credentials_are_never_written(deployment):
    secrets = [
        PASSWORD,
        *(deployment.cluster.credentials[n] for n in ("AWS_SECRET_ACCESS_KEY", "RAY_AUTH_TOKEN")),
    ]
    directories = [
        deployment.injector.workspace,
        deployment.cluster.directory,
        deployment.directory / "mlartifacts",
    ]
    files = [path for directory in directories for path in directory.rglob("*") if path.is_file()]
    assert len(files) > 100
    for file in (*files, deployment.directory / "mlflow.db"):
        assert not [secret for secret in secrets if secret.encode() in file.read_bytes()], file
