import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from unmask import InputError
from unmask.attacks.threat_model import ThreatModel
from unmask.epsilon import format_epsilon, parse_epsilon

threats = st.builds(ThreatModel, st.floats(0, 1), st.sampled_from(["linf", "l2"]))


@given(threats, st.integers(0, 1000))
def test_every_way_of_making_a_point_stays_in_the_ball_and_the_pixel_range(threat, seed):
    generator = torch.Generator().manual_seed(seed)
    images = torch.rand(5, 3, 4, 7, generator=generator).mul(1.4).sub(0.2).clamp(0, 1)
    wild = 3 * torch.randn(images.shape, generator=generator)
    for points in (
        threat.project(images, wild),
        threat.random_point(images, generator),
        threat.random_extreme(images, generator),
    ):
        order = torch.inf if threat.norm == "linf" else 2
        assert (points - images).flatten(1).norm(order, dim=1).max() <= threat.eps + 1e-6
        assert 0 <= points.min() <= points.max() <= 1
        assert threat.contains(images, points).all()
        assert torch.allclose(threat.project(images, points), points, atol=1e-5)


def test_points_just_outside_are_not_contained():
    images = torch.tensor([0.5, 0.0, 0.5]).view(3, 1, 1, 1)
    points = torch.tensor([0.6001, -0.0001, torch.nan]).view(3, 1, 1, 1)
    assert not ThreatModel(0.1).contains(images, points).any()


@given(st.integers(1, 254))
def test_grey_levels_read_and_print_alike(levels):
    eps = parse_epsilon(f"{levels}/255")
    assert eps == levels / 255
    assert parse_epsilon(format_epsilon(eps)) == pytest.approx(eps)


@pytest.mark.parametrize("eps", [8, "8", -0.1, "1/0", "nan", True, None, "eight"])
def test_impossible_radii_are_refused(eps):
    with pytest.raises(InputError):
        parse_epsilon(eps)
