"""A stage's output: copies of its jobs' results, which DVC caches and which restore the store."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from pathlib import Path, PurePosixPath

from unmask.errors import InputError
from unmask.jobs.graph import kinds
from unmask.jobs.graph.job import Job
from unmask.jobs.graph.stages import STAGES
from unmask.jobs.store.job_store import JobStore
from unmask.jobs.store.manifest import MANIFEST, ManagedDirectory, write_text_atomically
from unmask.jobs.store.records import RECORD, JobResult
from unmask.jobs.workspace import RESULT_FILES, Workspace

IGNORE_BEGIN = (
    "# Written by Unmask: DVC sees only the pipeline's own files, and so deletes no other."
)
IGNORE_END = "# End of Unmask's patterns."


def get_output_directory(workspace: Workspace, stage: str) -> ManagedDirectory:
    return ManagedDirectory(workspace, workspace.get_output_path(stage))


def check_is_not_output(workspace: Workspace, path: Path) -> None:
    """Refuse an input that the pipeline would change by running."""
    resolved = path.expanduser().resolve()
    for stage in STAGES if resolved.exists() else ():
        directory = get_output_directory(workspace, stage)
        root, name = directory.path.resolve(), directory.path.relative_to(workspace.root)
        if root.is_relative_to(resolved):
            raise InputError(f"{path} contains the output {name}; name a subdirectory instead")
        names = directory.read_manifest() if resolved.is_relative_to(root) else {}
        if any((root / file).is_relative_to(resolved) for file in names):
            raise InputError(f"{path} is an output that the pipeline replaces; name a copy")


def check_can_write_results(workspace: Workspace) -> None:
    ManagedDirectory(workspace, workspace.results_directory).check_can_write(RESULT_FILES)


def assign_directory_names(jobs: Sequence[Job]) -> dict[str, Job]:
    """Names differ in more than case, which some file systems ignore."""
    names: dict[str, Job] = {}
    used_names = set[str]()
    for job in jobs:
        is_used = job.directory_name.lower() in used_names
        names[f"{job.directory_name}_{job.key[:8]}" if is_used else job.directory_name] = job
        used_names.add(job.directory_name.lower())
    return names


def export_results(
    workspace: Workspace, stage: str, results: dict[str, JobResult], notify: Callable[[str], object]
) -> None:
    sources = {
        f"{name}/{path.name}": path
        for name, job_result in results.items()
        for path in job_result.paths
    }
    get_output_directory(workspace, stage).write(sources, notify)
    write_dvcignore_files(workspace)


def iter_exported_results(workspace: Workspace, store: JobStore) -> Iterator[JobResult]:
    for stage in STAGES:
        directory = get_output_directory(workspace, stage)
        paths = (directory.path / name for name in directory.read_manifest())
        yield from filter(
            None, (store.load_if_valid(path.parent) for path in paths if path.name == RECORD)
        )


def restore_from_outputs(workspace: Workspace, store: JobStore) -> None:
    """Import the results in the stage outputs into `store`, as needed after `dvc pull`."""
    for job_result in iter_exported_results(workspace, store):
        store.import_result(job_result)
    for stage in STAGES:
        get_output_directory(workspace, stage).update_journal()


def discard_imported_models(workspace: Workspace, store: JobStore) -> None:
    """Make the next run load each imported model and digest its weights again."""
    for job_result in iter_exported_results(workspace, store):
        if job_result.record.kind == kinds.IMPORTED_MODEL.name:
            (job_result.directory / RECORD).unlink()
    for job_result in filter(None, map(store.get_by_key, store.list_local_keys())):
        if job_result.record.kind == kinds.IMPORTED_MODEL.name:
            store.remove(job_result.key)


def write_dvcignore_files(workspace: Workspace) -> None:
    """Hide all but the manifests' files from DVC.

    `dvc exp run` begins with a forced checkout, which deletes every other file that it sees in an
    output directory, even a persistent one. DVC reads these patterns again after each stage.
    """
    directories = [get_output_directory(workspace, stage) for stage in STAGES]
    for parent, siblings in groupby(directories, lambda directory: directory.path.parent):
        patterns = [pattern for directory in siblings for pattern in _list_patterns(directory)]
        _replace_ignore_block(parent / ".dvcignore", patterns)


def _list_patterns(directory: ManagedDirectory) -> list[str]:
    root, names = directory.path.name, [MANIFEST, *directory.read_manifest()]
    subdirectories = {f"{PurePosixPath(name).parent}/" for name in names if "/" in name}
    included = sorted([*subdirectories, *names])
    return [f"/{root}/*", f"/{root}/*/*", *(f"!/{root}/{name}" for name in included)]


def _replace_ignore_block(path: Path, patterns: list[str]) -> None:
    text = path.read_text("utf-8") if path.exists() else ""
    before, _, rest = text.partition(IGNORE_BEGIN)
    after = rest.partition(IGNORE_END)[2]
    parts = [before.strip("\n"), IGNORE_BEGIN, *patterns, IGNORE_END, after.strip("\n")]
    write_text_atomically(path, "\n".join(filter(None, parts)) + "\n")
