"""The kinds of job, the stages, and the jobs that are listed before their inputs exist."""

import importlib
import json
from pathlib import Path
from typing import get_type_hints

import pytest
from pydantic import TypeAdapter
from ruamel.yaml import YAML

from benchmarks.commands import create_workspace
from benchmarks.in_process import compute_missing_jobs
from unmask.jobs.graph.dry_run import iter_planned_jobs
from unmask.jobs.graph.experiment import Experiment
from unmask.jobs.graph.kinds import KINDS, get_task_module
from unmask.jobs.graph.stages import STAGE_GRAPH, STAGES
from unmask.jobs.store.job_store import MissingResultError
from unmask.jobs.tasks.context import TaskContext
from unmask.jobs.workspace import Workspace

OVERRIDES = {
    "data": {"source": "mnist-5k", "train": 200, "validation": 20, "test": 20},
    "train__epochs": 1,
    "model": {"architecture": "mlp"},
    "surrogate": {"beta": [1], "steps": 1},
    "interpolate": {"count": 20},
    "outliers": {"letters": {"source": "font-letters", "train": 40, "test": 20}},
    "defend": {
        "dustbin": {"outliers": "auto", "checkpoint": "best"},
        "dustbin-adversaries": {},
        "detector": {"recipe": "natural", "wrap": "max-softmax", "reject_like": "dustbin"},
    },
    "evaluate": {
        "images": 4,
        "shard": 3,
        "curve": 0,
        "attacks": {"transfer": {"steps": 1}},
        "imported": {"linear": {"model": "linear.py:build"}},
        "diagnostics": {"black-box": {"models": ["dustbin"], "cw_images": 0}},
    },
}


@pytest.fixture
def experiment(tmp_path, monkeypatch):
    monkeypatch.chdir(create_workspace(tmp_path, **OVERRIDES))
    Path("linear.py").write_text(
        "from torch import nn\ndef build(): return nn.Sequential(nn.Flatten(), nn.Linear(784, 10))"
    )
    return Experiment(Workspace.from_cwd())


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_task_signature_matches_its_kind(kind):
    hints = get_type_hints(importlib.import_module(get_task_module(kind.name)).run)
    assert hints["context"] == TaskContext[kind.spec_type]
    assert hints["return"] in (kind.result_type, kind.result_type | None)


def test_dvc_yaml_matches_stage_graph():
    stages = YAML(typ="safe").load(Path(__file__).parents[2] / "dvc.yaml")["stages"]
    assert [name for name in stages if name != "fingerprint"] == list(STAGES)
    workspace = Workspace(Path(), Path(".unmask"))
    outputs = {name: workspace.get_output_path(name).as_posix() for name in STAGES}
    for name, node in STAGE_GRAPH.items():
        dependencies = stages[name]["deps"]
        assert {stage for stage in STAGES if outputs[stage] in dependencies} == set(node.upstream)
        assert workspace.get_fingerprint_path(name).as_posix() in dependencies
        assert outputs[name] in stages[name]["outs"][0]


def test_job_with_missing_upstream_result_is_listed_but_not_runnable(experiment):
    dataset_job, *downstream_jobs = (planned.job for planned in iter_planned_jobs(experiment))
    assert dataset_job.awaited_job is None
    assert {job.awaited_job for job in downstream_jobs} == {dataset_job.name}
    with pytest.raises(MissingResultError, match="'task' has not been computed"):
        next(experiment.iter_job_batches("defend"))


@pytest.mark.filterwarnings("ignore:clean accuracy")
def test_planned_jobs_become_the_computed_jobs_and_match_their_schemas(experiment):
    planned_names = [planned.job.name for planned in iter_planned_jobs(experiment)]
    runnable_keys = set()
    for stage in STAGES:
        for batch in experiment.iter_job_batches(stage):
            jobs = (planned.job for planned in iter_planned_jobs(experiment))
            runnable_keys |= {job.key for job in jobs if not job.awaited_job}
            compute_missing_jobs(batch, experiment.store)

    jobs = [planned.job for planned in iter_planned_jobs(experiment)]
    assert [job.name for job in jobs] == planned_names
    assert {job.key for job in jobs} == runnable_keys  # only a pending job's key may change
    for job in jobs:
        kind, record = KINDS[job.kind], experiment.store.require_result(job).record
        for schema, value in ((kind.spec_type, record.spec), (kind.result_type, record.result)):
            TypeAdapter(schema).validate_json(json.dumps(value), strict=True, extra="forbid")
