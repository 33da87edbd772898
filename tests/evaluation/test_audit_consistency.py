"""Every adversarial example reproduces, also if the output depends on more than the image."""

import copy
import random
import sys

import numpy as np
import pytest
import torch
from conftest import Linear
from torch import nn

import unmask
from unmask.cli import main

EPS = 0.01


def add_rare_noise(linear, probability, generator):
    def model(images):
        logits = linear(images)
        if generator.random() >= probability:
            return logits
        noise = np.random.default_rng(generator.getrandbits(32)).normal(0, 30, logits.shape)
        return logits + torch.from_numpy(noise).float()

    return model


@pytest.mark.parametrize("is_global", [True, False])
@pytest.mark.parametrize("probability", [0.05, 0.02])
@pytest.mark.parametrize("seed", range(3))
def test_audit_reports_no_false_example_under_rare_noise(is_global, probability, seed):
    linear = Linear(count=100)
    model = add_rare_noise(linear, probability, random if is_global else random.Random(seed))
    result = unmask.audit(model, linear.images, linear.labels, EPS, seed=seed)
    assert torch.equal(result.robust, linear.compute_robust_mask(EPS))
    assert torch.equal(linear(result.adversarial).argmax(1) == linear.labels, result.robust)
    if is_global:
        assert result.tally.is_random and "majority" in result.protocol


def test_audit_reports_no_false_clean_error_if_only_clean_pass_is_noisy():
    linear, large_call_sizes = Linear(), []

    def model(images):
        if len(images) > 100:
            large_call_sizes.append(len(images))
            if len(large_call_sizes) == 1:
                return linear(images).roll(1, 1)
        return linear(images)

    result = unmask.audit(model, linear.images, linear.labels, EPS, batch_size=200)
    assert result.clean_accuracy == 1
    assert torch.equal(result.robust, linear.compute_robust_mask(EPS))


def test_audit_command_restarts_on_noise_in_later_chunk(tmp_path, monkeypatch):
    """The first image of the last chunk is the only one with noise."""
    linear = Linear(count=300)
    linear.images[:, 0, 0, 0] = 0.5
    linear.images[250, 0, 0, 0] = 1
    linear.labels = linear(linear.images).argmax(1)
    generator = np.random.default_rng(0)

    def model(images):
        is_flipped = (images[:, :1, 0, 0] > 0.9) & torch.tensor(generator.random() < 0.3)
        return linear(images) * torch.where(is_flipped, -1.0, 1.0)

    monkeypatch.chdir(tmp_path)
    np.savez("test.npz", images=linear.images, labels=linear.labels)
    monkeypatch.setattr("unmask.evaluation.runner.MAX_CHUNK_VALUES", 108 * 25)
    monkeypatch.setattr("unmask.registry.load_reference", lambda _: model)
    options = "--model net:model --data test.npz --eps 0.0001 --adversarial adversarial.npz"
    monkeypatch.setattr(sys, "argv", ["unmask", "audit", *options.split()])
    with pytest.raises(SystemExit, match="0"):
        main()
    examples = torch.from_numpy(np.load("adversarial.npz")["images"]).permute(0, 3, 1, 2)
    assert torch.equal(
        (examples != linear.images).flatten(1).any(1), ~linear.compute_robust_mask(0.0001)
    )


def test_audit_treats_dropout_of_probability_zero_as_deterministic():
    linear = Linear()

    def model(images):
        return linear(images) * (torch.rand(()) >= 0)

    result = unmask.audit(model, linear.images, linear.labels, EPS)
    assert not result.tally.is_random
    assert torch.equal(result.robust, linear.compute_robust_mask(EPS))


def predict_by_protocol(model, adv_images, images, result):
    context = images[result.batch_context]
    batches = (torch.cat([adv_image[None], context]) for adv_image in adv_images)
    return torch.stack([model(batch)[0].argmax() for batch in batches])


