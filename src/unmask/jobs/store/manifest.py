"""An output directory in which Unmask replaces or removes only the files that it wrote."""

import json
import shutil
import tempfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

from unmask.errors import InputError
from unmask.jobs.hashing.digests import compute_path_digest
from unmask.jobs.workspace import Workspace

MANIFEST = ".manifest.json"


class ManagedDirectory:
    """The directory's manifest maps each file that Unmask wrote to its digest.

    DVC or git may replace that manifest by another version's, and a run may be killed while it
    writes. So a journal in `.unmask/` keeps all that was written since the last complete write.
    """

    def __init__(self, workspace: Workspace, path: Path) -> None:
        self.path = path
        self._cache_directory = workspace.state_directory / "digests"
        self._name = path.relative_to(workspace.root)
        self._journal_path = workspace.root / ".unmask/manifests" / f"{self._name}.json"

    def read_manifest(self) -> dict[str, str]:
        return _read_json(self.path / MANIFEST)

    def list_owned_files(self) -> dict[str, list[str]]:
        """Return the digests of the versions that Unmask wrote, by relative path."""
        owned: dict[str, list[str]] = _read_json(self._journal_path)
        for name, digest in self.read_manifest().items():
            owned[name] = sorted({digest, *owned.get(name, ())})
        # A manifest may come from a remote, and must not reach outside its directory.
        return {name: digests for name, digests in owned.items() if _is_inside(name)}

    def check_can_write(self, names: Iterable[str]) -> None:
        """Raise if a file or directory of one of these names exists and is not Unmask's."""
        owned = self.list_owned_files()
        owned_names = {*owned, *(str(PurePosixPath(name).parent) for name in owned)}
        for name in names:
            if name not in owned_names and _contains_data(self.path / name):
                raise self._make_conflict_error(name)

    def write(self, sources: Mapping[str, Path], notify: Callable[[str], object]) -> None:
        """Replace the managed files with copies of `sources`. Files the user edited are renamed."""
        digests = {name: self._get_digest(source) for name, source in sorted(sources.items())}
        owned = self.list_owned_files()
        outdated = [name for name in digests if self._get_digest(self.path / name) != digests[name]]
        for name in outdated:
            if name not in owned and (self.path / name).exists():
                raise self._make_conflict_error(name)
        journal = owned | {name: [digest, *owned.get(name, ())] for name, digest in digests.items()}
        _write_json(self._journal_path, journal)
        for name in (*outdated, *(owned.keys() - digests.keys())):
            path, digest = self.path / name, self._get_digest(self.path / name)
            if digest and digest not in owned[name]:
                backup = path.rename(path.with_stem(f"{path.stem}.edited-{digest[:8]}"))
                notify(f"{self._name / name} was edited; it is kept as {backup.name}")
            if name in sources:
                self._copy_atomically(sources[name], path)
            else:
                self._remove_file(path)
        self.save_manifest(digests)

    def save_manifest(self, digests: Mapping[str, str]) -> None:
        _write_json(self.path / MANIFEST, digests)
        _write_json(self._journal_path, {name: [digest] for name, digest in digests.items()})

    def update_journal(self) -> None:
        """Add the current manifest to the journal, in case a checkout replaces it."""
        _write_json(self._journal_path, self.list_owned_files())

    def _get_digest(self, path: Path) -> str:
        return compute_path_digest(path, self._cache_directory) if path.is_file() else ""

    def _copy_atomically(self, source: Path, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as directory:
            shutil.copyfile(source, Path(directory, path.name)).replace(path)

    def _remove_file(self, path: Path) -> None:
        if path.is_file():
            path.unlink()
        if path.parent != self.path:
            with suppress(OSError):
                path.parent.rmdir()

    def _make_conflict_error(self, name: str) -> InputError:
        return InputError(
            f"the pipeline must write {self._name / name}, which exists and is not in its "
            "manifest; move or rename it"
        )


def _contains_data(path: Path) -> bool:
    return path.is_file() or (path.is_dir() and any(path.iterdir()))


def _is_inside(name: str) -> bool:
    return not PurePosixPath(name).is_absolute() and ".." not in PurePosixPath(name).parts


def _read_json[Value](path: Path) -> dict[str, Value]:
    """Treat a missing or corrupt manifest as empty."""
    try:
        return dict(json.loads(path.read_bytes()))
    except OSError, ValueError, TypeError:
        return {}


def _write_json(path: Path, content: Mapping[str, object]) -> None:
    write_text_atomically(path, json.dumps(content, indent=1, sort_keys=True) + "\n")


def write_text_atomically(path: Path, text: str) -> None:
    """Skip the write if the content is unchanged: DVC detects changes by modification time."""
    if not path.is_file() or path.read_bytes() != text.encode():
        path.parent.mkdir(parents=True, exist_ok=True)
        temp_path = path.with_name(f".{path.name}.draft")
        temp_path.write_bytes(text.encode())
        temp_path.replace(path)
