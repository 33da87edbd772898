"""RobustBench's loader and transforms, with small networks instead of its weights."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision.transforms.functional import to_tensor

from unmask import registry
from unmask.errors import InputError
from unmask.models.loading import load_model
from unmask.models.zoos.robustbench_files import get_robustbench_weights_paths
from unmask.models.zoos.robustbench_models import get_robustbench_preprocessing, import_robustbench

IMAGE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (245, 371, 3), np.uint8))
NAME, PATH = "robustbench/cifar10/Linf/Small", Path("models/cifar10/Linf/Small.pt")


class Ensemble(nn.Module):
    def __init__(self):
        super().__init__()
        self.models = nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2)])


def save_weights(network, path, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    torch.save(network.state_dict(), path, **options)


@pytest.fixture(autouse=True)
def robustbench(tmp_path, monkeypatch):
    def fail_download(**_):
        raise ConnectionError("offline")

    library = import_robustbench()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("gdown.download", fail_download)
    return library


@pytest.fixture
def register_small_models(robustbench, monkeypatch):
    entry = {"model": lambda: nn.Linear(2, 2), "gdrive_id": "one", "preprocessing": "Crop288"}
    for threat_models in robustbench.model_zoo.model_dicts.values():
        for models in threat_models.values():
            monkeypatch.setitem(models, "Small", entry)
            monkeypatch.setitem(
                models, "Pair", entry | {"model": Ensemble, "gdrive_id": ["a", "b"]}
            )


def test_preprocessing_matches_every_imagenet_model(robustbench):
    dataset, sizes = robustbench.data.BenchmarkDataset.imagenet, set()
    for threat_model, models in robustbench.model_zoo.model_dicts[dataset].items():
        for name in models:
            expected = robustbench.data.get_preprocessing(dataset, threat_model, name, None)(IMAGE)
            preprocessing = get_robustbench_preprocessing("imagenet", threat_model.value, name)
            assert torch.equal(to_tensor(preprocessing.transform(IMAGE)), expected), name
            assert preprocessing.size == expected.shape[1:]
            assert preprocessing.mean is None and not preprocessing.applies_exif_orientation
            sizes.add(preprocessing.size)
    assert sizes == {(224, 224), (288, 288)}


def test_load_model_returns_imagenet_preprocessing_without_normalization(robustbench):
    from torchvision.models import resnet18

    save_weights(resnet18(), "models/imagenet/Linf/Salman2020Do_R18.pt")
    loaded = load_model("robustbench/imagenet/Linf/Salman2020Do_R18")
    assert (loaded.preprocessing.size, loaded.normalization) == ((224, 224), None)
    images = to_tensor(loaded.preprocessing.transform(IMAGE))[None]
    expected = robustbench.load_model("Salman2020Do_R18", dataset="imagenet")
    assert torch.equal(loaded.model(images), expected(images))


@pytest.mark.usefixtures("register_small_models")
@pytest.mark.parametrize(
    ("spelling", "directory"),
    [
        ("linf", "Linf"),
        ("l2", "L2"),
        ("corruptions", "corruptions"),
        ("Corruptions", "corruptions"),
    ],
)
def test_load_model_accepts_any_case_of_threat_model(spelling, directory):
    network, path = nn.Linear(2, 2), Path("models/cifar10", directory, "Small.pt")
    save_weights(network, path)
    name = f"robustbench/cifar10/{spelling}/Small"
    loaded = load_model(name)
    assert torch.equal(loaded.model.weight, network.weight) and loaded.preprocessing is None
    assert get_robustbench_weights_paths(name) == [path]


@pytest.mark.usefixtures("register_small_models")
def test_load_model_reads_redirected_ensemble_files_offline(tmp_path, monkeypatch):
    ensemble, name = Ensemble(), "robustbench/cifar10/Linf/Pair"
    paths = [PATH.with_name(f"Pair.pt_m{index}.pt") for index in range(2)]
    for member, path in zip(ensemble.models, paths, strict=True):
        save_weights(member, path)
    for other_name in ("Pair_extra.pt", "Pair.pt_m2.pt.gdown.part"):
        PATH.with_name(other_name).touch()
    assert get_robustbench_weights_paths(name) == paths
    copies = {path: path.rename(tmp_path / f"copy{index}.pt") for index, path in enumerate(paths)}
    Path("node").mkdir()
    monkeypatch.chdir("node")
    with registry.redirect_paths(copies):
        torch.testing.assert_close(load_model(name).model.state_dict(), ensemble.state_dict())
    assert not list(Path().iterdir())


@pytest.mark.usefixtures("register_small_models")
def test_load_model_downloads_missing_file_once(monkeypatch):
    with pytest.raises(InputError, match=f"{PATH} is missing.*offline"):
        load_model(NAME)
    assert get_robustbench_weights_paths(NAME) == []
    outputs = []

    def download(id, output):
        outputs.append(output)
        save_weights(nn.Linear(2, 2), output)

    monkeypatch.setattr("gdown.download", download)
    assert torch.equal(load_model(NAME).model.weight, load_model(NAME).model.weight)
    assert outputs == [str(PATH)]


@pytest.mark.usefixtures("register_small_models")
@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("fraction", [0, 0.5, 0.99])
def test_load_model_names_truncated_file(is_zip, fraction):
    save_weights(nn.Linear(2, 2), PATH, _use_new_zipfile_serialization=is_zip)
    PATH.write_bytes(PATH.read_bytes()[: int(fraction * PATH.stat().st_size)])
    with pytest.raises(InputError, match=f"{PATH}.*delete the file to download it again"):
        load_model(NAME)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("cifar-10/Linf/Wong2020Fast", "did you mean 'cifar10'"),
        ("cifar10/Linff/Wong2020Fast", "did you mean 'Linf'"),
        ("imagenet/L2/Wong2020Fast", "no threat model 'L2'"),
        ("cifar10/Linf/Wong2020fast", "did you mean 'Wong2020Fast'"),
        ("Wong2020Fast", "DATA/NORM/NAME"),
    ],
)
def test_load_model_explains_unknown_name(name, message):
    with pytest.raises(InputError, match=message):
        load_model(f"robustbench/{name}")
    assert get_robustbench_weights_paths(f"robustbench/{name}") == []


def test_weights_paths_module_imports_no_torch():
    code = "import sys, unmask.models.zoos.robustbench_files; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
