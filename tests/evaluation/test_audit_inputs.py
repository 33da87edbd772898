"""The audit validates its inputs, accepts any equivalent form, and has no side effects."""

import copy
import json
import random
from functools import partial

import numpy as np
import pytest
import torch
from conftest import Linear
from scipy.stats import binomtest
from torch import nn
from torch.utils.checkpoint import checkpoint

import unmask

EPS = 0.01


@pytest.mark.parametrize(
    ("get_overrides", "message"),
    [
        (
            lambda images, labels: {"images": (images - 0.5) / 0.2},
            "look normalized.*unmask.Normalized",
        ),
        (lambda images, labels: {"images": images * 255}, "divide by 255"),
        (lambda images, labels: {"images": (images * 255).byte()}, "/ 255"),
        (lambda images, labels: {"images": images * torch.nan}, "NaN"),
        (lambda images, labels: {"images": images.permute(0, 2, 3, 1)}, "channels last"),
        (lambda images, labels: {"images": images[0]}, r"image\[None\]"),
        (lambda images, labels: {"images": images[:0], "labels": labels[:0]}, "at least one image"),
        (lambda images, labels: {"images": images[:, :1]}, "fails on images of shape 1×6×6"),
        (lambda images, labels: {"labels": labels + 1}, "from 0 to 9"),
        (lambda images, labels: {"labels": labels - 1}, "from 0 to 9"),
        (lambda images, labels: {"labels": labels[1:]}, "each of 200 images"),
        (lambda images, labels: {"labels": torch.eye(10)[labels]}, "argmax"),
        (lambda images, labels: {"eps": 8}, "write 8/255"),
        (lambda images, labels: {"norm": "l0"}, "linf, l2"),
        (lambda images, labels: {"reject_class": 10}, "one of the model's 10 outputs"),
        (lambda images, labels: {"reject_class": 9}, "some labels are 9"),
        (lambda images, labels: {"batch_size": 0}, "at least 1"),
        (lambda images, labels: {"device": "unknown-device"}, "unknown-device"),
        (lambda images, labels: {"starts": images[1:]}, "one point per image"),
        (lambda images, labels: {"surrogate": Linear(5)}, "same classes"),
        (lambda images, labels: {"model": lambda images: (images, images)}, "returns a tuple"),
        (
            lambda images, labels: {"model": lambda images: images.flatten(1)[:, :1]},
            "one score per class",
        ),
        (
            lambda images, labels: {"model": lambda images: images.flatten(1) * torch.nan},
            "returns NaN",
        ),
    ],
)
def test_audit_rejects_invalid_input_with_specific_message(get_overrides, message):
    model = Linear()
    arguments = {"model": model, "images": model.images, "labels": model.labels, "eps": EPS}
    with pytest.raises(unmask.InputError, match=message):
        unmask.audit(**arguments | get_overrides(model.images, model.labels))


@pytest.mark.parametrize(
    "convert",
    [
        lambda images, labels: (images.transpose(2, 3).contiguous().transpose(2, 3), labels.int()),
        lambda images, labels: (torch.stack([images, images], -1)[..., 0], labels.tolist()),
        lambda images, labels: (images.double().requires_grad_(), labels.float()),
        lambda images, labels: (images.numpy(), labels.numpy().astype(np.uint8)),
    ],
)
def test_audit_accepts_any_dtype_and_memory_layout(convert):
    model = Linear()
    result = unmask.audit(model, *convert(model.images, model.labels), "1/100", norm="Linf")
    assert torch.equal(result.robust, model.compute_robust_mask(EPS))


@pytest.mark.parametrize(
    "grad_mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_audit_is_independent_of_callers_grad_and_autocast_mode(grad_mode):
    expected = Linear().compute_robust_mask(EPS)
    with grad_mode():
        model = Linear()
        labels = Linear.forward(model.double(), model.images.double()).argmax(1)
        result = unmask.audit(model.float(), model.images, labels, EPS)
    assert torch.equal(result.robust, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_audit_verifies_examples_in_model_dtype(dtype, defended, digit_tensors):
    images, labels = digit_tensors
    model = copy.deepcopy(defended).to(dtype)
    result = unmask.audit(model, images, labels, 0.1)
    assert next(model.parameters()).dtype == dtype
    assert torch.equal(model(result.adversarial.to(dtype)).argmax(1) == labels, result.robust)
    assert abs(result.robust.sum() - unmask.audit(defended, images, labels, 0.1).robust.sum()) <= 2


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: model,
        lambda model: model.forward,
        lambda model: lambda images: model(images.mul_(1)),
    ],
)
def test_audit_leaves_model_inputs_and_random_state_unchanged(wrap):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.Dropout(), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(64, 3))
    model[0].eval().bias.requires_grad_(False)
    images = torch.rand(80, 3, 6, 6)
    labels = copy.deepcopy(model).eval()(images).argmax(1)

    def capture_state():
        return (
            [
                tensor.clone()
                for tensor in (images, labels, torch.get_rng_state(), *model.state_dict().values())
            ],
            [module.training for module in model.modules()],
            [(param.requires_grad, param.grad, param.stride()) for param in model.parameters()],
            (random.getstate(), np.random.get_state()[1].tolist(), torch.is_grad_enabled()),
        )

    before = capture_state()
    result = unmask.audit(wrap(model), images, labels, 0.005)
    after = capture_state()
    assert all(map(torch.equal, before[0], after[0], strict=True))
    assert before[1:] == after[1:]
    assert (result.clean_accuracy, result.tally.is_random) == (1, False)


