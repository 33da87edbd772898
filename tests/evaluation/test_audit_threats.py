"""The audit in ℓ1, with targets, with a mask and on 8-bit images, against exact solutions."""

import numpy as np
import pytest
import torch
from conftest import Linear
from scipy.optimize import linprog

from unmask import InputError, registry
from unmask.evaluation.evaluator import Evaluator
from unmask.evaluation.threat_inputs import resolve_targets
from unmask.threat_support import list_unsupported_settings

SHAPE = (3, 6, 6)


def create_8_bit_model(**options):
    model = Linear(**options)
    model.images = (model.images * 255).round() / 255
    model.labels = model(model.images).argmax(1)
    return model


def create_masks(count):
    return torch.rand(count, 1, 6, 6, generator=torch.Generator().manual_seed(1)) < 0.3


@torch.no_grad()
def compute_robust_mask(model, eps, norm, mask=True):
    """Minimize each linear margin exactly: in ℓ1, the steepest pixels are moved first."""
    images = model.images.flatten(1)[:, None]
    normals = model.weight[model.labels, None] - model.weight
    max_changes = torch.where(normals > 0, images, 1 - images)
    max_changes = max_changes * torch.as_tensor(mask).expand_as(model.images).flatten(1)[:, None]
    slopes, order = normals.abs().sort(dim=2, descending=True)
    max_changes = max_changes.gather(2, order)
    budgets = eps if norm == "linf" else (eps - max_changes.cumsum(2) + max_changes).clamp_min(0)
    margins = (normals * (images - 0.5)).sum(2) - (slopes * max_changes.clamp_max(budgets)).sum(2)
    return margins.scatter(1, model.labels[:, None], torch.inf).amin(1) > 0


def is_target_reachable(model, image, target, eps):
    """Maximize the target's lead over all other classes, as a linear program."""
    weight, pixels = model.weight.detach().double().numpy(), image.flatten().double().numpy()
    others = np.delete(weight - weight[target], target, 0)
    bounds = [(max(0, pixel - eps) - 0.5, min(1, pixel + eps) - 0.5) for pixel in pixels]
    solution = linprog(
        np.append(np.zeros_like(pixels), -1),
        np.column_stack([others, np.ones(len(others))]),
        np.zeros(len(others)),
        bounds=[*bounds, (None, None)],
    )
    return -solution.fun > 0


def assert_matches(result, expected):
    assert 0.15 < expected.float().mean() < 0.85
    assert torch.equal(result.robust, expected)
    assert result.tally.infeasible_candidates == 0


@pytest.mark.parametrize("eps", [0.3, 0.6])
def test_l1_audit_is_exact_on_linear_model(eps):
    model = Linear()
    result = Evaluator(model=model, eps=eps, norm="l1").run_audit(model.images, model.labels)
    assert_matches(result, compute_robust_mask(model, eps, "l1"))


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.04), ("l1", 0.5)])
@pytest.mark.parametrize("mask_count", [1, 200])
def test_masked_audit_is_exact_on_linear_model(norm, eps, mask_count, monkeypatch):
    monkeypatch.setattr("unmask.evaluation.runner.compute_chunk_size", lambda *_: 120)
    model, mask = Linear(), create_masks(mask_count)
    evaluator = Evaluator(model=model, eps=eps, norm=norm, mask=mask)
    result = evaluator.run_audit(model.images, model.labels)
    assert_matches(result, compute_robust_mask(model, eps, norm, mask))
    assert not (result.adversarial - model.images)[~mask.expand_as(model.images)].any()


@pytest.mark.parametrize(
    ("norm", "eps", "effective_eps"), [("linf", 0.0145, 3 / 255), ("l1", 0.4, 102 / 255)]
)
def test_quantized_audit_is_exact_on_linear_model(norm, eps, effective_eps):
    model = create_8_bit_model()
    evaluator = Evaluator(model=model, eps=eps, norm=norm, quantize=True)
    result = evaluator.run_audit(model.images, model.labels)
    assert_matches(result, compute_robust_mask(model, effective_eps, norm))
    assert torch.equal((result.adversarial * 255).round().byte() / 255, result.adversarial)


def test_images_with_empty_masks_are_robust_at_no_cost():
    model, mask = Linear(count=30), torch.zeros(30, 1, 6, 6)
    mask[:10] = 1
    result = Evaluator(model=model, eps=0.3, mask=mask).run_audit(model.images, model.labels)
    assert result.is_robust == [False] * 10 + [True] * 20
    assert result.is_reliable
    assert not result.masking_suspected
    assert result.tally.forward_passes < 1000


