import json

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import constants
from PIL import Image

import unmask
from unmask.errors import InputError
from unmask.models.loading import load_model

IMAGE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (50, 70, 3), np.uint8))


def create_resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], num_labels=3)
    processor = transformers.ConvNextImageProcessor(
        size={"shortest_edge": 32}, image_mean=[0.4, 0.5, 0.6], image_std=[0.2, 0.25, 0.3]
    )
    return transformers.ResNetForImageClassification(config).eval(), processor


def create_vit():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = transformers.ViTConfig(
        **sizes, num_hidden_layers=1, image_size=32, num_labels=3, initializer_range=0.3
    )
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    return transformers.ViTForImageClassification(config).eval(), processor


def create_bgr_resnet():
    processor = transformers.MobileViTImageProcessor(size={"shortest_edge": 36}, crop_size=32)
    return create_resnet()[0], processor


def save_pretrained(directory, *components):
    for component in components:
        component.save_pretrained(directory)
    return directory


def assert_equal_logits(loaded, model, processor):
    pixels = torch.tensor(np.asarray(loaded.preprocessing.transform(IMAGE)))
    assert pixels.shape[:2] == loaded.preprocessing.size
    expected = model(**processor(IMAGE, return_tensors="pt")).logits
    actual = loaded.model(pixels.permute(2, 0, 1)[None] / 255)
    torch.testing.assert_close(actual, expected, atol=1e-4 * expected.abs().max().item(), rtol=0)


@pytest.mark.parametrize("create_components", [create_resnet, create_vit, create_bgr_resnet])
def test_a_directory_gives_the_logits_of_the_library(tmp_path, create_components):
    components = create_components()
    assert_equal_logits(load_model(save_pretrained(tmp_path, *components)), *components)


def test_an_id_is_loaded_at_its_revision(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    components_by_revision = {"a" * 40: create_resnet(), "b" * 40: create_vit()}
    for revision, components in components_by_revision.items():
        save_pretrained(tmp_path / "models--owner--name" / "snapshots" / revision, *components)
    for revision, components in components_by_revision.items():
        assert_equal_logits(load_model(f"transformers/owner/name@{revision}"), *components)
    with pytest.raises(InputError, match="cannot load transformers/owner/other"):
        load_model("transformers/owner/other")


def test_a_transformers_module_is_attacked_through_its_logits():
    model, images = create_vit()[0], torch.rand(8, 3, 32, 32)
    labels = model(2 * images - 1).logits.argmax(1)
    result = unmask.attack("pgd", unmask.Normalized(model, 0.5, 0.5), images, labels, 0.5)
    assert (result.clean_accuracy, result.robust_accuracy) == (1, 0)


def test_a_network_without_a_trained_head_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"not a trained classifier.*classifier"):
        load_model(save_pretrained(tmp_path, create_resnet()[0].resnet))


def test_custom_code_and_pickled_weights_are_rejected(tmp_path):
    model = create_resnet()[0]
    config_path = save_pretrained(tmp_path, model) / "config.json"
    config = json.loads(config_path.read_text())
    config_path.write_text(json.dumps(config | {"auto_map": {"AutoConfig": "custom.Config"}}))
    with pytest.raises(InputError, match="requires custom code"):
        load_model(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="pickled weights are not loaded"):
        load_model(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("repository", ["microsoft/resnet-50", "google/vit-base-patch16-224"])
def test_published_models_give_the_logits_of_the_library(monkeypatch, repository):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert_equal_logits(
        load_model(f"transformers/{repository}"),
        transformers.AutoModelForImageClassification.from_pretrained(repository),
        transformers.AutoImageProcessor.from_pretrained(repository),
    )
