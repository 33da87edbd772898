"""The job store: each finished job's files and record, under its key.

A job whose user code read further files has a result for each state of those files, under a key
that covers them too. An index lists these results by the job's key.
"""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from unmask.errors import UnmaskError
from unmask.jobs.graph.job import KEY_LENGTH, Job
from unmask.jobs.graph.kinds import FILE_TRACKING_KINDS
from unmask.jobs.hashing.dependencies import (
    Dependency,
    DependencyChecker,
    parse_dependencies,
    serialize_dependencies,
)
from unmask.jobs.hashing.digests import (
    compute_file_digest,
    compute_path_digest,
    compute_value_digest,
)
from unmask.jobs.store.records import RECORD, JobRecord, JobResult, parse_record
from unmask.jobs.store.storage_backend import StorageBackend

RESULTS_DIRECTORY = "store"
RESUME_DIRECTORY = "unfinished"
INDEX_DIRECTORY = "dependencies"
STAGING_DIRECTORY = "drafts"
KEY_PATTERN = re.compile(rf"[0-9a-f]{{{KEY_LENGTH}}}")
STAGING_NAME_PATTERN = re.compile(r"tmp\w{8}|[0-9a-f]{32}|mlflow\.db.*")


class MissingResultError(UnmaskError):
    """A job's input is not in the store."""

    @classmethod
    def for_job(cls, name: str) -> Self:
        return cls(f"'{name}' has not been computed for the current code and files; run dvc repro")


