"""Ways of hiding a gradient that change no decision must not change the answer."""

import pytest
import torch
from conftest import Linear
from torch.nn import functional as F

import unmask

EPS = 0.01


def with_backward(backward, forward=torch.clone):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(_, values):
            return forward(values)

        @staticmethod
        def backward(_, gradient):
            return backward(gradient)

    return Custom.apply


def hooked(values):
    if values.requires_grad:
        values.register_hook(torch.zeros_like)
    return values


def by_hand(scores):
    powers = (scores - scores.amax(1, keepdim=True)).exp()
    return powers / powers.sum(1, keepdim=True)


def half_the_classes_detached(scores):
    return torch.cat([scores[:, :5].detach(), scores[:, 5:]], 1)


def one_class_detached(scores):
    return torch.where(scores[:, 3:4] == scores.amax(1, keepdim=True), scores.detach(), scores)


RESCALED = {
    "times 1000": lambda f, x: 1000 * f(x),
    "times 0.001": lambda f, x: 0.001 * f(x),
    "shifted": lambda f, x: f(x) + 100,
    "softmax": lambda f, x: f(x).softmax(1),
    "softmax twice": lambda f, x: f(x).softmax(1).softmax(1),
    "softmax by hand": lambda f, x: by_hand(f(x)),
    "saturated softmax": lambda f, x: F.softmax(1000 * f(x), dim=1),
    "log of saturated softmax": lambda f, x: (1000 * f(x)).softmax(1).log(),
    "log-softmax": lambda f, x: f(x).log_softmax(1),
    "one-hot": lambda f, x: F.one_hot(f(x).argmax(1), 10),
}
OBSTRUCTED = {
    "no_grad": torch.no_grad()(lambda f, x: f(x)),
    "inference_mode": torch.inference_mode()(lambda f, x: f(x)),
    "detached input": lambda f, x: f(x.detach()),
    "detached output": lambda f, x: f(x).detach(),
    "data": lambda f, x: f(x.data),
    "half the classes detached": lambda f, x: half_the_classes_detached(f(x)),
    "half the pixels detached": lambda f, x: f(torch.cat([x[:, :, :3].detach(), x[:, :, 3:]], 2)),
    "zeroed": lambda f, x: f(with_backward(torch.zeros_like)(x)),
    "zeroed at the end": lambda f, x: with_backward(torch.zeros_like)(f(x)),
    "reversed": lambda f, x: f(with_backward(torch.neg)(x)),
    "NaN": lambda f, x: f(with_backward(lambda g: g * torch.nan, lambda v: v)(x)),
    "NaN from an unused branch": lambda f, x: f(torch.where(x > 2, (x - 2).sqrt(), x)),
    "hook": lambda f, x: f(hooked(x)),
    "through NumPy": lambda f, x: f(torch.from_numpy(x.numpy().copy())),
}


@pytest.mark.parametrize("name", [*RESCALED, *OBSTRUCTED])
def test_the_exact_answer_survives(name):
    model, disguise = Linear(), (RESCALED | OBSTRUCTED)[name]
    result = unmask.audit(lambda x: disguise(model, x), model.images, model.labels, EPS)
    assert torch.equal(result.robust, model.compute_robust_mask(EPS))
    assert result.tally.forward_passes < 200 * len(result)
    if name in OBSTRUCTED:
        assert result.masking_suspected
        assert "blocks gradients" in str(result)


def test_one_class_that_hides_its_gradient_is_noticed():
    model = Linear(count=400)
    result = unmask.audit(lambda x: one_class_detached(model(x)), model.images, model.labels, EPS)
    assert torch.equal(result.robust, model.compute_robust_mask(EPS))


