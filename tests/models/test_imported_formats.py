"""The pipeline evaluates each file format as an imported model."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import transformers
from PIL import Image
from torch import nn

from benchmarks.commands import create_workspace, set_params
from benchmarks.in_process import compute_metrics
from unmask.jobs.graph.experiment import Experiment
from unmask.jobs.workspace import Workspace

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def evaluate_models(tmp_path, monkeypatch):
    """Three classes, whose images are red, green and blue."""
    data = {"source": "data/images", "train": 0, "test": 9, "size": 8}
    changes = {"outliers": {}, "defend": {}, "surrogate__beta": [], "threat__eps": 0.01}
    monkeypatch.chdir(create_workspace(tmp_path, data=data, evaluate={"curve": 0}, **changes))
    generator = np.random.default_rng(0)
    for channel in range(3):
        (directory := Path("data/images", str(channel))).mkdir(parents=True)
        for index in range(3):
            pixels = generator.integers(0, 100, (40, 60, 3), np.uint8)
            pixels[..., channel] += 150
            Image.fromarray(pixels).save(directory / f"{index}.png")

    def evaluate(**paths):
        imported = {name: {"model": path} for name, path in paths.items()}
        set_params(tmp_path, evaluate__imported=imported)
        metrics = compute_metrics(Experiment(Workspace.from_cwd()))
        return {name: metrics[name]["robust_accuracy"] for name in paths}

    return evaluate


def test_exported_files_are_evaluated_and_external_data_is_tracked(evaluate_models):
    network = nn.Sequential(nn.AvgPool2d(8), nn.Flatten(), nn.Linear(3, 3, bias=False)).eval()
    nn.init.eye_(network[2].weight)
    example = (torch.rand(1, 3, 8, 8),)
    torch.export.save(torch.export.export(network, example), "net.pt2")
    torch.onnx.export(network, example, "net.onnx", dynamo=False)
    options = {"save_as_external_data": True, "location": "net.data", "size_threshold": 0}
    onnx.save(onnx.load("net.onnx"), "net.onnx", **options)
    assert evaluate_models(program="net.pt2", graph="net.onnx") == {"program": 1, "graph": 1}

    (-np.fromfile("net.data", np.float32)).tofile("net.data")
    assert evaluate_models(program="net.pt2", graph="net.onnx") == {"program": 1, "graph": 0}


def test_a_transformers_directory_gets_its_own_transform(evaluate_models):
    """The network accepts only the processor's size, which is not `data.size`."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.ViTConfig(**sizes, num_hidden_layers=1, image_size=32, num_labels=3)
    model = transformers.ViTForImageClassification(config)
    nn.init.constant_(model.classifier.bias[:1], 100)
    model.save_pretrained("vit")
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained("vit")
    assert evaluate_models(vit="vit") == {"vit": pytest.approx(1 / 3, abs=1e-3)}
