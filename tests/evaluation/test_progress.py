"""The progress display appears only where and when it is useful."""

import io
import sys

import pytest
from conftest import Linear

import unmask


class TerminalStream(io.StringIO):
    def isatty(self):
        return True


class NotebookStream(io.StringIO):
    __module__ = "ipykernel.iostream"


def capture_progress(monkeypatch, stream, delay_seconds, progress):
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr("unmask.evaluation.progress.DELAY_SECONDS", delay_seconds)
    model = Linear(count=20)
    unmask.attack("pgd", model, model.images, model.labels, 0.01, progress=progress)
    return stream.getvalue()


@pytest.mark.parametrize("stream_type", [TerminalStream, NotebookStream])
def test_long_call_shows_one_line_and_clears_it(stream_type, monkeypatch):
    output = capture_progress(monkeypatch, stream_type(), 0, None)
    assert output.startswith("\rpgd: ") and "of 20 images left" in output
    assert "\n" not in output and output.endswith(" \r")


def test_enabled_progress_writes_whole_lines_to_log(monkeypatch):
    output = capture_progress(monkeypatch, io.StringIO(), 0, True)
    assert output.endswith("passes each\n") and "\r" not in output


@pytest.mark.parametrize(
    ("stream_type", "delay_seconds", "progress"),
    [(TerminalStream, 3600, True), (TerminalStream, 0, False), (io.StringIO, 0, None)],
)
def test_short_disabled_or_redirected_call_is_silent(
    stream_type, delay_seconds, progress, monkeypatch
):
    assert capture_progress(monkeypatch, stream_type(), delay_seconds, progress) == ""
