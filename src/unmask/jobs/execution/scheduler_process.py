"""The entry point of the scheduler process, which serves one driver at a time.

Its arguments are the file descriptor of a listening socket and the pid of its owner, with which it
exits. The watchdog then kills a local Ray's processes.
"""

import os
import pickle
import select
import socket
import sys
import threading
import time
import traceback
from collections.abc import Generator
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from unmask.jobs.execution.cluster import connect_to_ray
from unmask.jobs.execution.compute import format_error
from unmask.jobs.execution.driver_channel import DriverChannel
from unmask.jobs.execution.settings import SchedulerSettings
from unmask.runtime import reduce_gc_frequency

IDLE_TIMEOUT_SECONDS = 60  # without a driver; the owner may be a long-lived Python session
OWNER_POLL_SECONDS = 0.1


def main(listener_descriptor: int, owner_pid: int) -> None:
    reduce_gc_frequency()
    listener = socket.socket(fileno=listener_descriptor)
    listener.set_inheritable(False)
    path = Path(listener.getsockname())
    threading.Thread(target=_exit_with_owner, args=(owner_pid, path), daemon=True).start()
    settings: SchedulerSettings = pickle.load(sys.stdin.buffer)
    channel = DriverChannel(_accept_connections(listener, path))
    with ExitStack() as stack:
        try:
            ray = stack.enter_context(
                connect_to_ray(settings.config.ray_address, settings.user_code)
            )
            # This imports Ray, which must happen after its environment variables are set.
            from unmask.jobs.execution.scheduler import Scheduler

            Scheduler(settings, channel, ray.temp_directory).run()
        except Exception as error:
            with suppress(OSError):  # the disk may be full
                traceback.print_exc()
            channel.send_fatal_error(format_error(error))
        os._exit(0)  # faster than `ray.shutdown`


def _accept_connections(listener: socket.socket, path: Path) -> Generator[Connection]:
    try:
        while select.select([listener], [], [], IDLE_TIMEOUT_SECONDS)[0]:
            yield Connection(listener.accept()[0].detach())
    finally:
        path.unlink(missing_ok=True)
    if select.select([listener], [], [], 0)[0]:  # a driver connected just before the timeout
        yield Connection(listener.accept()[0].detach())


def _exit_with_owner(owner_pid: int, socket_path: Path) -> None:
    with suppress(psutil.Error):
        owner = psutil.Process(owner_pid)
        while owner.status() != psutil.STATUS_ZOMBIE:
            time.sleep(OWNER_POLL_SECONDS)
    socket_path.unlink(missing_ok=True)
    os._exit(0)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
