"""Each library's models get that library's preprocessing."""

import hashlib
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from torchvision import models
from torchvision.transforms.functional import normalize, to_tensor

from unmask.errors import InputError
from unmask.models.loading import load_model
from unmask.models.zoos.timm_models import create_timm_version
from unmask.models.zoos.torchvision_models import list_torchvision_versions

IMAGE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (45, 71, 3), np.uint8))
IMAGENET_NORMALIZATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
MOBILENET_WEIGHTS = models.MobileNet_V2_Weights


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def apply_preprocessing(preprocessing):
    tensor = to_tensor(preprocessing.transform(IMAGE))
    assert tensor.shape[1:] == preprocessing.size
    return normalize(tensor, preprocessing.mean, preprocessing.std)


def publish_weights(monkeypatch, member, state_dict):
    """Make net.pt the official file of a torchvision weights version."""
    torch.save(state_dict, "net.pt")
    prefix = hashlib.sha256(Path("net.pt").read_bytes()).hexdigest()[:8]
    monkeypatch.setattr(member.value, "url", f"http://127.0.0.1/models/net-{prefix}.pth")
    monkeypatch.setattr(models.WeightsEnum, "get_state_dict", lambda *_, **__: torch.load("net.pt"))


def assert_same_logits(loaded, expected_model, expected_transform):
    with torch.no_grad():
        logits = loaded.model.eval()(to_tensor(loaded.preprocessing.transform(IMAGE))[None])
        expected = expected_model.eval()(expected_transform(IMAGE)[None])
    assert (logits - expected).norm() <= 1e-4 * expected.norm()


def test_timm_preprocessing_matches_every_pretrained_config():
    crop_modes = set()
    for name in timm.list_pretrained():
        config = timm.models.get_pretrained_cfg(name)
        data_config = timm.data.resolve_data_config(pretrained_cfg=config.to_dict())
        expected = timm.data.create_transform(**data_config)(IMAGE)
        preprocessing = create_timm_version(name, config).preprocessing
        assert torch.equal(apply_preprocessing(preprocessing), expected), name
        crop_modes.add(config.crop_mode)
    assert crop_modes == {"center", "squash", "border"}


@pytest.mark.parametrize("name", ["resnet18.a3_in1k", "test_vit.r160_in1k", "ssl_resnet18"])
@pytest.mark.filterwarnings("ignore:Mapping deprecated")
def test_load_model_matches_timm(name):
    network = timm.create_model(name)
    save_file(network.state_dict(), "net.safetensors")  # which sorts the keys
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    assert_same_logits(load_model(name, "net.safetensors"), network, transform)


def test_load_model_requires_tag_if_timm_normalizations_differ():
    torch.save(timm.create_model("efficientnet_b0").state_dict(), "net.pt")
    with pytest.raises(InputError, match=r"differ in their normalization.*b0\.ra_in1k"):
        load_model("timm/efficientnet_b0", "net.pt")
    assert load_model("timm/efficientnet_b0", "net.pt", [0.4], [0.2]).normalization == (
        (0.4,),
        (0.2,),
    )


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("timm/resnet18.a1_in1", "did you mean 'resnet18.a1_in1k'"),
        ("timm/vit_small_patch16_224.dino", "no classification head"),
        ("torchvision/resnet50.imagenet1k_v1", "did you mean 'IMAGENET1K_V1'"),
        ("torchvision/vgg16.IMAGENET1K_FEATURES", "no classifier"),
    ],
)
def test_load_model_rejects_unusable_version(name, message):
    with pytest.raises(InputError, match=message):
        load_model(name)


def test_torchvision_preprocessing_matches_every_weights_version():
    for architecture in models.list_models(models):
        versions = list_torchvision_versions(architecture)
        assert "DEFAULT" in versions
        for suffix, version in versions.items():
            expected = models.get_model_weights(architecture)[suffix].transforms()(IMAGE)
            assert torch.equal(apply_preprocessing(version.preprocessing), expected), version.name


@pytest.mark.parametrize("suffix", ["IMAGENET1K_V1", "IMAGENET1K_V2"])
def test_load_model_uses_named_or_recognized_torchvision_version(suffix, monkeypatch):
    member, network = MOBILENET_WEIGHTS[suffix], models.mobilenet_v2()
    torch.save({"state_dict": network.state_dict()}, "copy.pt")
    publish_weights(monkeypatch, member, network.state_dict())
    for arguments in (
        ("torchvision/mobilenet_v2", "net.pt"),
        (f"torchvision/mobilenet_v2.{suffix}", "copy.pt"),
        (f"mobilenet_v2.{suffix}",),
    ):
        loaded = load_model(*arguments)
        assert torch.equal(apply_preprocessing(loaded.preprocessing), member.transforms()(IMAGE))
        assert_same_logits(loaded, network, member.transforms())


