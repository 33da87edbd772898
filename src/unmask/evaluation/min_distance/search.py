"""The order of the minimum-distance search's phases. docs/method.md explains the method."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from unmask.attacks.state import AttackState
from unmask.attacks.threat_model import compute_norms
from unmask.data.mapped_tensors import release_pages
from unmask.epsilon import NORM_ORDERS, parse_norm
from unmask.evaluation.attack_spec import AttackMetadata, AttackSpec
from unmask.evaluation.audit.strategies import UserLoss
from unmask.evaluation.image_chunks import ImageChunks, read_labeled_images
from unmask.evaluation.metrics import AttackStatistics
from unmask.evaluation.min_distance.audits import run_audits
from unmask.evaluation.min_distance.config import DEFAULT_DISTANCE_CONFIG, DistanceConfig
from unmask.evaluation.min_distance.curve import DistanceCurve
from unmask.evaluation.min_distance.stages import run_stages
from unmask.evaluation.min_distance.tracker import DistanceTracker
from unmask.evaluation.result import Result
from unmask.evaluation.runner import AttackRunner
from unmask.models.adapter.model_adapter import ModelAdapter
from unmask.models.isolation import Model

SEARCH_NAME = "minimum distance"
# The model is probed, and a search without gradients begins, at this change of every pixel.
NOMINAL_PIXEL_CHANGE = 8 / 255


def compute_min_distances(
    runner: AttackRunner,
    images: Any,
    labels: Any,
    starts: Tensor | None = None,
) -> DistanceCurve:
    """Find each image's closest adversarial example, whatever `runner.eps` is.

    Args:
        starts: One known example per image, or else the clean image.
    """
    images, labels = read_labeled_images(images, labels, runner.seed)
    chunks = ImageChunks.from_tensors(images, labels)
    spec = make_distance_spec(starts)
    return measure_curve(
        create_search_runner(runner, chunks).evaluate_tensors(spec, images, labels), chunks
    )


def create_search_runner(runner: AttackRunner, chunks: ImageChunks) -> AttackRunner:
    """Return the runner for `make_distance_spec`."""
    eps = compute_nominal_epsilon(parse_norm(runner.norm), chunks.values_per_image)
    return replace(runner, eps=eps)


def measure_curve(result: Result, chunks: ImageChunks) -> DistanceCurve:
    """Measure the distances of a search's examples from the clean `chunks`."""
    chunk_distances, start = [], 0
    for images in chunks.read():
        perturbations = result.adversarial[start : start + len(images)] - images
        chunk_distances.append(compute_norms(perturbations, NORM_ORDERS[result.norm]).flatten())
        release_pages(result.adversarial)
        start += len(images)
    distances = torch.cat(chunk_distances).masked_fill(result.robust, torch.inf)
    distances = distances.where(distances.new_tensor(result.clean_right).bool(), 0)
    return DistanceCurve(distances, replace(result, distances=distances.tolist()))


def compute_nominal_epsilon(norm: str, value_count: int) -> float:
    """Return a typical ε. In ℓ1 it equals that of ℓ2, since such perturbations are sparse."""
    return NOMINAL_PIXEL_CHANGE * (1 if norm == "linf" else math.sqrt(value_count))


def make_distance_spec(
    starts: Tensor | None = None,
    loss: UserLoss | None = None,
    stand_in: Model | None = None,
    config: DistanceConfig = DEFAULT_DISTANCE_CONFIG,
) -> AttackSpec:
    """Return the search as an attack, for a runner whose ε is `compute_nominal_epsilon`."""

    def search_chunk(
        state: AttackState, chunk: slice, approximation: ModelAdapter | None
    ) -> AttackMetadata:
        nominal_eps = state.threat.eps
        max_distance = float(state.images[0].numel() ** (1 / state.threat.order))
        tracker = DistanceTracker(state, max_distance, config.margin_tolerance)
        if starts is not None:
            chunk_starts = torch.as_tensor(starts[chunk]).detach().to(state.images)
            tracker.submit_starts(chunk_starts)
        statistics = AttackStatistics()
        if tracker.is_attacked.any():
            run_stages(tracker, config, tracker.is_attacked, nominal_eps)
            statistics = run_audits(tracker, config, nominal_eps, loss, approximation)
        tracker.restore_state()
        return AttackMetadata(statistics)

    return AttackSpec(SEARCH_NAME, search_chunk, stand_in)
