"""The modules that the fork server of `forked_dvc` imports and parses once."""

import importlib

import torch

from unmask.jobs.graph.kinds import get_task_module
from unmask.jobs.hashing.code_version import get_code_version
from unmask.jobs.privacy import disable_telemetry

JOB_MODULES = [get_task_module(kind) for kind in ("task", "imported", "train", "attack", "audit")]
OTHER_MODULES = (
    "dvc.cli.parser dvc.repo.experiments dvc.repo.reproduce dvc.repo.index dvc.scm dvc.dvcfile "
    "dvc.parsing dvc_data.index scmrepo.git.backend.pygit2 pygit2 dulwich.porcelain torch._dynamo "
    "unmask.cli unmask.jobs.stage unmask.jobs.results matplotlib.backends.backend_agg "
    "matplotlib.backends.backend_svg matplotlib.figure"
)

disable_telemetry()
torch.set_num_threads(1)
for name in (*JOB_MODULES, *OTHER_MODULES.split()):
    importlib.import_module(name)
get_code_version(*JOB_MODULES, "unmask.jobs.results")
