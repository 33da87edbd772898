"""Real servers on loopback: a Ray cluster, MLflow and SeaweedFS. Each is a context manager."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from benchmarks.commands import BIN_DIRECTORY
from unmask.jobs.hashing.source_files import PACKAGE
from unmask.jobs.privacy import NO_TELEMETRY_ENVIRONMENT, RAY_CLUSTER_MODE_VARIABLE

PROCESS_TAG_VARIABLE = "UNMASK_STARTED_BY"
SEAWEEDFS_EXECUTABLE = shutil.which(
    "weed", path=f"{BIN_DIRECTORY.parent / 'seaweedfs/bin'}{os.pathsep}{os.environ['PATH']}"
)
# As `ray.cluster_utils` does it; `ray start` refuses to join a head that keeps to loopback.
NODE_SCRIPT = """
import json, signal, sys
from ray._private import node, parameter

options = json.loads(sys.argv[1])
started = node.Node(parameter.RayParams(**options), head="gcs_address" not in options)
print("ready")
signal.pause()
"""


def can_mount():
    """Whether a process may have mounts of its own, to hide a directory or to shrink a disk."""
    command = "unshare -rm mount -t tmpfs none /tmp"
    return subprocess.run(command, shell=True, capture_output=True).returncode == 0


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout} s"
        time.sleep(0.05)
    return result


def list_tagged_processes(tag):
    """Return the processes that were started with `tag`, and their descendants."""
    processes = psutil.process_iter(["environ"])
    return [
        process
        for process in processes
        if (process.info["environ"] or {}).get(PROCESS_TAG_VARIABLE) == tag
    ]


def kill_processes(processes):
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


@contextmanager
def run_server(command, port, log, **environment):
    """Yield a function that kills the server."""
    tag = uuid.uuid4().hex
    environment = (
        os.environ
        | NO_TELEMETRY_ENVIRONMENT
        | environment
        | {PROCESS_TAG_VARIABLE: tag, "SPT_NOENV": "1"}
    )
    with log.open("a") as file:
        process = subprocess.Popen(
            list(map(str, command)), env=environment, cwd=log.parent, stdout=file, stderr=file
        )

    def is_listening():
        assert process.poll() is None, log.read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    def stop_server():
        wait_until(lambda: kill_processes(result := list_tagged_processes(tag)) or not result)
        process.wait()

    try:
        wait_until(is_listening)
        yield stop_server
    finally:
        stop_server()


def run_mlflow_server(directory, port):
    command = [
        BIN_DIRECTORY / "mlflow",
        "server",
        "--host=127.0.0.1",
        f"--port={port}",
        "--workers=1",
    ]
    command += [f"--backend-store-uri=sqlite:///{directory}/mlflow.db"]
    return run_server(
        command, port, directory / "mlflow.log", MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false"
    )


@contextmanager
def run_s3_server(directory):
    """Yield a URI in a new bucket, and its credentials as environment variables."""
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # read when the first client is made
    from pyarrow import fs

    key, secret = secrets.token_hex(8), secrets.token_hex(16)
    user = {"name": "user", "credentials": [{"accessKey": key, "secretKey": secret}]}
    (directory / "s3.json").write_text(json.dumps({"identities": [user | {"actions": ["Admin"]}]}))
    port_options = [
        f"{part}.port{kind}"
        for part in ("s3", "master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    ports = {part: find_free_port() for part in port_options}
    command = [
        SEAWEEDFS_EXECUTABLE,
        "server",
        f"-dir={directory}",
        "-ip=127.0.0.1",
        "-s3",
        "-s3.config=s3.json",
    ]
    command += ["-s3.port.iceberg=0", "-master.telemetry=false", "-master.volumeSizeLimitMB=64"]
    command += [f"-{part}.localSocket={part}.sock" for part in ("s3", "filer")]
    command += ["-volume.max=32", *(f"-{part}={port}" for part, port in ports.items())]
    with run_server(command, ports["s3.port"], directory / "weed.log"):
        endpoint = f"127.0.0.1:{ports['s3.port']}"
        fs.S3FileSystem(
            access_key=key,
            secret_key=secret,
            region="us-east-1",
            endpoint_override=f"http://{endpoint}",
            allow_bucket_creation=True,
        ).create_dir("jobs")
        credentials = {"AWS_ACCESS_KEY_ID": key, "AWS_SECRET_ACCESS_KEY": secret}
        yield (
            f"s3://jobs/team?endpoint_override={endpoint}&scheme=http&region=us-east-1",
            credentials,
        )


class Cluster:
    """A head that runs no jobs, and nodes that see neither the workspace nor Unmask's source."""

    def __init__(self, stack, workspace, credentials):
        self._stack, self._workspace = stack, workspace
        self.directory = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        # Without this file, Ray queries cloud metadata servers.
        (self.directory / "ray_bootstrap_config.yaml").write_text("{}")
        token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        self.credentials = token | credentials
        self.address = f"127.0.0.1:{(port := find_free_port())}"
        fast_health_checks = {"health_check_period_ms": 500, "health_check_initial_delay_ms": 0}
        head = {
            "gcs_server_port": port,
            "include_dashboard": False,
            "_system_config": fast_health_checks,
        }
        self._start([], head | {"num_cpus": 0})

    def add_node(self, cpus=1, gpus=0):
        """Return a function that kills the node. Its GPUs are only logical resources."""
        mount_script = 'mount -t tmpfs none "$0" && mount -t tmpfs none "$1" && shift && exec "$@"'
        isolation_prefix = ["unshare", "-rm", "sh", "-c", mount_script, self._workspace, PACKAGE]
        return self._start(
            isolation_prefix, {"gcs_address": self.address, "num_cpus": cpus, "num_gpus": gpus}
        )

    def _start(self, prefix, options):
        options |= {"node_manager_port": (port := find_free_port()), "object_store_memory": 10**8}
        options |= {"temp_dir": str(self.directory), "min_worker_port": 0, "max_worker_port": 0}
        command = [*prefix, BIN_DIRECTORY / "python", "-uc", NODE_SCRIPT, json.dumps(options)]
        log = self.directory / f"{port}.log"
        environment = self.credentials | {
            "HOME": str(self.directory),
            RAY_CLUSTER_MODE_VARIABLE: "0",
        }
        environment |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        stop_server = self._stack.enter_context(run_server(command, port, log, **environment))
        wait_until(lambda: "ready" in log.read_text().splitlines())
        return stop_server


@contextmanager
def run_ray_cluster(workspace, **credentials):
    with ExitStack() as stack:
        yield Cluster(stack, workspace, credentials)
