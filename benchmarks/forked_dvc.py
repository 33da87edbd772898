"""Run real DVC commands and the real stages in forked processes, without Ray and MLflow.

A fork of a process that has imported everything starts in milliseconds, and shares no state with
the previous command. A stage computes its jobs itself, one after another, as a reused worker does.
"""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
import traceback
from concurrent.futures import Future
from pathlib import Path

GIT_IDENTITY = {
    f"GIT_{role}_{field}": "t" for role in ("AUTHOR", "COMMITTER") for field in ("NAME", "EMAIL")
}


def run_command(workspace, *arguments, search_path=()):
    """Return the exit status and the output of `dvc ...`, `unmask ...` or `reference`.

    `reference` computes all jobs without DVC or stage outputs, and prints the metrics.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.forked_preload"])
    with tempfile.NamedTemporaryFile() as log:
        options = workspace, list(arguments), list(map(str, search_path)), log.name
        process = context.Process(target=_execute_command, args=options)
        process.start()
        process.join()
        return process.exitcode, Path(log.name).read_text()


def run_successfully(workspace, *arguments, **options):
    status, output = run_command(workspace, *arguments, **options)
    assert status == 0, output
    return output


def commit_all(workspace):
    for command in (["add", "."], ["commit", "--message", "step"]):
        options = {"cwd": workspace, "env": os.environ | GIT_IDENTITY, "capture_output": True}
        subprocess.run(["git", *command], check=True, **options)


def _execute_command(workspace, arguments, search_path, log_path):
    import dvc.cli
    import dvc.stage.run

    from benchmarks.in_process import print_metrics
    from unmask import cli
    from unmask.jobs.session import Session
    from unmask.jobs.tracking.tracker import Tracker

    os.chdir(workspace)
    os.environ.update(GIT_IDENTITY)
    sys.path[:0] = search_path
    for descriptor in (1, 2):
        os.dup2(os.open(log_path, os.O_WRONLY | os.O_APPEND), descriptor)
    dvc.stage.run._run = _run_stage_script
    Session._executor = property(InlineExecutor)
    Tracker.enqueue_write = lambda *_: None
    if arguments[:2] == ["unmask", "sweep"]:
        from unmask.jobs.sweep import replay, tuner

        tuner.run_tuner = lambda _, space, runner: replay.replay_search(space, runner)
    if arguments[0] == "dvc":
        sys.exit(dvc.cli.main(arguments[1:]))
    sys.argv = arguments
    (cli.main if arguments[0] == "unmask" else print_metrics)()


def _run_stage_script(_shell, command, cwd, env, **_):
    from dvc.stage.exceptions import StageCmdFailedError

    sys.stdout.flush()
    if (pid := os.fork()) == 0:
        status = 1
        try:
            os.chdir(cwd)
            os.environ.update(env)
            runpy.run_path(command.split()[1])
            status = 0
        except SystemExit as error:
            print(error)
        except BaseException:
            traceback.print_exc()
        finally:
            sys.stdout.flush()
            os._exit(status)
    if status := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]):
        raise StageCmdFailedError(command, status)


class InlineExecutor:
    def __init__(self, session):
        self._workspace, self._shared = session.experiment.workspace, session.store.shared

    def submit(self, job):
        from unmask.jobs.execution.resources import Resources
        from unmask.jobs.execution.worker import JobRequest, execute_request

        events, future = [], Future()
        shared_store = self._shared and self._shared.location
        request = JobRequest(job, self._workspace, shared_store, Resources(cpus=1, gpus=0))
        execute_request(request, events.append)
        future.set_result(events[-1] | {"slot_count": 1})
        return future
