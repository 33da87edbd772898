"""Start a local Ray instance, or connect to a cluster."""

import ipaddress
import logging
import os
import platform
import secrets
import shlex
import site
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from unmask.errors import UnmaskError
from unmask.jobs.execution.user_code import UserCode
from unmask.jobs.execution.watchdog import create_watched_temp_directory
from unmask.jobs.hashing.source_files import PACKAGE
from unmask.jobs.privacy import RAY_CLUSTER_MODE_VARIABLE, disable_telemetry
from unmask.runtime import VERSION_VARIABLE

SHARED_RAY_ADDRESS_VARIABLE = "UNMASK_RAY_ADDRESS"  # a local instance to use instead of a new one
OBJECT_STORE_BYTES = 2**28  # on one machine, jobs exchange files, not Ray objects
CONNECT_TIMEOUT_SECONDS = 10
BOOTSTRAP_CONFIG = "ray_bootstrap_config.yaml"
RAY_ENVIRONMENT = {
    "RAY_ENABLE_AUTO_CONNECT": "0",  # or a call after shutdown would start a new instance
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000",  # jobs resume from the job store instead
}
# Keep freed memory in the process, which avoids page faults in the next training step.
MALLOC_ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**30)}
_LOGGING_OPTIONS: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.WARNING}
_AUTH_TOKEN = secrets.token_hex(32)  # one per process, since Ray caches the first token


@dataclass(frozen=True)
class RayConnection:
    address: str  # of the GCS
    temp_directory: Path  # removed with the connection, even on SIGKILL


def check_platform() -> None:
    if platform.system() == "Windows":
        raise UnmaskError(
            "the pipeline's Ray workers need Linux or macOS; on Windows, run it in WSL 2 "
            "(unmask audit needs no workers)"
        )


def set_ray_environment() -> None:
    """Call this before importing Ray, which reads some of these variables on import."""
    disable_telemetry()
    os.environ.update(RAY_ENVIRONMENT)


@contextmanager
def connect_to_ray(
    address: str | None = None, user_code: UserCode | None = None
) -> Iterator[RayConnection]:
    """Connect this process. Child processes inherit the auth token.

    Args:
        address: The head of a cluster; None starts a local instance.
        user_code: Sent to the cluster's nodes, together with Unmask's code.
    """
    check_platform()
    set_ray_environment()
    if not address:
        _bind_to_loopback()
    with create_watched_temp_directory() as temp_directory:
        if address:
            packages = [PACKAGE, (user_code or UserCode()).write_package(temp_directory)]
            _join_cluster(address, packages)
        elif SHARED_RAY_ADDRESS_VARIABLE in os.environ:
            _init_ray(os.environ[SHARED_RAY_ADDRESS_VARIABLE])
        else:
            _start_local_ray(temp_directory)
        import ray

        try:
            yield RayConnection(ray.get_runtime_context().gcs_address, temp_directory)
        finally:
            ray.shutdown()


def _bind_to_loopback() -> None:
    os.environ[RAY_CLUSTER_MODE_VARIABLE] = "0"
    if "ray" in sys.modules:  # it has already read the variable
        from ray._private import ray_constants

        ray_constants.ENABLE_RAY_CLUSTER = False


def _init_ray(address: str, **options: Any) -> None:
    import ray  # after its environment variables are set

    quoted_executable = shlex.quote(sys.executable)
    if quoted_executable != sys.executable:  # Ray passes the path to a shell unquoted
        options.setdefault("runtime_env", {"py_executable": quoted_executable})
    ray.init(address, **options, **_LOGGING_OPTIONS)


def _start_local_ray(temp_directory: Path) -> None:
    os.environ.update(MALLOC_ENVIRONMENT, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=_AUTH_TOKEN)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # loopback
    # So that workers import `pip install --user` packages by the same paths as the driver.
    os.environ["PYTHONUSERBASE"] = site.getuserbase()
    with _use_private_home(temp_directory / "home"):
        _init_ray(
            "local",
            include_dashboard=False,
            object_store_memory=OBJECT_STORE_BYTES,
            # Tune's actors have their own runtime_env, so they never use a prestarted worker.
            _system_config={"enable_worker_prestart": False, "prestart_worker_first_driver": False},
            _temp_dir=str(temp_directory),
        )


def _join_cluster(address: str, packages: list[Path]) -> None:
    try:
        if address != "auto" and _connects_to_loopback(address):
            _bind_to_loopback()
        runtime_env = {
            "py_modules": list(map(str, packages)),
            "env_vars": {VERSION_VARIABLE: version("unmask")},
        }
        _init_ray(address, runtime_env=runtime_env)
    except Exception as error:  # Ray has separate types for a wrong version or token
        message = str(error).strip().partition("\n")[0]
        raise UnmaskError(f"run.ray_address: cannot join Ray at {address} ({message})") from error


def _connects_to_loopback(address: str) -> bool:
    """Also raises within seconds if nothing listens at `address`; Ray would retry for minutes."""
    host, _, port = address.rpartition(":")
    with socket.create_connection(
        (host.strip("[]"), int(port)), CONNECT_TIMEOUT_SECONDS
    ) as connection:
        return ipaddress.ip_address(connection.getpeername()[0]).is_loopback


@contextmanager
def _use_private_home(directory: Path) -> Iterator[None]:
    """Set HOME to `directory`. Without BOOTSTRAP_CONFIG there, Ray queries cloud metadata servers.

    All other entries link to the real home directory, because starting workers and this process's
    other threads read caches, settings and credentials from HOME.
    """
    home = Path.home()
    directory.mkdir()
    (directory / BOOTSTRAP_CONFIG).write_text("{}")
    for entry in home.glob("*"):
        if entry.name != BOOTSTRAP_CONFIG:
            (directory / entry.name).symlink_to(entry)
    os.environ["HOME"] = str(directory)
    try:
        yield
    finally:
        os.environ["HOME"] = str(home)
