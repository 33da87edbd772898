import numpy as np
import pytest
import torch
from conftest import Linear

import unmask
from unmask.attacks.state import AttackState

EPS = 0.02


@pytest.mark.parametrize(
    "noisy",
    [
        lambda f, x: f(x + 0.1 * torch.randn_like(x)),
        lambda f, x: f(x) + torch.from_numpy(np.random.randn(len(x), 2)).float(),
    ],
)
def test_symmetric_noise_neither_helps_nor_harms(noisy):
    """The majority's answer is then the noiseless one, so the truth is known."""
    model = Linear(classes=2, count=150)
    given = (lambda x: noisy(model, x), model.images, model.labels, EPS)
    result = unmask.audit(*given)
    margins = model.compute_worst_margins(EPS)
    is_clear = margins.abs() > 0.5
    assert torch.equal(result.robust[is_clear], (margins > 0)[is_clear])
    assert abs(result.robust_accuracy - (margins > 0).float().mean()) < 0.04
    assert abs(result.single_draw_accuracy - result.robust_accuracy) < 0.12
    assert "Random model" in str(result)
    first, again = (unmask.attack("pgd", *given, steps=2) for _ in range(2))
    assert torch.equal(first.adversarial, again.adversarial)
    assert first.single_draw_accuracy == again.single_draw_accuracy


def test_a_rare_wrong_draw_is_no_success():
    model = Linear(classes=2, count=100)

    def sometimes_wrong(images):
        return model(images) * torch.where(torch.rand(len(images), 1) < 0.1, -1, 1)

    result = unmask.audit(sometimes_wrong, model.images, model.labels, EPS)
    assert result.clean_accuracy == 1
    assert torch.equal(result.robust, model.compute_robust_mask(EPS))
    assert result.single_draw_accuracy < result.robust_accuracy + 0.02


def test_unlucky_clean_scores_hide_no_success(monkeypatch):
    linear = Linear(count=60)
    predict_clean = AttackState.predict_clean

    def corrupt_clean_scores(search):
        predictions = predict_clean(search)
        if type(search) is AttackState:
            search.clean_logits = -100 * search.clean_logits
        return predictions

    monkeypatch.setattr(AttackState, "predict_clean", corrupt_clean_scores)
    noisy = unmask.logit_noise(linear, std=1e-4)
    result = unmask.attack("cw", noisy, linear.images, linear.labels, 0.5, steps=5)
    assert result.robust_accuracy == 0


@pytest.mark.slow
def test_thorough_keeps_to_our_own_moves():
    model = Linear(classes=2, shape=(1, 2, 2), count=3)
    noisy = lambda x: model(x) + 1e-3 * torch.randn(len(x), 2)  # noqa: E731
    result = unmask.audit(noisy, model.images, model.labels, EPS, thorough=True)
    assert "largest budget" in result.thorough
    assert torch.equal(result.robust, model.compute_robust_mask(EPS))
