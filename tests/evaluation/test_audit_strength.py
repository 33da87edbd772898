"""The audit is exact on linear models, and matches AutoAttack at a fraction of its cost."""

import json

import pytest
import torch
from conftest import ROOT, SHARED_DIRECTORY, Linear
from hypothesis import given, settings
from hypothesis import strategies as st
from pyautoattack import AutoAttack

import unmask
from benchmarks import zoo
from benchmarks.call_counter import count_calls
from benchmarks.cost_meter import measure_cost


def assert_verified(result, model, images, labels, eps, norm_order=torch.inf):
    is_misclassified = model(result.adversarial).argmax(1) != labels
    assert torch.equal(is_misclassified, ~result.robust)
    assert (result.adversarial - images).flatten(1).norm(norm_order, dim=1).max() <= eps + 1e-6
    assert 0 <= result.adversarial.min() <= result.adversarial.max() <= 1
    assert torch.equal(result.adversarial[result.robust], images[result.robust])


@settings(max_examples=12)
@given(
    class_count=st.sampled_from([2, 3, 10, 30]),
    shape=st.sampled_from([(1, 8, 8), (3, 4, 9), (3, 5, 5)]),
    count=st.sampled_from([1, 20, 300]),
    eps=st.floats(0.002, 0.03),
    seed=st.integers(0, 99),
)
def test_audit_finds_exact_robust_set_of_linear_model(class_count, shape, count, eps, seed):
    model = Linear(class_count, shape, count, seed)
    result = unmask.audit(model, model.images, model.labels, eps, seed=seed)
    assert torch.equal(result.robust, model.compute_robust_mask(eps))
    assert_verified(result, model, model.images, model.labels, eps)


@pytest.mark.parametrize("class_count", [2, 10, 1000])
@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.002), ("l2", 0.02)])
def test_audit_is_exact_for_each_norm_and_class_count(class_count, norm, eps):
    model = Linear(class_count, spread=0.4)
    result = unmask.audit(model, model.images, model.labels, eps, norm=norm)
    assert 0.1 < result.robust_accuracy < 0.95
    assert torch.equal(result.robust, model.compute_robust_mask(eps, norm))
    assert_verified(
        result, model, model.images, model.labels, eps, 2 if norm == "l2" else torch.inf
    )


@pytest.mark.parametrize(
    ("norm", "eps"), [("linf", 0.1), pytest.param("l2", 1.5, marks=pytest.mark.slow)]
)
def test_audit_matches_autoattack_with_far_fewer_passes(norm, eps, defended, digit_tensors):
    images, labels = (tensor[:100] for tensor in digit_tensors)

    def run_autoattack(model):
        attack = AutoAttack(model, eps=eps, norm=norm.capitalize(), seed=0)
        return attack.run_standard_evaluation(images, labels)[0]

    adv_images, autoattack_cost = measure_cost(defended, run_autoattack)
    result, cost = measure_cost(
        defended, lambda counted_model: unmask.audit(counted_model, images, labels, eps, norm=norm)
    )
    assert result.robust.sum() <= (defended(adv_images).argmax(1) == labels).sum()
    assert cost.passes * 30 < autoattack_cost.passes
    assert (cost.forward, cost.backward) == (
        result.tally.forward_passes,
        result.tally.backward_passes,
    )


@pytest.mark.parametrize(
    ("name", "is_masked", "min_speedup"),
    [
        ("mnist_fast_fgsm", True, 30),
        ("mnist_convex_certified", False, 500),
        ("cifar10_resnet4b_pgd", False, 400),
    ],
)
def test_audit_matches_autoattack_on_published_checkpoints(
    name, is_masked, min_speedup, real_images, monkeypatch
):
    entry = zoo.ZOO[name]
    if not (SHARED_DIRECTORY / "models" / entry.file).exists():
        pytest.skip("needs the checkpoints in ../shared/models")
    monkeypatch.setattr(zoo, "DATA_DIRECTORY", real_images(entry.dataset).parent)
    reference = json.loads((ROOT / f"benchmarks/references/{name}.json").read_text())
    model, (images, labels) = entry.load_model(), entry.load_test_set()
    result, cost = measure_cost(
        model, lambda counted_model: unmask.audit(counted_model, images, labels, entry.eps)
    )
    assert result.robust.sum() <= reference["robust"].count("1")
    assert cost.passes * min_speedup <= reference["cost"]["forward"] + reference["cost"]["backward"]
    assert result.masking_suspected == is_masked
    assert_verified(result, model, images, labels, entry.eps)

    with count_calls(model) as counts:
        wide_result = unmask.audit(model, images, labels, entry.eps, min_batch_size=128)
    assert wide_result.robust.sum() <= reference["robust"].count("1")
    assert max(counts["calls"], counts["synchronizations"]) <= (500 if is_masked else 150)


@pytest.mark.parametrize("class_count", [2, 3, 10])
def test_thorough_records_autoattack_version(class_count):
    model = Linear(class_count, count=6)
    result = unmask.audit(model, model.images, model.labels, 0.01, thorough=True)
    assert "pyautoattack 0." in result.thorough
    assert result.tally.forward_passes > 5000 * result.robust.sum() > 0
    assert torch.equal(result.robust, model.compute_robust_mask(0.01))


