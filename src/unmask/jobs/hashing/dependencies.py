"""The files that a job's user code read, and whether they have changed since."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any, Self

from unmask.jobs.hashing.code_version import get_source_digest
from unmask.jobs.hashing.digests import (
    compute_files_digest,
    compute_path_digest,
    compute_value_digest,
)
from unmask.jobs.hashing.source_files import find_module_file

ABSENT, PRESENT = "absent", "present"
# A listing of the workspace must not change just because the pipeline has run.
GENERATED_ENTRIES = {"__pycache__", "artifacts", "dvc.lock", "dvc_plots", "prepared", "results"}


class Kind(StrEnum):
    FILE = "file"  # its content
    FILES = "files"  # the content of all files that match DIRECTORY/*.SUFFIX
    MODULE = "module"  # the source that this module name resolves to
    LISTING = "listing"  # the names in a directory
    EXISTENCE = "existence"


@dataclass(frozen=True, order=True)
class Dependency:
    kind: Kind
    name: str  # a module, a path relative to the workspace, or an absolute path outside it
    digest: str
    # For an absolute path, since the code may have derived it from the workspace's location.
    relative_name: str = ""
    is_machine_local: bool = False  # in a cache or on a cluster's node: others need not have it

    def to_dict(self) -> dict[str, Any]:
        return {
            "kind": self.kind.value,
            "name": self.name,
            "digest": self.digest,
            "relative_name": self.relative_name,
            "is_machine_local": self.is_machine_local,
        }

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        return cls(
            kind=Kind(data["kind"]),
            name=data["name"],
            digest=data["digest"],
            relative_name=data["relative_name"],
            is_machine_local=data["is_machine_local"],
        )


def serialize_dependencies(dependencies: Iterable[Dependency]) -> list[dict[str, Any]]:
    return [dependency.to_dict() for dependency in sorted(dependencies)]


def parse_dependencies(entries: Iterable[dict[str, Any]]) -> list[Dependency]:
    return [Dependency.from_dict(entry) for entry in entries]


def compute_digest(kind: Kind, name: str, cache_directory: Path) -> str:
    """Return the current digest of a dependency. Relative paths start at the cwd."""
    path = find_module_file(name) if kind == Kind.MODULE else Path(name)
    try:
        if path is None:
            return ABSENT
        if kind == Kind.EXISTENCE:
            return PRESENT if path.exists() else ABSENT
        if kind == Kind.LISTING:
            return compute_value_digest(_list_visible_names(path))
        if kind == Kind.FILES:
            paths = [path.parent / name for name in _list_visible_names(path.parent)]
            matches = [file for file in paths if file.suffix == path.suffix and file.is_file()]
            return compute_files_digest(path.parent, matches, cache_directory)
        if not path.is_file():
            return ABSENT
        if path.suffix == ".py":
            return get_source_digest(path.read_bytes())
        return compute_path_digest(path, cache_directory)
    except OSError:
        return ABSENT


def _list_visible_names(directory: Path) -> list[str]:
    names = os.listdir(directory)  # noqa: PTH208 (a million Path objects are slow)
    return sorted(name for name in names if name[0] != "." and name not in GENERATED_ENTRIES)


class DependencyChecker:
    """Reads each dependency once, so that all lookups of one command agree."""

    def __init__(self, cache_directory: Path) -> None:
        self._cache_directory = cache_directory
        self._digests: dict[tuple[Kind, str], str] = {}

    def find_changed(self, dependencies: Iterable[Dependency]) -> Dependency | None:
        return next((item for item in dependencies if not self._is_unchanged(item)), None)

    def clear_cache(self) -> None:
        self._digests.clear()

    def _is_unchanged(self, dependency: Dependency) -> bool:
        names = filter(None, (dependency.name, dependency.relative_name))
        digests = {self._get_digest(dependency.kind, name) for name in names} - {ABSENT}
        if not digests:
            return dependency.digest == ABSENT or dependency.is_machine_local
        return digests == {dependency.digest}

    def _get_digest(self, kind: Kind, name: str) -> str:
        if (kind, name) not in self._digests:
            self._digests[kind, name] = compute_digest(kind, name, self._cache_directory)
        return self._digests[kind, name]
