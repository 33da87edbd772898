import json
import os
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import pytest
from rich.console import Console

from benchmarks.commands import create_workspace, load_mlflow_runs
from unmask import UnmaskError
from unmask.jobs.config.schema import RunConfig
from unmask.jobs.graph.experiment import Experiment
from unmask.jobs.graph.job import InputFile, Job
from unmask.jobs.hashing.code_version import CodeVersion
from unmask.jobs.session import Session
from unmask.jobs.store.dvc_outputs import export_results, restore_from_outputs
from unmask.jobs.store.job_store import JobStore
from unmask.jobs.store.storage_backend import StorageBackend
from unmask.jobs.tracking.tracker import Tracker
from unmask.jobs.workspace import Workspace

JOB = Job(
    "train",
    "a model",
    {"seed": 0, "delta": 0.5},
    CodeVersion("code"),
    {"train": InputFile(Path("a"), "1")},
)


def create_populated_store(directory):
    store = JobStore(directory)
    with store.create_staging_directory() as staging_path:
        (staging_path / "weights").write_bytes(b"0123")
        store.commit(JOB, staging_path, {"loss": 1.5}, {"torch": "2"})
    return store


def test_job_key_covers_only_what_determines_the_result():
    equivalent_job = replace(
        JOB, name="b", spec={"delta": 0.5, "seed": 0}, inputs={"train": InputFile(Path("b"), "1")}
    )
    assert equivalent_job.key == JOB.key
    different_jobs = [
        replace(JOB, kind="attack"),
        replace(JOB, code=CodeVersion("edited")),
        replace(JOB, code=CodeVersion("code", "user code")),
        replace(JOB, spec={"seed": 1, "delta": 0.5}),
        replace(JOB, inputs={"train": InputFile(Path("a"), "2")}),
    ]
    assert len({job.key for job in (JOB, *different_jobs)}) == 6


@pytest.mark.parametrize("name", ["weights", "record.json"])
def test_store_treats_a_corrupt_result_as_missing(name, tmp_path):
    store = create_populated_store(tmp_path)
    (store.require_result(JOB).directory / name).write_bytes(b"0124")
    assert store.get(JOB) is None
    assert create_populated_store(tmp_path).require_result(JOB).result == {"loss": 1.5}


def test_staging_directory_is_removed_on_interrupt(tmp_path):
    store = JobStore(tmp_path)
    with pytest.raises(KeyboardInterrupt), store.create_staging_directory() as staging_path:
        (staging_path / "weights").touch()
        raise KeyboardInterrupt
    assert store.get(JOB) is None
    assert not list(tmp_path.rglob("weights"))


def test_restore_from_outputs_populates_another_store(tmp_path):
    second = JobStore(tmp_path / "second")
    workspace = Workspace(tmp_path, second.state_directory)
    export_results(
        workspace,
        "defend",
        {"model": create_populated_store(tmp_path / "first").require_result(JOB)},
        print,
    )
    restore_from_outputs(workspace, second)
    assert second.require_result(JOB).get_file("weights").path.read_bytes() == b"0123"


def test_tracker_reuses_the_failed_run_when_a_job_succeeds(tmp_path):
    job = replace(JOB, spec={"attacks": [{"b": (1, 2), "a": 0}]})
    store = JobStore(tmp_path / ".unmask")
    with store.create_staging_directory() as staging_path:
        store.commit(job, staging_path, {}, {})
    tracker = Tracker(Workspace(tmp_path, store.state_directory), RunConfig())
    tracker.log_failure(job, "its worker died")
    tracker.log_result(store.require_result(job), job.name)
    tracker.flush()
    (run,) = load_mlflow_runs(tmp_path)[1]
    assert run.info.status == "FINISHED" and "cause" not in run.data.tags


def test_store_refuses_a_newer_record_format(tmp_path):
    job_result = create_populated_store(tmp_path).require_result(JOB)
    (job_result.directory / "record.json").write_text(
        json.dumps(job_result.record.to_dict() | {"format": 99})
    )
    with pytest.raises(UnmaskError, match="newer Unmask"):
        JobStore(tmp_path).get(JOB)


class NegativeCachingStore(JobStore):
    """Caches a failed lookup until its parent directory is opened, like an NFS client."""

    missing_paths: ClassVar[set[Path]] = set()

    def load_if_valid(self, directory):
        if directory in self.missing_paths or not directory.exists():
            self.missing_paths.add(directory)
            return None
        return super().load_if_valid(directory)


def test_session_receives_a_result_despite_a_cached_failed_lookup(tmp_path, monkeypatch):
    def scandir_and_invalidate(directory, scandir=os.scandir):
        paths = NegativeCachingStore.missing_paths
        paths -= {path for path in paths if path.parent == directory}
        return scandir(directory)

    monkeypatch.chdir(create_workspace(tmp_path))
    workspace = Workspace.from_cwd()
    store = NegativeCachingStore(workspace.state_directory)
    assert store.get(JOB) is None
    create_populated_store(workspace.state_directory)
    assert store.get(JOB) is None
    monkeypatch.setattr(os, "scandir", scandir_and_invalidate)
    with ExitStack() as stack:
        session = Session(Experiment(workspace, store=store), Console(), stack, is_logged=False)
        assert session.run_until_complete(session._receive_result(JOB.key)) == {}
    assert store.require_result(JOB).result == {"loss": 1.5}


@pytest.mark.parametrize("has_user_code", [False, True])
def test_store_reads_shared_index_only_for_job_with_user_code(has_user_code, tmp_path, monkeypatch):
    directories = []
    monkeypatch.setattr(
        StorageBackend, "read", lambda _, name: directories.append(Path(name).parts[0])
    )
    job = replace(JOB, code=CodeVersion(user_files={Path("mine.py"): "1"} if has_user_code else {}))
    assert JobStore(tmp_path / "local", StorageBackend(str(tmp_path / "shared"))).get(job) is None
    assert directories == (["store", "dependencies"] if has_user_code else ["store"])


def test_record_round_trips_through_json(tmp_path):
    job_result = create_populated_store(tmp_path).require_result(JOB)
    stored = json.loads((job_result.directory / "record.json").read_text())
    assert job_result.record.to_dict() == stored
