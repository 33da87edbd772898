"""An attack step has a fixed shape, reads nothing from the device, and masks finished samples."""

from dataclasses import replace
from itertools import product

import pytest
import torch
from conftest import Linear

import unmask
from benchmarks.call_counter import count_calls
from unmask.attacks import losses
from unmask.attacks.apgd import run_apgd
from unmask.attacks.criterion import Criterion
from unmask.attacks.fab import FIXED_NEWTON_STEPS, project_onto_hyperplane, run_fab
from unmask.attacks.square import run_square_attack
from unmask.attacks.state import AttackState
from unmask.attacks.threat_model import ThreatModel
from unmask.models.adapter.probing import adapt_model

EPS = 0.02
STEP_COUNT = 10
ATTACKS = {
    "pgd": lambda state, indices: state.attempt(
        indices, state.images, losses.margin(state.criterion), [0.25] * STEP_COUNT, momentum=0.5
    ),
    "apgd": lambda state, indices: run_apgd(
        state, indices, losses.make_dlr_loss(state.criterion), STEP_COUNT
    ),
    "fab": lambda state, indices: run_fab(state, indices, state.images, STEP_COUNT),
    "square": lambda state, indices: run_square_attack(state, indices, STEP_COUNT),
}


def create_state(adapter, linear, norm="linf"):
    generator = torch.Generator().manual_seed(0)
    threat = ThreatModel(EPS, norm)
    return AttackState(adapter, linear.images, Criterion(linear.labels), threat, generator)


@pytest.mark.parametrize(
    ("name", "norm", "is_constrained"),
    [
        *product(ATTACKS, ["linf", "l2"], [False]),
        *product(["pgd", "square"], ["linf", "l2", "l1"], [True]),
    ],
)
def test_attack_steps_run_on_meta_device(name, norm, is_constrained):
    """A meta tensor has no values, so any read-back or data-dependent shape raises."""
    linear = Linear(count=40)
    with torch.no_grad(), adapt_model(linear, linear.images[:8], min_batch_size=128) as adapter:
        state = create_state(adapter, linear, norm)
    for attribute, value in vars(state).items():
        if isinstance(value, torch.Tensor):
            setattr(state, attribute, value.to("meta"))
    state.criterion = Criterion(linear.labels.to("meta"))
    if is_constrained:
        state.criterion = replace(state.criterion, targets=state.criterion.labels + 1)
        mask = torch.ones(40, 1, 6, 6, dtype=torch.bool, device="meta")
        state.threat = replace(state.threat, mask=mask, quantize=True)
    linear.to("meta")
    initial_pass_count = adapter.passes.forward
    with torch.no_grad():
        ATTACKS[name](state, torch.arange(40, device="meta"))
    assert adapter.passes.forward - initial_pass_count >= 40 * STEP_COUNT


@pytest.mark.parametrize("name", ["i-fgs", "cw", "apgd-ce", "deepfool", "fab"])
def test_examples_do_not_depend_on_when_finished_samples_leave_the_batch(name):
    linear = Linear(count=150)
    narrow, wide = (
        unmask.attack(
            name, linear, linear.images, linear.labels, EPS, steps=12, min_batch_size=size
        )
        for size in (1, 128)
    )
    assert 0 < narrow.robust_accuracy < 1
    assert torch.equal(narrow.robust, wide.robust)
    torch.testing.assert_close(narrow.adversarial, wide.adversarial, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "options", "run_count"),
    [("apgd-t", {}, 9), ("fab-t", {}, 9), ("pgd", {"restarts": 8}, 8)],
)
def test_spare_width_runs_targets_and_restarts_at_once(name, options, run_count):
    linear = Linear(count=12)
    arguments = name, linear, linear.images, linear.labels, EPS / 4
    call_counts, results = [], []
    for size in (1, 128):
        with count_calls(linear) as counts:
            results.append(unmask.attack(*arguments, steps=20, min_batch_size=size, **options))
        call_counts.append(counts["calls"])
    assert torch.equal(results[0].robust, results[1].robust)
    assert call_counts[0] - call_counts[1] >= 20 * (run_count - 1)


@pytest.mark.parametrize("is_per_image", [True, False])
def test_spare_width_holds_eot_samples_only_if_their_noise_is_independent(is_per_image):
    linear = Linear(count=16)

    def noisy_model(images):
        noise_shape = images.shape if is_per_image else images.shape[1:]
        return linear(images + 0.01 * torch.randn(noise_shape))

    with (
        torch.no_grad(),
        adapt_model(noisy_model, linear.images[:8], min_batch_size=128) as adapter,
        count_calls(linear) as counts,
    ):
        _, gradients = adapter.compute_gradients(
            linear.images, lambda logits, *_: logits[:, 3], adapter.best_gradient_mode
        )
    assert counts["calls"] == (1 if is_per_image else 8)
    torch.testing.assert_close(gradients.flatten(1), linear.weight[3].detach().expand(16, -1))


@pytest.mark.parametrize("seed", range(5))
def test_update_best_keeps_smallest_margin_of_each_sample(seed):
    linear = Linear(count=10, seed=seed)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad(), adapt_model(linear, linear.images[:8]) as adapter:
        state = create_state(adapter, linear)
        indices = torch.randint(10, (30,), generator=generator)
        candidates = state.threat.random_extreme(linear.images[indices], generator)
        indices, candidates = indices.repeat(2), torch.cat([candidates] * 2)  # ties
        mask = torch.rand(60, generator=generator) < 0.7
        clean_margins, logits = state.margins.clone(), linear(candidates)
        state.update_best(indices, candidates, logits, mask)
        margins = state.criterion[indices].compute_margin(logits)
        for index in range(10):
            expected = min([clean_margins[index], *margins[mask & (indices == index)]])
            assert state.margins[index] == expected
        stored_margins = state.criterion.compute_margin(linear(state.best_candidates))
    torch.testing.assert_close(stored_margins, state.margins)


@pytest.mark.parametrize("order", [2, torch.inf])
def test_fixed_newton_steps_reach_the_hyperplane(order):
    generator = torch.Generator().manual_seed(0)
    images = torch.rand(50, 3, 16, 16, generator=generator).mul(3).sub(1).clamp(0, 1)
    normals = torch.randn(images.shape, generator=generator) ** 3
    margins = 100 * torch.randn(50, generator=generator)
    steps = project_onto_hyperplane(images, normals, margins, order, stops_early=False)
    reached = (steps * normals).sum((1, 2, 3))
    torch.testing.assert_close(
        reached, margins, rtol=1e-3, atol=0, msg=f"{FIXED_NEWTON_STEPS} steps"
    )


def overshoot(state):
    """Submits the optimal candidates of a two-class linear model, and then infeasible ones."""
    indices = state.survivors()
    images = state.images[indices]
    gradients = state.compute_gradients(indices, images, losses.margin(state.criterion[indices]))
    adv_images = state.threat.project(images, images + gradients.sign())
    state.evaluate_candidates(indices, adv_images)
    state.evaluate_candidates(indices, images.lerp(adv_images, 1.05))


def test_infeasible_candidate_does_not_displace_adversarial_example():
    linear = Linear(classes=2, count=50)
    with pytest.warns(UserWarning, match="50 candidates lay outside"):
        result = unmask.attack(f"{__file__}:overshoot", linear, linear.images, linear.labels, 0.05)
    assert torch.equal(result.robust, linear.compute_robust_mask(0.05))
    assert 0 < result.robust_accuracy < 1
