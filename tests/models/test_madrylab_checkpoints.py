"""Checkpoints as `robustness.train` of github.com/MadryLab/robustness writes them."""

import zipfile
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch import nn
from torchvision import models, transforms

from unmask.errors import InputError
from unmask.models.loading import load_model

MEAN, STD = (0.4717, 0.4499, 0.3837), (0.26, 0.2516, 0.2575)  # of Restricted ImageNet
IMAGES = torch.rand(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))


class InputNormalize(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("new_mean", torch.tensor(MEAN)[..., None, None])
        self.register_buffer("new_std", torch.tensor(STD)[..., None, None])

    def forward(self, images):
        return (images - self.new_mean) / self.new_std


class AttackerModel(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.normalizer, self.model = InputNormalize(), model
        self.attacker = nn.ModuleDict({"normalize": InputNormalize(), "model": model})

    def forward(self, images):
        return self.model(self.normalizer(images))


class CreatesDirectory:
    def __reduce__(self):
        return Path.mkdir, (Path("executed"),)


def build_network():
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 3))


def build_attacker_model():
    return AttackerModel(build_network())


def save_checkpoint(model, entry="model", is_zip=True, schedule=None):
    state_dict = {f"module.{key}": tensor for key, tensor in model.state_dict().items()}
    optimizer = torch.optim.SGD(model.parameters()).state_dict()
    content = {entry: state_dict, "optimizer": optimizer, "schedule": schedule, "epoch": 90}
    torch.save(content, "net.pt", _use_new_zipfile_serialization=is_zip)


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("entry", ["model", "state_dict"])
def test_load_model_applies_stored_normalizer_and_runs_no_pickled_code(entry, is_zip):
    model = build_attacker_model()
    save_checkpoint(model, entry, is_zip, schedule={"lr_lambdas": [CreatesDirectory()]})
    loaded = load_model(f"{__name__}:build_network", "net.pt")
    assert loaded.normalization == (MEAN, STD)
    assert torch.equal(loaded.model(IMAGES), model(IMAGES))
    assert not Path("executed").exists()


@pytest.mark.parametrize("is_zip", [True, False])
def test_load_model_rejects_pickled_objects_in_other_checkpoints(is_zip):
    save_checkpoint(build_network(), is_zip=is_zip, schedule=CreatesDirectory())
    with pytest.raises(InputError, match="pickled objects"):
        load_model(f"{__name__}:build_network", "net.pt")
    assert not Path("executed").exists()


@pytest.mark.parametrize("class_count", [9, 1000])
def test_load_model_loads_into_library_network(class_count):
    model = AttackerModel(models.resnet18(num_classes=class_count)).eval()
    save_checkpoint(model)
    loaded = load_model("timm/resnet18", "net.pt")
    torch.testing.assert_close(loaded.model.eval()(IMAGES), model(IMAGES))
    if class_count == 1000:
        image = Image.effect_noise((71, 45), 50).convert("RGB")
        expected = transforms.CenterCrop(224)(transforms.Resize(256)(image))
        assert loaded.preprocessing.transform(image) == expected
    else:
        assert loaded.preprocessing is None


def test_load_model_checks_user_normalization_against_stored():
    save_checkpoint(build_attacker_model())
    name = f"{__name__}:build_network"
    assert load_model(name, "net.pt", (0.472, 0.45, 0.384), STD).normalization == (MEAN, STD)
    for mean, std in ((MEAN, (0.229, 0.224, 0.225)), ([0], [1]), (MEAN[:2], STD)):
        with pytest.raises(InputError, match=r"stores mean \(0\.4717"):
            load_model(name, "net.pt", mean, std)


def test_load_model_does_not_normalize_attacker_model_twice():
    model = build_attacker_model()
    save_checkpoint(model)
    loaded = load_model(f"{__name__}:build_attacker_model", "net.pt")
    assert torch.equal(loaded.model(IMAGES), model(IMAGES))


def test_load_model_unwraps_custom_forward():
    network = build_network()
    save_checkpoint(AttackerModel(nn.ModuleDict({"model": network})))
    loaded = load_model(f"{__name__}:build_network", "net.pt")
    assert torch.equal(loaded.model(IMAGES), AttackerModel(network)(IMAGES))


def test_load_model_rejects_different_attacker_copy():
    model = build_attacker_model()
    model.attacker["model"] = build_network()
    save_checkpoint(model)
    with pytest.raises(InputError, match=r"different values for attacker\.model\.1\.weight"):
        load_model(f"{__name__}:build_network", "net.pt")


def test_load_model_skips_instance_of_class_that_dill_pickled_by_value():
    model = build_attacker_model()
    save_checkpoint(model, schedule="marker")
    # _create_type()() by NEWOBJ, with a state, as dill writes an instance of a local class
    opcodes = b"cdill._dill\n_create_type\n)R)\x81}b"
    with zipfile.ZipFile("net.pt") as source, zipfile.ZipFile("dill.pt", "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"X\x06\0\0\0marker", opcodes))
    assert opcodes in Path("dill.pt").read_bytes()
    loaded = load_model(f"{__name__}:build_network", "dill.pt")
    assert torch.equal(loaded.model(IMAGES), model(IMAGES))
