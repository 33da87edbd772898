"""A job's resource request, and how many such jobs the Ray nodes can run."""

import re
from dataclasses import dataclass, replace
from typing import Any

from unmask.errors import InputError
from unmask.jobs.config.schema import RunConfig

MAX_JOBS_PER_GPU = 8
# Ray counts Apple Silicon as one GPU. Jobs use CUDA only, and would queue for it to run on the CPU.
APPLE_GPU_RESOURCE = re.compile(r"accelerator_type:M[1-9](-Pro|-Max|-Ultra)?")


@dataclass(frozen=True)
class Resources:
    """The resource request of one worker. A slot is a node's capacity for one such worker."""

    cpus: int
    gpus: float
    min_slot_count: int = 1  # the worker count of the largest job
    is_cpu_fallback: bool = False  # a cluster had no GPU yet, and run.gpus_per_job is unset

    def count_node_slots(self, node: dict[str, Any]) -> int:
        """Return how many workers `node` can run concurrently."""
        capacity = node["Resources"]
        cpu_slot_count = int(capacity.get("CPU", 0) // self.cpus)
        if not self.gpus:
            return cpu_slot_count
        gpu_count = int(capacity.get("GPU", 0))
        if self.gpus < 1:
            return min(cpu_slot_count, gpu_count * int(1 / self.gpus))
        return min(cpu_slot_count, int(gpu_count // self.gpus))

    def get_bundle(self) -> dict[str, float]:
        return {"CPU": self.cpus, "GPU": self.gpus} if self.gpus else {"CPU": self.cpus}

    def describe(self) -> str:
        return f"{self.cpus} CPU(s) and {self.gpus:g} GPU(s)"

    def list_eligible_nodes(self) -> list[dict[str, Any]]:
        return [node for node in list_live_nodes() if self.count_node_slots(node)]

    def count_slots(self) -> int:
        return sum(map(self.count_node_slots, self.list_eligible_nodes()))


def list_live_nodes() -> list[dict[str, Any]]:
    import ray

    return [node for node in ray.nodes() if node["Alive"]]


def get_node_affinity_options(node_id: str | None = None) -> dict[str, Any]:
    """Return Ray options that pin an I/O-only task or actor to `node_id`, by default this node."""
    import ray

    node_id = node_id or ray.get_runtime_context().get_node_id()
    return {"num_cpus": 0, "label_selector": {"ray.io/node-id": node_id}}


def has_cuda_gpu(node: dict[str, Any]) -> bool:
    resources = node["Resources"]
    return bool(resources.get("GPU")) and not any(map(APPLE_GPU_RESOURCE.fullmatch, resources))


def count_max_concurrent_jobs(config: RunConfig, worker_count: int = 1) -> int:
    """Return how many jobs the live nodes can run concurrently, if they share GPUs fully."""
    request = resolve_job_resources(config, worker_count)
    if request.gpus and config.gpus_per_job is None:
        request = replace(request, gpus=1 / MAX_JOBS_PER_GPU)
    return request.count_slots()


def resolve_job_resources(config: RunConfig, worker_count: int = 1) -> Resources:
    """Return each worker's request, by default with one GPU if any node has one.

    Ray would queue an infeasible request forever, so it is rejected here. A cluster may still scale
    up, so there a request is rejected only if it exceeds the live nodes that have its resource
    types. `JobExecutor` waits for missing nodes.

    Raises:
        InputError: The request is invalid or infeasible.
    """
    nodes = list_live_nodes()
    is_cluster = bool(config.ray_address)
    gpus = config.gpus_per_job
    if gpus is None:
        gpus = 1 if any(map(has_cuda_gpu, nodes)) else 0
    is_cpu_fallback = is_cluster and config.gpus_per_job is None and not gpus
    request = Resources(config.cpus_per_job, gpus, worker_count, is_cpu_fallback)
    if gpus > 1 and gpus % 1:
        raise InputError("run.gpus_per_job: a value above 1 must be an integer")
    slot_count = request.count_slots()
    resource_types = request.get_bundle()
    has_matching_node = any(all(map(node["Resources"].get, resource_types)) for node in nodes)
    if not slot_count and (has_matching_node or not is_cluster):
        max_cpus = max(node["Resources"].get("CPU", 0) for node in nodes)
        max_gpus = max(node["Resources"].get("GPU", 0) for node in nodes)
        raise InputError(
            f"run: each job requests {request.describe()}, which no machine has; "
            f"the maximum is {max_cpus:g} CPU(s) and {max_gpus:g} GPU(s)"
        )
    if worker_count > 1 and gpus not in (0, 1):
        raise InputError(
            "train.workers: each worker needs one dedicated GPU; set run.gpus_per_job to 1"
        )
    if worker_count > slot_count and not is_cluster:
        raise InputError(
            f"train.workers: {worker_count} workers of {request.describe()} exceed this "
            f"machine's capacity of {slot_count}"
        )
    return request
