import csv

import pytest
import torch
from conftest import Linear
from PIL import Image
from torch import nn
from torch.nn import functional as F

import unmask
from unmask.models.adapter.probing import adapt_model
from unmask.models.features import compute_grad_cam
from unmask.models.isolation import use_deterministic_float32


def diagnosed(name, model, eps=0.02, target=None, **options):
    given = (target or model, model.images, model.labels, eps)
    return unmask.diagnose(name, *given, surrogates={"twin": model}, **options)


def last(findings, **keys):
    return [row for row in findings.rows if keys.items() <= row.items()][-1]


def test_gradients_and_features_match_their_closed_forms():
    """On a linear model the features are the pixels, and the margin's gradient is constant."""
    model = Linear(classes=2, spread=0.5)
    found = diagnosed("gradients", model, steps=10)
    end, normal = last(found, attack="cw"), (model.weight[0] - model.weight[1]).abs().sum().item()
    assert end["step"] == 10
    assert end["gradient_magnitude"] == pytest.approx(normal, 1e-4)
    assert end["feature_distortion"] == pytest.approx(0.02 * 108, 1e-4)
    assert end["accuracy"] == pytest.approx(model.compute_robust_mask(0.02).float().mean().item())
    assert found.broken == (~model.compute_robust_mask(0.02)).nonzero().flatten().tolist()


def test_grad_cam_is_the_class_activation_map_under_average_pooling():
    torch.manual_seed(0)
    body = nn.Sequential(nn.Conv2d(3, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU(inplace=True))
    model = nn.Sequential(body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 4)).eval()
    model[3].weight.data.abs_()
    images, labels = torch.rand(8, 3, 9, 9), torch.arange(8) % 4
    with use_deterministic_float32(0, images.device), adapt_model(model, images) as runner:
        heat = torch.einsum("nchw,nc->nhw", body(images), model[3].weight[labels]).flatten(1)
        heat = F.normalize(heat - heat.amin(1, keepdim=True), torch.inf)
        assert torch.allclose(compute_grad_cam(runner, images, labels).flatten(1), heat, atol=1e-4)


@pytest.mark.filterwarnings("ignore:clean accuracy")
def test_attention_moves_only_under_attack(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(128, 10))
    still, moved = (diagnosed("attention", Linear(count=20), eps, model) for eps in (0, 0.1))
    assert max(row["dispersion"] for row in still.rows) < 1e-5
    assert min(row["dispersion"] for row in moved.rows) > 0.01
    assert Image.open(unmask.save_findings(moved, tmp_path)[2]).height > 5 * 84
    with pytest.raises(unmask.InputError, match="convolutions"):
        diagnosed("attention", Linear())


@pytest.mark.parametrize(
    ("name", "keys", "attack"),
    [
        ("loss-ablation", {"terms": "cross-entropy"}, "g-pga"),
        ("loss-ablation", {"terms": "directional"}, "g-pga"),
        ("distance-ablation", {"distance": "l1"}, "g-pga"),
        ("surrogate-choice", {"attack": "g-pga"}, "g-pga"),
        ("surrogate-choice", {"attack": "transfer"}, "transfer"),
    ],
)
def test_a_curve_ends_where_the_attack_does(name, keys, attack, defended, digit_tensors):
    guide = nn.Sequential(nn.AvgPool2d(3, 1, 1), defended)
    given = (defended, *digit_tensors, 0.1)
    found = unmask.diagnose(name, *given, surrogates={"blurred": guide}, steps=8)
    options = {key: value for key, value in keys.items() if key != "attack"}
    alone = unmask.attack(attack, *given, surrogate=guide, steps=8, **options)
    assert last(found, **keys)["accuracy"] == pytest.approx(alone.robust_accuracy, abs=0.011)
    assert len({last(found, **row)["accuracy"] for row in found.rows if row["step"] == 8}) > 1


def test_the_signs_of_masking_show_only_on_a_masked_model():
    model = Linear(classes=2, count=100)
    honest = diagnosed("sanity", model, queries=100)
    masked = diagnosed(
        "sanity", model, target=lambda x: model((x * 255).round() / 255), queries=100
    )
    assert not any(row["seen"] for row in honest.rows)
    seen = {row["sign"] for row in masked.rows if row["seen"]}
    assert seen >= {
        "black-box beats white-box",
        "an unbounded attack fails",
        "the audit finds far more",
    }
    assert last(masked, sign="the audit finds far more")["control_accuracy"] == pytest.approx(
        model.compute_robust_mask(0.02).float().mean().item(), abs=0.03
    )


def test_noise_hinders_square_but_not_the_audit():
    model = Linear(classes=2, count=100)
    found = diagnosed("noise", model, queries=100)
    audited, truth = (
        last(found, attack="audit")["accuracy"],
        model.compute_robust_mask(0.02).float().mean(),
    )
    assert abs(audited - truth) < 0.04
    assert last(found, attack="square")["accuracy"] > audited + 0.02
    assert not found.broken  # those were images of another model


def test_timing_counts_the_passes():
    found = diagnosed("timing", Linear(), eps=0, attacks=["fgs", "pgd"])
    one, twenty = (row["passes_per_image"] for row in found.rows)
    assert twenty - one == pytest.approx(2 * 19, abs=0.5)


def test_tables_average_over_seeds_and_names_stay_text(tmp_path):
    seeds = [
        unmask.Findings("timing", 9, [{"attack": "pgd", "accuracy": each, "seconds": 1.0}])
        for each in (0.2, 0.4, 0.6)
    ]
    table, figure = unmask.save_findings({"=$x^$": seeds}, tmp_path)
    (row,) = csv.DictReader(table.read_text().splitlines())
    assert (row["model"], row["accuracy"], row["accuracy_std"]) == ("'=$x^$", "0.4", "0.2")
    assert Image.open(figure).width > 500


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("sanety", {}, "did you mean 'sanity'"),
        ("gradients", {"step": 3}, "did you mean 'steps'"),
        ("timing", {"attacks": ["pdg"]}, "did you mean 'pgd'"),
    ],
)
def test_mistakes_are_named(name, options, message):
    with pytest.raises(unmask.InputError, match=message):
        diagnosed(name, Linear(), **options)
