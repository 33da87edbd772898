"""The pipeline gives an imported model the same labels and preprocessing as `unmask audit`."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from timm.data.imagenet_info import ImageNetInfo
from torchvision import models
from torchvision.transforms.functional import normalize, to_tensor

from benchmarks.commands import create_workspace, set_params
from benchmarks.in_process import compute_metrics, compute_missing_jobs
from unmask import InputError
from unmask.data.image_dataset import ImageDataset
from unmask.jobs.execution.job_files import _find_weights_files
from unmask.jobs.graph.experiment import Experiment
from unmask.jobs.workspace import Workspace

OUTPUT_INDICES = [7, 300, 999]
PERFECT_MODEL = f"""
import torch

def classify(images):
    logits = torch.zeros(len(images), 1000)
    logits[:, {OUTPUT_INDICES}] = 10 * images.mean((2, 3))
    return logits
"""
SQUEEZENET = {"model": "torchvision/squeezenet1_1", "weights": "net.pt"}


@pytest.fixture
def create_experiment(tmp_path, monkeypatch):
    """Three WordNet directories, whose images are red, green and blue."""
    data = {"source": "data/val", "train": 0, "test": 9, "size": 32}
    changes = {"outliers": {}, "defend": {}, "surrogate__beta": [], "threat__eps": 0.01}
    monkeypatch.chdir(create_workspace(tmp_path, data=data, evaluate={"curve": 0}, **changes))
    generator, wordnet_ids = np.random.default_rng(0), ImageNetInfo().label_names()
    for channel, output_index in enumerate(OUTPUT_INDICES):
        (directory := Path("data/val", wordnet_ids[output_index])).mkdir(parents=True)
        for index in range(3):
            pixels = generator.integers(0, 100, (40, 60, 3), np.uint8)
            pixels[..., channel] += 150
            Image.fromarray(pixels).save(directory / f"{index}.png")

    def create(imported, **overrides):
        set_params(tmp_path, evaluate__imported={"model": imported}, **overrides)
        return Experiment(Workspace.from_cwd())

    return create


def prepare_evaluation_jobs(experiment):
    for jobs in experiment.iter_job_batches("prepare"):
        compute_missing_jobs(jobs, experiment.store)
    (evaluation,) = experiment.evaluation_jobs.list_model_evaluations()
    return evaluation


def test_wordnet_directories_map_to_imagenet_outputs(create_experiment):
    Path("perfect.py").write_text(PERFECT_MODEL)
    metrics = compute_metrics(create_experiment({"model": "perfect.py:classify"}))["model"]
    assert metrics["clean_accuracy"] == metrics["robust_accuracy"] == 1


@pytest.mark.parametrize(
    ("preprocessing", "size", "expected_side"),
    [("auto", 224, 224), ("auto", 32, 32), ("library", 32, 224), ("data", 32, 32)],
)
def test_library_model_gets_its_librarys_transform(
    preprocessing, size, expected_side, create_experiment
):
    torch.save(models.squeezenet1_1().state_dict(), "net.pt")
    imported = SQUEEZENET | {"preprocessing": preprocessing}
    evaluation = prepare_evaluation_jobs(create_experiment(imported, data__size=size))
    test = ImageDataset.load(evaluation.audit_jobs[0].inputs["test"].path)
    assert test.images.shape == (9, expected_side, expected_side, 3)
    if expected_side == 224:
        transform = models.SqueezeNet1_1_Weights.DEFAULT.transforms()
        expected = [transform(Image.open(path)) for path in Path("data/val").glob("*/*.png")]
        for pixels in test.images:
            actual = normalize(to_tensor(pixels.copy()), transform.mean, transform.std)
            assert sum(torch.allclose(actual, tensor, atol=1e-5) for tensor in expected) == 1


def test_outliers_are_refused_for_a_model_with_its_own_images(create_experiment):
    torch.save(models.squeezenet1_1().state_dict(), "net.pt")
    experiment = create_experiment(
        SQUEEZENET | {"preprocessing": "library"},
        outliers={"letters": {"source": "font-letters", "test": 5}},
        evaluate__diagnostics={"outliers": {}},
    )
    with pytest.raises(InputError, match="set its preprocessing to data"):
        prepare_evaluation_jobs(experiment)


def test_robustbench_file_is_part_of_the_key_and_is_sent_to_nodes(create_experiment):
    name, keys = "robustbench/imagenet/Linf/Salman2020Do_R18", set()
    (path := Path("models/imagenet/Linf/Salman2020Do_R18.pt")).parent.mkdir(parents=True)
    for _ in range(2):
        torch.save(models.resnet18().state_dict(), path)
        evaluation = prepare_evaluation_jobs(
            create_experiment({"model": name, "preprocessing": "data"})
        )
        keys.add(evaluation.audit_jobs[0].key)
    assert len(keys) == 2
    assert _find_weights_files(name) == {path: path}
