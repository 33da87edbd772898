"""The rule that derives a verdict from image counts."""

import json

import pytest
import torch
from conftest import Linear
from helpers.evaluations import create_metrics
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom

import unmask
from unmask.attacks.threat_model import ThreatModel
from unmask.data.tensors import to_tensors
from unmask.defenses.recipes.madry import madry
from unmask.defenses.recipes.trades import trades
from unmask.evaluation.metrics import AttackStatistics, merge_worst_case
from unmask.evaluation.verdict_rule import PGD_GAP
from unmask.jobs.sweep.ranking import compute_score
from unmask.reporting.summary import ModelEvaluation, Summary
from unmask.reporting.tables import build_csv_rows
from unmask.training.trainer import Training, train_classifier


def make_result(attack, image_count, robust_count, **statistics):
    broken_by = [""] * robust_count + ["restarts"] * (image_count - robust_count)
    tally = AttackStatistics(**statistics)
    return create_metrics(attack, (), image_count, broken_by=broken_by, tally=tally)


def make_evaluation(image_count, pgd_count, robust_count):
    audit = make_result("audit", image_count, robust_count)
    attacks = {"pgd": make_result("pgd", image_count, pgd_count)}
    return ModelEvaluation("model", audit, attacks, {}, "pgd")


@pytest.mark.parametrize(
    ("image_count", "pgd_count", "robust_count", "expected"),
    [
        (100, 63, 60, "robust"),  # three examples from restarts are no sign of masking
        (100, 66, 60, "inconclusive"),
        (1000, 660, 600, "overestimated by PGD"),
        (30, 20, 18, "inconclusive"),
        (5, 5, 5, "inconclusive"),
        (1000, 109, 0, "gradient masking"),
        (100, 75, 30, "gradient masking"),
        (100, 2, 0, "not robust"),
        (30, 2, 0, "not robust"),
    ],
)
def test_verdict_follows_counts(image_count, pgd_count, robust_count, expected):
    assert make_evaluation(image_count, pgd_count, robust_count).verdict == expected


@given(st.integers(1, 300), st.floats(0, 1), st.floats(0, 1))
def test_result_and_table_give_one_verdict(image_count, pgd_fraction, robust_fraction):
    pgd_count = round(image_count * pgd_fraction)
    evaluation = make_evaluation(image_count, pgd_count, round(pgd_count * robust_fraction))
    result = evaluation.worst_case
    [row] = build_csv_rows(Summary.from_evaluations([evaluation], {"pgd": "PGD-20"}))
    assert row["verdict"] == result.verdict == json.loads(json.dumps(result.to_dict()))["verdict"]
    assert f"Verdict             {result.verdict}:" in str(result)
    is_flagged = result.verdict in ("overestimated by PGD", "gradient masking")
    assert row["masking_suspected"] == result.masking_suspected == is_flagged
    assert bool(result.masking_evidence) == is_flagged


@pytest.mark.parametrize("image_count", [10, 30, 100, 1000, 10_000])
def test_gap_of_three_points_is_rarely_flagged(image_count):
    critical_count = PGD_GAP.get_critical_count(image_count)
    assert critical_count == binom.isf(0.025, image_count, 0.03) + 1
    assert not PGD_GAP.is_above(critical_count - 1, image_count)


def test_evidence_quotes_measured_pgd_accuracy():
    audit = make_result("audit", 200, 40, pgd_missed=67)
    assert "accuracy under PGD-20 is about 53.5%" in audit.masking_evidence[0]
    attacks = {"pgd": make_result("pgd", 200, 104)}
    measured = ModelEvaluation("model", audit, attacks, {}, "pgd").worst_case
    assert (
        measured.masking_evidence[0]
        == "accuracy under PGD is 52.0%, an overestimate of 32.0 points"
    )


def test_stronger_attack_does_not_change_pgd_accuracy():
    audit = make_result("audit", 100, 60, pgd_missed=2)
    merged = merge_worst_case(audit, {"other": make_result("other", 100, 45)})
    assert (merged.pgd_accuracy, merged.verdict) == (pytest.approx(0.62), "overestimated by PGD")


@pytest.mark.parametrize("recipe", [madry, trades])
def test_ordinary_adversarial_training_is_not_flagged(recipe, blueprint, digits):
    config = Training(epochs=5, precision="float32")
    model, _ = train_classifier(
        blueprint, recipe(ThreatModel(0.06), steps=3), digits["train"][1000:], config
    )
    images, labels = to_tensors(digits["train"][:1000])
    samples = zip(images.split(100), labels.split(100), strict=True)
    results = [unmask.audit(model, *sample, 0.06) for sample in samples]
    pgd_count = unmask.attack("pgd", model, images, labels, 0.06).robust.sum()
    assert pgd_count - sum(result.robust.sum() for result in results) < 30
    assert sum(result.masking_suspected for result in results) <= 1


def test_constant_predictor_is_flagged_and_ranked_last():
    linear = Linear(count=100)

    def predict_zero(images):
        return linear(images) + 1000 * torch.eye(10)[0]

    labels = (torch.arange(100) >= 85).long()
    with pytest.warns(UserWarning, match="constant predictor.*class 0"):
        constant = unmask.audit(predict_zero, linear.images, labels, 0.01)
    assert (constant.robust_accuracy, constant.verdict) == (0.85, "near chance")
    weak = unmask.audit(linear, linear.images, linear.labels, 0.5)
    assert compute_score([constant], "robust_accuracy") < compute_score([weak], "robust_accuracy")


def test_single_class_test_set_is_not_flagged_as_constant_predictor():
    linear = Linear(count=1000)
    images = linear.images[linear.labels == 0]
    result = unmask.audit(linear, images, torch.zeros(len(images)), 0.001)
    assert result.verdict == "robust"