@pytest.mark.parametrize("seed", range(8, 12))
def test_audit_screens_close_samples_outside_calibration_set(seed):
    """A few of 1,000 images fail only for a class that the initial PGD does not approach."""
    model = Linear(count=1000, seed=seed)
    result = unmask.audit(model, model.images, model.labels, 0.02)
    assert torch.equal(result.robust, model.compute_robust_mask(0.02))


def test_gpu_schedule_is_exact_with_few_calls_and_synchronizations():
    model = Linear(count=1000)
    with count_calls(model) as counts:
        result = unmask.audit(model, model.images, model.labels, 0.01, min_batch_size=128)
    assert torch.equal(result.robust, model.compute_robust_mask(0.01))
    assert counts["calls"] <= 150 and 0 < counts["synchronizations"] <= 150


def test_thorough_accepts_rgb_convolutional_network():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.Flatten()).eval()
    images = torch.rand(3, 3, 3, 4)
    labels = model(images).argmax(1)
    result = unmask.audit(model, images, labels, 0.002, thorough=True)
    assert result.robust.any() and "autoattack" not in result.found_by


def test_audit_targets_distant_class_with_steep_gradient():
    """Classes 1 to 8 have small margins but are unreachable. Class 9 has a large margin, and is
    reachable on one image."""
    images = torch.full((100, 1, 3, 3), 0.5)
    images[70, 0, 2, 2] = 0.7

    def model(images):
        pixels = images.flatten(1)
        return torch.cat([0 * pixels[:, :1], pixels[:, :8] - 0.64, 10 * (pixels[:, 8:] - 0.79)], 1)

    result = unmask.audit(model, images, torch.zeros(100).long(), 0.1)
    assert (~result.robust).nonzero().flatten().tolist() == [70]


def test_audit_is_deterministic_for_fixed_seed(defended, digit_tensors):
    first, second = (unmask.audit(defended, *digit_tensors, 0.1, seed=5) for _ in range(2))
    assert torch.equal(first.adversarial, second.adversarial)
    assert first.to_dict() == second.to_dict()


def test_audit_is_exact_across_several_chunks(monkeypatch):
    monkeypatch.setattr("unmask.evaluation.runner.MAX_CHUNK_VALUES", 108 * 20)
    model = Linear(count=301)
    result = unmask.audit(model, model.images, model.labels, 0.01)
    assert torch.equal(result.robust, model.compute_robust_mask(0.01))
    assert_verified(result, model, model.images, model.labels, 0.01)


class HiddenGateModel(torch.nn.Module):
    """Predicts class 0 except near one extreme point, which its gradient does not indicate."""

    def __init__(self):
        super().__init__()
        self.direction = torch.randn(1, 1, 8, 8, generator=torch.Generator().manual_seed(0)).sign()

    def compute_alignment(self, images):
        return ((images - 0.5) * self.direction).flatten(1).mean(1)

    def forward(self, images):
        unrelated_logit = 0.1 * images.flatten(1).mean(1)
        is_triggered = (
            self.compute_alignment(images).detach().numpy() > 0.095
        )  # in NumPy, so the gate is hidden
        return torch.stack([1 + unrelated_logit, 2.0 * torch.from_numpy(is_triggered)], 1)

    def approximate_logits(self, images):
        return torch.stack([-self.compute_alignment(images), self.compute_alignment(images)], 1)


@pytest.mark.parametrize(
    ("keyword", "expected_label"),
    [
        ("stand_in", "custom approximation"),
        ("starts", "custom starts"),
        ("surrogate", "transfer"),
        ("loss", "custom loss"),
    ],
)
def test_audit_schedules_adaptive_attack(keyword, expected_label):
    model, images, labels = (
        HiddenGateModel(),
        torch.full((100, 1, 8, 8), 0.5),
        torch.zeros(100).long(),
    )
    arguments_by_keyword = {
        "stand_in": {"stand_in": model.approximate_logits},
        "surrogate": {"surrogate": model.approximate_logits},
        "starts": {"starts": (images + 0.7 * model.direction)},
        "loss": {
            "stand_in": lambda images: -model.approximate_logits(images),
            "loss": lambda logits, _: logits[:, 0],
        },
    }
    assert unmask.attack("pgd", model, images, labels, 0.1).robust_accuracy == 1
    result = unmask.audit(model, images, labels, 0.1, **arguments_by_keyword[keyword])
    assert result.robust_accuracy == 0
    assert result.guidance_added == (100 if keyword == "surrogate" else None)
    assert list(result.found_by) == [expected_label]


def test_audit_targets_distant_class_outside_calibration_set():
    """Class 1 is always closest but unreachable. Class 2 is reachable on one image, which is
    neither among the smallest margins nor likely to be in the calibration set."""

    def model(images):
        first, second = 100 * images.flatten(1).T
        return torch.stack([0 * first, first - 50, 1.2 * (first + second) - 120], 1)

    images = torch.full((400, 1, 1, 2), 0.4)
    images[:, 0, 0, 0] = 0.5 - torch.linspace(0.0165, 0.0185, 400)
    images[200, 0, 0, 1] = 0.498
    result = unmask.audit(model, images, torch.zeros(400), 0.01)
    assert (~result.robust).nonzero().flatten().tolist() == [200]
