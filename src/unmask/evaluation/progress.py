"""A one-line progress display on stderr, for terminals and notebooks."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from unmask.evaluation.attack_spec import Progress

DELAY_SECONDS = 5.0  # a shorter call prints nothing
REFRESH_SECONDS = 0.5
LOG_INTERVAL_SECONDS = 30.0  # where stderr is a file, which cannot overwrite a line
NOTEBOOK_PACKAGES = ("ipykernel", "google", "marimo", "xeus_python_shell")


class ProgressDisplay:
    """An `AttackRunner.on_progress` callback."""

    def __init__(self, title: str, is_interactive: bool) -> None:
        self._title = title
        self._is_interactive = is_interactive
        self._start_time = time.monotonic()
        self._next_time = self._start_time + DELAY_SECONDS
        self._width = 0

    def __call__(self, progress: Progress) -> None:
        now = time.monotonic()
        if now < self._next_time:
            return
        line = f"{self._title}: {format_progress(progress, now - self._start_time)}"
        if self._is_interactive:
            self._width = max(self._width, len(line))
            print(f"\r{line:{self._width}}", end="", file=sys.stderr, flush=True)
        else:
            print(line, file=sys.stderr, flush=True)
        self._next_time = now + (REFRESH_SECONDS if self._is_interactive else LOG_INTERVAL_SECONDS)

    def clear_line(self) -> None:
        if self._width:
            print(f"\r{'':{self._width}}\r", end="", file=sys.stderr, flush=True)


@contextmanager
def show_progress(
    title: str, is_enabled: bool | None
) -> Iterator[Callable[[Progress], None] | None]:
    """Yield a callback, or None. By default it is enabled only in a terminal or notebook."""
    package = type(sys.stderr).__module__.partition(".")[0]
    is_interactive = package in NOTEBOOK_PACKAGES or getattr(sys.stderr, "isatty", bool)()
    if not (is_interactive if is_enabled is None else is_enabled):
        yield None
        return
    display = ProgressDisplay(title, is_interactive)
    try:
        yield display
    finally:
        display.clear_line()


def format_progress(progress: Progress, elapsed_seconds: float) -> str:
    """Return a line that fits 80 columns with its title."""
    start, stop = progress.finished_count, progress.finished_count + progress.chunk_size
    elapsed = timedelta(seconds=round(elapsed_seconds))
    if progress.chunk_size == progress.image_count:
        return (
            f"{elapsed}, {progress.remaining_count:,} of {stop:,} images left, "
            f"{progress.pass_count / stop:,.0f} passes each"
        )
    return (
        f"{elapsed}, {start:,} of {progress.image_count:,} images done, "
        f"{progress.remaining_count:,} left in this chunk"
    )