def test_load_model_rejects_official_file_of_another_version(monkeypatch):
    publish_weights(
        monkeypatch, MOBILENET_WEIGHTS.IMAGENET1K_V1, models.mobilenet_v2().state_dict()
    )
    with pytest.raises(InputError, match=r"official file of .*V1, not of .*V2"):
        load_model("torchvision/mobilenet_v2.IMAGENET1K_V2", "net.pt")


@pytest.mark.parametrize(
    ("name", "build"),
    [("torchvision/mobilenet_v2", models.mobilenet_v2), ("timm/resnet18", models.resnet18)],
)
def test_transform_raises_for_unrecognized_file_if_versions_differ(name, build):
    torch.save(build().state_dict(), "net.pt")
    loaded = load_model(name, "net.pt")
    assert loaded.normalization == IMAGENET_NORMALIZATION
    with pytest.raises(InputError, match=f"differ in their resize and crop.*{name}\\."):
        loaded.preprocessing.transform(IMAGE)


@pytest.mark.parametrize("architecture", ["googlenet", "inception_v3", "densenet121", "mnasnet0_5"])
def test_load_model_matches_torchvision_builder(architecture, monkeypatch):
    member = models.get_model_weights(architecture).DEFAULT
    options = {"init_weights": False} if architecture in ("googlenet", "inception_v3") else {}
    state_dict = models.get_model(architecture, **options).state_dict()
    if architecture == "densenet121":  # as in the official file
        state_dict = {
            key.replace("norm1.", "norm.1.").replace("conv2.", "conv.2."): tensor
            for key, tensor in state_dict.items()
            if not key.endswith("num_batches_tracked")
        }
    publish_weights(monkeypatch, member, state_dict)
    expected = models.get_model(architecture, weights=member)
    torch.save(expected.state_dict(), "copy.pt")  # without GoogLeNet's auxiliary heads
    for path in ("net.pt", "copy.pt"):
        loaded = load_model(f"torchvision/{architecture}", path)
        assert getattr(loaded.model.model, "transform_input", False) == bool(options)
        assert_same_logits(loaded, expected, member.transforms())


def test_load_model_builds_vit_at_resolution_of_version(monkeypatch):
    def build_small_vit(_, **options):
        return models.VisionTransformer(**{"image_size": 224} | options, **sizes)

    sizes = {"patch_size": 16, "num_layers": 1, "num_heads": 1, "hidden_dim": 8, "mlp_dim": 8}
    monkeypatch.setattr(models, "get_model", build_small_vit)
    torch.save(build_small_vit("vit_b_16", image_size=384).state_dict(), "net.pt")
    loaded = load_model("torchvision/vit_b_16.IMAGENET1K_SWAG_E2E_V1", "net.pt")
    assert loaded.model(torch.rand(1, 3, *loaded.preprocessing.size)).shape == (1, 1000)


@pytest.mark.parametrize("name", ["torchvision/resnet18", "timm/resnet18.a1_in1k"])
def test_load_model_requires_normalization_for_other_class_count(name):
    network, images = models.resnet18(num_classes=7).eval(), torch.rand(1, 3, 32, 32)
    save_file(network.state_dict(), "net.safetensors")
    with pytest.raises(InputError, match=r"7 classes.*--mean 0\.485,0\.456,0\.406"):
        load_model(name, "net.safetensors")
    loaded = load_model(name, "net.safetensors", [0], [1])
    assert loaded.preprocessing is None
    torch.testing.assert_close(loaded.model.eval()(images), network(images))


def test_load_model_requires_version_for_fine_tuned_googlenet():
    network = models.googlenet(num_classes=7, aux_logits=False, init_weights=False)
    torch.save(network.state_dict(), "net.pt")
    with pytest.raises(InputError, match="transform_input"):
        load_model("googlenet", "net.pt", *IMAGENET_NORMALIZATION)
    loaded = load_model("googlenet.IMAGENET1K_V1", "net.pt", *IMAGENET_NORMALIZATION)
    assert loaded.model.model.transform_input
