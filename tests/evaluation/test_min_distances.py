"""`find_min_distances` against closed forms, adv-lib and the audit."""

import pytest
import torch
from conftest import Linear
from evaluation.test_audit_threats import compute_robust_mask, create_8_bit_model, create_masks

import unmask
from unmask.epsilon import NORM_ORDERS
from unmask.evaluation.min_distance.api import find_min_distances


def compute_exact_distances(is_robust_at, upper_bound, count):
    """Bisect an exact robustness test, which takes one ε for each image."""
    lower, upper = torch.zeros(count), torch.full((count,), float(upper_bound))
    for _ in range(24):
        middle = (lower + upper) / 2
        is_robust = is_robust_at(middle[:, None, None])
        lower, upper = middle.where(is_robust, lower), upper.where(is_robust, middle)
    return upper


def compute_linear_distances(model, norm, mask=True):
    if norm == "l2":  # exact while the closest point lies inside [0, 1]
        logits, normals = model(model.images), model.weight[model.labels, None] - model.weight
        distances = (logits.amax(1, keepdim=True) - logits) / normals.norm(dim=2)
        return distances.detach().nan_to_num(torch.inf).amin(1)
    return compute_exact_distances(
        lambda eps: compute_robust_mask(model, eps, norm, mask), 20, len(model.images)
    )


def assert_close_from_above(distances, exact, tolerance):
    assert (distances >= exact * (1 - 1e-4) - 1e-6).all()
    assert (distances <= exact * (1 + tolerance) + 2e-4).all()


def assert_examples_are_verified(curve, model, images):
    is_found = (curve.distances > 0) & curve.distances.isfinite()
    distances = (curve.adversarial - images).flatten(1).norm(NORM_ORDERS[curve.norm], 1)
    assert torch.allclose(distances[is_found], curve.distances[is_found])
    for example, label in zip(curve.adversarial[is_found], curve.labels[is_found], strict=True):
        assert model(example[None]).argmax() != label


@pytest.mark.parametrize("norm", list(NORM_ORDERS))
def test_distances_match_closed_form_within_500_passes(norm):
    model = Linear(count=100, spread=0.5)
    curve = find_min_distances(model, model.images, model.labels, norm=norm)
    assert_close_from_above(curve.distances, compute_linear_distances(model, norm), 0.01)
    assert_examples_are_verified(curve, model, model.images)
    assert curve.result.tally.forward_passes + curve.result.tally.backward_passes <= 500 * 100


@pytest.mark.parametrize("norm", ["linf", "l1"])
def test_distances_respect_masks_per_image(norm):
    model, mask = Linear(count=40), create_masks(40)
    curve = find_min_distances(model, model.images, model.labels, norm=norm, mask=mask)
    assert_close_from_above(curve.distances, compute_linear_distances(model, norm, mask), 0.02)


def test_quantized_distances_are_the_next_multiple_of_one_level():
    model = create_8_bit_model(count=60)
    curve = find_min_distances(model, model.images, model.labels, quantize=True)
    levels = (255 * compute_linear_distances(model, "linf")).ceil()
    assert torch.allclose(255 * curve.distances, levels, atol=1e-3)
    assert curve.get_robust_accuracy("3/255") == pytest.approx(float((levels > 3).float().mean()))


def test_clean_errors_have_distance_zero_and_unreachable_targets_infinity():
    model = Linear(count=30, classes=3)
    labels = model.labels.clone()
    labels[0] = (labels[0] + 1) % 3
    curve = find_min_distances(model, model.images, labels, targets=2)
    assert curve.distances[0] == 0
    assert torch.equal(curve.distances.isinf()[1:], labels[1:] == 2)
    assert (model(curve.adversarial).argmax(1) == 2)[1:].all()
    assert curve.get_robust_accuracy(0) == 29 / 30
    assert "no adversarial example was found" in str(curve)


def create_obfuscated_model(kind, model):
    return {
        "saturated softmax": lambda images: (1000 * model(images)).softmax(1),
        "detached": lambda images: model(images.detach()),
        "hard labels": lambda images: torch.eye(10)[model(images).argmax(1)],
        "logit noise": lambda images: model(images) + 0.02 * torch.randn(len(images), 10),
    }[kind]


@pytest.mark.parametrize("kind", ["saturated softmax", "detached", "hard labels", "logit noise"])
def test_obfuscation_does_not_inflate_distances(kind):
    model = Linear(count=24, spread=0.5)
    exact = compute_linear_distances(model, "linf")
    curve = find_min_distances(create_obfuscated_model(kind, model), model.images, model.labels)
    is_clear = exact > 0.002  # the noise decides the clean prediction of the others
    assert_close_from_above(curve.distances[is_clear], exact[is_clear] * 0.99, 0.06)


def test_rejection_is_not_an_adversarial_example():
    model = Linear(count=30, classes=2, spread=0.8)
    detector = unmask.Thresholded(model, threshold=0.7)
    curve = find_min_distances(detector, model.images, model.labels, norm="l2")
    # With two classes, the wrong one must lead by the logit of the threshold.
    logits, required_lead = model(model.images).detach(), torch.tensor(0.7).logit()
    margins = (logits[:, 0] - logits[:, 1]).abs()
    exact = (margins + required_lead) / (model.weight[0] - model.weight[1]).detach().norm()
    assert_close_from_above(curve.distances, exact.where(margins > required_lead, 0), 0.02)


def test_curve_from_starts_is_never_above_the_audit(defended, digit_tensors):
    images, labels = (tensor[:40] for tensor in digit_tensors)
    audit = unmask.audit(defended, images, labels, eps=0.1)
    curve = find_min_distances(defended, images, labels, starts=audit.adversarial)
    assert not (curve.get_robust_mask(0.1) & ~audit.robust).any()
    assert_examples_are_verified(curve, defended, images)


def test_thorough_search_only_shortens_distances(defended, digit_tensors):
    images, labels = (tensor[:8] for tensor in digit_tensors)
    default, thorough = (
        find_min_distances(defended, images, labels, thorough=flag) for flag in (False, True)
    )
    assert (thorough.distances <= default.distances).all()
    assert thorough.result.tally.forward_passes > 1.5 * default.result.tally.forward_passes


@pytest.mark.parametrize("norm", list(NORM_ORDERS))
def test_median_is_no_larger_than_best_of_adv_lib(norm, defended, digit_tensors):
    from benchmarks import distance_reference

    images, labels = (tensor[:16] for tensor in digit_tensors)
    peer_results = {
        name: distance_reference.run_peer_attack(attack, defended, images, labels, norm)
        for name, attack in distance_reference.list_peer_attacks(norm).items()
    }
    distances = find_min_distances(defended, images, labels, norm=norm).distances
    ratios = distances[distances > 0] / distance_reference.compute_best_distances(peer_results)
    assert ratios.median() <= 1.001  # where both find the optimum, ours keeps a margin
    assert ratios.max() <= 1.1
