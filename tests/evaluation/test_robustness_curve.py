"""The robustness curve: its agreement with the distances and with the table, and its bands."""

import numpy as np
import pytest
from helpers.evaluations import create_metrics

from unmask.evaluation.robustness_curve import RobustnessCurve


def create_exact_metrics(distances, eps=0.3, **overrides):
    """Return the audit of a model with these true distances; 0 is a misclassified image."""
    labels = np.select([distances == 0, distances <= eps], ["clean", "audit"], "").tolist()
    outcomes = {"clean_right": (distances > 0).tolist(), "broken_by": labels}
    return create_metrics("audit", [], len(distances), eps=eps, **outcomes, **overrides)


def sample_distances(generator, count):
    return generator.uniform(-0.1, 0.7, count).clip(0)


@pytest.mark.parametrize(
    ("norm", "eps", "max_eps"), [("linf", 0.3, 0.6), ("linf", 0.625, 1), ("l1", 0.625, 1.25)]
)
def test_curve_of_all_images_is_survival_function(norm, eps, max_eps):
    distances = np.append(sample_distances(np.random.default_rng(0), 200), np.inf)
    metrics = create_exact_metrics(distances, eps, norm=norm)
    curve = RobustnessCurve.from_distances([metrics], [distances])
    assert curve.epsilons[-1] == max_eps
    assert curve.accuracies == pytest.approx((distances > curve.epsilons[:, None]).mean(1))


def test_curve_at_zero_epsilon_spans_distances():
    distances = np.array([0, 0.1, 0.2, 0.4])
    curve = RobustnessCurve.from_distances([create_exact_metrics(distances, 0)], [distances])
    assert curve.accuracies[[0, 75, -1]].tolist() == [0.75, 0.5, 0]


@pytest.mark.parametrize("distance_count", [1, 30, 100])
def test_curve_passes_through_table_whatever_the_distances(distance_count):
    generator = np.random.default_rng(1)
    seed_distances = [sample_distances(generator, 100) for _ in range(3)]
    seed_metrics = [create_exact_metrics(distances) for distances in seed_distances]
    overestimates = [1.5 * distances[:distance_count] for distances in seed_distances]
    curve = RobustnessCurve.from_distances(seed_metrics, overestimates)
    for eps, metric in (0, "clean_accuracy"), (0.3, "robust_accuracy"):
        expected = [getattr(metrics, metric) for metrics in seed_metrics]
        assert curve.seed_accuracies[:, curve.epsilons == eps].ravel().tolist() == expected
    assert (np.diff(curve.accuracies) <= 0).all()
    assert (curve.bounds[0] <= curve.accuracies).all() and (
        curve.accuracies <= curve.bounds[1]
    ).all()


def test_bands_cover_true_curve_when_few_images_have_distances():
    generator, is_covered = np.random.default_rng(2), []
    for _ in range(300):
        distances = sample_distances(generator, 500)
        curve = RobustnessCurve.from_distances([create_exact_metrics(distances)], [distances[:60]])
        expected = (0.7 - curve.epsilons) / 0.8
        is_covered.append((curve.bounds[0] <= expected) & (expected <= curve.bounds[1]))
    coverages = np.mean(is_covered, 0)
    assert coverages.min() > 0.9 and 0.94 < coverages.mean() < 0.98
