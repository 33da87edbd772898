"""The Ray Tune trainable of a sweep.

A trial's process holds no CPU or GPU. It asks the trial server for its next report, and the server
runs the missing jobs on Ray's workers. Trials therefore share jobs, and use every kind of resource
request that the pipeline's jobs can.
"""

import json
import socket
from typing import Any, ClassVar

import ray
from ray import tune

from unmask.errors import InputError, UnmaskError
from unmask.jobs.sweep.server_process import stop_server

RESOURCES_MESSAGE = (
    "a trial must not reserve CPUs or GPUs, which its jobs need; remove tune.with_resources, and "
    "set run.cpus_per_job and run.gpus_per_job in params.yaml"
)


class SweepTrainable(tune.Trainable):
    """Each step trains and audits the model up to the next rung, or to the end.

    A checkpoint holds only the trial's progress: the weights are in the job store.
    """

    socket_path: ClassVar[str]  # of the trial server
    trial_bundle: ClassVar[dict[str, float]]  # a share of the server's node

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        return tune.PlacementGroupFactory([cls.trial_bundle])

    @classmethod
    def close(cls) -> None:
        """Stop unfinished jobs, complete the writes to MLflow, and unlock the workspace."""
        stop_server(cls.socket_path)

    def setup(self, config: dict[str, Any]) -> None:
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._progress = 0
        return True

    def step(self) -> dict[str, Any]:
        resources = self.trial_resources
        if resources and resources.required_resources.keys() & {"CPU", "GPU"}:
            raise InputError(RESOURCES_MESSAGE)
        request = {"trial_id": self.trial_id, "config": self.config, "progress": self._progress}
        report = self._send_request(request)
        if "error_message" in report:
            raise UnmaskError(report["error_message"])
        self._progress = report["progress"]
        return report

    def save_checkpoint(self, checkpoint_dir: str) -> dict[str, int]:
        return {"progress": self._progress}

    def load_checkpoint(self, checkpoint: dict[str, int] | None) -> None:
        self._progress = checkpoint["progress"] if checkpoint else 0

    def _send_request(self, request: dict[str, Any]) -> dict[str, Any]:
        message = json.dumps(request, default=_convert_numpy_value)
        try:
            with socket.socket(socket.AF_UNIX) as connection:
                connection.connect(self.socket_path)
                connection.sendall(f"{message}\n".encode())
                with connection.makefile("rb") as reader:
                    return dict(json.loads(reader.read()))
        except (OSError, ValueError) as error:
            raise UnmaskError(f"the trial server at {self.socket_path} has exited") from error


def create_trainable_class(socket_path: str, node_share: float) -> type[SweepTrainable]:
    """Return a trainable whose trials each reserve `node_share` of this node's own resource."""
    node_id = ray.get_runtime_context().get_node_id()
    (address,) = (node["NodeManagerAddress"] for node in ray.nodes() if node["NodeID"] == node_id)
    attributes = {"socket_path": socket_path, "trial_bundle": {f"node:{address}": node_share}}
    return type("unmask", (SweepTrainable,), attributes)


def _convert_numpy_value(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise InputError(f"the config value {value!r} cannot be written in params.yaml")
    return value.tolist()
