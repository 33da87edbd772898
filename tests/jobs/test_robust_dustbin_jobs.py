"""The robust dustbin in `params.yaml`: its default wrapper, and the upgrade of stored models."""

from dataclasses import replace

import pytest

from benchmarks.commands import create_workspace
from unmask import InputError
from unmask.jobs.graph.experiment import Experiment
from unmask.jobs.graph.stages import STAGE_GRAPH
from unmask.jobs.store.adoption import Adoption, Decision, DecisionRequiredError
from unmask.jobs.workspace import Workspace


@pytest.fixture
def create_experiment(tmp_path, monkeypatch):
    def create(entry, **overrides):
        baseline = {"wrap": "max-softmax", "reject_like": "robust-dustbin"}
        defend = {"robust-dustbin": entry, "madry": baseline}
        monkeypatch.chdir(create_workspace(tmp_path, defend=defend, **overrides))
        return Experiment(Workspace.from_cwd())

    return create


@pytest.mark.parametrize(
    ("entry", "accept"), [({}, 0.98), ({"wrap": {"dustbin-threshold": {"accept": 0.9}}}, 0.9)]
)
def test_baseline_matches_the_thresholded_model(create_experiment, entry, accept):
    experiment = create_experiment(entry)
    job, baseline_job = (
        experiment.model_jobs.create_defense_job(model, 0) for model in experiment.spec.defenses
    )
    assert job.spec["wrapper"] == {"name": "dustbin-threshold", "options": {"accept": accept}}
    assert baseline_job.spec["like"]["wrapper"] == "dustbin-threshold"
    *_, wrapper_batch, baseline_batch = STAGE_GRAPH["defend"].iter_job_batches(experiment)
    assert (wrapper_batch, baseline_batch) == ([job], [baseline_job])


@pytest.mark.parametrize(
    ("entry", "overrides", "message"),
    [
        ({"weight": 4}, {}, "defend.robust-dustbin.weight: removed.*delete the option"),
        ({}, {"data__validation": 0}, "defend.robust-dustbin: .*set data.validation"),
        ({"wrap": "max-softmax"}, {}, "reject class already; use dustbin-threshold"),
        ({"recipe": "madry", "wrap": "dustbin-threshold"}, {}, "no dustbin; use max-softmax"),
        ({"reject_like": "robust-dustbin"}, {}, "reject_like: no model with a dustbin"),
    ],
)
def test_invalid_entry_is_reported(create_experiment, entry, overrides, message):
    with pytest.raises(InputError, match=message):
        create_experiment(entry, **overrides).spec  # noqa: B018


def test_stored_model_of_earlier_recipe_is_not_replaced_without_decision(create_experiment):
    experiment = create_experiment({})
    store = experiment.store
    job = experiment.model_jobs.create_training_job(experiment.spec.defenses[0], 0)
    assert Adoption(store).resolve([job]) == []
    earlier_spec = {**job.spec, "options": {"steps": 5, "weight": 1.0, "warmup": 0.4}}
    with store.create_staging_directory() as staging_path:
        store.commit(replace(job, spec=earlier_spec, inputs={}), staging_path, {}, {})
    adoption = Adoption(store)
    with pytest.raises(DecisionRequiredError, match=r"recipe of robust-dustbin.*evaluate.imported"):
        adoption.resolve([job])
    adoption.save_decision(Decision.ADOPT)
    assert adoption.resolve([job]) == []
