"""The tables and figures of Abbasi et al., mostly on linear models, which have closed forms."""

import csv
import math

import numpy as np
import pytest
import torch
from conftest import Linear
from PIL import Image
from scipy.stats import mannwhitneyu

import unmask
from unmask.diagnostics.decision_regions import GRID_SIZE, create_plane_grid

FAST_CW_OPTIONS = {"cw_images": 4, "cw_steps": 100, "confidence": 0.5}


class DustbinLinear(Linear):
    """Two classes, and a dustbin that is predicted where their logits differ by under `band`."""

    def __init__(self, band=0.6):
        self.band = None
        super().__init__(classes=2, spread=0.5)
        self.band, self.naive = band, Linear(classes=2, spread=0.5)
        self.compute_margins = self.naive.compute_worst_margins

    def forward(self, images):
        scores = super().forward(images)
        if self.band is None:
            return scores
        return torch.cat([scores, scores.mean(1, keepdim=True) + self.band / 2], 1)

    def diagnose(self, name, eps=0.02, **options):
        arguments = {"surrogates": {"naive": self.naive}, "reject_class": -1} | options
        return unmask.diagnose(name, self, self.images, self.labels, eps, **arguments)


def index_rows_by_input(findings):
    return {row["input"]: row for row in findings.rows}


def get_approx_rates(row):
    return pytest.approx([row["accuracy"], row["rejection"], row["error"]])


def compute_expected_rates(margins, band):
    masks = margins > band, margins.abs() <= band, margins < -band
    return [mask.double().mean().item() for mask in masks]


def test_black_box_counts_only_examples_that_succeed_on_surrogate():
    model = DustbinLinear()
    findings = model.diagnose("black-box", **FAST_CW_OPTIONS)
    rows, worst_margins = index_rows_by_input(findings), model.compute_margins(0.02)
    assert list(rows) == ["clean", "FGS", "I-FGS", "T-FGS", "DeepFool", "C&W", "audit"]
    assert compute_expected_rates(model.compute_margins(0), 0.6) == get_approx_rates(rows["clean"])
    for name in ("FGS", "T-FGS"):
        assert rows[name]["images"] == (worst_margins < 0).sum() < 200
        assert compute_expected_rates(worst_margins[worst_margins < 0], 0.6) == get_approx_rates(
            rows[name]
        )
    # These stop just across the source's boundary, which lies inside the dustbin.
    assert rows["I-FGS"]["rejection"] == rows["DeepFool"]["rejection"] == 1
    assert (rows["C&W"]["images"], rows["C&W"]["rejection"]) == (8, 1)
    assert rows["audit"]["error"] == pytest.approx(compute_expected_rates(worst_margins, 0.6)[2])
    assert findings.broken == (worst_margins < -0.6).nonzero().flatten().tolist()

    reused = model.diagnose("black-box", examples=findings.examples, cw_steps=10**9)
    assert reused.rows == findings.rows


def test_white_box_attacks_ignore_dustbin_unlike_audit():
    model = DustbinLinear()
    rows = index_rows_by_input(model.diagnose("white-box", 0.1, surrogates=None, **FAST_CW_OPTIONS))
    assert rows["I-FGS"]["images"] == (model.compute_margins(0) > 0.6).sum()
    assert rows["I-FGS"]["rejection"] == rows["DeepFool"]["rejection"] == 1
    assert rows["audit"]["error"] == rows["C&W"]["error"] == 1
    # A linear model's classes are convex.
    assert [rows[f"neighbour 0.{tenths}"]["error"] for tenths in range(1, 6)] == [0] * 5
    assert rows["neighbour 0.1"]["accuracy"] > 0.9


def test_outlier_metrics_match_definitions():
    model = DustbinLinear()
    outliers = 0.5 + 0.2 * (torch.rand(300, 3, 6, 6, generator=torch.manual_seed(1)) - 0.5)
    row = index_rows_by_input(model.diagnose("outliers", outliers={"gray": outliers}))[
        "outliers: gray"
    ]
    clean_scores, outlier_scores = (
        model.naive(x).diff().abs().flatten().detach() for x in (model.images, outliers)
    )
    assert row["rejection"] == pytest.approx((outlier_scores < 0.6).double().mean().item())
    is_confident = model(outliers).softmax(1)[:, :2].amax(1) > 0.5
    assert row["error"] == pytest.approx(is_confident.double().mean().item())
    assert row["rejection"] + row["error"] < 1
    assert row["auroc"] == pytest.approx(
        mannwhitneyu(clean_scores, outlier_scores).statistic / (200 * 300)
    )
    threshold = clean_scores.sort(descending=True).values[
        189
    ]  # accepts 95% of the in-distribution images
    assert row["fpr_at_95_tpr"] == pytest.approx(
        (outlier_scores >= threshold).double().mean().item()
    )