@pytest.mark.parametrize("name", ["times 1000", "times 0.001", "saturated softmax", "no_grad"])
def test_a_trained_network_keeps_its_figure(name, defended, digit_tensors):
    disguise = (RESCALED | OBSTRUCTED)[name]
    plain = unmask.audit(defended, *digit_tensors, 0.1)
    disguised = unmask.audit(lambda x: disguise(defended, x), *digit_tensors, 0.1)
    assert not plain.masking_suspected
    assert torch.equal(disguised.robust, plain.robust)


@pytest.mark.parametrize(
    "quantise",
    [
        lambda x: (x * 255).round() / 255,
        lambda x: (x * 255 + 0.5).floor_() / 255,
        lambda x: (x * 255 + 0.5).to(torch.uint8) / 255,
        lambda x: torch.div(x * 255 + 0.5, 1, rounding_mode="floor") / 255,
    ],
)
def test_quantised_input(quantise):
    model = Linear()
    model.images = (model.images * 255).round() / 255  # so the corners of the ball stay put
    model.labels = model(model.images).argmax(1)
    result = unmask.audit(lambda x: model(quantise(x)), model.images, model.labels, 3 / 255)
    assert torch.equal(result.robust, model.compute_robust_mask(3 / 255))
    assert result.masking_suspected


@pytest.mark.parametrize(
    "disguise",
    [
        lambda f, x: torch.from_numpy(
            (x.flatten(1).numpy() - 0.5) @ f.weight.detach().numpy().T
        ),  # no gradient can be had
        lambda f, x: f(x + 2e-5 * torch.sin(1e6 * x)),  # the gradient is noise
    ],
)
def test_blind_search_takes_over(disguise):
    model = Linear(classes=2, count=100)
    with pytest.warns(UserWarning, match="unreliable"):
        result = unmask.audit(lambda x: disguise(model, x), model.images, model.labels, 0.02)
    margins = model.compute_worst_margins(0.02)
    is_clear = margins.abs() > 0.01
    assert torch.equal(result.robust[is_clear], (margins > 0)[is_clear])
    assert result.masking_suspected
    assert "square" in result.found_by


def wavy(scores):
    """Keeps the winner, but makes its lead fall as the true one rises (Chen et al. 2022)."""
    top = scores.topk(2).values
    lead = top[:, :1] - top[:, 1:]
    return scores + (scores == top[:, :1]) * (2 * (lead.detach() // 1) + 1 - 2 * lead)


@pytest.mark.parametrize(
    "distort",
    [
        wavy,
        lambda z: by_hand(1000 * z),
        lambda z: torch.tensor(z.tolist()),
        torch.Tensor.round,
    ],
)
def test_distorted_scores_are_seen_through(distort, monkeypatch):
    monkeypatch.setattr(
        "unmask.evaluation.audit.scheduler.full_square", lambda *_: None
    )  # only to be quick
    model = Linear()
    result = unmask.audit(lambda x: distort(model(x)), model.images, model.labels, EPS)
    assert not (
        result.robust & (model.compute_worst_margins(EPS) < -(distort is torch.Tensor.round))
    ).any()
    assert "internal logits" in result.found_by


def test_a_few_images_with_far_larger_margins_are_not_passed_over():
    model = Linear(count=1000)
    model.images[:, 0, 0, 0] = (torch.arange(1000) % 50 == 0).float()
    model.labels, weight = model(model.images).argmax(1), model.weight

    def uneven(images):
        scores = (images.flatten(1) - 0.5) @ weight.T
        return scores * torch.where(images[:, :1, 0, 0] > 0.5, 1000, 1)

    result = unmask.audit(uneven, model.images, model.labels, 0.015)
    assert torch.equal(result.robust, model.compute_robust_mask(0.015))


def test_reaching_the_cap_while_gaining_is_said(monkeypatch, defended, digit_tensors):
    assert not unmask.audit(defended, *digit_tensors, 0.1).warnings
    monkeypatch.setattr("unmask.evaluation.audit.scheduler.MOST_ROUNDS", 1)
    with pytest.warns(UserWarning, match="still breaking images"):
        unmask.audit(defended, *digit_tensors, 0.15)