def test_adversarial_examples_reproduce_with_batch_statistics():
    linear = Linear(count=60)
    model = nn.Sequential(linear, nn.BatchNorm1d(10, track_running_stats=False))
    result = unmask.audit(model, linear.images, linear.labels, EPS)
    assert result.tally.is_batch_dependent and "31 clean images" in result.protocol
    assert 0 < result.robust_accuracy < result.clean_accuracy
    predictions = predict_by_protocol(model, result.adversarial, linear.images, result)
    assert torch.equal(predictions == linear.labels, result.robust)


def test_adversarial_examples_reproduce_with_dynamic_quantization():
    linear = Linear(count=60)

    def model(images):
        step = (images - 0.5).abs().max().detach() / 127
        return linear(((images - 0.5) / step).round() * step + 0.5)

    result = unmask.audit(model, linear.images, linear.labels, EPS)
    assert result.tally.is_batch_dependent and "alone in its batch" in result.protocol
    assert result.batch_context == []
    assert result.robust.sum() <= linear.compute_robust_mask(EPS).sum() + 3
    predictions = predict_by_protocol(model, result.adversarial, linear.images, result)
    assert torch.equal(predictions == linear.labels, result.robust)


def test_audit_detects_batch_dependence_that_probe_misses():
    """Only a batch of more than 20 images is centered."""
    linear = Linear(count=60)

    def model(images):
        if len(images) > 20:
            images = images - 5 * (images.mean(0) - 0.5)
        return linear(images)

    result = unmask.audit(model, linear.images, linear.labels, EPS)
    assert result.tally.is_batch_dependent
    predictions = predict_by_protocol(model, result.adversarial, linear.images, result)
    assert torch.equal(predictions == linear.labels, result.robust)


class StatefulModel(nn.Module):
    """Each call shifts the logits of the next."""

    def __init__(self, network, kind):
        super().__init__()
        self.network, self.kind = network, kind
        self.register_buffer("buffer", torch.zeros(10))
        self.parameter, self.attribute = nn.Parameter(torch.zeros(10)), torch.zeros(10)

    def forward(self, images):
        logits = self.network(images) + self.buffer + self.parameter + self.attribute
        shift = logits.detach().mean(0)
        if self.kind == "in place":
            self.buffer.add_(shift)
        elif self.kind == "rebound":
            self.buffer = self.buffer + shift
        elif self.kind == "parameter":
            self.parameter.data += shift
        elif self.kind == "attribute":
            self.attribute = self.attribute + shift
        elif len(images) > 20:
            self.buffer += shift
        return logits


@pytest.mark.parametrize("kind", ["in place", "rebound", "parameter", "attribute", "large batch"])
@pytest.mark.parametrize("is_function", [False, True])
def test_audit_resets_and_restores_stateful_model(kind, is_function):
    linear = Linear(count=60)
    module = StatefulModel(linear, kind)
    tensors = [module.buffer, module.parameter, module.attribute]
    model = (lambda images: module(images)) if is_function else module
    result = unmask.audit(model, linear.images, linear.labels, EPS)
    assert result.tally.is_stateful and "stateful" in str(result)
    assert torch.equal(result.robust, linear.compute_robust_mask(EPS))
    for before, after in zip(
        tensors, [module.buffer, module.parameter, module.attribute], strict=True
    ):
        assert after is before and after.is_leaf and not after.any()


def test_audit_leaves_no_parameter_gradient_if_forward_calls_backward():
    linear = Linear(count=30)

    def model(images):
        with torch.enable_grad():
            linear(images.detach()).sum().backward()
        return linear(images)

    result = unmask.audit(model, linear.images, linear.labels, EPS)
    assert torch.equal(result.robust, linear.compute_robust_mask(EPS))
    assert linear.weight.grad is None


def test_audit_accepts_function_around_inference_mode_network():
    linear = Linear()
    with torch.inference_mode():
        network = copy.deepcopy(linear)
    result = unmask.audit(lambda images: network(images), linear.images, linear.labels, EPS)
    expected = unmask.audit(network, linear.images, linear.labels, EPS).to_dict()
    expected["model"]["name"] = result.to_dict()["model"]["name"]
    assert result.to_dict() == expected
    assert torch.equal(result.robust, linear.compute_robust_mask(EPS))
