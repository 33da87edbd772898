"""The results of two papers, for comparison with models that have the same configuration.

Naseer et al., Guidance Through Surrogate: Toward a Generic Diagnostic Attack.
Abbasi et al., Controlling Over-generalization and its Effect on Adversarial Examples Generation
and Detection.
"""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

NASEER_ATTACKS = [f"{attack}-{steps}" for attack in ("PGD", "CW") for steps in (10, 20, 100)]
NASEER_ATTACKS += [f"G-PGA-{steps}" for steps in (10, 20, 50)]
# Clean accuracy, then the accuracy under each of NASEER_ATTACKS, of a WideResNet at ε = 8/255.
NASEER_RESULTS = {
    ("cifar10", "madry"): (86.2, 49.3, 47.5, 46.8, 47.8, 46.4, 45.8, 46.6, 45.2, 44.7),
    ("cifar10", "trades"): (86.0, 54.3, 53.4, 53.1, 52.6, 52.1, 52.0, 53.4, 52.5, 51.9),
    ("cifar10", "feature-scattering"): (90.0, 70.9, 70.5, 68.6, 62.6, 62.4, 60.6, 47.0, 43.5, 40.9),
    ("cifar10", "avmixup"): (93.2, 73.9, 72.1, 70.4, 65.4, 62.5, 59.7, 57.5, 51.5, 46.4),
    ("cifar10", "mask-at"): (93.4, 75.1, 74.5, 72.9, 71.4, 68.4, 64.6, 41.2, 34.7, 29.7),
    ("cifar100", "madry"): (60.2, 26.6, 25.9, 25.6, 24.1, 23.7, 23.6, 25.4, 24.9, 23.4),
    ("cifar100", "trades"): (59.1, 28.7, 28.4, 28.3, 26.1, 25.8, 25.7, 27.4, 26.1, 25.4),
    ("cifar100", "feature-scattering"): (74.7, 43.0, 42.9, 42.0, 26.5, 25.8, 24.6, 2.2, 1.5, 1.1),
    ("cifar100", "avmixup"): (74.5, 45.4, 44.8, 43.2, 31.2, 29.7, 27.4, 4.4, 3.0, 1.9),
    ("cifar100", "mask-at"): (74.2, 42.2, 41.2, 39.5, 28.6, 27.1, 25.2, 2.9, 1.9, 1.6),
    ("svhn", "madry"): (96.1, 52.1, 51.5, 51.3, 49.2, 48.6, 47.0, 49.0, 47.4, 46.3),
    ("svhn", "trades"): (95.0, 62.0, 61.8, 61.5, 58.9, 56.7, 56.1, 58.2, 57.3, 55.9),
    ("svhn", "feature-scattering"): (96.0, 60.6, 46.1, 25.7, 53.4, 37.7, 19.3, 48.4, 34.5, 19.0),
    ("svhn", "avmixup"): (96.7, 77.2, 66.0, 40.5, 73.2, 61.5, 37.3, 64.5, 53.7, 36.0),
    ("svhn", "mask-at"): (96.5, 74.2, 66.1, 52.6, 70.3, 60.4, 46.6, 54.1, 44.6, 34.4),
}
NASEER_OPTIONS: dict[str, dict[str, Any]] = {
    "madry": {"delta": 0.5, "steps": 10},
    "trades": {"delta": 0.5, "beta": 6, "steps": 10},
    "feature-scattering": {"delta": 0.5},
    "avmixup": {"delta": 0.5, "vertex_delta": 0.7, "scatter": True},
    "mask-at": {"delta": 0.75, "eta": 6, "steps": 1},
}
DUSTBIN_SOURCES = ("adversaries", "outliers", "interpolations")
ABBASI_RECIPES = ["natural", *(f"dustbin-{source}" for source in DUSTBIN_SOURCES), "dustbin"]
BLACK_BOX_METRICS = [
    f"Black-box {attack} error" for attack in ("FGS", "I-FGS", "T-FGS", "DeepFool", "C&W")
]
# For each of ABBASI_RECIPES: clean accuracy, clean rejection rate, then BLACK_BOX_METRICS.
ABBASI_RESULTS = {
    ("mnist", "lenet"): (
        (99.50, 0, 65.86, 74.10, 80.01, 98.11, 77.51),
        (99.54, 0, 0, 0, 0, 58.13, 54.00),
        (99.47, 0.02, 15.66, 37.60, 0.37, 83.83, 66.51),
        (99.50, 0.02, 6.22, 1.21, 0, 12.07, 29.50),
        (99.48, 0.08, 0.07, 0.09, 0, 4.80, 15.01),
    ),
    ("cifar10", "vgg16"): (
        (90.53, 0, 63.84, 48.81, 63.76, 43.18, 57.50),
        (91.66, 0.10, 0, 0, 0, 39.36, 54.00),
        (88.58, 5.69, 31.29, 32.79, 31.75, 22.58, 35.00),
        (90.38, 1.55, 54.09, 35.72, 59.17, 40.36, 43.50),
        (86.65, 8.74, 25.39, 24.96, 24.32, 16.93, 21.50),
    ),
    ("cifar100", "resnet164"): (
        (75.52, 0, 32.33, 77.80, 40.07, 22.80, 25.50),
        (75.33, 0.08, 1.78, 0, 1.80, 25.28, 28.00),
        (74.75, 0.93, 15.63, 50.45, 11.76, 22.32, 17.50),
        (73.68, 4.85, 21.77, 55.00, 28.11, 21.13, 22.00),
        (73.37, 5.02, 13.10, 37.45, 16.06, 18.41, 14.00),
    ),
}
# The `dustbin` recipe's rejection rate on each outlier set. It trains on the first set.
ABBASI_OUTLIER_REJECTION = {
    "mnist": {"notmnist": 99.98, "omniglot": 100, "cifar10": 100},
    "cifar10": {"cifar100": 96.21, "tinyimagenet": 87.49, "svhn": 92.29, "lsun": 84.80},
    "cifar100": {"tinyimagenet": 98.35, "svhn": 16.25, "lsun": 99.99},
}
_COMMON_SETTINGS = {
    "norm": "linf",
    "steps": 20,
    "relative_step_size": 0.1,
    "fgs_size": 0,
    "fgs_steps": 1,
}
BLACK_BOX_SETTINGS = {
    "mnist": _COMMON_SETTINGS | {"eps": 0.2, "confidence": 20},
    "cifar10": _COMMON_SETTINGS | {"eps": 0.03, "confidence": 10},
    "cifar100": _COMMON_SETTINGS
    | {"eps": 0.03, "confidence": 20, "fgs_size": 0.01, "fgs_steps": 6},
}


