"""Start and stop the process that serves the trials of a user's own Tuner."""

import atexit
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

SERVER_MODULE = "unmask.jobs.sweep.trial_server"
_servers: dict[str, tuple[Path, ExitStack]] = {}  # by socket path, each with its workspace


def create_listener(directory: Path) -> socket.socket:
    """Only this user may have access to `directory`."""
    return socket.create_server(str(directory / "trials.sock"), family=socket.AF_UNIX)


def start_server(root: Path, has_rungs: bool, environment: dict[str, str]) -> str:
    """Start the trial server, and return its socket's path. It replaces any earlier server."""
    for socket_path in [path for path, (directory, _) in _servers.items() if directory == root]:
        stop_server(socket_path)
    stack = ExitStack()
    directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="unmask-", dir="/tmp"))
    with create_listener(Path(directory)) as listener:
        arguments = [str(listener.fileno()), str(int(has_rungs))]
        process = subprocess.Popen(
            [sys.executable, "-Pum", SERVER_MODULE, *arguments],
            cwd=root,
            env=os.environ | environment,
            stdin=subprocess.PIPE,
            pass_fds=[listener.fileno()],
            start_new_session=True,  # only the Tuner handles Ctrl-C
        )
        socket_path = listener.getsockname()
    stack.enter_context(process)  # on exit, this closes its stdin and waits for it
    _servers[socket_path] = root, stack
    atexit.register(stop_server, socket_path)
    return str(socket_path)


def stop_server(socket_path: str) -> None:
    if server := _servers.pop(socket_path, None):
        server[1].close()
