"""Complete the temporary copy of the workspace in which DVC runs an experiment."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from unmask.jobs.graph.stages import STAGES
from unmask.jobs.workspace import Workspace


def link_untracked_files(workspace: Workspace, params: dict[str, Any]) -> None:
    """Link the git-ignored files, which `dvc exp run --temp` and `--queue` do not copy."""
    copy, original = workspace.root.resolve(), workspace.state_directory.parent
    temporary_directory = original / ".dvc/tmp"
    if not copy.is_relative_to(temporary_directory):
        return
    outputs = [
        workspace.results_directory,
        *map(workspace.get_output_path, STAGES),
        workspace.root / "dvc.lock",
    ]
    _link_missing_entries(original, copy, {path.resolve() for path in outputs})
    for name in iter_strings(params):
        if name.startswith("../"):
            top_name = _get_top_name(name.partition(":")[0])
            link, target = (Path(os.path.normpath(root / top_name)) for root in (copy, original))
            if link.is_relative_to(temporary_directory) and target.exists() and not link.exists():
                link.symlink_to(target)


def _link_missing_entries(original: Path, copy: Path, excluded: set[Path]) -> None:
    for entry in original.iterdir():
        path = copy / entry.name
        if entry.name.startswith(".") or entry.name == "__pycache__" or path in excluded:
            continue
        if any(output.parent == path for output in excluded):
            path.mkdir(exist_ok=True)  # the copy must not write its outputs into the original
        if not path.exists(follow_symlinks=False):
            path.symlink_to(entry)
        elif entry.is_dir() and path.is_dir(follow_symlinks=False):
            _link_missing_entries(entry, path, excluded)


def _get_top_name(name: str) -> Path:
    """Return `../../data` for `../../data/images`."""
    parts = Path(name).parts
    return Path(*parts[: parts.count("..") + 1])


def iter_strings(value: Any) -> Iterator[str]:
    """Yield the strings in nested lists and dictionaries, including the keys."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            yield from iter_strings(item)
