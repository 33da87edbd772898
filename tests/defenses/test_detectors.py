"""The baseline detectors, which reject below a confidence threshold."""

from dataclasses import replace

import pytest
import torch
from conftest import Linear
from hypothesis import given
from hypothesis import strategies as st
from pytorch_ood.detector import MaxSoftmax, OpenMax
from scipy.stats import weibull_min
from torch.nn import functional as F

import unmask
from unmask.defenses.recipe import Batch
from unmask.defenses.recipes.calibrated import calibrated
from unmask.defenses.wrappers.openmax import fit_weibull
from unmask.models.checkpoint import WrapperConfig, load_checkpoint, save_checkpoint


@given(st.integers(0, 100), st.integers(1, 100))
def test_max_softmax_rejects_least_confident_validation_images(seed, accept_percent):
    model = Linear(count=100, seed=seed)
    detector = unmask.max_softmax(model, accept=accept_percent / 100).fit(model.images)
    predictions = detector(model.images).argmax(1)
    most_confident_first = MaxSoftmax.score(model(model.images).double()).argsort()
    expected = model.labels.index_fill(0, most_confident_first[accept_percent:], 10)
    if accept_percent < 100:  # at 100, the least confident image lies exactly on the threshold
        assert torch.equal(predictions, expected)
    assert (predictions != expected).sum() <= 1


def test_max_softmax_threshold_works_with_saturated_probabilities():
    model = Linear()
    model.weight.data *= 1000
    assert model(model.images).softmax(1).amax(1).quantile(0.1) == 1
    detector = unmask.max_softmax(model).fit(model.images)
    assert (detector(model.images).argmax(1) == 10).sum() == 20


def test_audit_finds_exact_worst_case_error_of_detector():
    """With two classes, the wrong one is accepted once its margin exceeds the threshold."""
    model = Linear(classes=2, spread=0.5)
    detector = unmask.max_softmax(model, accept=0.7).fit(model.images)
    result = unmask.audit(detector, model.images, model.labels, 0.02, reject_class=-1)
    is_vulnerable = model.compute_worst_margins(0.02) < -detector.threshold
    expected_error = is_vulnerable.float().mean().item()
    assert 0.2 < expected_error < 0.8
    assert result.worst_case_error == pytest.approx(expected_error)


@pytest.mark.parametrize("true_shape", [0.8, 3, 40])
def test_fit_weibull_matches_scipy(true_shape):
    samples = weibull_min.rvs(true_shape, scale=7, size=20, random_state=0)
    shape, log_scale = fit_weibull(torch.tensor(samples).log())
    expected_shape, _, expected_scale = weibull_min.fit(samples, floc=0)
    assert shape.item() == pytest.approx(expected_shape, rel=1e-3)
    assert log_scale.exp().item() == pytest.approx(expected_scale, rel=1e-3)


def test_openmax_matches_pytorch_ood_without_batch_dependence():
    model = Linear(count=2000)
    outliers = 1.4 * Linear(seed=1).images - 0.2
    detector = unmask.openmax(model).fit(model.images, model.images, model.labels)
    with torch.no_grad():
        reference = OpenMax(None, tailsize=20, euclid_weight=1 / 201)
        reference.fit_logits(model(model.images).double(), model.labels)
        logits = model(outliers)

    def compute_unknown_probability(logits):
        return detector.recalibrate_logits(logits).softmax(1)[:, -1]

    batched = compute_unknown_probability(logits)
    assert batched.max() > 0.5
    assert (batched - reference.predict_logits(logits)).abs().max() < 0.02
    unbatched = torch.cat([compute_unknown_probability(row) for row in logits.split(1)])
    assert torch.allclose(unbatched, batched, atol=1e-4)
    assert (detector(model.images).argmax(1) == 10).sum() == 200


def test_fitted_detector_round_trips_through_checkpoint(
    defended, blueprint, digit_tensors, tmp_path
):
    images, labels = digit_tensors
    detector = unmask.openmax(defended, tail=5).fit(images, images, labels)
    wrapper_config = WrapperConfig("openmax", 0.1, {"tail": 5}, rejects=True)
    buffers = dict(detector.named_buffers(recurse=False))
    path = tmp_path / "model.safetensors"
    save_checkpoint(path, defended, replace(blueprint, wrapping=wrapper_config), fitted=buffers)
    loaded_model, loaded_config = load_checkpoint(path)
    assert loaded_config.reject_class == 10
    assert torch.equal(loaded_model(images), detector(images))


def test_detector_reports_invalid_usage():
    model = Linear()
    with pytest.raises(unmask.InputError, match=r"90% is 0\.9"):
        unmask.max_softmax(model, accept=90)
    with pytest.raises(unmask.InputError, match="no threshold yet"):
        unmask.max_softmax(model)(model.images)
    with pytest.raises(unmask.InputError, match="needs training images"):
        unmask.openmax(model).fit(model.images)


def test_calibrated_recipe_gives_each_network_its_own_gradient():
    torch.manual_seed(0)
    model = Linear(count=8)
    recipe = calibrated(weight=0.3, width=2)
    gan = recipe.companion((3, 6, 6))
    batch = Batch(model.images, model.labels, torch.Generator().manual_seed(0), companion=gan)
    recipe.loss(model, batch).backward()

    def compute_real_probability(images):
        return gan.critic(F.interpolate(images, 32, mode="bilinear")).sigmoid()

    fake_images = gan.generate_images(
        Batch(model.images, model.labels, torch.Generator().manual_seed(0))
    )
    real_scores = compute_real_probability(model.images)
    fake_scores = compute_real_probability(fake_images)
    uniform = torch.full((8, 10), 0.1)
    kl_loss = 0.3 * F.kl_div(model(fake_images).log_softmax(1), uniform, reduction="batchmean")
    for weight, loss in (
        (model.weight, F.cross_entropy(model(model.images), model.labels) + kl_loss),
        (gan.generator[0].weight, -fake_scores.log().mean() + kl_loss),
        (gan.critic[0].weight, -(real_scores.log() + (1 - fake_scores).log()).mean()),
    ):
        (expected,) = torch.autograd.grad(loss, weight, retain_graph=True)
        assert torch.allclose(weight.grad, expected, atol=1e-5)
