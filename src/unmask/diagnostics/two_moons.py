"""The two-moons experiment of Abbasi et al.: how dustbin samples shape the reject region."""

import math

import torch
from torch import Tensor

from unmask.defenses.dustbin_data import find_nearest_of_other_class
from unmask.diagnostics.result import DUSTBIN, TWO_MOONS, Findings, SubplotData
from unmask.models.adapter.probing import compute_model_logits
from unmask.training.api import train
from unmask.training.config import Training

SAMPLE_COUNT = 600
GRID_SIZE = 120  # points per axis
EMPTY_SPACE_DISTANCE = 0.05  # from the nearest training point
MAX_SURROUNDING_DISTANCE = 0.14  # the samples "around both" lie between these two distances
TRAINING = Training(epochs=60, batch_size=64, lr=0.02, precision="float32")
CLASS_NAMES = ("upper moon", "lower moon", DUSTBIN)
DUSTBIN_LABEL = CLASS_NAMES.index(DUSTBIN)


def two_moons(seed: int = 0) -> Findings:
    """Train a three-layer perceptron on two moons, with and without a dustbin class.

    The dustbin samples lie along the class boundary, in one cluster, or around both moons.

    Args:
        seed: The seed of the data and of training.

    Returns:
        One row and one plot of decision regions per model. A row has the keys "dustbin", "accuracy"
        and "empty_space_rejected", the rejected fraction of the area far from the training data.
    """
    generator = torch.Generator().manual_seed(seed)
    points, labels = _sample_moons(generator)
    test_points, test_labels = _sample_moons(generator)

    uniform_points = torch.rand(10 * SAMPLE_COUNT, 2, generator=generator)
    distances = torch.cdist(uniform_points, points).amin(1)
    is_surrounding = (distances > EMPTY_SPACE_DISTANCE) & (distances < MAX_SURROUNDING_DISTANCE)
    neighbor_indices = find_nearest_of_other_class(points, labels, torch.arange(SAMPLE_COUNT))
    cluster = torch.tensor([0.3, 0.72]) + 0.02 * torch.randn(SAMPLE_COUNT, 2, generator=generator)
    dustbin_sets = {
        "none": points[:0],
        "along the boundary": (points + points[neighbor_indices]) / 2,
        "in one cluster": cluster,
        "around both": uniform_points[is_surrounding][:SAMPLE_COUNT],
    }

    ticks = torch.linspace(0, 1, GRID_SIZE)
    grid = torch.cartesian_prod(ticks, ticks).flip(1)
    is_empty_space = torch.cdist(grid, points).amin(1) > EMPTY_SPACE_DISTANCE
    rows, subplots = [], []
    for name, dustbin_points in dustbin_sets.items():
        model = train(
            "dustbin-outliers" if len(dustbin_points) else "natural",
            _to_images(points),
            labels,
            eps=0,
            architecture="mlp",
            network={"width": 64},
            training=TRAINING,
            outliers=_to_images(dustbin_points),
            seed=seed,
        )
        grid_predictions = compute_model_logits(model, _to_images(grid)).argmax(1)
        test_predictions = compute_model_logits(model, _to_images(test_points)).argmax(1)
        rejection_rate = float((grid_predictions[is_empty_space] == DUSTBIN_LABEL).double().mean())
        accuracy = float((test_predictions == test_labels).double().mean())
        rows.append({"dustbin": name, "accuracy": accuracy, "empty_space_rejected": rejection_rate})

        regions, scatter_points = {}, {}
        for label, class_name in enumerate(CLASS_NAMES):
            regions[class_name] = (grid_predictions == label).view(GRID_SIZE, GRID_SIZE).numpy()
            class_points = dustbin_points if label == DUSTBIN_LABEL else points[labels == label]
            scatter_points[class_name] = class_points.numpy()
        subplots.append(SubplotData(f"dustbin: {name}", regions, points=scatter_points))
    return Findings(TWO_MOONS, SAMPLE_COUNT, rows, panels=subplots)


def _sample_moons(generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return points and labels of two interleaved half circles, centered in the unit square."""
    labels = torch.arange(SAMPLE_COUNT) % 2
    angles = math.pi * torch.rand(SAMPLE_COUNT, generator=generator)
    arcs = torch.stack([angles.cos() - 0.5, angles.sin() - 0.25], 1) * (1 - 2 * labels[:, None])
    noise = 0.05 * torch.randn(SAMPLE_COUNT, 2, generator=generator)
    return 0.5 + 0.2 * (arcs + noise), labels


def _to_images(points: Tensor) -> Tensor:
    return points[:, None, None, :]
