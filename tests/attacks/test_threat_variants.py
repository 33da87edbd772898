"""ℓ1, masks and 8-bit rounding in `ThreatModel`, and targets in `Criterion`."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyautoattack.autopgd_base import L1_projection

from unmask.attacks.criterion import Criterion
from unmask.attacks.threat_model import ThreatModel
from unmask.epsilon import NORM_ORDERS


def create_inputs(seed, scale=1.0):
    """Return 8-bit images with saturated pixels, perturbed points, and one mask per image."""
    generator = torch.Generator().manual_seed(seed)
    images = torch.randint(-60, 315, (6, 3, 7, 5), generator=generator).clamp(0, 255) / 255
    points = images + scale * torch.randn(images.shape, generator=generator)
    return images, points, torch.rand(6, 1, 7, 5, generator=generator) < 0.4, generator


@given(
    seed=st.integers(0, 999),
    norm=st.sampled_from(list(NORM_ORDERS)),
    fraction=st.floats(0, 1),
    scale=st.sampled_from([1e-3, 0.1, 30]),
    has_mask=st.booleans(),
    quantize=st.booleans(),
)
def test_projections_and_samples_are_feasible(seed, norm, fraction, scale, has_mask, quantize):
    images, points, mask, generator = create_inputs(seed, scale)
    eps = fraction**2 * {"linf": 1, "l2": 5, "l1": 40}[norm]
    threat = ThreatModel(eps, norm, mask if has_mask else None, quantize)
    for candidates in (
        threat.project(images, points),
        threat.random_point(images, generator),
        threat.random_extreme(images, generator),
    ):
        assert threat.contains(images, candidates).all()
        changes = (candidates.double() - images.double()).numpy()
        distances = np.linalg.norm(changes.reshape(len(images), -1), NORM_ORDERS[norm], axis=1)
        assert (distances <= eps + 2e-6 * max(1, eps)).all()
        if has_mask:
            assert not changes[~mask.expand_as(images).numpy()].any()
        if quantize:
            assert torch.equal((candidates * 255).round().to(torch.uint8) / 255, candidates)


@pytest.mark.parametrize("eps", [0.3, 4, 25])
def test_l1_projection_matches_pyautoattack(eps):
    images, points, _, _ = create_inputs(0)
    expected = points + L1_projection(images, points - images, eps)
    assert torch.allclose(ThreatModel(eps, "l1").project(images, points), expected, atol=2e-3)


@pytest.mark.parametrize(("norm", "eps"), [("l2", 0.02), ("l2", 1), ("l1", 0.2), ("l1", 6)])
def test_rounding_spends_most_of_the_budget(norm, eps):
    images, points, _, _ = create_inputs(1)
    rounded = ThreatModel(eps, norm, quantize=True).project(images, points)
    assert ((rounded - images).flatten(1).norm(NORM_ORDERS[norm], 1) > 0.8 * eps).all()


@pytest.mark.parametrize(("eps", "levels"), [(8 / 255, 8), (0.031, 7), (0.1, 25), (0.003, 0)])
def test_linf_budget_is_rounded_down_to_whole_levels(eps, levels):
    images, points, _, _ = create_inputs(2)
    threat = ThreatModel(eps, quantize=True)
    assert round(255 * float((threat.project(images, points) - images).abs().max())) == levels
    assert threat.is_empty == (levels == 0)


def test_contains_rejects_changes_outside_the_mask_and_between_levels():
    images, _, mask, _ = create_inputs(3)
    points = (images + 0.3 / 255).clamp(0, 1)
    assert ThreatModel(0.1).contains(images, points).all()
    assert not ThreatModel(0.1, mask=mask).contains(images, points).any()
    assert not ThreatModel(0.1, quantize=True).contains(images, points).any()


def test_targeted_margin_is_negative_exactly_where_the_target_is_predicted():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(500, 5, generator=generator)
    labels, targets = torch.randint(4, (2, 500), generator=generator)
    criterion = Criterion(labels, reject_class=4, targets=targets)
    expected = (logits.argmax(1) == targets) & (targets != labels)
    assert torch.equal(criterion.compute_margin(logits) < 0, expected)
    assert torch.equal(criterion.is_error(logits.argmax(1)), expected)
