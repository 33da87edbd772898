"""The recipes' losses, the architectures, and training from end to end."""

from functools import partial

import pytest
import torch
from conftest import Linear
from scipy.optimize import linear_sum_assignment
from torch.nn import functional as F

import unmask
from unmask import registry
from unmask.attacks.threat_model import ThreatModel
from unmask.data.sources.bundled import font_letters
from unmask.data.tensors import to_tensors
from unmask.defenses.recipe import Batch, smoothed_cross_entropy
from unmask.defenses.recipes.feature_scattering import compute_transport_plan
from unmask.defenses.recipes.natural import natural
from unmask.models.checkpoint import ModelConfig, load_checkpoint, save_checkpoint
from unmask.models.features import compute_logits_and_features
from unmask.training.augmentation import augment_batch
from unmask.training.config import Training
from unmask.training.trainer import train_classifier
from unmask.training.validation import BestCheckpointTracker


def make_recipe(name, *inputs, **options):
    return registry.load_component("recipe", name)(*inputs, **options)


def make_batch(images, labels, **fields):
    return Batch(images, labels, torch.Generator().manual_seed(0), **fields)


def test_label_smoothing_spreads_delta_over_wrong_classes():
    logits = torch.randn(4, 10, generator=torch.manual_seed(0))
    labels = torch.tensor([0, 3, 3, 9])
    targets = torch.full((4, 10), 0.75 / 9).scatter(1, labels[:, None], 0.25)
    expected = F.cross_entropy(logits, targets)
    assert torch.allclose(smoothed_cross_entropy(logits, labels, 0.75), expected)


def test_madry_and_trades_losses_match_closed_forms():
    model, eps = Linear(classes=2), 0.02
    batch = make_batch(model.images, model.labels)

    def compute_loss(name, **options):
        return make_recipe(name, ThreatModel(eps), **options).loss(model, batch).item()

    worst_case_loss = F.softplus(-model.compute_worst_margins(eps)).mean().item()
    assert compute_loss("madry") == pytest.approx(worst_case_loss, 1e-4)
    assert compute_loss("fgsm-at") == pytest.approx(worst_case_loss, 1e-4)
    losses = {beta: compute_loss("trades", beta=beta) for beta in (0, 1, 6)}
    clean_loss = F.softplus(-model.compute_worst_margins(0)).mean().item()
    assert losses[0] == pytest.approx(clean_loss, 1e-4)
    assert losses[6] - losses[0] == pytest.approx(6 * (losses[1] - losses[0]), 0.2)


def test_mask_at_starts_outside_epsilon_ball():
    """At eta 6, two thirds of the pixels start beyond 2 ε, so the projection undoes their step."""
    model = Linear(classes=2, spread=0.5)
    perturbations = []
    model.register_forward_pre_hook(
        lambda _, inputs: perturbations.append(inputs[0].detach() - model.images)
    )
    recipe = make_recipe("mask-at", ThreatModel(0.03), delta=0.25)
    recipe.loss(model, make_batch(model.images, model.labels))
    initial_perturbation, final_perturbation = perturbations
    assert (initial_perturbation.abs() > 0.06).float().mean() == pytest.approx(2 / 3, abs=0.01)
    assert final_perturbation.abs().max() <= 0.03 + 1e-6


def test_transport_plan_approximates_optimal_assignment():
    costs = torch.rand(6, 6, generator=torch.manual_seed(0))
    plan = compute_transport_plan(costs, tolerance=0)
    assert torch.allclose(plan.sum(0), torch.tensor(1 / 6))
    assert torch.allclose(plan.sum(1), torch.tensor(1 / 6), atol=0.01)
    optimal_cost = costs[linear_sum_assignment(costs)].mean().item()
    assert (plan * costs).sum().item() == pytest.approx(optimal_cost, abs=0.01)


