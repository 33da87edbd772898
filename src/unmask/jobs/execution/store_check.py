"""Check that the nodes of a cluster can use the shared store."""

import tempfile
import uuid
from pathlib import Path

import ray

from unmask.errors import InputError
from unmask.jobs.execution.compute import format_error
from unmask.jobs.execution.resources import Resources, get_node_affinity_options
from unmask.jobs.store.storage_backend import StorageBackend


def check_store_is_shared(backend: StorageBackend, resources: Resources) -> None:
    """Raise unless every eligible node can read and write `backend`.

    Otherwise a worker could train for hours and write a result that the driver cannot read.
    """
    probe_name = f"probe-{uuid.uuid4().hex}"
    nodes = resources.list_eligible_nodes()
    with tempfile.NamedTemporaryFile() as empty_file:
        backend.upload(Path(empty_file.name), probe_name)
    try:
        probe_task = ray.remote(_probe_store)
        probe_refs = [
            probe_task.options(**get_node_affinity_options(node["NodeID"])).remote(
                backend.location, probe_name
            )
            for node in nodes
        ]
        for node, error_message in zip(nodes, ray.get(probe_refs), strict=True):
            if error_message:
                raise InputError(
                    f"run.store: the node {node['NodeManagerHostname']} {error_message}; specify a "
                    "directory or an s3:// URI that every node can write to"
                )
    finally:
        backend.remove(probe_name)


def _probe_store(location: str, probe_name: str) -> str | None:
    """Read and overwrite the file `probe_name`. Return an error message if that fails."""
    try:
        backend = StorageBackend(location)
        if backend.read(probe_name) is None:
            return f"cannot access {location}"
        with tempfile.NamedTemporaryFile() as empty_file:
            backend.upload(Path(empty_file.name), probe_name)
    except Exception as error:
        return format_error(error)
    return None
