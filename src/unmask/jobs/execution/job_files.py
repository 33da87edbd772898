"""Move a job's inputs and imported weights to a cluster's node, through the shared store."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from unmask import registry
from unmask.errors import UnmaskError
from unmask.jobs.execution.user_code import UserCode, get_node_path
from unmask.jobs.graph.job import InputFile, Job
from unmask.jobs.hashing.digests import compute_file_digest, compute_path_digest
from unmask.jobs.store.job_store import RESULTS_DIRECTORY, read_record
from unmask.jobs.store.storage_backend import StorageBackend
from unmask.jobs.workspace import Workspace
from unmask.models import CHECKPOINT_FILENAME
from unmask.models.zoos.robustbench_files import get_robustbench_weights_paths

INPUTS_DIRECTORY = "inputs"  # by digest, the files that are in no result of the shared store
WEIGHTS_KEYS = ("model", "weights")  # the spec keys whose values may be paths to weights
CACHE_TTL_SECONDS = 3 * 24 * 3600  # since an entry's last use


class CorruptInputError(UnmaskError):
    """A file in the shared store is missing, or does not have its digest."""


@dataclass(frozen=True)
class JobFiles:
    """Where a worker finds a job's files. Absolute paths are the driver's."""

    store_names: dict[str, str]  # from a file's digest to its name in the shared store
    weights: dict[Path, InputFile]  # by the path as written in the parameters
    entry_files: dict[Path, Path]  # see `UserCode`
    workspace_root: Path


def publish_job_files(
    job: Job, workspace: Workspace, user_code: UserCode, store: StorageBackend, is_forced: bool
) -> JobFiles:
    """Upload the files of `job` that `store` lacks, or all of them if `is_forced`."""
    weights = {
        written_path: InputFile(
            path, compute_path_digest(path, workspace.state_directory / "digests")
        )
        for name in _iter_weights_names(job.spec)
        for written_path, path in _find_weights_files(name).items()
    }
    store_names = {
        file.digest: _publish_file(file, workspace, store, is_forced)
        for file in (*job.inputs.values(), *weights.values())
    }
    return JobFiles(store_names, weights, user_code.entry_files, workspace.root.resolve())


@contextmanager
def fetch_job_files(job: Job, files: JobFiles, store: StorageBackend) -> Iterator[tuple[Job, Path]]:
    """Yield `job` with this node's paths, and a temporary directory for its state.

    Changes the working directory to the mirror of the workspace, which has only source files.

    Raises:
        CorruptInputError: A downloaded file is invalid.
    """
    cache_directory = _create_cache_directory()
    _evict_expired_entries(cache_directory)
    workspace_root = get_node_path(files.workspace_root)
    workspace_root.mkdir(parents=True, exist_ok=True)
    os.chdir(workspace_root)

    def fetch_file(file: InputFile, directory: Path) -> Path:
        path = directory / file.digest / file.path.name  # loaders depend on the suffix
        _download_once(store, files.store_names[file.digest], path, file.digest)
        return path

    with tempfile.TemporaryDirectory(prefix="job-", dir=cache_directory) as temp_name:
        job_directory = Path(temp_name)
        inputs = {}
        for role, file in job.inputs.items():
            # Many jobs reuse a dataset; the checkpoints of a large sweep would fill the disk.
            directory = job_directory if file.path.name == CHECKPOINT_FILENAME else cache_directory
            inputs[role] = InputFile(fetch_file(file, directory), file.digest)
        local_paths = {name: get_node_path(path) for name, path in files.entry_files.items()}
        for name, file in files.weights.items():
            local_paths[name] = fetch_file(file, cache_directory)
        user_files = {  # an installed library's files are not mirrored
            node_path if (node_path := get_node_path(path)).exists() else path: digest
            for path, digest in job.code.user_files.items()
        }
        code = replace(job.code, user_files=user_files)
        with registry.redirect_paths(local_paths):
            yield replace(job, code=code, inputs=inputs, is_on_cluster=True), job_directory


def _iter_weights_names(value: Any, key: str = "") -> Iterator[str]:
    if isinstance(value, str) and key in WEIGHTS_KEYS:
        yield value
    elif isinstance(value, dict):
        for child_key, child in value.items():
            if child_key != "options":
                yield from _iter_weights_names(child, child_key)
    elif isinstance(value, list | tuple):
        for child in value:
            yield from _iter_weights_names(child, key)


def _find_weights_files(name: str) -> dict[Path, Path]:
    """Map each path by which the model loader refers to a file of `name` to that file."""
    files = {path: path for path in get_robustbench_weights_paths(name)}
    path = Path(name).expanduser()
    if file := next(filter(Path.is_file, (path / CHECKPOINT_FILENAME, path)), None):
        files[Path(name)] = file
    return files


def _publish_file(
    file: InputFile, workspace: Workspace, store: StorageBackend, is_forced: bool
) -> str:
    """Return the name under which `store` has `file`."""
    if not is_forced and file.path.parent.parent == workspace.state_directory / RESULTS_DIRECTORY:
        key = file.path.parent.name
        record = read_record(store, key)
        if record and record.files.get(file.path.name) == file.digest:
            return f"{RESULTS_DIRECTORY}/{key}/{file.path.name}"
    name = f"{INPUTS_DIRECTORY}/{file.digest}"
    if is_forced or not store.exists(name):
        store.upload(file.path.resolve(), name)
    return name


def _download_once(store: StorageBackend, name: str, path: Path, digest: str) -> None:
    path.parent.mkdir(exist_ok=True)
    os.utime(path.parent)
    with FileLock(path.with_name(".lock")):
        if not path.exists():
            temp_path = path.with_name(".draft")
            if not store.download(name, temp_path) or compute_file_digest(temp_path) != digest:
                raise CorruptInputError(f"{name} is missing or corrupt in {store.location}")
            temp_path.replace(path)


def _create_cache_directory() -> Path:
    import ray

    context = ray.get_runtime_context()
    session_directory = Path(context.get_temp_dir(), context.get_session_name())
    directory = session_directory / f"unmask-{context.get_node_id()[:16]}"
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def _evict_expired_entries(cache_directory: Path) -> None:
    for entry in cache_directory.iterdir():
        with suppress(OSError):  # another worker may be evicting the same entry
            if time.time() - entry.stat().st_mtime > CACHE_TTL_SECONDS:
                shutil.rmtree(entry)