def test_mart_and_avmixup_losses_match_closed_forms():
    model, eps = Linear(classes=2, spread=0.5), 0.02
    batch = make_batch(model.images, model.labels)
    clean_margins = model.compute_worst_margins(0)
    worst_margins = model.compute_worst_margins(eps)
    p, q = clean_margins.sigmoid(), worst_margins.sigmoid()
    divergence = p * (p / q).log() + (1 - p) * ((1 - p) / (1 - q)).log()
    expected = (-q.log() - (q + 1e-4).log() + 6 * divergence * (1 - p)).mean().item()
    mart = make_recipe("mart", ThreatModel(eps))
    assert mart.loss(model, batch).item() == pytest.approx(expected, 1e-3)

    vertex_weights = 1 - torch.linspace(0, 1, 101)[:, None]
    margins = clean_margins + 2 * vertex_weights * (worst_margins - clean_margins)
    smoothing = vertex_weights * 0.4
    expected_losses = (1 - smoothing) * F.softplus(-margins) + smoothing * F.softplus(margins)
    avmixup = make_recipe("avmixup", ThreatModel(eps), vertex_delta=0.4)
    mean_loss = sum(avmixup.loss(model, batch).item() for _ in range(20)) / 20
    assert mean_loss == pytest.approx(expected_losses.mean().item(), 0.03)


def test_awp_uses_madry_gradient_at_perturbed_weights():
    model, eps = Linear(classes=2, spread=0.5), 0.02
    signs = (model.weight[0] - model.weight[1]).sign() * (2 * model.labels[:, None] - 1)
    adv_inputs = model.images.flatten(1) + eps * signs.detach() - 0.5
    compute_gradient = torch.func.grad(
        lambda weight: F.cross_entropy(adv_inputs @ weight.T, model.labels)
    )
    weight = model.weight.detach().clone()
    gradient = compute_gradient(weight)
    perturbed_weight = weight + 0.1 * weight.norm() * gradient / gradient.norm()
    recipe = make_recipe("awp", ThreatModel(eps), gamma=0.1)
    recipe.loss(model, make_batch(model.images, model.labels)).backward()
    assert torch.allclose(model.weight.grad, compute_gradient(perturbed_weight), atol=1e-5)
    assert torch.equal(model.weight, weight)


def test_mixup_mixes_images_and_labels_with_same_weight():
    """Each image is its one-hot label, so the network's input equals the expected target."""
    batch = make_batch(torch.eye(6).view(6, 1, 2, 3), torch.arange(6))
    logits = torch.randn(6, 6, generator=batch.generator)
    inputs = []

    def record_input(images):
        inputs.append(images.flatten(1))
        return logits

    loss = make_recipe("mixup", ThreatModel(0)).loss(record_input, batch)
    assert torch.allclose(loss, F.cross_entropy(logits, inputs[0]))
    assert (inputs[0].amax(1) < 0.99).any()


def test_resumed_training_matches_uninterrupted_training(digits, tmp_path):
    model_config = ModelConfig("nin", (1, 28, 28), digits["train"].classes, options={"width": 4})
    recipe = make_recipe("fgsm-at", ThreatModel(0.1), fast=True)
    config = Training(epochs=3, augment="crop")
    train = partial(train_classifier, model_config, recipe, digits["train"][:128], config)
    resume_path = tmp_path / "state"

    def interrupt_last_epoch(progress):
        if progress > 0.7:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(on_progress=interrupt_last_epoch, resume_path=resume_path)
    progress_values = []
    model, history = train(on_progress=progress_values.append, resume_path=resume_path)
    expected_model, expected_history = train()
    assert history == expected_history
    assert min(progress_values) > 2 / 3
    torch.testing.assert_close(model.state_dict(), expected_model.state_dict(), rtol=0, atol=0)
    with pytest.raises(unmask.InputError, match="other settings"):
        train(seed=1, resume_path=resume_path)


