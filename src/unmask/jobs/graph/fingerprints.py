"""Tell DVC when a stage is stale, through a file that is derived from the stage's results."""

import uuid
from collections.abc import Iterable

from unmask.jobs.graph.experiment import Experiment
from unmask.jobs.graph.stages import STAGES
from unmask.jobs.hashing.code_version import get_checksum, get_code_version
from unmask.jobs.hashing.digests import compute_value_digest
from unmask.jobs.hashing.source_files import PACKAGE, read_source_file
from unmask.jobs.store.dvc_outputs import assign_directory_names
from unmask.jobs.store.job_store import MissingResultError
from unmask.jobs.store.manifest import write_text_atomically
from unmask.jobs.store.records import JobResult

CHECKED_MARKER = "checked"  # the constant output that makes DVC run the fingerprint stage first


StageResults = dict[str, JobResult]  # by the name of the output directory


def write_all_fingerprints(experiment: Experiment) -> None:
    upstream: list[StageResults | None] = []
    for stage in STAGES:
        # The report covers all earlier results, so its jobs need no listing while one is missing.
        is_stale = stage == STAGES[-1] and None in upstream
        results = None if is_stale else _find_stage_results(experiment, stage)
        _write_fingerprint(experiment, stage, results, upstream)
        upstream.append(results)
    write_text_atomically(
        experiment.workspace.get_fingerprint_path(CHECKED_MARKER), f"{CHECKED_MARKER}\n"
    )


def write_fingerprint(experiment: Experiment, stage: str, results: StageResults) -> None:
    """A stage calls this when it ends, and DVC records the value."""
    upstream = (_find_stage_results(experiment, name) for name in STAGES[:-1])
    _write_fingerprint(experiment, stage, results, upstream)


def get_stage_results(experiment: Experiment, stage: str) -> StageResults:
    jobs = [job for batch in experiment.iter_job_batches(stage) for job in batch]
    return {
        name: experiment.store.require_result(job)
        for name, job in assign_directory_names(jobs).items()
    }


def _find_stage_results(experiment: Experiment, stage: str) -> StageResults | None:
    try:
        return get_stage_results(experiment, stage)
    except MissingResultError:
        return None


def _write_fingerprint(
    experiment: Experiment,
    stage: str,
    results: StageResults | None,
    upstream: Iterable[StageResults | None],
) -> None:
    """Without `results`, write a value that dvc.lock cannot hold, so that the stage runs.

    `upstream` has the results of the earlier stages, and is read only for the last stage.
    """
    if results is None:
        fingerprint = f"pending {uuid.uuid4().hex}"
    else:
        config = experiment.params.run
        parts: list[object] = [[name, job_result.key] for name, job_result in results.items()]
        parts += [config.tracking_uri, config.experiment]  # another server gets every run
        if stage == STAGES[-1]:
            parts += _list_report_inputs(experiment, filter(None, upstream))
        fingerprint = compute_value_digest(parts)
    write_text_atomically(experiment.workspace.get_fingerprint_path(stage), f"{fingerprint}\n")


def _list_report_inputs(experiment: Experiment, upstream: Iterable[StageResults]) -> list[object]:
    """Besides the evaluations, the report shows the parameters and the earlier stages' results."""
    return [
        [job_result.key for results in upstream for job_result in results.values()],
        experiment.params.model_dump_json(exclude_unset=True, exclude={"run", "sweep"}),
        get_code_version("unmask.jobs.results").unmask_digest,
        get_checksum(read_source_file(PACKAGE / "reporting/report.html")),
    ]
