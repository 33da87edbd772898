"""List an experiment's jobs without running any, including those whose inputs are pending."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from unmask.jobs.graph.experiment import Experiment
from unmask.jobs.graph.job import Job
from unmask.jobs.graph.stages import STAGES


@dataclass(frozen=True)
class PlannedJob:
    stage: str
    job: Job
    is_stored: bool


def iter_planned_jobs(
    experiment: Experiment, jobs: Iterable[tuple[str, Job]] | None = None
) -> Iterator[PlannedJob]:
    """Yield each distinct job of the (stage, job) pairs `jobs`, by default the pipeline's.

    Until the dataset is prepared, the number of shards is an estimate.
    """
    jobs = jobs or ((stage, job) for stage in STAGES for job in experiment.iter_jobs(stage))
    seen_keys = set[str]()
    for stage, job in jobs:
        if job.key not in seen_keys:
            seen_keys.add(job.key)
            yield PlannedJob(stage, job, experiment.store.get(job) is not None)