class PublishedMetric(NamedTuple):
    model: str
    paper: str
    metric: str
    published_percentage: float
    measured_percentage: float


def normalize_dataset_name(source: str) -> str:
    """Return the papers' name for a source such as `data/notMNIST_small` or `tiny-imagenet-200`."""
    name = re.sub(r"[^a-z0-9]", "", Path(source).stem.lower())
    for prefix in ("notmnist", "tinyimagenet"):
        if name.startswith(prefix):
            return prefix
    return name


def compare_with_published(
    model: str,
    dataset: str,
    training_spec: Mapping[str, Any],
    measured_metrics: dict[str, float],
    outlier_sets: Collection[str] = (),
    black_box_settings: Mapping[str, Any] | None = None,
) -> Iterator[PublishedMetric]:
    """Yield each measured metric that a paper reports for the same configuration.

    Args:
        measured_metrics: Fractions, keyed by table header.
        outlier_sets: The sets on which the model's dustbin class was trained.
        black_box_settings: The threat model and options of the black-box diagnostic.
    """
    results_by_paper = {
        "Naseer et al.": _get_naseer_results(dataset, training_spec),
        "Abbasi et al.": _get_abbasi_results(
            dataset, training_spec, outlier_sets, black_box_settings or {}
        ),
    }
    for paper, results in results_by_paper.items():
        for metric, published_percentage in results.items():
            if metric in measured_metrics:
                measured_percentage = 100 * measured_metrics[metric]
                yield PublishedMetric(
                    model, paper, metric, published_percentage, measured_percentage
                )


def _get_naseer_results(dataset: str, training_spec: Mapping[str, Any]) -> dict[str, float]:
    recipe, threat = training_spec["recipe"], training_spec.get("threat", {})
    matches_paper = (
        (dataset, recipe) in NASEER_RESULTS
        and training_spec["architecture"] == "wide-resnet"
        and threat["norm"] == "linf"
        and math.isclose(threat["eps"], 8 / 255, rel_tol=1e-3)
        and NASEER_OPTIONS[recipe].items() <= training_spec["options"].items()
    )
    if not matches_paper:
        return {}
    return dict(zip(["Clean", *NASEER_ATTACKS], NASEER_RESULTS[dataset, recipe], strict=True))


def _get_abbasi_results(
    dataset: str,
    training_spec: Mapping[str, Any],
    outlier_sets: Collection[str],
    black_box_settings: Mapping[str, Any],
) -> dict[str, float]:
    rows = ABBASI_RESULTS.get((dataset, training_spec["architecture"]))
    recipe = training_spec["recipe"]
    if not rows or recipe not in ABBASI_RECIPES:
        return {}
    rejection_rates = ABBASI_OUTLIER_REJECTION[dataset]
    paper_training_set = next(iter(rejection_rates))
    if any(name != paper_training_set for name in outlier_sets):
        return {}
    clean_accuracy, clean_rejection, *errors = rows[ABBASI_RECIPES.index(recipe)]
    results: dict[str, float] = {"Clean": clean_accuracy, "Rejected": clean_rejection}
    if recipe == "dustbin":
        results |= {f"Rejection rate on {name}": rate for name, rate in rejection_rates.items()}
    if BLACK_BOX_SETTINGS[dataset].items() <= black_box_settings.items():
        results |= dict(zip(BLACK_BOX_METRICS, errors, strict=True))
    return results
