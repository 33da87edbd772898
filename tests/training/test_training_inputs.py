"""Weight averaging, extra images, CutMix, Muon, whitening and initial networks."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import unmask
from unmask import InputError, registry
from unmask.attacks.threat_model import ThreatModel
from unmask.data.image_dataset import ImageDataset
from unmask.data.tensors import to_tensors
from unmask.defenses.recipe import Recipe
from unmask.defenses.recipes.natural import natural
from unmask.models.architectures.whitening import EIGENVALUE_OFFSET, PatchWhitening
from unmask.models.checkpoint import ModelConfig
from unmask.training.api import create_recipe
from unmask.training.augmentation import apply_cutmix, augment_batch
from unmask.training.config import Training
from unmask.training.extra_source import write_extra_dataset
from unmask.training.trainer import Trainer, train_classifier
from unmask.training.validation import BestCheckpointTracker

PIXELS = np.random.default_rng(0).integers(0, 200, (24, 8, 8, 3), dtype=np.uint8)
DATASET = ImageDataset(PIXELS, np.arange(24) % 3, ("ant", "bee", "cat"))
EXTRA_DATASET = ImageDataset(np.full_like(PIXELS, 255), np.full(24, 2), DATASET.classes)
IMAGES, LABELS = to_tensors(DATASET)
MODEL_CONFIG = ModelConfig.from_dataset(DATASET, "small-resnet", {"width": 2})
CONFIG = Training(epochs=2, batch_size=8, precision="float32")


def train(name="natural", training=CONFIG, **options):
    return unmask.train(name, IMAGES, LABELS, 0.03, training=training, **options)


def assert_same_weights(model, expected_model):
    torch.testing.assert_close(model.state_dict(), expected_model.state_dict(), rtol=0, atol=0)


def test_average_covers_batch_norm_and_is_validated_and_returned():
    states = []
    recipe = replace(
        natural(), after_step=lambda model, *_: states.append(copy.deepcopy(model.state_dict()))
    )
    tracker = BestCheckpointTracker(DATASET)
    config = replace(CONFIG, epochs=1, batch_size=4, ema_decay=0.25)
    model, _ = train_classifier(MODEL_CONFIG, recipe, DATASET, config, best_tracker=tracker)
    assert any("running_var" in name for name in states[0])
    for name, actual in model.state_dict().items():
        expected = states[-1][name]
        if actual.is_floating_point():
            expected = 0
            for step, state in enumerate(states):
                decay = min(0.25, step / (step + 9))
                expected = decay * expected + (1 - decay) * state[name]
        torch.testing.assert_close(actual, expected)
        assert tracker.weights[name].equal(actual)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_batches_mix_extra_images_at_the_fraction(dtype):
    batches = []

    def compute_loss(model, batch):
        batches.append(batch)
        return natural().loss(model, batch)

    dataset = DATASET if dtype == np.uint8 else replace(DATASET, images=PIXELS / dtype(255))
    config = replace(CONFIG, epochs=1, extra_fraction=0.75)
    train_classifier(
        MODEL_CONFIG, Recipe(compute_loss), dataset, config, extra_dataset=EXTRA_DATASET
    )
    assert len(batches) == 12  # one pass over the training set, two images at a time
    for batch in batches:
        is_extra = batch.images.amin((1, 2, 3)) == 1
        assert (len(is_extra), batch.labels[is_extra].tolist()) == (8, [2] * 6)


def test_extra_source_is_mapped_relabeled_and_deduplicated(tmp_path):
    source, path = tmp_path / "source.npz", tmp_path / "extra.npz"
    np.savez(source, images=PIXELS[:6], labels=DATASET.labels[:6], classes=["cat", "dog", "ant"])
    assert write_extra_dataset(path, str(source), DATASET, [PIXELS[2:3] / 255]) == 1
    extra_dataset = ImageDataset.load(path)
    assert np.array_equal(extra_dataset.images, PIXELS[[0, 3, 5]])
    assert extra_dataset.labels.tolist() == [2, 2, 0]
    assert not extra_dataset.images.flags.owndata
    np.savez(source, images=PIXELS[:2], labels=[0, 1], classes=["dog", "eel"])
    with pytest.raises(InputError, match="do not match"):
        write_extra_dataset(path, str(source), DATASET, [])


def test_unlabeled_file_gets_the_labelers_predictions(tmp_path):
    np.save(tmp_path / "extra.npy", PIXELS)
    labeler, config = train(), replace(CONFIG, extra_fraction=0.5)
    model = train(training=config, extra=tmp_path / "extra.npy", labeler=labeler)
    assert_same_weights(model, train(training=config, extra=(IMAGES, labeler(IMAGES).argmax(1))))


def test_cutmix_labels_follow_the_pasted_area():
    labels = torch.arange(16)
    pixels = labels.to(torch.uint8).view(16, 1, 1, 1).expand(16, 8, 6, 3)
    mixed, soft_labels = apply_cutmix(pixels, labels, 16, torch.Generator().manual_seed(0))
    areas = (mixed.flatten(1)[..., None] == labels).float().mean(1)
    torch.testing.assert_close(soft_labels, areas)
    assert (soft_labels.amax(1) < 1).sum() > 8


def test_flip_mirrors_some_images():
    pixels = torch.as_tensor(PIXELS)
    augmented = augment_batch(pixels, "flip", torch.Generator().manual_seed(0))
    is_same, is_flipped = (
        (augmented == other).all((1, 2, 3)) for other in (pixels, pixels.flip(2))
    )
    assert (is_same ^ is_flipped).all()
    assert 4 < is_flipped.sum() < 20


@pytest.mark.parametrize("name", registry.RECIPES)
def test_recipe_uses_soft_labels_or_refuses_cutmix(name):
    inputs, options = {"threat": ThreatModel(0.03)}, {"delta": 0.5} if name == "mask-at" else {}
    recipe = create_recipe(name, lambda key: inputs.get(key, PIXELS), options)
    assert recipe.accepts_soft_labels == isinstance(
        registry.RECIPES[name], registry.SoftLabelRecipe
    )
    config = replace(CONFIG, augment="cutmix")
    if not recipe.accepts_soft_labels:
        with pytest.raises(InputError, match="accepts soft labels"):
            Trainer(MODEL_CONFIG, recipe, DATASET, config)
        return
    without_labels = replace(
        recipe, loss=lambda model, batch: recipe.loss(model, replace(batch, labels=None))
    )
    trainer = Trainer(MODEL_CONFIG, without_labels, DATASET, config)
    assert trainer.train_step(torch.arange(8), 0.5).isfinite()


def test_muon_orthogonalizes_only_hidden_updates():
    network = nn.Sequential(nn.Flatten(), nn.Linear(192, 2), nn.Tanh(), nn.Linear(2, 3))
    config = replace(CONFIG, optimizer="muon", schedule="constant", lr=0.001, muon_lr=0.1)
    trainer = Trainer(MODEL_CONFIG, natural(), DATASET, config, initial_network=network)
    trainer.train_step(torch.arange(24), 0.5)
    hidden, output = (trainer.model[index].weight - network[index].weight for index in (1, 3))
    assert 0.06 < torch.linalg.matrix_norm(hidden, 2) < 0.125
    torch.testing.assert_close(output.abs(), torch.full((3, 2), 0.001), rtol=0.01, atol=0)


def test_whitening_decorrelates_patches():
    layer = PatchWhitening(3, 5, 2)
    layer.fit(IMAGES)
    features = layer(IMAGES).transpose(0, 1).flatten(1)
    patches = nn.functional.pixel_unshuffle(IMAGES, 2).transpose(0, 1).flatten(1)
    eigenvalues = torch.linalg.eigvalsh(patches.cov(correction=0))[-5:]
    expected = torch.diag(eigenvalues / (eigenvalues + EIGENVALUE_OFFSET))
    torch.testing.assert_close(features @ features.T / features.shape[1], expected)


def test_module_and_checkpoint_start_from_the_same_weights(tmp_path):
    network = train(architecture="patch-cnn")
    original = copy.deepcopy(network)
    torch.save(network.state_dict(), tmp_path / "weights.pt")
    from_module = train(architecture=network)
    assert_same_weights(network, original)
    assert not from_module[-1].weight.equal(original[-1].weight)
    assert_same_weights(
        from_module, train(architecture="patch-cnn", weights=tmp_path / "weights.pt")
    )
    with pytest.raises(InputError, match="does not match the model"):
        train(weights=tmp_path / "weights.pt")


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"architecture": nn.Linear}, "a name or an nn.Module instance"),
        ({"architecture": nn.Flatten()}, "no parameter"),
        ({"architecture": nn.Linear(5, 3)}, "does not accept"),
        ({"architecture": nn.Sequential(nn.Flatten(), nn.Linear(192, 2))}, r"shape \(2, 3\)"),
        ({"extra": (IMAGES, LABELS)}, "set extra_fraction"),
        ({"extra": IMAGES}, "has no labels"),
        ({"name": "gce-fgsm", "norm": "l1"}, "cannot train in norm l1"),
        ({"training": Training(extra_fraction=0.5)}, "pass extra images"),
        ({"training": Training(extra_fraction=0.5), "extra": (IMAGES, LABELS + 1)}, "3 classes"),
        ({"training": Training(extra_fraction=0.5), "extra": (IMAGES[:, :1], LABELS)}, "H×W×C"),
    ],
)
def test_train_rejects_invalid_inputs(options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        train(**options)


@pytest.mark.parametrize("name", ["madry", "trades"])
def test_multi_step_recipe_trains_in_l1(name):
    model = unmask.train(name, IMAGES, LABELS, 4, norm="l1", training=CONFIG, steps=2)
    assert not model[-1].weight.equal(train()[-1].weight)
