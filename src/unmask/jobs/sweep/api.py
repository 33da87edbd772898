"""`unmask.make_trainable`: a workspace's trainable, for a user's own Ray Tune `Tuner`."""

import atexit
import os
from contextlib import ExitStack, chdir
from pathlib import Path

import ray

from unmask.errors import InputError
from unmask.jobs.config.schema import RunConfig
from unmask.jobs.execution.cluster import SHARED_RAY_ADDRESS_VARIABLE, connect_to_ray
from unmask.jobs.execution.resources import count_max_concurrent_jobs, list_live_nodes
from unmask.jobs.execution.watchdog import PROCESS_TAG_VARIABLE
from unmask.jobs.graph.experiment import Experiment
from unmask.jobs.migration.workspace_layout import check_is_upgraded
from unmask.jobs.sweep.search_space import check_has_validation_images
from unmask.jobs.sweep.server_process import start_server
from unmask.jobs.sweep.trainable import SweepTrainable, create_trainable_class
from unmask.jobs.workspace import Workspace

TOTAL_NODE_SHARE = 0.9  # of the node's own resource, which also limits the concurrent trials
# Settings of `connect_to_ray` that must not affect the user's Tuner or subprocesses.
PRIVATE_VARIABLES = (
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS",
    "TUNE_GLOBAL_CHECKPOINT_S",
    PROCESS_TAG_VARIABLE,
)


def make_trainable(
    workspace_directory: str | os.PathLike[str], *, intermediate_reports: bool = True
) -> type[SweepTrainable]:
    """Return the trainable of `unmask sweep`, for a `ray.tune.Tuner`.

    A trial's config has keys as in `sweep.space`. It reports `clean_accuracy`, `pgd_accuracy`,
    `robust_accuracy` and `masking_gap` on the validation images, with `score`, `epoch` and
    `progress`. Its jobs share the workspace's job store, and are logged to MLflow.

    This starts Ray, or joins `run.ray_address`, unless `ray.init` has been called. The workspace
    stays locked until the process exits, or until the trainable's `close()` is called.

    Args:
        workspace_directory: Has the params.yaml whose `sweep.defence` is varied.
        intermediate_reports: Also audit each model after a quarter and after half of its epochs,
            for schedulers that stop trials early.

    Returns:
        A subclass of `ray.tune.Trainable`.

    Raises:
        InputError: The directory is no workspace, or its parameters are invalid.
    """
    root = Path(workspace_directory).expanduser().resolve()
    if not (root / "params.yaml").is_file():
        raise InputError(f"workspace_directory: {root} has no params.yaml; see unmask init")
    with chdir(root):  # paths in the parameters are relative to the workspace
        workspace = Workspace.from_cwd()
        check_is_upgraded(workspace)
        experiment = Experiment(workspace)
    params = experiment.params
    check_has_validation_images(params)
    if not ray.is_initialized():
        _connect_until_exit(params.run)
    environment = {}
    if not params.run.ray_address:
        if len(list_live_nodes()) > 1:
            raise InputError("run.ray_address: Ray has several nodes, so set it to their head")
        environment[SHARED_RAY_ADDRESS_VARIABLE] = ray.get_runtime_context().gcs_address
    job_count = count_max_concurrent_jobs(params.run, experiment.spec.max_workers)
    node_share = round(TOTAL_NODE_SHARE / max(job_count + 1, params.sweep.at_once), 4)
    return create_trainable_class(start_server(root, intermediate_reports, environment), node_share)


def _connect_until_exit(config: RunConfig) -> None:
    saved_values = {name: os.environ[name] for name in PRIVATE_VARIABLES if name in os.environ}
    stack = ExitStack()
    stack.enter_context(connect_to_ray(config.ray_address))
    atexit.register(stack.close)
    for name in PRIVATE_VARIABLES:
        os.environ.pop(name, None)
    os.environ.update(saved_values)
