import pytest
import torch
from conftest import Linear
from pyautoattack import AutoAttack

import unmask
from benchmarks import zoo
from benchmarks.cost_meter import measure_cost
from unmask.attacks import autoattack


@pytest.mark.usefixtures("shared_mnist")
def test_thorough_finds_solver_examples_within_twice_autoattack_passes():
    images, labels = (each[zoo.TINY_ATTACKABLE_INDICES] for each in zoo.TINY.load_test_set(10_000))

    def run_autoattack(model):
        return AutoAttack(model, eps=0.3, norm="Linf", seed=0).run_standard_evaluation(
            images, labels
        )

    _, autoattack_cost = measure_cost(zoo.TINY.load_model(), run_autoattack)
    result, cost = measure_cost(
        zoo.TINY.load_model(), lambda model: unmask.audit(model, images, labels, 0.3, thorough=True)
    )
    assert (~result.robust).sum() >= 16
    assert cost.passes <= 2 * autoattack_cost.passes


@pytest.mark.usefixtures("shared_mnist")
def test_audit_finds_exactly_the_errors_that_a_solver_proves():
    result = unmask.audit(
        zoo.SOLVED.load_model(), *zoo.SOLVED.load_test_set(10_000), zoo.SOLVED.eps
    )
    assert (~result.robust).sum() == 438


@pytest.mark.usefixtures("shared_mnist")
def test_small_sets_cost_at_most_three_times_one_call():
    entry = zoo.ZOO["mnist_convex_certified"]
    images, labels = entry.load_test_set(200)

    def audit_in_calls_of(size):
        calls = zip(images.split(size), labels.split(size), strict=True)
        return lambda model: torch.cat([unmask.audit(model, *call, 0.1).robust for call in calls])

    (expected, whole), (actual, split) = (
        measure_cost(entry.load_model(), audit_in_calls_of(n)) for n in (200, 50)
    )
    assert torch.equal(actual, expected)
    assert split.passes <= 3 * whole.passes


def test_thorough_leaves_gradients_and_gpu_generators_unchanged(monkeypatch):
    linear, seeds = Linear(classes=2, count=3), {0: 10, 1: 11}
    weight = linear.weight  # used outside any module, where no snapshot could restore it
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_rng_state", seeds.get)
    monkeypatch.setattr(
        torch.cuda, "set_rng_state", lambda state, index: seeds.update({index: state})
    )
    monkeypatch.setattr(
        torch.cuda, "manual_seed_all", lambda seed: seeds.update({0: seed, 1: seed})
    )

    def model(images):
        return (images.flatten(1) - 0.5) @ weight.T

    result = unmask.audit(model, linear.images, linear.labels, 0.001, thorough=True)
    assert result.robust.any() and "pyautoattack" in result.thorough
    assert weight.grad is None
    assert seeds == {0: 10, 1: 11}


def test_autoattack_halves_batch_when_out_of_memory():
    linear = Linear(classes=2, count=12)

    def model(images):
        if len(images) > 8:  # more than the probes use
            raise torch.OutOfMemoryError("CUDA out of memory")
        return linear(images)

    arguments = linear.images, linear.labels, 0.1
    with pytest.MonkeyPatch.context() as patch:
        # The clean pass would otherwise find the limit before AutoAttack does.
        original = autoattack.autoattack

        def run_with_large_batch(search):
            search.model.batch_size = 12
            original(search)

        patch.setattr("unmask.attacks.autoattack.autoattack", run_with_large_batch)
        result = unmask.attack("autoattack", model, *arguments)
    assert torch.equal(result.robust, linear.compute_robust_mask(0.1))


@pytest.mark.parametrize(
    ("size", "uses_official_square"),
    [((24, 24), False), ((32, 48), False), ((4, 4), False), ((10, 10), True)],
)
def test_thorough_in_l2_accepts_any_image_size(size, uses_official_square):
    linear = Linear(classes=2, shape=(1, *size), count=2, spread=0.4)
    result = unmask.audit(linear, linear.images, linear.labels, 0.001, norm="l2", thorough=True)
    assert result.robust.any() and torch.equal(
        result.robust, linear.compute_robust_mask(0.001, "l2")
    )
    assert ("Unmask's Square" not in result.thorough) == uses_official_square
