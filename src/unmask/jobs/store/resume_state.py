"""The resume state of an interrupted training job, and the dependencies recorded so far."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from unmask.jobs.graph.job import Job
from unmask.jobs.hashing.dependencies import (
    Dependency,
    DependencyChecker,
    parse_dependencies,
    serialize_dependencies,
)
from unmask.jobs.store.job_store import KEY_PATTERN, RESUME_DIRECTORY, JobStore

RESUME_FILE_PATTERN = re.compile(rf"{KEY_PATTERN.pattern}\.(cpu|cuda)(\.json|\.draft)?")


class ResumeState:
    """RNG states are not portable between devices, so each device has its own file."""

    def __init__(self, store: JobStore, job: Job, device: str) -> None:
        self._store = store
        self._has_user_code = bool(job.code.user_files)
        self.path = (
            store.state_directory / RESUME_DIRECTORY / f"{job.resume_key or job.key}.{device}"
        )
        self._dependencies_path = self.path.with_name(f"{self.path.name}.json")

    def restore(self) -> list[Dependency]:
        """Fetch the state and return its dependencies; discard it if any of them has changed."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if shared := self._store.shared:
            for path in self._list_paths():
                with self._store.create_staging_directory() as staging_path:
                    if shared.download(f"{RESUME_DIRECTORY}/{path.name}", staging_path / path.name):
                        (staging_path / path.name).replace(path)
        if not self._has_user_code:
            return []
        try:
            dependencies = parse_dependencies(json.loads(self._dependencies_path.read_bytes()))
            if not DependencyChecker(self._store.state_directory / "digests").find_changed(
                dependencies
            ):
                return dependencies
        except OSError, ValueError:
            pass
        self.remove()
        return []

    def publish(self, dependencies: Sequence[Dependency]) -> None:
        """Call this whenever the training has written `path`."""
        if self._has_user_code:
            with self._store.create_staging_directory() as staging_path:
                (staging_path / "json").write_text(json.dumps(serialize_dependencies(dependencies)))
                (staging_path / "json").replace(self._dependencies_path)
        if shared := self._store.shared:
            for path in self._list_paths():
                if not shared.try_upload(path, f"{RESUME_DIRECTORY}/{path.name}"):
                    return  # training continues; a state must not be newer than its dependencies

    def remove(self) -> None:
        for path in self._list_paths():
            if self._store.shared and path.exists():
                self._store.shared.try_remove(f"{RESUME_DIRECTORY}/{path.name}")
            path.unlink(missing_ok=True)

    def _list_paths(self) -> list[Path]:
        return [self._dependencies_path, self.path] if self._has_user_code else [self.path]