@pytest.mark.parametrize("targets", ["random", 3])
def test_targeted_audit_matches_linear_program(targets):
    model, eps = Linear(count=150), 0.05
    result = Evaluator(model=model, eps=eps, targets=targets).run_audit(model.images, model.labels)
    targets = resolve_targets(targets, model.labels, 10, None, seed=0)
    pairs = zip(model.images, model.labels.tolist(), targets.tolist(), strict=True)
    expected = torch.tensor(
        [
            target == label or not is_target_reachable(model, image, target, eps)
            for image, label, target in pairs
        ]
    )
    assert_matches(result, expected)
    predictions = model(result.adversarial).argmax(1)
    assert torch.equal(predictions[~result.robust], targets[~result.robust])


def test_random_targets_avoid_label_and_reject_class_and_depend_on_seed():
    labels = torch.tensor([0, 2, 3] * 30)

    def sample_targets(seed, count=None):
        return resolve_targets("random", labels[:count], 4, 1, seed).tolist()

    pairs = set(zip(labels.tolist(), sample_targets(0), strict=True))
    assert pairs == {(0, 2), (0, 3), (2, 0), (2, 3), (3, 0), (3, 2)}
    assert sample_targets(0, 20) == sample_targets(0)[:20] != sample_targets(1, 20)


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.1), ("l2", 0.5), ("l1", 1.5)])
def test_gradient_free_search_respects_every_constraint(norm, eps):
    model, mask = create_8_bit_model(count=40), create_masks(40)
    evaluator = Evaluator(
        model=model, eps=eps, norm=norm, mask=mask, quantize=True, targets="random"
    )
    square = evaluator.run_attack("square", model.images, model.labels, {"queries": 600})
    audit = evaluator.run_audit(model.images, model.labels)
    assert square.tally.infeasible_candidates == 0
    assert (~square.robust).sum() >= 0.6 * (~audit.robust).sum() > 0


QUICK_OPTIONS = {"square": {"queries": 20}, "guided-square": {"queries": 20}}


@pytest.mark.parametrize(
    "settings",
    [{"norm": "l1"}, {"targets": "random"}, {"mask": create_masks(12)}, {"quantize": True}],
    ids=lambda settings: next(iter(settings)),
)
def test_each_attack_succeeds_or_is_refused_before_model_runs(settings):
    model = create_8_bit_model(count=12, classes=4)
    norm = settings.get("norm", "linf")
    evaluator = Evaluator(model=model, surrogate=model, eps=6 if norm == "l1" else 0.25, **settings)
    for name in registry.ATTACKS:
        unsupported = list_unsupported_settings(
            name,
            norm,
            has_targets="targets" in settings,
            has_mask="mask" in settings,
            quantize="quantize" in settings,
        )
        if unsupported:
            with pytest.raises(InputError, match=f"'{name}' does not support {unsupported[0]}"):
                Evaluator(model=None, eps=0.1, **settings).run_attack(
                    name, model.images, model.labels
                )
        elif not name.startswith(("aa-", "autoattack", "cw-l2")):  # these take seconds
            result = evaluator.run_attack(name, model.images, model.labels, QUICK_OPTIONS.get(name))
            assert result.robust_accuracy < 1, name
            assert result.tally.infeasible_candidates == 0, name


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"targets": [1, 2]}, "one for each of 3 images"),
        ({"targets": "least-likely"}, "expected 'random' or class indices"),
        ({"targets": 10}, "the model has 10 outputs"),
        ({"targets": 9, "reject_class": -1}, "the reject class"),
        ({"targets": [0, 1, 2]}, "every target equals its image's label"),
        ({"mask": torch.ones(5, 6)}, r"mask has shape \(5, 6\)"),
        ({"mask": torch.ones(SHAPE)}, "per image or per channel"),
        ({"mask": torch.full((6, 6), 255)}, "only 0 and 1"),
        ({"mask": torch.zeros(6, 6)}, "false everywhere"),
        ({"quantize": True}, "image 0 has pixels that are not multiples of 1/255"),
    ],
)
def test_invalid_threat_model_is_refused(settings, message):
    model = Linear(count=3)
    with pytest.raises(InputError, match=message):
        Evaluator(model=model, eps=0.1, **settings).run_audit(model.images, [0, 1, 2])
