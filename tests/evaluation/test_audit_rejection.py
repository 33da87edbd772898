import numpy as np
import pytest
import torch
from conftest import Linear
from scipy.optimize import linprog

import unmask


def deepest_error(model, image, label, reject, eps):
    """By linear programming: how far some wrong class can rise above both safe ones."""
    weight, image = model.weight.detach().numpy(), image.flatten().numpy()
    bounds = [*zip(np.clip(image - eps, 0, 1) - 0.5, np.clip(image + eps, 0, 1) - 0.5, strict=True)]
    depths = []
    for rival in set(range(len(weight))) - {label, reject}:
        gaps = np.c_[weight[[label, reject]] - weight[rival], np.ones(2)]
        depths.append(
            -linprog([0] * len(image) + [-1], gaps, [0, 0], bounds=[*bounds, (None, None)]).fun
        )
    return max(depths)


@pytest.mark.parametrize(
    ("reject", "thorough", "count"), [(3, False, 150), (0, False, 150), (3, True, 8)]
)
def test_matches_the_linear_programme(reject, thorough, count):
    model = Linear(classes=4, count=count)
    model.weight.data[reject] *= 1.5
    scores = model(model.images).detach()
    labels = scores.index_fill(1, torch.tensor(reject), -torch.inf).argmax(1)
    result = unmask.audit(model, model.images, labels, 0.02, reject_class=reject, thorough=thorough)

    pairs = zip(model.images, labels.tolist(), strict=True)
    errs = torch.tensor([deepest_error(model, *pair, reject, 0.02) > 0 for pair in pairs])
    rejected = scores.argmax(1) == reject
    assert torch.equal(result.robust, ~errs & ~rejected)
    assert result.worst_case_error == pytest.approx(errs.float().mean())
    assert result.clean_rejection == pytest.approx(rejected.float().mean())
    assert result.clean_accuracy == pytest.approx(1 - result.clean_rejection)
    answers = model(result.adversarial).argmax(1)
    assert torch.equal((answers != labels) & (answers != reject), errs)


@pytest.mark.parametrize("units", [1, 1000, 0.001])
def test_a_threshold_must_be_crossed_and_left_behind(units):
    """Rejecting where the margin is under 1 leaves errors just where it can fall below -1."""
    model = Linear(classes=2)

    def confidence(_, scores):
        return units * (scores[:, 0] - scores[:, 1]).abs()

    guarded = unmask.Thresholded(model, units * 1.0, confidence)
    result = unmask.audit(guarded, model.images, model.labels, 0.03, reject_class=-1)
    errs, accepted = model.compute_worst_margins(0.03) < -1, model.compute_worst_margins(0) >= 1
    assert (errs & accepted).any()
    assert torch.equal(result.robust, accepted & ~errs)
    assert result.worst_case_error == pytest.approx(errs.float().mean())


def test_the_default_confidence_is_the_top_probability():
    model = Linear()
    scores = model(model.images)
    expected = scores.argmax(1).where(scores.softmax(1).amax(1) >= 0.8, 10)
    assert torch.equal(unmask.Thresholded(model, 0.8)(model.images).argmax(1), expected)


@pytest.mark.parametrize(
    "wrap", [lambda m: m, lambda m: unmask.Normalized(m, 0, 1), lambda m: lambda x: m(x)]
)
def test_thresholded_model_supplies_reject_class(wrap):
    linear = Linear(count=100)
    arguments = wrap(unmask.Thresholded(linear, 0.6)), linear.images, linear.labels, 0.01
    inferred, explicit = unmask.audit(*arguments), unmask.audit(*arguments, reject_class=-1)
    assert inferred.reject_class == 10 and inferred.clean_rejection > 0
    assert inferred.broken_by == explicit.broken_by


def test_reject_class_is_not_inferred_if_wrapper_drops_it():
    linear = Linear(count=100)
    guarded = unmask.Thresholded(linear, 0.6)
    result = unmask.audit(lambda x: guarded(x)[:, :10], linear.images, linear.labels, 0.01)
    assert result.reject_class is None


def test_warning_names_rejection_of_every_clean_image():
    linear = Linear(count=30)
    with pytest.warns(UserWarning, match=r"rejects 100.0% of the clean images.*threshold"):
        result = unmask.audit(unmask.Thresholded(linear, 1.1), linear.images, linear.labels, 0.01)
    assert "preprocessing" not in str(result)
