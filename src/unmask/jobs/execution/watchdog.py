"""Kill a local Ray's processes and remove its files when the driver exits, even on SIGKILL.

Run as a script, this module is the watchdog: it blocks until the driver's end of its stdin closes.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

PROCESS_TAG_VARIABLE = "UNMASK_RAY_FOLDER"  # inherited by all of the driver's subprocesses
MAX_KILL_ROUNDS = 100


@contextmanager
def create_watched_temp_directory() -> Iterator[Path]:
    # A short path, since Ray's socket paths are limited to 107 bytes.
    directory = tempfile.mkdtemp(prefix="unmask-", dir="/tmp")
    with subprocess.Popen(
        [sys.executable, "-P", __file__, directory],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ):
        # Without SPT_NOENV, setproctitle overwrites a process's environment, including the tag.
        os.environ.update({PROCESS_TAG_VARIABLE: directory, "SPT_NOENV": "1"})
        try:
            yield Path(directory)
        finally:
            os.environ.pop(PROCESS_TAG_VARIABLE, None)


def _kill_tagged_processes(directory: str) -> bool:
    """Return whether any process had the tag."""
    processes = [
        process
        for process in psutil.process_iter(["environ"])
        if (process.info["environ"] or {}).get(PROCESS_TAG_VARIABLE) == directory
        and process.pid != os.getpid()
    ]
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    return bool(processes)


if __name__ == "__main__":
    sys.stdin.read()
    for _ in range(MAX_KILL_ROUNDS):  # a process may have spawned another before it was killed
        if not _kill_tagged_processes(sys.argv[1]):
            break
    shutil.rmtree(sys.argv[1], ignore_errors=True)
