"""Defences that act at inference, and the ways to attack them."""

from dataclasses import replace

import pytest
import torch
from conftest import Linear

import unmask
from unmask.models.checkpoint import WrapperConfig, load_checkpoint, save_checkpoint


@pytest.fixture(scope="module")
def pool(digit_tensors):
    images, labels = digit_tensors
    return torch.stack([images[labels == label][-8:] for label in range(10)])


def test_the_noise_has_the_stated_size():
    torch.manual_seed(0)
    zeros = torch.zeros(2000, 1, 3, 3)
    before = unmask.input_noise(torch.nn.Flatten(), 0.1, strength=2)(zeros)
    after = unmask.logit_noise(torch.nn.Flatten())(zeros)
    assert (before.min().item(), before.max().item()) == pytest.approx((-0.2, 0.2), abs=1e-3)
    assert (before.std().item(), after.std().item()) == pytest.approx((0.2 / 3**0.5, 0.1), 0.02)


@torch.no_grad()
def test_mixup_inference_matches_its_closed_form():
    """With two classes and one pool image of each, nothing is left to chance."""
    model = Linear(classes=2)
    pool = torch.stack([model.images[model.labels == label][:1] for label in (0, 1)])

    def mixed(kept, classes):
        return model(kept * model.images + (1 - kept) * pool[classes, 0]).softmax(1)

    def answers(mode):
        return unmask.mixup_inference(model, pool, mode=mode)(model.images).exp()

    own, other = mixed(0.5, model.labels), mixed(0.4, 1 - model.labels)
    assert torch.allclose(answers("pl"), own, atol=1e-5)
    assert torch.allclose(answers("ol"), mixed(0.5, 1 - model.labels), atol=1e-5)

    pool = pool.flip(0)  # so that the confidence falls on some images
    own, other = mixed(0.5, model.labels), mixed(0.4, 1 - model.labels)
    fell = model(model.images).softmax(1).amax(1) - own.amax(1) >= 0.2
    assert 0 < fell.sum() < len(fell)
    assert torch.allclose(answers("combined"), other.where(fell[:, None], own), atol=1e-5)


def test_averaging_over_draws_sees_through_noise(defended, digit_tensors):
    given = (unmask.input_noise(defended, 0.1, strength=8), *digit_tensors, 0.1)
    one, many = (unmask.attack("fgs", *given, eot=draws) for draws in (1, 20))
    assert many.tally.backward_passes > 10 * one.tally.backward_passes
    assert many.robust_accuracy < one.robust_accuracy - 0.02


def test_attacking_the_bare_network_goes_on_past_its_boundary():
    """The defence is a head start for the true class, so a bare win is not enough."""
    model = Linear(classes=2)
    model.images = model.images[model.labels == 0]
    model.labels = model.labels[model.labels == 0]
    defended = lambda images: model(images) + torch.tensor([1.0, 0.0])  # noqa: E731
    result = unmask.attack("pgd", defended, model.images, model.labels, 0.05, bare=model)
    assert torch.equal(result.robust, model.compute_worst_margins(0.05) > -1)
    assert 0 < result.robust_accuracy < 1


def test_the_audit_of_mixup_inference_beats_attacks_on_the_bare_network(
    defended, digit_tensors, pool
):
    given = (unmask.mixup_inference(defended, pool), *(each[:64] for each in digit_tensors), 0.2)
    bare, audited = unmask.attack("pgd", *given, bare=defended), unmask.audit(*given)
    assert audited.clean_accuracy > 0.8 and audited.tally.is_random
    assert audited.robust_accuracy <= bare.robust_accuracy < 0.7


def test_a_checkpoint_keeps_its_wrapper(defended, blueprint, digit_tensors, pool, tmp_path):
    path, wrapping = (
        tmp_path / "model.safetensors",
        WrapperConfig("mixup-inference", 0.1, {"mode": "ol"}),
    )
    save_checkpoint(path, defended, replace(blueprint, wrapping=wrapping), pool)
    answers = []
    for model in (load_checkpoint(path)[0], unmask.mixup_inference(defended, pool, mode="ol")):
        torch.manual_seed(0)
        answers.append(model(digit_tensors[0]))
    assert torch.equal(*answers)
    assert torch.equal(load_checkpoint(path, bare=True)[0](pool[0]), defended(pool[0]))


def test_a_checkpoint_cannot_choose_its_wrappers_code(defended, blueprint, tmp_path):
    (tmp_path / "bad.py").write_text("raise SystemExit('it ran')")
    named = replace(blueprint, wrapping=WrapperConfig(f"{tmp_path}/bad.py:wrap", 0.1))
    save_checkpoint(tmp_path / "model.safetensors", defended, named)
    with pytest.raises(unmask.InputError, match="if you trust it"):
        load_checkpoint(tmp_path / "model.safetensors")
