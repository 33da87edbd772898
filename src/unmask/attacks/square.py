"""Square Attack (Andriushchenko, Croce, Flammarion and Hein 2020): gradient-free random search.

Each query sets the perturbation in a random square to ±ε, with one sign per channel, and is
accepted unless the margin increases. The ℓ2 variant is simpler than the paper's: it adds a
constant square and rescales the perturbation to norm ε. So is the ℓ1 variant, which moves a few
pixels toward 0 or 1 and projects. With a mask, every square overlaps it.
"""

import bisect
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from unmask.attacks.compaction import select_active_rows
from unmask.attacks.state import AttackState
from unmask.attacks.threat_model import (
    ThreatModel,
    normalize_per_sample,
    select_images,
    uniform_like,
)

DEFAULT_QUERY_COUNT = 5000
# The square's area is halved after each of these queries.
AREA_MILESTONES = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)


def square(state: AttackState, *, queries: int = DEFAULT_QUERY_COUNT) -> None:
    """Square Attack with at most `queries` queries per sample."""
    run_square_attack(state, state.survivors(), queries)


def run_square_attack(
    state: AttackState, sample_indices: Tensor, queries: int = DEFAULT_QUERY_COUNT
) -> None:
    """Attack `sample_indices` with the paper's initialization and area schedule."""
    start = _sample_vertical_stripes(state, sample_indices)
    run_square_search(state, sample_indices, start, make_area_schedule(queries))


def make_area_schedule(queries: int) -> list[float]:
    """Return the fraction of the image that the square covers in each query."""
    return [0.8 / 2 ** bisect.bisect_left(AREA_MILESTONES, query) for query in range(queries)]


def _sample_vertical_stripes(state: AttackState, sample_indices: Tensor) -> Tensor:
    images, threat = state.images[sample_indices], state.threat[sample_indices]
    signs = uniform_like(images[:, :, :1], state.generator).sign_().expand_as(images)
    return threat.maximize_linear(images, signs)


def run_square_search(
    state: AttackState, sample_indices: Tensor, start: Tensor, area_fractions: Sequence[float]
) -> None:
    """Run the random search from `start`, with one query for each of `area_fractions`."""
    images, criterion = state.images[sample_indices], state.criterion[sample_indices]
    adv_images, threat = start, state.threat[sample_indices]
    logits = state.evaluate_candidates(sample_indices, adv_images)
    margins = criterion.compute_margin(logits)
    min_batch_size = state.model.min_batch_size
    for step, area_fraction in enumerate(area_fractions):
        # `state` needs only the successes and the last iterates.
        rows = select_active_rows(margins > 0, step, min_batch_size)
        if rows is not None:
            state.submit_iterates(sample_indices, adv_images, logits)
            rows = state.is_active(sample_indices).nonzero().flatten()
            sample_indices, images, adv_images, logits, margins = (
                tensor[rows] for tensor in (sample_indices, images, adv_images, logits, margins)
            )
            criterion, threat = criterion[rows], threat[rows]
        if not len(sample_indices):
            return
        candidates = propose_square(threat, images, adv_images, area_fraction, state.generator)
        candidate_logits = state.model.compute_logits(candidates)
        candidate_margins = criterion.compute_margin(candidate_logits)
        # Accepting ties lets the search cross plateaus of the margin.
        is_accepted = candidate_margins <= margins
        adv_images = select_images(is_accepted, candidates, adv_images)
        logits = candidate_logits.where(is_accepted[:, None], logits)
        margins = candidate_margins.where(is_accepted, margins)
    state.update_best(sample_indices, adv_images, logits)


def propose_square(
    threat: ThreatModel,
    images: Tensor,
    adv_images: Tensor,
    area_fraction: float,
    generator: torch.Generator,
) -> Tensor:
    """Return a copy of `adv_images` in which one random square per image is resampled."""
    image_count, channel_count, height, width = images.shape
    area = area_fraction * height * width
    if threat.norm == "l1":  # the budget suffices for about ε pixel values
        area = min(area, 2 * math.sqrt(area_fraction) * threat.eps / channel_count)
    side = min(max(1, round(math.sqrt(area))), height, width)
    window = _sample_windows(threat, images, side, generator)
    signs = uniform_like(images[:, :, :1, :1], generator).sign_()
    signs = signs.view(image_count, 1, 1, channel_count)
    candidates, eps = adv_images.clone(), threat.budget
    if threat.norm == "l2":
        candidates[window] += signs * (eps * area_fraction**0.25 / math.sqrt(channel_count) / side)
        directions = normalize_per_sample(threat.apply_mask(candidates.clamp_(0, 1) - images))
        return threat.project(images, images + eps * directions)
    clean_pixels, perturbations = images[window], signs * (1 if threat.norm == "l1" else eps)
    # Flip the signs of a square that changes nothing, since it would waste a query.
    proposed_pixels = (clean_pixels + perturbations).clamp_(0, 1)
    is_changed = (proposed_pixels != adv_images[window]).any((1, 2, 3), keepdim=True)
    perturbations = perturbations.where(is_changed, -perturbations)
    candidates[window] = (clean_pixels + perturbations).clamp_(0, 1)
    if threat.norm == "linf" and threat.mask is None and not threat.quantize:
        return candidates
    return threat.project(images, candidates)


def _sample_windows(
    threat: ThreatModel, images: Tensor, side: int, generator: torch.Generator
) -> tuple[Tensor, slice, Tensor, Tensor]:
    """Return an index that selects one square per image, as N × side × side × C."""
    image_count, _, height, width = images.shape
    device = images.device

    def sample_offsets(count: int) -> Tensor:
        return torch.randint(count, (image_count, 1), generator=generator, device=device)

    if threat.mask is None:
        tops, lefts = sample_offsets(height - side + 1), sample_offsets(width - side + 1)
    else:
        priorities = uniform_like(images[:, :1], generator) + 3 * threat.mask.any(1, keepdim=True)
        pixels = priorities.flatten(1).argmax(1, keepdim=True)
        tops = (pixels // width - sample_offsets(side)).clamp(0, height - side)
        lefts = (pixels % width - sample_offsets(side)).clamp(0, width - side)
    steps = torch.arange(side, device=device)
    return (
        torch.arange(image_count, device=device)[:, None, None],
        slice(None),
        (tops + steps)[:, :, None],
        (lefts + steps)[:, None, :],
    )
