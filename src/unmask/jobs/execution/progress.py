"""Show job progress on the terminal, and redirect library output to a log file."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn

STATUS_INTERVAL_SECONDS = 30  # between progress lines, if the output is not a terminal


@contextmanager
def redirect_output(log_path: Path) -> Iterator[Console]:
    """Redirect file descriptors 1 and 2 to `log_path`; yield a console on the original stdout."""
    with ExitStack() as stack:
        log_file = stack.enter_context(log_path.open("a"))
        terminal = stack.enter_context(os.fdopen(os.dup(1), "w", errors="replace"))
        for descriptor, stream in ((1, sys.stdout), (2, sys.stderr)):
            stream.flush()
            saved_descriptor = os.dup(descriptor)
            stack.callback(os.close, saved_descriptor)
            stack.callback(os.dup2, saved_descriptor, descriptor)
            stack.callback(stream.flush)
            os.dup2(log_file.fileno(), descriptor)
        yield Console(file=terminal, markup=False, highlight=False, emoji=False, soft_wrap=True)


class ProgressDisplay:
    """Shows a progress bar for each running job, and prints a line for each finished one."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self.job_count = 0
        self._finished_count = 0
        self._warning_keys: set[str] = set()
        self._task_ids: dict[str, TaskID] = {}
        self._last_line_time = time.monotonic()
        self.progress = Progress(
            TextColumn("  {task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            console=console,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not console.is_terminal,
        )

    def update_job(self, name: str, fraction: float) -> None:
        if name not in self._task_ids:
            self._task_ids[name] = self.progress.add_task(name, total=1)
        self.progress.update(self._task_ids[name], completed=fraction)
        idle_seconds = time.monotonic() - self._last_line_time
        if self.progress.disable and idle_seconds > STATUS_INTERVAL_SECONDS:
            statuses = [f"{task.description} {task.completed:.0%}" for task in self.progress.tasks]
            self._print_line("; ".join(statuses))

    def finish_job(self, name: str, status: str) -> None:
        if name in self._task_ids:
            self.progress.remove_task(self._task_ids.pop(name))
        self._finished_count += 1
        self._print_line(f"[{self._finished_count}/{self.job_count}] {name}: {status}")

    def warn_once(self, text: str, key: str) -> None:
        """Print `text`, unless a warning with the same `key` has been printed."""
        if key not in self._warning_keys:
            self._warning_keys.add(key)
            self._print_line(f"Warning: {text}")

    def _print_line(self, line: str) -> None:
        self._console.print(f"  {line}")
        self._last_line_time = time.monotonic()
