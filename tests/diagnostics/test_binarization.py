import pytest
import torch
from conftest import Linear
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import unmask
from benchmarks.defenses.ensembles import to_one_hot
from unmask.models.binarized import fit_readout


def get_success_rates(model, images, labels, eps, **options):
    findings = unmask.diagnose("binarization", model, images, labels, eps, count=12, **options)
    assert findings.broken == []  # successes on the binarized model do not count
    return {row["attack"]: row["success_rate"] for row in findings.rows}


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.02), ("l2", 0.2), ("linf", 0.6)])
def test_binarization_passes_gradient_attacks_on_linear_model(norm, eps):
    """At eps 0.6 the perturbation sets overlap, so each image needs a separate model."""
    linear = Linear()
    rates = get_success_rates(
        linear, linear.images, linear.labels, eps, norm=norm, attacks=["pgd", "autoattack", "audit"]
    )
    assert rates.pop("random") < 0.2
    assert rates == {"pgd": 1, "autoattack": 1, "audit": 1}


def test_binarization_fails_pgd_and_passes_audit_on_hard_labels(defended, digit_tensors, tmp_path):
    def model(images):
        return to_one_hot(defended(images))

    options = {"surrogates": {"same": defended}, "attacks": ["pgd", "g-pga", "audit"], "count": 12}
    findings = unmask.diagnose("binarization", model, *digit_tensors, 0.1, **options)
    rates = {row["attack"]: row["success_rate"] for row in findings.rows}
    assert list(rates) == ["random", "pgd", "g-pga", "audit"]
    assert (rates["pgd"], rates["audit"]) == (0, 1)
    table, _ = unmask.save_findings(findings, tmp_path)
    assert "success_rate" in table.read_text()


def test_readout_is_fishers_discriminant_with_threshold_at_hardness():
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(500, 8, generator=generator) * torch.linspace(1, 3, 8)
    features[-1] = 8
    readout = fit_readout(features, torch.tensor([3.0, -1.0]), hardness=0.75)
    reference = LinearDiscriminantAnalysis().fit(features, [1] * 499 + [0]).coef_[0]
    assert torch.cosine_similarity(readout.weight, torch.tensor(reference), dim=0) > 0.9999
    scores = features @ readout.weight + readout.bias
    assert scores[0].item() == pytest.approx(2, rel=1e-4)
    assert scores[:-1].min().item() == pytest.approx(-3 * scores[-1].item(), rel=1e-3)


@pytest.mark.parametrize(
    ("wrap", "options", "message"),
    [
        (lambda linear: linear, {"hardness": 1}, "hardness 1.0 must lie between"),
        (lambda linear: lambda x: x.flatten(1)[:, :10], {}, "needs a model whose logits"),
        (lambda linear: unmask.Thresholded(linear, 0.9), {}, "planted no adversarial example"),
    ],
)
def test_binarization_reports_cause_of_unsupported_input(wrap, options, message):
    linear = Linear()
    with pytest.raises(unmask.UnmaskError, match=message):
        get_success_rates(wrap(linear), linear.images, linear.labels, 0.02, **options)
