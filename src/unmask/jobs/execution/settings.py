"""What the scheduler process needs to know about an experiment."""

import sys
from dataclasses import dataclass
from pathlib import Path

from unmask.jobs.config.schema import RunConfig
from unmask.jobs.execution.user_code import UserCode, collect_user_code
from unmask.jobs.graph.experiment import Experiment
from unmask.jobs.workspace import Workspace


@dataclass(frozen=True)
class SchedulerSettings:
    workspace: Workspace
    config: RunConfig
    shared_store: str | None = None  # the resolved location of `run.store`
    max_worker_count: int = 1  # of any one job
    import_path: tuple[Path, ...] = ()  # the driver's `sys.path`
    user_code: UserCode | None = None  # set if the workers may lack the driver's files

    @classmethod
    def from_experiment(cls, experiment: Experiment, max_worker_count: int) -> SchedulerSettings:
        params, shared = experiment.params, experiment.store.shared
        return cls(
            experiment.workspace,
            params.run,
            shared.location if shared else None,
            max_worker_count,
            tuple(Path(directory).resolve() for directory in sys.path),
            collect_user_code(params) if params.run.ray_address else None,
        )
