"""The robust dustbin: its loss, its threshold and its generated outliers."""

import json

import numpy as np
import pytest
import torch
from conftest import ROOT, Linear
from torch import nn
from torch.nn import functional as F

import unmask
from unmask.attacks.threat_model import ThreatModel
from unmask.data.sources.strokes import bezier_strokes
from unmask.data.tensors import to_tensors
from unmask.defenses.recipe import Batch
from unmask.defenses.recipes.robust_dustbin import robust_dustbin
from unmask.models.architectures import dustbin_cnn


def append_dustbin(linear, weights, bias):
    """Return a two-class model with a dustbin logit that is an affine function of its logits."""
    head = nn.Linear(2, 3)
    head.weight.data = torch.tensor([[1.0, 0], [0, 1], weights])
    head.bias.data = torch.tensor([0, 0, bias], dtype=torch.float32)
    return nn.Sequential(linear, head)


def test_loss_attacks_real_classes_of_inliers_and_leaves_outliers_clean():
    linear, eps = Linear(classes=2, spread=0.5), 0.02
    model = append_dustbin(linear, [3, -3], 0.7)
    labels = linear.labels.index_fill(0, torch.arange(0, 200, 4), 2)
    batch = Batch(linear.images, labels, torch.Generator().manual_seed(0), classes=2)
    loss = robust_dustbin(ThreatModel(eps), ()).loss(model, batch)
    direction = (linear.weight[1] - linear.weight[0]).sign().view(3, 6, 6)
    signs = torch.tensor([1, -1, 0])[labels].view(-1, 1, 1, 1)
    adv_logits = model(linear.images + eps * signs * direction)
    class_loss = F.cross_entropy(adv_logits[labels < 2], labels[labels < 2])
    dustbin_probabilities = model(linear.images).double().softmax(1)[:, 2]
    dustbin_loss = F.binary_cross_entropy(dustbin_probabilities, (labels == 2).double())
    assert loss.item() == pytest.approx((class_loss + dustbin_loss).item(), 1e-4)


@pytest.mark.parametrize("done", [1.0, torch.tensor(1.0)])
def test_outliers_do_not_train_the_classifier_branch(done, digit_tensors):
    torch.manual_seed(0)
    model = dustbin_cnn.build((1, 28, 28), 11)
    images = digit_tensors[0][:8]
    batch = Batch(images, torch.full((8,), 10), torch.Generator(), done, classes=10)
    robust_dustbin(ThreatModel(0.1), (), steps=1).loss(model, batch).backward()
    assert max(weight.grad.abs().max() for weight in model.classifier.parameters()) < 1e-6
    assert min(weight.grad.abs().max() for weight in model.detector.parameters()) > 1e-4
    assert torch.allclose(model(images).softmax(1)[:, 10:], model.detector(images).sigmoid())


@pytest.mark.parametrize(("accept", "rejected_count"), [(0.7, 60), (0.99, 20)])
def test_threshold_counts_dustbin_rejections_toward_accept(accept, rejected_count):
    logits = 3 * torch.randn(200, 11, generator=torch.Generator().manual_seed(0))
    logits[:, -1] = logits[:, :-1].amax(1) + torch.where(torch.arange(200) < 20, 0.01, -2.0)
    images = (logits.view(200, 1, 1, 11) + 20) / 40
    network = nn.Sequential(nn.Flatten(), nn.Linear(11, 11))
    network[1].weight.data, network[1].bias.data = 40 * torch.eye(11), torch.full((11,), -20.0)
    outputs = unmask.dustbin_threshold(network, accept=accept).fit(images)(images)

    least_confident = 20 + logits[20:].softmax(1).amax(1).argsort()[: rejected_count - 20]
    expected = logits.argmax(1).index_fill(0, least_confident, 10)
    assert outputs.shape == logits.shape
    assert torch.equal(outputs.argmax(1), expected)
    assert (expected == 10).sum() == rejected_count