@dataclass(frozen=True)
class JobStore:
    """Reads results from `state_directory`, which is a write-through cache of `shared` if set."""

    state_directory: Path
    shared: StorageBackend | None = None

    @cached_property
    def checker(self) -> DependencyChecker:
        return DependencyChecker(self.state_directory / "digests")

    def get[Result](self, job: Job[Any, Result]) -> JobResult[Result] | None:
        """Return a result of `job` whose recorded dependencies are unchanged, if there is one."""
        if job.awaited_job:
            return None
        if job_result := self.get_by_key(job.key):
            return job_result
        for key, dependencies in self._iter_index_entries(job):
            if self.checker.find_changed(dependencies):
                continue
            if job_result := self.get_by_key(key):
                return job_result
        return None

    def get_by_key(self, key: str) -> JobResult | None:
        return self.load_if_valid(self._get_directory(key)) or self._download(key)

    def require_result[Result](self, job: Job[Any, Result]) -> JobResult[Result]:
        if (job_result := self.get(job)) is None:
            raise MissingResultError.for_job(job.awaited_job or job.name)
        return job_result

    def remove(self, key: str) -> None:
        for backend in filter(None, (self.shared, StorageBackend(str(self.state_directory)))):
            remove_result(backend, key)

    def list_local_keys(self) -> list[str]:
        names = (path.name for path in (self.state_directory / RESULTS_DIRECTORY).glob("*"))
        return sorted(filter(KEY_PATTERN.fullmatch, names))

    def revalidate(self, key: str) -> None:
        """Invalidate an NFS client's cached failed lookups by opening the parent directories."""
        roots = [self.state_directory]
        if self.shared:
            roots.append(Path(self.shared.location))
        for root in filter(Path.is_absolute, roots):
            for directory in (root, root / RESULTS_DIRECTORY, root / RESULTS_DIRECTORY / key):
                with suppress(OSError), os.scandir(directory):
                    pass

    @contextmanager
    def create_staging_directory(self) -> Iterator[Path]:
        """Yield an empty directory, which is removed on exit unless it has been committed."""
        staging_root = self.state_directory / STAGING_DIRECTORY
        staging_root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=staging_root, ignore_cleanup_errors=True) as parent:
            staging_path = Path(parent, "result")
            staging_path.mkdir()
            yield staging_path

    def remove_staging_directories(self) -> None:
        """Remove the staging files of killed jobs. No job may be running."""
        for path in (self.state_directory / STAGING_DIRECTORY).glob("*"):
            if path.is_dir() and STAGING_NAME_PATTERN.fullmatch(path.name):
                shutil.rmtree(path, ignore_errors=True)
            elif STAGING_NAME_PATTERN.fullmatch(path.name):
                path.unlink(missing_ok=True)

    def commit(
        self,
        job: Job,
        staging_path: Path,
        result: dict[str, Any],
        environment: dict[str, str],
        dependencies: Sequence[Dependency] = (),
        adopted: dict[str, str] | None = None,
    ) -> str:
        """Store the files in `staging_path` as the job's result, and return the result's key."""
        files = {file.name: compute_file_digest(file) for file in sorted(staging_path.iterdir())}
        entries = serialize_dependencies(dependencies)
        record = JobRecord(
            key=compute_value_digest([job.key, entries])[:KEY_LENGTH] if entries else job.key,
            job_key=job.key,
            kind=job.kind,
            name=job.name,
            spec=job.spec,
            unmask_digest=job.code.unmask_digest,
            user_digest=job.code.user_digest,
            inputs=job.input_digests,
            dependencies=sorted(dependencies),
            environment=environment,
            files=files,
            result=result,
            adopted=adopted or {},
        )
        (staging_path / RECORD).write_text(json.dumps(record.to_dict(), sort_keys=True) + "\n")
        if self.shared:
            for name in (*files, RECORD):  # the record goes last: it marks the result as complete
                self.shared.upload(staging_path / name, f"{RESULTS_DIRECTORY}/{record.key}/{name}")
            self._add_to_shared_index(record, self.shared)
        self._install(staging_path, record)
        return record.key

    def import_result(self, job_result: JobResult) -> None:
        """Copy `job_result` into the local store, replacing a different result under its key."""
        local_result = self.load_if_valid(self._get_directory(job_result.key))
        if local_result is not None and local_result.record == job_result.record:
            self.add_to_index(job_result.record)
            return
        with self.create_staging_directory() as staging_path:
            job_result.copy_files_to(staging_path)
            shutil.copyfile(job_result.directory / RECORD, staging_path / RECORD)
            self._install(staging_path, job_result.record)

    def load_if_valid(self, directory: Path) -> JobResult | None:
        """Return None for a missing or corrupt result, so that it is recomputed."""
        try:
            record = parse_record((directory / RECORD).read_bytes(), directory)
            digests = record.files.items() if record else ()
            cache_directory = self.state_directory / "digests"
            is_valid = all(
                compute_path_digest(directory / name, cache_directory) == digest
                for name, digest in digests
            )
        except OSError:
            return None
        return JobResult(directory, record) if record and is_valid else None

    def add_to_index(self, record: JobRecord) -> None:
        if not record.dependencies:
            return
        index = self._read_local_index(record.job_key)
        if record.key not in index:
            (self.state_directory / INDEX_DIRECTORY).mkdir(parents=True, exist_ok=True)
            with self._write_index(index, record) as path:
                path.replace(self.state_directory / INDEX_DIRECTORY / record.job_key)

    def _add_to_shared_index(self, record: JobRecord, shared: StorageBackend) -> None:
        """Of two simultaneous updates one may be lost, which only costs a recomputation."""
        if record.dependencies:
            name = f"{INDEX_DIRECTORY}/{record.job_key}"
            with self._write_index(_parse_index(shared.read(name)), record) as path:
                shared.upload(path, name)

    @contextmanager
    def _write_index(self, index: dict[str, Any], record: JobRecord) -> Iterator[Path]:
        with self.create_staging_directory() as staging_path:
            path = staging_path / "index"
            entries = serialize_dependencies(record.dependencies)
            path.write_text(json.dumps(index | {record.key: entries}))
            yield path

    def _read_local_index(self, job_key: str) -> dict[str, Any]:
        path = self.state_directory / INDEX_DIRECTORY / job_key
        return _parse_index(path.read_bytes() if path.exists() else None)

    def _iter_index_entries(self, job: Job) -> Iterator[tuple[str, list[Dependency]]]:
        for key, entries in self._read_local_index(job.key).items():
            yield key, parse_dependencies(entries)
        may_have_dependencies = job.code.user_files or job.kind in FILE_TRACKING_KINDS
        if self.shared and may_have_dependencies:
            shared_index = _parse_index(self.shared.read(f"{INDEX_DIRECTORY}/{job.key}"))
            for key, entries in shared_index.items():
                yield key, parse_dependencies(entries)

    def _get_directory(self, key: str) -> Path:
        return self.state_directory / RESULTS_DIRECTORY / key

    def _install(self, staging_path: Path, record: JobRecord) -> None:
        directory = self._get_directory(record.key)
        directory.parent.mkdir(parents=True, exist_ok=True)
        if directory.exists():  # replaced file by file, since it may contain user files
            (directory / RECORD).unlink(missing_ok=True)
            for path in sorted(staging_path.iterdir(), key=lambda path: path.name == RECORD):
                path.replace(directory / path.name)
        else:
            staging_path.rename(directory)
        self.add_to_index(record)

    def _download(self, key: str) -> JobResult | None:
        if not self.shared or not (text := self.shared.read(f"{RESULTS_DIRECTORY}/{key}/{RECORD}")):
            return None
        record = parse_record(text, f"{self.shared.location}/{RESULTS_DIRECTORY}/{key}")
        if record is None or record.key != key:
            return None
        with self.create_staging_directory() as staging_path:
            (staging_path / RECORD).write_bytes(text)
            for name in record.files:
                self.shared.download(f"{RESULTS_DIRECTORY}/{key}/{name}", staging_path / name)
            self._install(staging_path, record)
        return self.load_if_valid(self._get_directory(key))


def read_record(backend: StorageBackend, key: str) -> JobRecord | None:
    path = f"{RESULTS_DIRECTORY}/{key}"
    return parse_record(backend.read(f"{path}/{RECORD}") or b"", f"{backend.location}/{path}")


def remove_result(backend: StorageBackend, key: str) -> None:
    """Remove the files that the record lists. Without a valid record, remove nothing."""
    if record := read_record(backend, key):
        for name in (*record.files, RECORD):
            backend.remove(f"{RESULTS_DIRECTORY}/{key}/{name}")
        if not backend.list_entry_sizes(f"{RESULTS_DIRECTORY}/{key}"):
            backend.remove(f"{RESULTS_DIRECTORY}/{key}")


def _parse_index(text: bytes | None) -> dict[str, Any]:
    """Treat a corrupt index as empty."""
    try:
        index = json.loads(text or b"{}")
        return {key: entries for key, entries in index.items() if KEY_PATTERN.fullmatch(key)}
    except ValueError, AttributeError:
        return {}
