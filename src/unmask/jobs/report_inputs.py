"""List the user's files and data that an experiment's results depend on, with their digests."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from unmask.jobs.graph.evaluation_jobs import ModelEvaluationJobs
from unmask.jobs.graph.experiment import Experiment
from unmask.jobs.graph.job import Job
from unmask.jobs.hashing.dependencies import ABSENT, Kind
from unmask.jobs.hashing.digests import compute_path_digest
from unmask.jobs.hashing.source_files import find_module_file


def collect_input_digests(
    experiment: Experiment, evaluation_jobs: Sequence[ModelEvaluationJobs]
) -> dict[str, str]:
    """Return digests by path, followed by those of the prepared splits.

    A path outside the workspace is reduced to its last component, since reports are shared.
    """
    store, root = experiment.store, experiment.workspace.root.resolve()
    digest_by_path: dict[Path, str] = {}
    paths = set(_iter_configured_paths(experiment))
    for job in _iter_jobs(experiment, evaluation_jobs):
        paths.update(job.code.user_files)
        if "mask" in job.inputs:
            paths.add(job.inputs["mask"].path)
        job_result = store.get(job)  # a sweep does not train every surrogate
        for dependency in job_result.dependencies if job_result else ():
            if dependency.kind == Kind.MODULE:
                paths.update(filter(None, [find_module_file(dependency.name)]))
            elif dependency.kind in (Kind.FILE, Kind.FILES) and dependency.digest != ABSENT:
                digest_by_path[root / dependency.name] = dependency.digest
    # The recorded digest of a Python file ignores its comments, so it is not the file's SHA-256.
    paths.update(path for path in digest_by_path if path.suffix == ".py")
    for path in filter(Path.exists, paths):
        digest_by_path[path.absolute()] = compute_path_digest(
            path, store.state_directory / "digests"
        )

    digests: dict[str, str] = {}
    for name, digest in sorted(
        (_format_path(path, root), digest) for path, digest in digest_by_path.items()
    ):
        is_ambiguous = digests.get(name, digest) != digest
        digests[f"{name} ({digest[:8]})" if is_ambiguous else name] = digest
    dataset = store.require_result(experiment.model_jobs.dataset_job)
    for split in ("train", "validation", "test"):
        digests[f"prepared {split} images"] = dataset.record.files[f"{split}.npz"]
    return digests


def _format_path(path: Path, root: Path) -> str:
    return path.relative_to(root).as_posix() if path.is_relative_to(root) else f".../{path.name}"


def _iter_configured_paths(experiment: Experiment) -> Iterator[Path]:
    """Yield the data sources and the imported models' weights. Some may not be paths."""
    model_jobs, params = experiment.model_jobs, experiment.params
    for job in filter(None, (model_jobs.dataset_job, model_jobs.outlier_sources_job)):
        yield from (file.path for file in job.inputs.values())
    for config in (*params.evaluate.imported.values(), *params.surrogate.imported.values()):
        yield from (Path(name).expanduser() for name in (config.model, config.weights) if name)


def _iter_jobs(
    experiment: Experiment, evaluation_jobs: Sequence[ModelEvaluationJobs]
) -> Iterator[Job]:
    """Yield every job that may run the user's code."""
    model_jobs = experiment.model_jobs
    yield from filter(None, (model_jobs.dataset_job, model_jobs.outliers_job))
    model_names = {jobs.name for jobs in evaluation_jobs}
    for seed in experiment.params.seeds:
        yield from model_jobs.create_surrogate_jobs(seed).values()
        for model_spec in experiment.spec.defenses:
            if model_spec.name in model_names:  # a wrapped model's job omits its recipe
                yield model_jobs.create_training_job(model_spec, seed)
    for jobs in evaluation_jobs:
        yield from (jobs.model_job, *jobs.jobs)