def test_audit_accepts_model_that_views_input_and_squeezes_output():
    model = Linear(count=70)

    def view_and_squeeze(images):
        return model(images.view(len(images), -1)).squeeze()

    result = unmask.audit(view_and_squeeze, model.images, model.labels, EPS)
    assert torch.equal(result.robust, model.compute_robust_mask(EPS))


def test_audit_loses_only_smoothed_gradients_under_checkpointing(defended, digit_tensors):
    checkpointed = partial(checkpoint, defended, use_reentrant=False)
    expected = unmask.audit(defended, *digit_tensors, 0.1)
    result = unmask.audit(checkpointed, *digit_tensors, 0.1)
    assert (expected.robust != result.robust).sum() <= 2


@pytest.mark.parametrize("wrap", [torch.compile, nn.DataParallel, torch.fx.symbolic_trace])
def test_audit_is_invariant_to_wrappers_that_preserve_logits(wrap, defended, digit_tensors):
    expected = unmask.audit(defended, *digit_tensors, 0.1).robust
    assert torch.equal(unmask.audit(wrap(defended), *digit_tensors, 0.1).robust, expected)


@pytest.mark.parametrize("max_batch_size", [3, 40])
def test_audit_halves_batch_size_when_out_of_memory(max_batch_size):
    model = Linear(count=70)

    def memory_limited_model(images):
        if len(images) > max_batch_size:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return model(images)

    result = unmask.audit(memory_limited_model, model.images, model.labels, EPS)
    assert torch.equal(result.robust, model.compute_robust_mask(EPS))


def test_audit_warns_if_clean_accuracy_is_zero():
    model = Linear()
    with pytest.warns(UserWarning, match="near chance.*preprocessing"):
        result = unmask.audit(model, model.images, (model.labels + 1) % 10, EPS)
    assert (result.clean_accuracy, result.robust_accuracy) == (0, 0)
    assert torch.equal(result.adversarial, model.images)
    assert not result.masking_suspected


@pytest.mark.parametrize(("eps", "expected_accuracy"), [(0.5, 0), (0, 1)])
def test_audit_stops_early_at_extreme_epsilon(eps, expected_accuracy):
    model = Linear()
    result = unmask.audit(model, model.images, model.labels, eps)
    assert result.robust_accuracy == expected_accuracy
    assert not result.masking_suspected
    assert result.tally.forward_passes < 8 * len(result)


def test_audit_handles_imagenet_sized_network():
    import timm

    torch.manual_seed(0)
    model, images = timm.create_model("resnet10t").eval(), torch.rand(2, 3, 224, 224)
    labels = model(images).argmax(1)
    result = unmask.audit(model, images, labels, 16 / 255)
    assert result.robust_accuracy == 0
    assert (model(result.adversarial).argmax(1) != labels).all()


def test_result_prints_serializes_and_saves_examples(tmp_path):
    model = Linear()
    result = unmask.audit(model, model.images, model.labels, EPS)
    wilson = binomtest(int(result.robust.sum()), 200).proportion_ci(method="wilson")
    assert result.interval == pytest.approx(tuple(wilson))
    for phrase in (f"{result.robust_accuracy:.1%}", "upper bound", "95% interval", "Verdict"):
        assert phrase in repr(result)
    stored = json.loads(result.to_json())
    for name in ("clean_accuracy", "robust_accuracy", "masking_suspected", "masking_evidence"):
        assert stored[name] == getattr(result, name)
    assert stored["robust"] == result.robust.tolist()
    result.save_adversarial(tmp_path / "adversarial.npz")
    saved = np.load(tmp_path / "adversarial.npz")
    assert np.array_equal(saved["images"], result.adversarial.permute(0, 2, 3, 1))
    assert np.array_equal(saved["labels"], model.labels)