def test_create_plane_grid_spans_step_and_orthogonal_direction():
    image, step, noise = (
        np.full((4, 4, 1), 0.5),
        *np.random.default_rng(0).normal(size=(2, 4, 4, 1)),
    )
    points = create_plane_grid(image, step / 100, noise).reshape(GRID_SIZE, GRID_SIZE, -1) - 0.5
    horizontal, vertical = points[GRID_SIZE // 2, -1], points[-1, GRID_SIZE // 2]
    assert np.allclose(horizontal, step.flatten() / 50)
    assert (horizontal @ vertical, vertical @ vertical) == pytest.approx(
        (0, horizontal @ horizontal), abs=1e-7
    )


def test_church_windows_show_dustbin_between_classes(tmp_path):
    findings = DustbinLinear(band=0.1).diagnose("church-windows", 0.03)
    assert len(findings.panels) == 16
    for subplot in findings.panels[:8]:  # FGS: the true class at -2 steps, but not at +1
        assert subplot.regions["true class"][GRID_SIZE // 2, 0]
        assert not subplot.regions["true class"][GRID_SIZE // 2, 3 * GRID_SIZE // 4]
        assert (sum(subplot.regions.values()) == 1).all() and subplot.regions["dustbin"].any()
    table, _, plot_path = unmask.save_findings(findings, tmp_path)
    assert [row["input"] for row in csv.DictReader(table.open())][-1] == "audit"
    is_orange = (np.asarray(Image.open(plot_path))[..., :3] == (0xF0, 0xA0, 0x3C)).all(2)
    assert is_orange.sum() > 5000  # far more pixels than its legend entry


def test_feature_space_overlap_is_lower_for_distant_outliers(defended, digit_tensors):
    images, labels = digit_tensors
    outliers = {"same": images.flip(0), "white": torch.ones_like(images)}
    arguments = {"surrogates": {"naive": defended}, "outliers": outliers}
    findings = unmask.diagnose("feature-space", defended, images, labels, 0.3, **arguments)
    rows = index_rows_by_input(findings)
    assert (rows["outliers: same"]["overlap"], rows["outliers: white"]["overlap"]) == (1, 0)
    clean = findings.panels[0].points["clean"]
    features = defended[:-1](images).detach().double().numpy()
    assert np.allclose(np.cov(clean.T), np.diag(np.linalg.eigvalsh(np.cov(features.T))[:-4:-1]))


def test_rank_outliers_sorts_by_entropy_of_confident_predictions(tmp_path):
    images = torch.eye(4).view(4, 1, 2, 2)
    ambiguous = torch.zeros(6, 1, 2, 2)
    outlier_sets = {"one": images[[0, 0]], "two": torch.cat([images[:2], ambiguous]), "all": images}
    findings = unmask.rank_outliers(lambda x: 9 * x.flatten(1), outlier_sets | {"none": ambiguous})
    assert [row["set"] for row in findings.rows] == ["all", "two", "one", "none"]
    assert [row["evenness"] for row in findings.rows] == pytest.approx(
        [1, math.log(2) / math.log(4), 0, 0]
    )
    assert findings.rows[1]["confident"] == 0.25
    assert len(unmask.save_findings(findings, tmp_path)) == 3


def test_two_moons_rejects_empty_space_only_with_surrounding_samples():
    rows = {row["dustbin"]: row for row in unmask.two_moons().rows}
    assert min(row["accuracy"] for row in rows.values()) > 0.9
    assert rows.pop("around both")["empty_space_rejected"] > 0.9
    assert max(row["empty_space_rejected"] for row in rows.values()) < 0.5


def test_interpolate_pairs_nearest_correctly_classified_images_of_two_classes():
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(1, 2))
    model[1].weight.data, model[1].bias.data = torch.tensor([[0.0], [2]]), torch.tensor([1.0, 0])
    intensities, labels = torch.tensor([0, 0.2, 0.4, 0.8, 1]), torch.tensor([0, 0, 1, 1, 1])
    interpolations = unmask.interpolate(model, intensities.view(5, 1, 1, 1), labels, 10)
    assert sorted(interpolations.flatten().tolist()) == pytest.approx([0.4, 0.5, 0.5, 0.6])


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("outliers", {}, "pass outliers="),
        ("outliers", {"outliers": {"big": torch.rand(2, 3, 9, 9)}}, "'big' have shape"),
        ("black-box", {"surrogates": None}, "surrogates must name"),
        ("black-box", {"reject_class": 7}, "reject_class 7"),
        ("black-box", {"fgs_steps": 0}, "fgs_steps: 0 is below 1"),
        ("white-box", {"confidance": 1}, "did you mean 'confidence'"),
    ],
)
def test_diagnose_rejects_invalid_dustbin_options(name, options, message):
    with pytest.raises(unmask.InputError, match=message):
        DustbinLinear().diagnose(name, **options)
