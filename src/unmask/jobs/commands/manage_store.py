"""`unmask store`: list the job store, and remove what the current parameters do not use."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass

from rich.console import Console
from rich.filesize import decimal
from rich.text import Text

from unmask.errors import InputError
from unmask.jobs.execution.job_files import INPUTS_DIRECTORY
from unmask.jobs.graph.dry_run import iter_planned_jobs
from unmask.jobs.graph.experiment import Experiment
from unmask.jobs.graph.kinds import ADOPTABLE_KINDS
from unmask.jobs.session import lock_workspace
from unmask.jobs.store.adoption import Adoption, Decision
from unmask.jobs.store.dvc_outputs import iter_exported_results
from unmask.jobs.store.job_store import (
    KEY_PATTERN,
    RESULTS_DIRECTORY,
    RESUME_DIRECTORY,
    read_record,
    remove_result,
)
from unmask.jobs.store.records import FORMAT
from unmask.jobs.store.resume_state import RESUME_FILE_PATTERN
from unmask.jobs.store.storage_backend import StorageBackend
from unmask.jobs.sweep.outputs import create_summary_job
from unmask.jobs.workspace import SUMMARY, Workspace
from unmask.reporting.sweep_summary import SweepSummary
from unmask.reporting.tables import create_table, create_wide_console


@dataclass(frozen=True)
class StoreEntry:
    """A job result, a resume state, or a copy of an input for a cluster's nodes."""

    file_name: str | None  # the path in the store; None for a result
    key: str
    kind: str
    name: str
    size_bytes: int


def manage_store(is_shared: bool, confirm_removal: Callable[[str], bool] | None) -> None:
    """Print the store's entries, and remove the unused ones if `confirm_removal(prompt)` agrees."""
    console = create_wide_console(Console())
    with lock_workspace(Workspace.from_cwd()) as experiment:
        store = experiment.store
        backend = store.shared if is_shared else StorageBackend(str(store.state_directory))
        if backend is None:
            raise InputError("--shared: run.store names no shared store")
        used_keys = _find_used_keys(experiment)
        entries = _list_entries(backend)
        entries.sort(key=lambda entry: (entry.key not in used_keys, entry.kind, entry.name))
        table = create_table([], "Key", "Kind", "Job", "Used")
        table.add_column("Size", justify="right")
        for entry in entries:
            cells = entry.key[:8], entry.kind, entry.name, "yes" if entry.key in used_keys else "no"
            table.add_row(*map(Text, cells), decimal(entry.size_bytes))
        unused_entries = [entry for entry in entries if entry.key not in used_keys]
        footer = f"\n{backend.location}, format {FORMAT}: {_format_total(entries)}."
        console.print(table, footer, sep="\n")
        console.print(f"Not used by the current parameters: {_format_total(unused_entries)}.")

        prompt = "Remove those permanently?"
        if is_shared:
            prompt += " Other workspaces may use them."
        if unused_entries and confirm_removal and confirm_removal(prompt):
            for entry in unused_entries:
                if entry.file_name:
                    backend.remove(entry.file_name)
                else:
                    remove_result(backend, entry.key)
            console.print(f"Removed {_format_total(unused_entries)}.")


def _list_entries(backend: StorageBackend) -> list[StoreEntry]:
    """Skip files without a valid record or a name of Unmask's: they may be the user's."""
    entries = []
    for key, size in backend.list_entry_sizes(RESULTS_DIRECTORY).items():
        if KEY_PATTERN.fullmatch(key) and (record := read_record(backend, key)):
            entries.append(StoreEntry(None, key, record.kind, record.name, size))
    for name, size in backend.list_entry_sizes(RESUME_DIRECTORY).items():
        if RESUME_FILE_PATTERN.fullmatch(name):
            key = name.partition(".")[0]
            entries.append(StoreEntry(f"{RESUME_DIRECTORY}/{name}", key, "unfinished", "", size))
    for name, size in backend.list_entry_sizes(INPUTS_DIRECTORY).items():
        if re.fullmatch("[0-9a-f]{64}", name):
            entries.append(StoreEntry(f"{INPUTS_DIRECTORY}/{name}", name, "input", "", size))
    return entries


def _find_used_keys(experiment: Experiment) -> set[str]:
    """Return the keys used by the pipeline, the sweep, the stage outputs and `results/sweep`."""
    workspace, store = experiment.workspace, experiment.store
    jobs = [planned.job for planned in iter_planned_jobs(experiment)]
    if experiment.params.sweep.model_fields_set:
        from unmask.jobs.sweep.replay import replay_sweep  # importing Ray Tune takes seconds

        replay_sweep(experiment, jobs.extend)
    keys = {key for job in jobs for key in (job.key, job.resume_key) if key}
    keys |= {digest for job in jobs for digest in job.input_digests.values()}
    keys |= {result.key for result in map(store.get, jobs) if result}
    keys |= {result.key for result in iter_exported_results(workspace, store)}
    for summary_path in workspace.sweep_results_directory.glob(f"*/{SUMMARY}"):
        data = json.loads(summary_path.read_text())
        keys |= {*SweepSummary.from_dict(data).job_keys, create_summary_job(data).key}
    adoption = Adoption(store)
    if adoption.decision != Decision.RETRAIN:
        missing_jobs = (job for job in jobs if job.kind in ADOPTABLE_KINDS and not store.get(job))
        keys |= {result.key for job in missing_jobs for result in adoption.list_candidates(job)}
    return keys


def _format_total(entries: list[StoreEntry]) -> str:
    return f"{len(entries):,} item(s), {decimal(sum(entry.size_bytes for entry in entries))}"