def test_public_train_matches_train_classifier(digits, defended):
    model = unmask.train(
        "madry",
        *to_tensors(digits["train"]),
        0.1,
        architecture="mlp",
        network={"width": 64},
        training=Training(epochs=6, precision="float32"),
        steps=3,
    )
    assert all(map(torch.equal, model.parameters(), defended.parameters(), strict=True))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("madry", {"step": 3}, "did you mean 'steps'"),
        ("madry", {"network": {"widht": 3}}, "did you mean 'width'"),
        ("madry", {"architecture": "timm/resnet81"}, "did you mean 'resnet18'"),
        ("dustbin", {}, "needs outliers="),
    ],
)
def test_train_rejects_invalid_arguments(name, options, message, digit_tensors):
    with pytest.raises(unmask.InputError, match=message):
        unmask.train(name, *digit_tensors, 0.1, **options)


def test_train_accepts_unresolvable_annotations_in_user_code(digit_tensors, tmp_path):
    (tmp_path / "typed.py").write_text(
        "from torch import nn\n"
        "def build_network(shape: Shape, outputs: int, *, bias: Flag = True) -> Network:\n"
        "    return nn.Sequential(nn.Flatten(), nn.Linear(784, outputs, bias))\n"
    )
    options = {"architecture": f"{tmp_path}/typed.py:build_network", "network": {"bias": False}}
    assert unmask.train("natural", *digit_tensors, 0.1, **options)[1].bias is None


def test_step_schedule_divides_learning_rate_at_drops():
    config = Training(lr=0.1, schedule="steps", drops=(0.3, 0.45))
    learning_rates = [config.get_learning_rate(epoch / 200) for epoch in (59, 60, 90)]
    assert learning_rates == pytest.approx([0.1, 0.01, 0.001])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("feature-scattering", {}),
        ("avmixup", {"scatter": True, "delta": 0.5, "vertex_delta": 0.7}),
        ("mixup", {"adversarial": True, "steps": 2}),
        ("awp", {"steps": 2}),
    ],
)
def test_recipe_reaches_high_validation_accuracy(name, options, digits, blueprint):
    recipe = make_recipe(name, ThreatModel(0.1), **options)
    tracker = BestCheckpointTracker(digits["test"])
    _, history = train_classifier(
        blueprint, recipe, digits["train"], Training(epochs=3), best_tracker=tracker
    )
    assert history[-1]["validation_accuracy"] > 0.8


@pytest.mark.parametrize(
    ("architecture", "options", "parameter_count"),
    [
        ("resnet18", {}, 11_173_962),
        ("wide-resnet", {}, 36_479_194),
        ("wide-resnet", {"depth": 34}, 46_160_474),
        ("resnet164", {}, 1_703_258),  # He et al.: 1.7 million
        ("resnet50", {}, 25_557_032 - 990 * 2049),  # ImageNet's, minus 990 classes
        ("torchvision", {"name": "densenet121"}, 7_978_856 - 990 * 1025),
        ("timm", {"name": "resnet34"}, 21_797_672 - 990 * 513),
    ],
)
def test_architecture_has_published_parameter_count(architecture, options, parameter_count):
    model_config = ModelConfig(architecture, (3, 32, 32), tuple("0123456789"), options=options)
    with torch.device("meta"):
        model = model_config.build_network()
    assert sum(parameter.numel() for parameter in model.parameters()) == parameter_count


def test_adversarial_training_raises_robust_accuracy(digits, digit_tensors, blueprint, defended):
    recipes = {"natural": natural(), "trades": make_recipe("trades", ThreatModel(0.1), steps=3)}
    accuracies = {}
    for name, recipe in recipes.items():
        tracker = BestCheckpointTracker(digits["test"])
        model, history = train_classifier(
            blueprint, recipe, digits["train"], Training(epochs=6), best_tracker=tracker
        )
        assert history[-1]["validation_accuracy"] > 0.85
        assert history[-1]["loss"] < history[0]["loss"]
        accuracies[name] = unmask.audit(model, *digit_tensors, 0.1).robust_accuracy
    accuracies["madry"] = unmask.audit(defended, *digit_tensors, 0.1).robust_accuracy
    assert min(accuracies["madry"], accuracies["trades"]) > accuracies["natural"] + 0.3


