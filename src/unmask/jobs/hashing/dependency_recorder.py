"""Record a running job's file accesses as dependencies, and check its code against its key."""

import os
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from unmask.errors import UnmaskError
from unmask.jobs.graph.job import Job
from unmask.jobs.hashing.access_monitor import AccessMonitor
from unmask.jobs.hashing.code_version import CodeVersion, get_checksum, get_source_digest
from unmask.jobs.hashing.dependencies import ABSENT, PRESENT, Dependency, Kind, compute_digest
from unmask.jobs.hashing.digests import FileSignature, compute_path_digest, get_file_signature
from unmask.jobs.hashing.source_files import PACKAGE, find_module_file, read_source_file

MAX_LISTED_FILES = 32  # of one directory and suffix; more are recorded as one pattern
CLOCK_SKEW_NS = 2 * 10**9  # file systems stamp files by a coarser clock
SYSTEM_DIRECTORIES = ("/proc", "/sys", "/etc", "/usr/lib", "/usr/share")
# Even a digest of a credential must not reach a record.
SECRET_NAMES = {".aws", ".config", ".kaggle", ".ssh", "stored_tokens", "token"}


def make_changed_error(name: str | Path) -> UnmaskError:
    return UnmaskError(f"{name} changed while the job waited or ran; run the command again")


def check_unmask_code(code: CodeVersion) -> None:
    """Compare `code` with the files on disk, and with their content as this process cached it."""
    for name, checksum in code.unmask_checksums.items():
        path = PACKAGE / name
        if {get_checksum(read_source_file(path)), get_checksum(path.read_bytes())} != {checksum}:
            raise make_changed_error(path)


def check_inputs(job: Job, cache_directory: Path) -> None:
    """Raise if a user's file has changed since the job's key was computed from it."""
    for file in job.inputs.values():
        if compute_path_digest(file.path, cache_directory) != file.digest:
            raise make_changed_error(file.path)


class DependencyRecorder:
    """Records what a job's user code reads beyond the files that its key already covers."""

    def __init__(self, job: Job, state_directory: Path) -> None:
        self._job = job
        self._root = Path.cwd()
        self._state_directory = state_directory
        self._monitor = AccessMonitor(
            job.code.user_files, self._record_import, self._record_read, self._record_write
        )
        self._dependencies: dict[tuple[Kind, str], Dependency] = {}
        self._search_path = set(sys.path)
        self._start_time_ns = time.time_ns() - CLOCK_SKEW_NS
        self._changed_source: Path | None = None
        self._signatures: dict[tuple[Kind, str], FileSignature | None] = {}
        self._signatures_before_write: dict[str, FileSignature | None] = {}

    def record(self) -> AbstractContextManager[None]:
        return self._monitor.observe() if self._job.code.user_files else nullcontext()

    def add_dependencies(self, dependencies: Iterable[Dependency]) -> None:
        self._dependencies |= {(item.kind, item.name): item for item in dependencies}

    def track_file(self, path: Path) -> None:
        self._record_read(Kind.FILE, str(path.absolute()))

    def get_dependencies(self) -> list[Dependency]:
        """Return the dependencies so far, or raise if a file changed after the job read it."""
        if self._changed_source:  # the user's code may have caught the first error
            raise make_changed_error(self._changed_source)
        with self._monitor.pause():
            recorded = {(item.kind, item.name): item for item in self._iter_file_dependencies()}
        return list((recorded | self._dependencies).values())

    def _record_import(self, name: str, path: Path, source: bytes) -> None:
        digest = get_source_digest(source)
        expected = self._job.code.user_files.get(path.resolve())
        if expected is None:
            self.add_dependencies([self._make_module_dependency(name, path.absolute(), digest)])
        elif digest != expected:
            self._changed_source = path
            raise make_changed_error(path)

    def _record_read(self, kind: Kind, path: str) -> None:
        # A file that was absent at first has been made by the job, as a download is.
        if self._signatures.get((kind, path)) is None:
            self._signatures[kind, path] = get_file_signature(path)

    def _record_write(self, path: str) -> None:
        self._signatures_before_write.setdefault(path, get_file_signature(path))

    def _list_output_paths(self) -> set[str]:
        """Return the files that the job has modified, and their directories.

        A file that was only opened for writing, as by `mmap_mode="r+"`, is still an input.
        """
        files = {
            path
            for path, signature in list(self._signatures_before_write.items())
            if signature is None or signature != get_file_signature(path)
        }
        return files | {str(directory) for path in files for directory in Path(path).parents}

    def _make_module_dependency(self, name: str, path: Path, digest: str) -> Dependency:
        """Record by name what any process can import: PYTHONPATH may point elsewhere later."""
        directories = [
            self._root,
            *(Path(entry).resolve() for entry in set(sys.path) - self._search_path),
        ]
        is_local = any(map(path.resolve().is_relative_to, directories))
        if is_local or find_module_file(name) != path.resolve():
            return self._make_dependency(Kind.FILE, path, digest)
        return Dependency(Kind.MODULE, name, digest, is_machine_local=self._job.is_on_cluster)

    def _iter_file_dependencies(self) -> Iterator[Dependency]:
        files_by_pattern = defaultdict[Path, list[Path]](list)
        output_paths = self._list_output_paths()
        for (kind, name), signature in list(self._signatures.items()):
            path, current_signature = Path(name), get_file_signature(name)
            if name in output_paths or self._is_ignored(path):
                continue
            if signature is None and current_signature is not None:
                continue  # the job created it
            if signature and current_signature is None and signature[2] > self._start_time_ns:
                continue  # the job's own temporary file
            if signature is None:
                yield self._make_dependency(kind, path, ABSENT)
            elif kind == Kind.EXISTENCE:
                yield self._make_dependency(kind, path, PRESENT)
            elif kind == Kind.LISTING:
                yield self._make_dependency(kind, path)
            elif path.is_file() or not path.exists():  # neither a directory nor a device
                if current_signature != signature:
                    raise make_changed_error(path)
                files_by_pattern[path.parent / f"*{path.suffix}"].append(path)
        for pattern, files in files_by_pattern.items():
            if len(files) > MAX_LISTED_FILES:
                yield self._make_dependency(Kind.FILES, pattern)
            else:
                yield from (self._make_dependency(Kind.FILE, file) for file in files)

    def _is_ignored(self, path: Path) -> bool:
        if path.suffix == ".pyc" or path.name.startswith(".") or path in self._job.code.user_files:
            return True
        if path.is_relative_to(self._state_directory):
            return True
        if path.is_relative_to(self._root):
            return False
        is_secret = not SECRET_NAMES.isdisjoint(path.parts)
        return is_secret or any(map(path.is_relative_to, SYSTEM_DIRECTORIES))

    def _make_dependency(self, kind: Kind, path: Path, digest: str | None = None) -> Dependency:
        digest = digest or compute_digest(kind, str(path), self._state_directory / "digests")
        relative_name = os.path.relpath(path, self._root)
        if Path(relative_name).parts[:1] != ("..",):
            return Dependency(kind, relative_name, digest)
        if self._job.is_on_cluster or ".cache" in path.parts:
            return Dependency(kind, os.path.normpath(path), digest, is_machine_local=True)
        return Dependency(kind, os.path.normpath(path), digest, relative_name)
