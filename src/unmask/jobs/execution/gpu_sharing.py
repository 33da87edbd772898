"""Choose how many training jobs share a GPU. Counts are powers of two, so that shares combine."""

import re
from dataclasses import replace

from unmask.jobs.execution.resources import MAX_JOBS_PER_GPU, Resources
from unmask.jobs.execution.worker import JobEvent
from unmask.jobs.graph.job import Job
from unmask.jobs.hashing.digests import compute_value_digest
from unmask.jobs.tasks.schemas import TimingResult, TrainingSpec

MEMORY_MARGIN = 1.25  # for fragmentation, and for validation batches
# In a traceback: PyTorch's and CUDA's errors, a library's failed allocation, or a killed worker.
OUT_OF_MEMORY = re.compile(r"out ?of ?memory|STATUS_ALLOC_FAILED", re.IGNORECASE)


def get_setup_digest(job: Job[TrainingSpec]) -> str:
    """Trainings have one setup, and equal steps, if they differ only in float options such as δ."""
    spec = job.spec
    options = {name: value for name, value in spec["options"].items() if type(value) is not float}
    setup = [spec["architecture"], spec["network"], spec["recipe"], options]
    return compute_value_digest([*setup, spec["train"]["batch_size"], spec["train"]["precision"]])


def compute_sharing_limit(timing: TimingResult) -> int:
    """Return the most jobs per GPU whose memory and work, as measured, fit on one GPU."""
    load = max(MEMORY_MARGIN * timing["memory_fraction"], timing["busy_fraction"])
    job_count = 1
    while job_count < MAX_JOBS_PER_GPU and 2 * job_count * load <= 1:
        job_count *= 2
    return job_count


def count_useful_jobs_per_gpu(resources: Resources, training_count: int) -> int:
    """Share no further once all trainings can run concurrently, or the nodes' CPUs are used up."""

    def count_slots(job_count: int) -> int:
        return replace(resources, gpus=1 / job_count).count_slots()

    job_count = 1
    while job_count < MAX_JOBS_PER_GPU and count_slots(job_count) < min(
        training_count, count_slots(2 * job_count)
    ):
        job_count *= 2
    return job_count


def is_out_of_memory(event: JobEvent) -> bool:
    return bool(OUT_OF_MEMORY.search(event.get("error_message", "") + event.get("traceback", "")))
