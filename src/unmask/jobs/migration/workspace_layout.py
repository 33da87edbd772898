"""`unmask upgrade`: migrate a workspace from before 0.7.0 to the current layout, losslessly."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path

from unmask import registry
from unmask.diagnostics.result import MASKING_CURVES, OUTLIER_RANKING, TWO_MOONS
from unmask.errors import InputError
from unmask.jobs.graph.experiment import Experiment
from unmask.jobs.graph.stages import STAGES
from unmask.jobs.hashing.digests import compute_file_digest
from unmask.jobs.migration.config_files import upgrade_dvc_yaml, upgrade_gitignore, upgrade_params
from unmask.jobs.store.dvc_outputs import (
    assign_directory_names,
    get_output_directory,
    write_dvcignore_files,
)
from unmask.jobs.store.manifest import ManagedDirectory
from unmask.jobs.store.records import RECORD, JobResult
from unmask.jobs.template import copy_data_readme
from unmask.jobs.workspace import DIAGNOSTICS, RESULT_FILES, SUMMARY, SWEEP_FILES, Workspace
from unmask.reporting.formatting import sanitize_file_name

OLD_MARKER = ".keep"  # each output directory had one, where it now has a manifest
OLD_RESULTS = "before-0.7.0"


def check_is_upgraded(workspace: Workspace) -> None:
    dvc_yaml = workspace.root / "dvc.yaml"
    has_old_stages = dvc_yaml.exists() and b"data/prepared" not in dvc_yaml.read_bytes()
    if has_old_stages or any(_has_old_output(workspace, stage) for stage in STAGES):
        raise InputError(
            "this workspace predates Unmask 0.7.0; run `unmask upgrade --adopt`, which keeps its "
            "models, or `unmask upgrade --retrain`"
        )


def upgrade_workspace(workspace: Workspace) -> Iterator[str]:
    """Yield a line for each change. After an interruption, running this again completes it."""
    if not workspace.params_path.is_file():
        raise InputError("there is no params.yaml here; run this in a workspace")
    upgrades = {
        "dvc.yaml": upgrade_dvc_yaml,
        ".gitignore": upgrade_gitignore,
        "params.yaml": upgrade_params,
    }
    for name, upgrade_text in upgrades.items():
        path, backup = workspace.root / name, workspace.state_directory / OLD_RESULTS / name
        text = path.read_bytes().decode("utf-8") if path.exists() else ""
        if text and (upgraded := upgrade_text(text)) != text:
            backup.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, backup)
            path.write_bytes(upgraded.encode("utf-8"))
            yield f"Updated {name}; the old one is in .unmask/{OLD_RESULTS}/"
    experiment = Experiment(workspace)
    yield from _move_sweep_results(workspace)
    if _has_old_output(workspace, STAGES[-1]):
        yield from _move_results(workspace)
    for stage in STAGES:
        if _has_old_output(workspace, stage):
            yield _convert_output(experiment, stage)
    write_dvcignore_files(workspace)
    copy_data_readme(workspace)


def _get_old_output_path(workspace: Workspace, stage: str) -> Path:
    return workspace.root / "data" if stage == STAGES[0] else workspace.get_output_path(stage)


def _has_old_output(workspace: Workspace, stage: str) -> bool:
    path = _get_old_output_path(workspace, stage)
    return (
        (path / OLD_MARKER).exists()
        and any(path.glob(f"*/{RECORD}"))
        and not get_output_directory(workspace, stage).list_owned_files()
    )


def _convert_output(experiment: Experiment, stage: str) -> str:
    """List the jobs' results in a manifest. A user's copy of one has another name, and stays."""
    workspace, store = experiment.workspace, experiment.store
    old_path = _get_old_output_path(workspace, stage)
    directory = get_output_directory(workspace, stage)
    job_names = assign_directory_names(list(experiment.iter_jobs(stage)))
    results: list[JobResult] = []
    for record_path in old_path.glob(f"*/{RECORD}"):
        result = store.load_if_valid(record_path.parent)
        if result is None:
            continue
        if result.directory.name in (sanitize_file_name(result.record.name), *job_names):
            store.import_result(result)
            results.append(result)
    files = {
        f"{result.directory.name}/{path.name}": path for result in results for path in result.paths
    }
    if old_path == directory.path:
        directory.save_manifest({name: compute_file_digest(path) for name, path in files.items()})
    else:
        directory.write(files, print)
        for result in results:
            for path in result.paths:
                path.unlink()
            if not any(result.directory.iterdir()):
                result.directory.rmdir()
    (old_path / OLD_MARKER).unlink()
    return f"Kept {len(results)} result(s) in {directory.path.relative_to(workspace.root)}/"


def _move_results(workspace: Workspace) -> Iterator[str]:
    """Keep the old results, which the user may have cited; every model is evaluated again."""
    diagnostics = (MASKING_CURVES, OUTLIER_RANKING, TWO_MOONS, *registry.BUILT_IN["diagnostic"])
    root = workspace.results_directory
    paths = [root / name for name in RESULT_FILES]
    paths += [path for path in root.glob(f"{DIAGNOSTICS}/*") if path.name.startswith(diagnostics)]
    for path in filter(Path.is_file, paths):
        target = root / OLD_RESULTS / path.relative_to(root)
        if target.exists():
            raise InputError(f"{target} exists already; move or rename it")
        target.parent.mkdir(parents=True, exist_ok=True)
        path.rename(target)
    if (root / OLD_RESULTS).exists():
        yield f"Moved the old table and report to results/{OLD_RESULTS}/"


def _move_sweep_results(workspace: Workspace) -> Iterator[str]:
    if not (summary := workspace.sweep_results_directory / SUMMARY).is_file():
        return
    name = sanitize_file_name(json.loads(summary.read_bytes())["defence"])
    paths = [workspace.sweep_results_directory / file_name for file_name in SWEEP_FILES]
    files = {path.name: path for path in paths if path.is_file()}
    ManagedDirectory(workspace, workspace.sweep_results_directory / name).write(files, print)
    for path in files.values():
        path.unlink()
    yield f"Moved the sweep's files to results/sweep/{name}/"
