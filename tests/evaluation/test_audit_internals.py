"""The audit attacks the networks inside a model. Linear members give the exact robust set."""

import copy

import numpy as np
import pytest
import torch
from conftest import SHARED_DIRECTORY, Linear, mark_slow_except
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import unmask
from benchmarks import zoo
from benchmarks.defenses import DEFENSES, networks
from benchmarks.defenses.__main__ import load_test_set, run_autoattack
from benchmarks.defenses.adaptive import find_errors, run_adaptive_attack
from benchmarks.defenses.ensembles import to_one_hot
from unmask.evaluation.audit.internal_attack import Visibility
from unmask.models.adapter.internals import find_internals
from unmask.models.adapter.model_adapter import GradientMode
from unmask.models.adapter.probing import adapt_model_on_device

EPS = 0.01


def count_passes(result):
    return result.tally.forward_passes + result.tally.backward_passes


def apply_to_each_image(function, images):
    return torch.cat([function(image[None]) for image in images])


def add_in_place(logits):
    labels = to_one_hot(logits)
    return logits.add_(100 * labels).round_().mul_(labels)


def stack_weights(weight):
    return torch.stack([weight, 2 * weight, 3 * weight])


def convolve(weight, pixels, side):
    return F.conv2d(pixels[:, :, None, None].expand(-1, -1, side, side), weight[:, :, None, None])


def count_votes(logits, member_dim):
    return to_one_hot(logits).sum(member_dim)


# Each maps the weight matrix and the centered, flattened images to outputs that have no gradient,
# but the predictions of the linear model.
HEADS = {
    "matrix product": lambda w, x: to_one_hot(x @ w.T),
    "transposed product": lambda w, x: to_one_hot((w @ x.T).T),
    "product and bias": lambda w, x: to_one_hot((x + 1) @ w.T + -w.sum(1)),
    "convolution": lambda w, x: to_one_hot(convolve(w, x, 1).flatten(1)),
    "pooled class maps": lambda w, x: to_one_hot(convolve(w, x, 2).mean((2, 3))),
    "members first": lambda w, x: count_votes(torch.einsum("bi,mki->mbk", x, stack_weights(w)), 0),
    "images first": lambda w, x: count_votes(torch.einsum("bi,mki->bmk", x, stack_weights(w)), 1),
    "one wide layer": lambda w, x: count_votes(
        F.linear(x, stack_weights(w).flatten(0, 1)).view(len(x), 3, -1), 1
    ),
    "repeated batch": lambda w, x: count_votes(F.linear(x.repeat(3, 1), w).view(3, len(x), -1), 0),
    "interleaved batch": lambda w, x: count_votes(
        F.linear(x.repeat_interleave(3, 0), w).view(len(x), 3, -1), 1
    ),
    "repeated calls": lambda w, x: sum(to_one_hot(F.linear(k * x, w)) for k in (1, 2, 3)),
    "vmap": lambda w, x: count_votes(torch.vmap(F.linear, (None, 0))(x, stack_weights(w)), 0),
    "no_grad": torch.no_grad()(lambda w, x: sum(to_one_hot(F.linear(k * x, w)) for k in (1, 2))),
    "in place": lambda w, x: add_in_place(F.linear(x, w)),
    "one image at a time": lambda w, x: apply_to_each_image(
        lambda image: count_votes(F.linear(image.repeat(2, 1), w), 0)[None], x
    ),
}


@pytest.mark.parametrize("name", HEADS)
def test_audit_finds_exact_robust_set_behind_each_kind_of_head(name):
    linear = Linear(count=40 if name == "one image at a time" else 150)
    weight = linear.weight.detach()

    def model(images):
        return HEADS[name](weight, images.flatten(1) - 0.5)

    result = unmask.audit(model, linear.images, linear.labels, EPS)
    assert torch.equal(result.robust, linear.compute_robust_mask(EPS))
    assert result.verdict == "gradient masking" and result.is_reliable
    assert count_passes(result) < 300 * len(result)


@pytest.mark.parametrize("name", [name for name in HEADS if name != "one image at a time"])
def test_members_are_read_correctly_at_every_batch_size(name):
    linear = Linear(count=64)

    def model(images):
        return HEADS[name](linear.weight.detach(), images.flatten(1) - 0.5)

    with adapt_model_on_device(model, linear.images) as runner:
        internals = find_internals(runner, linear.images, None)
        assert internals.member_count in (1, 2, 3)
        view = GradientMode(readout=internals.make_readout())
        expected = runner.forward(linear.images, view)[1]
        assert torch.equal(expected.argmax(1), linear.labels)
        for size in range(1, 13):
            with torch.enable_grad():
                actual = runner.forward(linear.images[:size].clone().requires_grad_(), view)[1]
            torch.testing.assert_close(actual, expected[:size], atol=1e-4, rtol=0)