def test_dustbin_rejects_unseen_letters(digits):
    letters = font_letters("train").load()
    model_config = ModelConfig("small-cnn", (1, 28, 28), digits["train"].classes, rejects=True)
    recipe = make_recipe("dustbin", letters.images[:1000], letters.images[:0])
    model, _ = train_classifier(model_config, recipe, digits["train"], Training(epochs=3))

    def compute_rejection_rate(dataset):
        images, _ = to_tensors(dataset)
        return (model(images).argmax(1) == 10).float().mean()

    assert compute_rejection_rate(letters[2000:]) > 0.95
    assert compute_rejection_rate(digits["test"]) < 0.05


def test_lenet_has_256_features(digits, digit_tensors):
    dataset = digits["train"][:16]
    model_config = ModelConfig.from_dataset(dataset, "lenet", {})
    model, _ = train_classifier(model_config, natural(), dataset, Training(epochs=1))
    _, features = compute_logits_and_features(model, digit_tensors[0])
    assert features.shape == (200, 256)


def test_centered_vgg_subtracts_mean_image(digits):
    dataset = digits["train"][:16]
    model_config = ModelConfig.from_dataset(dataset, "vgg16", {"center": True})
    model, _ = train_classifier(model_config, natural(), dataset, Training(epochs=1))
    images, _ = to_tensors(dataset)
    assert model[0][0](images).mean(0).abs().max() < 1e-6


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        *((name, {}) for name in ("small-cnn", "pooled-cnn", "small-resnet", "mlp", "vgg16")),
        ("wide-resnet", {"depth": 10, "width": 1, "activation": "silu"}),
        ("nin", {"width": 24}),
        ("lenet", {}),
        ("dustbin-cnn", {}),
        ("resnet164", {"depth": 11}),
        ("timm", {"name": "test_resnet"}),
        ("torchvision", {"name": "shufflenet_v2_x0_5"}),
    ],
)
def test_training_is_reproducible_and_checkpoint_round_trips(
    architecture, options, digits, digit_tensors, tmp_path
):
    model_config = ModelConfig(architecture, (1, 28, 28), digits["train"].classes, options=options)
    config = Training(epochs=1, augment="crop-flip")
    train = partial(train_classifier, model_config, natural(), digits["train"][:65], config)
    model, _ = train(seed=1)
    same_seed_model, _ = train(seed=1)
    other_seed_model, _ = train(seed=2)
    save_checkpoint(tmp_path / "model.safetensors", same_seed_model, model_config)
    loaded_model, loaded_config = load_checkpoint(tmp_path / "model.safetensors")
    images = digit_tensors[0][:8]
    assert loaded_config == model_config
    assert torch.allclose(model(images), loaded_model(images), atol=1e-5)
    assert not torch.allclose(model(images), other_seed_model(images), atol=1e-5)
    logits, features = compute_logits_and_features(loaded_model, images)
    assert len(features) == len(logits) < features.shape[1]


def test_transformer_is_built_for_image_size():
    options = {"name": "deit_tiny_patch16_224"}
    model = ModelConfig("timm", (1, 32, 48), ("a", "b"), options=options).build_network()
    assert model(torch.zeros(1, 1, 32, 48)).shape == (1, 2)


def test_training_raises_on_divergence(digits, blueprint):
    config = Training(epochs=2, optimizer="sgd", lr=1e20)
    with pytest.raises(unmask.UnmaskError, match="diverged"):
        train_classifier(blueprint, natural(), digits["train"][:500], config)


def test_augment_batch_only_shifts_and_flips():
    pixels = torch.arange(1, 65, dtype=torch.uint8).view(1, 8, 8, 1)
    padded = F.pad(pixels, (0, 0, 1, 1, 1, 1))[0]
    crops = [padded[top : top + 8, left : left + 8] for top in range(3) for left in range(3)]
    expected = {image.numpy().tobytes() for crop in crops for image in (crop, crop.flip(1))}
    generator = torch.Generator().manual_seed(0)
    augmented = augment_batch(pixels.expand(500, -1, -1, -1), "crop-flip", generator)
    assert {image.numpy().tobytes() for image in augmented} == expected