def test_threshold_refuses_dustbin_that_rejects_everything():
    linear = Linear(classes=2)
    with pytest.raises(unmask.InputError, match="rejects every validation image"):
        unmask.dustbin_threshold(append_dustbin(linear, [0, 0], 100)).fit(linear.images)


@pytest.mark.parametrize("bias", [-1.0, 0.5])
def test_audit_finds_exact_worst_case_error(bias):
    """The wrong class's log-odds rise with its margin, so the linear worst case is optimal."""
    linear, eps = Linear(classes=2, spread=0.5), 0.02
    detector = unmask.dustbin_threshold(append_dustbin(linear, [0.5, 0.5], bias), accept=0.6)
    detector.fit(linear.images)
    direction = (linear.weight[1] - linear.weight[0]).sign().view(3, 6, 6)
    worst_images = linear.images + eps * (1 - 2 * linear.labels).view(-1, 1, 1, 1) * direction
    expected_error = (detector(worst_images).argmax(1) == 1 - linear.labels).float().mean().item()
    assert 0.2 < expected_error < 0.8
    result = unmask.audit(detector, linear.images, linear.labels, eps)
    assert result.worst_case_error == pytest.approx(expected_error)


def test_trained_detector_rejects_outliers_with_lower_error_than_dustbin(digits, digit_tensors):
    images, labels = to_tensors(digits["train"])
    strokes, unseen = unmask.load_outliers("bezier-strokes", like=images[:1], train=500, test=200)
    arguments = images[500:], labels[500:], 0.1
    options = {
        "outliers": strokes,
        "validation": (images[:500], labels[:500]),
        "architecture": "mlp",
        "network": {"width": 64},
        "training": unmask.Training(epochs=6, lr=0.01),
    }
    detector = unmask.train("robust-dustbin", *arguments, **options)
    assert (detector(unseen).argmax(1) == 10).float().mean() > 0.7
    assert (detector(images[:500]).argmax(1) == 10).sum() >= 10
    result = unmask.audit(detector, *digit_tensors, 0.1)
    dustbin = unmask.train("dustbin-outliers", *arguments, **options)
    dustbin_result = unmask.audit(dustbin, *digit_tensors, 0.1, reject_class=-1)
    assert result.clean_accuracy > 0.7
    assert result.worst_case_error < dustbin_result.worst_case_error / 3


def test_calls_for_earlier_recipe_fail_with_upgrade_step(digit_tensors):
    arguments = "robust-dustbin", *digit_tensors, 0.1
    with pytest.raises(unmask.InputError, match=r"pass validation=\(images, labels\)"):
        unmask.train(*arguments, outliers=digit_tensors[0])
    with pytest.raises(unmask.InputError, match=r"weight: removed.*delete the option"):
        unmask.train(*arguments, outliers=digit_tensors[0], weight=4)


def test_checkpoint_of_earlier_recipe_gives_its_stored_logits():
    directory = ROOT / "tests/stored/0.8.0"
    loaded = unmask.load_model(directory / "robust_dustbin.safetensors")
    expected = torch.tensor(json.loads((directory / "robust_dustbin_logits.json").read_text()))
    assert loaded.config.rejects
    torch.testing.assert_close(loaded.model(torch.linspace(0, 1, 32).view(2, 1, 4, 4)), expected)


def test_strokes_are_sparse_distinct_and_independent_of_the_subset(digits):
    stream = bezier_strokes("train")
    images = stream.take_first(100).load().images
    assert images.shape == (100, 28, 28, 1)
    assert len(np.unique(images, axis=0)) == 100
    assert (images.max((1, 2, 3)) > 64).all()
    assert images.mean() < 0.6 * digits["train"].images.mean()
    subset = stream.filter_by_mask(np.isin(np.arange(len(stream)), [7, 42])).load()
    assert np.array_equal(subset.images, images[[7, 42]])