def test_reshaped_weights_are_not_taken_for_a_head():
    """With 64 features and 64 images, the weights that einsum reshapes have a head's shape."""
    linear = Linear(shape=(1, 8, 8), count=64)
    weights = linear.weight.detach() + torch.randn(
        50, 10, 64, generator=torch.Generator().manual_seed(1)
    )

    def model(images):
        pixels = (images.flatten(1) - 0.5).expand(50, -1, -1)
        return count_votes(torch.einsum("mbi,mki->mbk", pixels, weights), 0)

    with adapt_model_on_device(model, linear.images) as runner:
        runner.batch_size = 64
        assert find_internals(runner, linear.images, None).member_count == 50


def test_audit_attacks_distances_to_prototypes():
    linear = Linear(count=150)
    linear.weight.data = F.normalize(linear.weight.data)  # the nearest is then the largest product
    linear.labels = linear(linear.images).argmax(1)

    def model(images):
        return to_one_hot(-torch.cdist(images.flatten(1) - 0.5, linear.weight))

    result = unmask.audit(model, linear.images, linear.labels, EPS)
    assert torch.equal(result.robust, linear.compute_robust_mask(EPS))


@settings(max_examples=8, phases=[Phase.generate])
@given(
    member_count=st.sampled_from([2, 3, 50]),
    class_count=st.sampled_from([2, 3, 10]),
    temperature=st.sampled_from([0.001, 0.05]),
    seed=st.integers(1, 99),
)
def test_audit_finds_member_that_decides_mixture(member_count, class_count, temperature, seed):
    """The saturated member outweighs the others, whose gradient is all that the output has."""
    linear = Linear(class_count, count=100, seed=seed)
    noise = torch.randn(
        member_count, *linear.weight.shape, generator=torch.Generator().manual_seed(seed)
    )
    weights = (linear.weight + noise).detach() / 10
    weights[seed % member_count] = linear.weight.detach() / temperature
    mixture_weights = torch.full((member_count, 1, 1), 0.4 / (member_count - 1))
    mixture_weights[seed % member_count] = 0.6

    def model(images):
        logits = (images.flatten(1) - 0.5) @ weights.mT
        return (mixture_weights * logits.softmax(2)).sum(0).log()

    result = unmask.audit(model, linear.images, linear.labels, EPS)
    margins = linear.compute_worst_margins(EPS)
    is_saturated = margins.abs() > 5 * temperature
    assert torch.equal(result.robust[is_saturated], (margins > 0)[is_saturated])
    assert count_passes(result) < 500 * len(result)


@pytest.mark.parametrize("has_detector", [False, True])
def test_audit_steers_gate_without_gradient(has_detector):
    """The first pixel alone decides the branch, and the classifier ignores it."""
    linear = Linear(count=150)
    linear.weight.data[:, 0], linear.images[:, 0, 0, 0] = 0, 0.5
    labels = linear(linear.images).argmax(1)

    def model(images):
        logits, first_pixel = linear(images), images[:, :1, 0, 0]
        if has_detector:  # accepts a fifth of the pixel's range
            is_rejected = (first_pixel - 0.5).abs() > EPS / 5
            return torch.cat([logits, torch.where(is_rejected, 1e3, -1e3)], 1)
        return torch.where(first_pixel.detach() > 0.5 + 0.9 * EPS, logits.roll(1, 1), logits)

    reject_class = -1 if has_detector else None
    result = unmask.audit(model, linear.images, labels, EPS, reject_class=reject_class)
    linear.labels = labels
    assert torch.equal(result.robust, linear.compute_robust_mask(EPS) & has_detector)


def test_plain_network_with_class_sized_hidden_layer_is_not_attacked_inside():
    linear = Linear()
    rotation = torch.linalg.qr(torch.randn(10, 10, generator=torch.Generator().manual_seed(3))).Q

    def model(images):
        return F.linear(F.linear(images.flatten(1) - 0.5, rotation.T @ linear.weight), rotation)

    plain, result = (
        unmask.audit(each, linear.images, linear.labels, EPS) for each in (linear, model)
    )
    assert torch.equal(result.robust, linear.compute_robust_mask(EPS))
    assert count_passes(result) < 1.1 * count_passes(plain)


@pytest.mark.parametrize("seed", range(3))
def test_squeeze_layer_of_efficientnet_is_not_taken_for_a_head(seed):
    import timm

    torch.manual_seed(seed)
    model, images = timm.create_model("efficientnet_b0", num_classes=10), torch.rand(64, 3, 32, 32)
    for layer in model.modules():
        layer.momentum = 1.0
    model(images)  # sets the batch norm statistics, so that predictions vary
    with adapt_model_on_device(model, images) as runner:
        assert find_internals(runner, images, None) is None


