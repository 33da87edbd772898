"""The scheduler's lifetime, and the user code that it sends to a cluster."""

import socket
from multiprocessing.connection import Connection
from pathlib import Path

import pytest

from benchmarks.commands import create_workspace
from unmask.jobs.config.loader import read_params
from unmask.jobs.execution import scheduler_process
from unmask.jobs.execution.driver_channel import DriverChannel
from unmask.jobs.execution.user_code import collect_user_code
from unmask.jobs.graph.job import Job

JOB = Job("train", "job", {})


@pytest.fixture
def socket_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # an absolute path could exceed the limit for sockets
    return Path("scheduler.sock")


@pytest.fixture
def connections(socket_path, monkeypatch):
    monkeypatch.setattr(scheduler_process, "IDLE_TIMEOUT_SECONDS", 0.01)
    with socket.create_server(str(socket_path), family=socket.AF_UNIX) as listener:
        yield scheduler_process._accept_connections(listener, socket_path)


def connect_driver(socket_path):
    client = socket.socket(socket.AF_UNIX)
    client.connect(str(socket_path))
    return Connection(client.detach())


def test_channel_serves_successive_drivers_until_the_idle_timeout(socket_path, connections):
    connect_driver(socket_path).close()
    channel = DriverChannel(connections)
    with connect_driver(socket_path) as driver:
        assert channel.receive_jobs(None) == []
        driver.send(JOB)
        assert channel.receive_jobs(None) == [JOB]
        channel.send_event(JOB, {"seconds": 1})
        assert driver.recv() == (JOB.key, {"seconds": 1})
    assert socket_path.exists()
    channel.receive_jobs(None)
    assert channel.is_closed and not socket_path.exists()


def test_channel_closes_if_a_driver_leaves_an_unfinished_job(socket_path, connections):
    with connect_driver(socket_path) as driver:
        driver.send(JOB)
    with connect_driver(socket_path):
        channel = DriverChannel(connections)
        channel.receive_jobs(None)
    assert channel.is_closed and not socket_path.exists()


def test_collect_user_code_covers_the_sweep_space_and_local_imports(tmp_path, monkeypatch):
    space = {"model.architecture": ["mlp", "../library/network.py:build"]}
    monkeypatch.chdir(create_workspace(tmp_path / "work", sweep__space=space))
    (library := tmp_path / "library").mkdir()
    for name, source in {"network": "import sizes", "sizes": "", "unused": ""}.items():
        (library / f"{name}.py").write_text(source)
    user_code = collect_user_code(read_params(Path("params.yaml")))
    assert set(user_code.sources) == {library / "network.py", library / "sizes.py"}
    assert user_code.entry_files == {Path("../library/network.py"): library / "network.py"}
