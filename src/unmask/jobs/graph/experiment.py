"""An experiment's parameters, its job store and the jobs of each stage."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from unmask.jobs.config.experiment_spec import ExperimentSpec
from unmask.jobs.config.loader import read_params
from unmask.jobs.config.schema import Params, RunConfig
from unmask.jobs.graph.evaluation_jobs import EvaluationJobs
from unmask.jobs.graph.job import Job
from unmask.jobs.graph.model_jobs import ModelJobs
from unmask.jobs.graph.stages import STAGE_GRAPH, JobBatches, iter_data_batches
from unmask.jobs.store.job_store import JobStore, MissingResultError
from unmask.jobs.store.storage_backend import StorageBackend
from unmask.jobs.workspace import Workspace


class Experiment:
    """The job graph of one set of parameters.

    Args:
        workspace: The workspace to run in.
        params: Defaults to the workspace's params.yaml.
        store: Defaults to the workspace's store, backed by `run.store` if that is set.
        data_jobs_source: An experiment with the same `data` and `outliers` parameters, whose data
            checks and data jobs are reused.
    """

    def __init__(
        self,
        workspace: Workspace,
        params: Params | None = None,
        store: JobStore | None = None,
        data_jobs_source: Experiment | None = None,
    ) -> None:
        self.workspace = workspace
        self.params = params or read_params(workspace.params_path)
        self.store = store or JobStore(
            workspace.state_directory, _create_shared_backend(workspace, self.params.run)
        )
        source_spec = data_jobs_source.spec if data_jobs_source else None
        source_jobs = data_jobs_source.model_jobs if data_jobs_source else None
        self.spec: ExperimentSpec = ExperimentSpec(self.params, source_spec)
        self.model_jobs: ModelJobs = ModelJobs(self.spec, self.store, source_jobs)
        self.evaluation_jobs = EvaluationJobs(self.spec, self.model_jobs, self.store)

    def copy_with_params(self, params: Params) -> Experiment:
        has_same_data = (params.data, params.outliers) == (self.params.data, self.params.outliers)
        data_jobs_source = self if has_same_data else None
        return Experiment(self.workspace, params, self.store, data_jobs_source)

    def iter_jobs(self, stage: str) -> Iterator[Job]:
        """Yield all of the stage's jobs. Those that depend on a missing result are pending."""
        return chain.from_iterable(STAGE_GRAPH[stage].iter_job_batches(self))

    def iter_job_batches(self, stage: str) -> JobBatches:
        """Yield batches of independent jobs. Store a batch's results before requesting the next.

        Raises:
            MissingResultError: A job of the next batch is pending.
        """
        for batch in STAGE_GRAPH[stage].iter_job_batches(self):
            if name := next(filter(None, (job.awaited_job for job in batch)), None):
                raise MissingResultError.for_job(name)
            yield batch

    def iter_data_job_batches(self) -> JobBatches:
        return iter_data_batches(self)


def _create_shared_backend(workspace: Workspace, config: RunConfig) -> StorageBackend | None:
    """Return None if `run.store` is unset or names the workspace's local store."""
    if config.store is None:
        return None
    if "://" in config.store:
        return StorageBackend(config.store)
    directory = (workspace.state_directory.parent / Path(config.store).expanduser()).resolve()
    if directory == workspace.state_directory.resolve():
        return None
    return StorageBackend(str(directory))
