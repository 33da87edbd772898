"""Single jobs, computed in this process."""

import shutil

import pytest

from benchmarks.commands import create_workspace
from unmask import InputError
from unmask.jobs.execution.compute import compute_job
from unmask.jobs.graph.experiment import Experiment
from unmask.jobs.workspace import Workspace


@pytest.fixture
def prepare_experiment(tmp_path, monkeypatch):
    def prepare(**changes):
        defaults = {
            "data__train": 200,
            "outliers": {},
            "defend": {"natural": {}},
            "train__epochs": 4,
        }
        monkeypatch.chdir(create_workspace(tmp_path, **defaults | changes))
        experiment = Experiment(Workspace.from_cwd())
        for job in (job for batch in experiment.iter_job_batches("prepare") for job in batch):
            compute_job(job, experiment.store, "cpu", lambda _: None)
        return experiment

    return prepare


def test_training_task_resumes_to_an_identical_checkpoint(prepare_experiment):
    def interrupt_training(fraction):
        if fraction >= 0.6:
            raise InterruptedError

    experiment = prepare_experiment()
    fractions = []
    (job,), store = next(experiment.iter_job_batches("defend")), experiment.store
    compute_job(job, store, "cpu", lambda _: None)
    reference_result = store.require_result(job)
    shutil.rmtree(reference_result.directory)
    with pytest.raises(InterruptedError):
        compute_job(job, store, "cpu", interrupt_training)
    assert store.get(job) is None
    compute_job(job, store, "cpu", fractions.append)
    assert min(fractions) > 0.5 and store.require_result(job).record == reference_result.record
    assert not list((store.state_directory / "unfinished").iterdir())


@pytest.mark.parametrize(
    ("name", "message"),
    [("timm/resnet81", "did you mean 'resnet18'"), ("torchvision/alexnet", "28×28; set data.size")],
)
def test_architecture_check_rejects_an_unusable_library_network(name, message, prepare_experiment):
    with pytest.raises(InputError, match=message):
        prepare_experiment(model={"architecture": name})
