"""Answer the requests of `SweepTrainable`, which are lines of JSON on a Unix socket.

Run as a module, this serves a user's own Tuner in the current workspace until stdin closes. Its
arguments are the file descriptor of a listening socket, and whether trials report at the rungs.
"""

import asyncio
import json
import socket
import sys
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from typing import Any

from unmask.errors import InputError, UnmaskError, format_error_line
from unmask.jobs.session import Session, open_session
from unmask.jobs.sweep.search_space import SearchSpace
from unmask.jobs.sweep.trial_runner import TrialReport, TrialRunner
from unmask.jobs.sweep.trial_tracking import TrialTracker

RequestHandler = Callable[[dict[str, Any]], Awaitable[TrialReport]]


async def serve_trials(
    listener: socket.socket, handle_request: RequestHandler, until: Awaitable[object]
) -> None:
    """Serve until `until` completes. An exception in `handle_request` ends the server."""
    failure = asyncio.get_running_loop().create_future()

    async def serve_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(ConnectionError, asyncio.IncompleteReadError):
            request = json.loads(await reader.readuntil())
            try:
                report = await handle_request(request)
            except Exception as error:
                if not failure.done():
                    failure.set_exception(error)
                return
            writer.write(json.dumps(report).encode())
            await writer.drain()

    server = await asyncio.start_unix_server(serve_connection, sock=listener)
    with closing(server):
        await next(asyncio.as_completed([failure, until]))


async def _serve_user_trials(session: Session, listener: socket.socket, has_rungs: bool) -> None:
    runner = TrialRunner(
        session.experiment, session.run_jobs, TrialTracker(session.tracker), has_rungs
    )

    async def handle_request(request: dict[str, Any]) -> TrialReport:
        try:
            space = SearchSpace.from_config(session.experiment, request["config"])
        except InputError as error:
            return {"error_message": str(error)}
        return await runner.advance_trial(space, next(space.iter_grid()), request["progress"])

    stdin = asyncio.StreamReader()
    await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(stdin), sys.stdin
    )
    await runner.run_batches(session.experiment.iter_data_job_batches())
    await serve_trials(listener, handle_request, stdin.read())


def main(listener_descriptor: int, has_rungs: int) -> None:
    listener = socket.socket(fileno=listener_descriptor)
    try:
        with open_session("tune") as session:
            session.run_until_complete(_serve_user_trials(session, listener, bool(has_rungs)))
    except (UnmaskError, OSError) as error:
        sys.exit(format_error_line(error))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
