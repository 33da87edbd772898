"""Send the user's source files to a cluster, as a package in Ray's `runtime_env`.

The package mirrors their absolute paths, so that relative imports and paths work on a node.
"""

import importlib.util
import sysconfig
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from unmask import registry
from unmask.errors import InputError
from unmask.jobs.config.schema import Params
from unmask.jobs.experiment_copy import iter_strings
from unmask.jobs.hashing.code_version import find_import_closure
from unmask.jobs.hashing.source_files import PACKAGE, read_source_file

MIRROR_PACKAGE = "unmask_user_code"
LIBRARY_DIRECTORIES = (PACKAGE, *(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib")))


@dataclass(frozen=True)
class UserCode:
    """Absolute paths are the driver's."""

    sources: dict[Path, bytes] = field(default_factory=dict)
    # From the path in a `file.py:name` reference to the absolute path.
    entry_files: dict[Path, Path] = field(default_factory=dict)

    def write_package(self, parent_directory: Path) -> Path:
        package = parent_directory / MIRROR_PACKAGE
        package.mkdir()
        (package / "__init__.py").touch()
        for driver_path, source in self.sources.items():
            path = _get_mirror_path(package, driver_path)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(source)
        return package


def collect_user_code(params: Params) -> UserCode:
    """Read the files that `params` refers to, and their local imports.

    A Tune run has one `runtime_env`, so this covers every job that `params` may give rise to.
    """
    sources, entry_files = {}, {}
    names = set(iter_strings(params.model_dump(mode="json", exclude={"run"})))
    for reference in sorted(filter(registry.is_reference, names)):
        with suppress(InputError):  # other strings may look like references
            for path in sorted(find_import_closure(reference)):
                if not any(map(path.is_relative_to, LIBRARY_DIRECTORIES)):
                    sources[path] = read_source_file(path)  # the bytes that the keys cover
            written_path = Path(reference.rpartition(":")[0])
            if (path := written_path.expanduser().resolve()) in sources:
                entry_files[written_path] = path
    return UserCode(sources, entry_files)


def get_node_path(driver_path: Path) -> Path:
    """Return the path that mirrors `driver_path` on this worker's node."""
    spec = importlib.util.find_spec(MIRROR_PACKAGE)
    assert spec and spec.origin
    return _get_mirror_path(Path(spec.origin).resolve().parent, driver_path)


def _get_mirror_path(package: Path, driver_path: Path) -> Path:
    return package / "root" / driver_path.relative_to(driver_path.anchor)