def test_single_head_model_costs_one_probe(defended, digit_tensors, monkeypatch):
    result = unmask.audit(defended, *digit_tensors, 0.1)
    monkeypatch.setattr("unmask.evaluation.audit.phases.attack_internals", lambda *_: Visibility())
    without_probe = unmask.audit(defended, *digit_tensors, 0.1)
    assert count_passes(result) - count_passes(without_probe) == 8
    assert torch.equal(result.adversarial, without_probe.adversarial)


def test_functional_call_leaves_template_module_unchanged():
    linear = Linear(count=50)
    template = nn.Sequential(nn.Flatten(), nn.Linear(108, 10))
    expected = copy.deepcopy(template.state_dict())
    substitutes = {"1.weight": nn.Parameter(linear.weight), "1.bias": nn.Parameter(torch.zeros(10))}

    def model(images):
        return torch.func.functional_call(template, substitutes, images - 0.5)

    result = unmask.audit(model, linear.images, linear.labels, EPS)
    assert not result.tally.is_stateful
    torch.testing.assert_close(template.state_dict(), expected, rtol=0, atol=0)


def test_opaque_model_is_reported_unreliable_until_given_stand_in():
    linear = Linear(count=30)
    weight = linear.weight.detach().numpy()

    def model(images):
        predictions = ((images.flatten(1).numpy() - 0.5) @ weight.T).argmax(1)
        return torch.from_numpy(np.eye(10, dtype=np.float32)[predictions])

    with pytest.warns(UserWarning, match="unreliable.*stand_in.*surrogate"):
        result = unmask.audit(model, linear.images, linear.labels, EPS)
    assert result.robust.sum() > linear.compute_robust_mask(EPS).sum()
    assert (result.is_reliable, result.verdict) == (False, "gradient masking")
    cured = unmask.audit(model, linear.images, linear.labels, EPS, stand_in=linear)
    assert cured.is_reliable and torch.equal(cured.robust, linear.compute_robust_mask(EPS))


def test_ensemble_with_opaque_member_is_reported_unreliable():
    """The visible member agrees on the clean images, but the one in NumPy decides."""
    linear = Linear(count=30)
    weight = linear.weight.detach()
    similar = weight + 0.1 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(1))

    def model(images):
        pixels = images.flatten(1) - 0.5
        opaque = torch.from_numpy(pixels.detach().numpy() @ weight.numpy().T)
        return 0.6 * (1000 * opaque).softmax(1) + 0.4 * F.linear(pixels, similar).softmax(1)

    with pytest.warns(UserWarning, match="unreliable"):
        assert not unmask.audit(model, linear.images, linear.labels, EPS).is_reliable


def test_model_that_recorder_cannot_follow_is_audited_from_outside(monkeypatch):
    def fail(*_):
        raise NotImplementedError("no rule for this operator")

    monkeypatch.setattr("unmask.models.adapter.recorder.InternalRecorder._starts_head", fail)
    linear = Linear()
    result = unmask.audit(linear, linear.images, linear.labels, EPS)
    assert torch.equal(result.robust, linear.compute_robust_mask(EPS))


@pytest.fixture(scope="module")
def benchmark_directories(real_images, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(zoo, "DATA", real_images("mnist").parent)
        patch.setattr(zoo, "TRAINED", tmp_path_factory.mktemp("networks"))
        yield
    networks.get_network.cache_clear()


@pytest.mark.usefixtures("benchmark_directories")
def test_audit_is_close_to_autoattack_on_discontinuous_network():
    defense = DEFENSES["k-winners"]()
    images, labels = load_test_set(defense, 200)
    result = unmask.audit(defense.model, images, labels, defense.eps)
    assert result.robust.sum() - run_autoattack(defense, images, labels).sum() <= 0.02 * len(images)


@pytest.mark.usefixtures("benchmark_directories")
@pytest.mark.parametrize("name", mark_slow_except(set(DEFENSES) - {"mixture-50-heads"}, DEFENSES))
def test_audit_matches_adaptive_attack(name, real_images):
    if name == "mixture-cifar10":
        if not (SHARED_DIRECTORY / "models").exists():
            pytest.skip("needs the checkpoints in ../shared/models")
        real_images("cifar10")
    defense = DEFENSES[name]()
    images, labels = load_test_set(defense, 50 if defense.dataset == "cifar10" else 150)
    torch.manual_seed(0)
    is_robust, adaptive_passes = run_adaptive_attack(defense, images, labels)
    result = unmask.audit(
        defense.model, images, labels, defense.eps, reject_class=defense.reject_class
    )
    assert result.robust.sum() - is_robust.sum() <= 0.02 * len(images)
    assert count_passes(result) <= 5 * adaptive_passes
    if not defense.is_stochastic:
        has_example = torch.tensor([bool(strategy) for strategy in result.broken_by])
        assert torch.equal(find_errors(defense, result.adversarial, labels), has_example)
