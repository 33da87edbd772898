"""`compare_results` and the intervals: agreement with SciPy, coverage, and refused inputs."""

import json

import numpy as np
import pytest
from conftest import Linear
from helpers.evaluations import create_metrics
from scipy import stats

import unmask
from unmask import InputError
from unmask.evaluation.comparison import compare_results, compare_robust_masks
from unmask.evaluation.intervals import SeedError, adjust_p_values, compute_accuracy_interval

NOISE_DEVIATION = 0.25


def simulate_models(generator, seed_count, image_count, seed_deviations, offsets):
    """Return each model's robust masks, and its true robust accuracy, under a probit model.

    An image's margin has a part that all models share, a part for each model, a part for each
    seed, and noise.
    """
    shared_margins = generator.normal(size=image_count)
    masks, accuracies = [], []
    for deviation, offset in zip(seed_deviations, offsets, strict=True):
        margins = shared_margins + generator.normal(offset, NOISE_DEVIATION, image_count)
        margins = margins + generator.normal(0, deviation, (seed_count, 1))
        masks.append(margins + generator.normal(0, NOISE_DEVIATION, margins.shape) > 0)
        total_deviation = np.sqrt(1 + 2 * NOISE_DEVIATION**2 + deviation**2)
        accuracies.append(stats.Normal().cdf(offset / total_deviation))
    return masks, accuracies


@pytest.mark.parametrize(("only_a", "only_b"), [(6, 0), (15, 5), (7, 7), (1400, 1500), (0, 900)])
def test_compare_results_matches_exact_binomial_test(only_a, only_b):
    result_a = create_metrics("audit", range(50 + only_a), 4000)
    result_b = create_metrics("audit", [*range(50), *range(2000, 2000 + only_b)], 4000)
    comparison = compare_results(result_a, result_b)
    expected = stats.binomtest(only_a, only_a + only_b).pvalue
    assert comparison.p_value == pytest.approx(expected, rel=1e-9, abs=0)
    assert comparison.difference == pytest.approx((only_a - only_b) / 4000)
    assert "variance of retraining is not included" in str(comparison)


def test_compare_results_on_identical_outcomes_has_nonzero_interval():
    result = create_metrics("audit", range(50))
    comparison = compare_results([result, result], result)
    assert (
        comparison.p_value == 1 and comparison.interval[0] < -0.02 < 0.02 < comparison.interval[1]
    )


def test_seed_error_matches_welch_test():
    groups = [0.5, 0.53, 0.48], [0.4, 0.41, 0.47, 0.36]
    lower, upper = stats.ttest_ind(*groups, equal_var=False).confidence_interval()
    margin = SeedError.from_accuracies(*groups).compute_margin(0.05)
    assert margin == pytest.approx((upper - lower) / 2)


def test_p_value_approaches_welch_test_when_seeds_dominate():
    counts_a, counts_b = [60_000, 70_000, 85_000], [40_000, 55_000, 45_000]
    masks = [np.arange(100_000) < np.array(counts)[:, None] for counts in (counts_a, counts_b)]
    expected = stats.ttest_ind(counts_a, counts_b, equal_var=False).pvalue
    assert compare_robust_masks(*masks).p_value == pytest.approx(expected, rel=0.01)


def test_accuracy_interval_of_one_seed_is_wilson_interval():
    for count in (0, 37, 100):
        expected = stats.binomtest(count, 100).proportion_ci(method="wilson")
        assert compute_accuracy_interval([count / 100], 100) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    ("seed_count", "seed_deviations"),
    [(1, (0, 0)), (2, (0.1, 0.1)), (3, (0.3, 0)), (5, (0.1, 0.1))],
)
def test_intervals_cover_true_values(seed_count, seed_deviations):
    generator, outcomes = np.random.default_rng(0), []
    for _ in range(400):
        masks, (accuracy_a, accuracy_b) = simulate_models(
            generator, seed_count, 300, seed_deviations, (0.1, 0)
        )
        comparison = compare_robust_masks(*masks)
        lower, upper = comparison.interval
        if seed_count > 1:
            assert comparison.is_significant == (not lower < 0 < upper)
        lower_a, upper_a = compute_accuracy_interval(masks[0].mean(1), 300)
        outcomes.append([lower < accuracy_a - accuracy_b < upper, lower_a < accuracy_a < upper_a])
    coverages = np.mean(outcomes, 0)
    assert coverages.min() >= 0.92 and coverages.max() < 0.998  # the standard error is 0.011


def test_adjust_p_values_applies_holm_correction():
    assert adjust_p_values([0.04, 0.01, 0.03, 0.6], 4) == pytest.approx([0.09, 0.04, 0.09, 0.6])
    assert adjust_p_values([0.3, 0.01], 5) == pytest.approx([1, 0.05])


def test_compare_results_loads_json(tmp_path):
    results = [create_metrics("audit", range(count)) for count in (60, 62, 64, 61)]
    baseline = create_metrics("audit", range(30))
    paths = [tmp_path / f"{index}.json" for index in range(2)]
    for path, result in zip(paths, results, strict=False):
        path.write_text(json.dumps(result.to_dict()))
    sources = [paths[0], str(paths[1]), results[2].to_dict(), json.dumps(results[3].to_dict())]
    comparison = compare_results(sources, baseline)
    assert comparison == compare_results(results, [baseline])
    assert comparison.seed_counts == (4, 1) and "A is more robust" in str(comparison)


@pytest.mark.parametrize(
    ("result_b", "message"),
    [
        (create_metrics("audit", [], eps=8 / 255), "threat models are linf 0.3 and linf 8/255"),
        (create_metrics("audit", [], norm="l2"), "threat models"),
        (create_metrics("audit", [], reject_class=10), "only one has a reject_class"),
        ([create_metrics("audit", []), create_metrics("audit", [], 99)], r"b\[1\].*100 and 99"),
        (create_metrics("audit", [], quantize=True), "linf 0.3 and linf 0.3, 8-bit"),
        (create_metrics("audit", [], clean_predictions=[1] * 100), "labels differ"),
        ([], "result_b is empty"),
        ("missing.json", "result_b cannot be read"),
        ({"accuracy": 0.5}, "result_b is not the result"),
        (0.5, "result_b is not the result"),
    ],
)
def test_compare_results_refuses_incomparable_results(result_b, message):
    with pytest.raises(InputError, match=message):
        compare_results(create_metrics("audit", range(50), clean_predictions=[0] * 100), result_b)


def test_compare_results_pairs_audits_and_refuses_other_images():
    model = Linear(count=60)
    images, labels = model.images, model.labels
    result = unmask.audit(model, images, labels, 0.01)
    weaker = unmask.attack("fgs", model, images, labels, 0.01)
    comparison = unmask.compare_results(weaker, result.to_json())
    assert comparison.difference == pytest.approx(weaker.robust_accuracy - result.robust_accuracy)
    with pytest.raises(InputError, match="their images differ"):
        unmask.compare_results(result, unmask.audit(model, 0.99 * images, labels, 0.01))
