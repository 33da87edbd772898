"""Feature Scattering (Zhang and Wang 2019).

One ascent step on the optimal-transport distance between the batch's clean and perturbed logits,
under the cost 1 - cos; then cross-entropy against smoothed labels.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from unmask.attacks.threat_model import ThreatModel
from unmask.defenses.recipe import (
    Batch,
    CapturableLoss,
    Recipe,
    maximize_loss,
    smoothed_cross_entropy,
)

SINKHORN_REGULARIZATION = 0.01
SINKHORN_MAX_ITERATIONS = 100
SINKHORN_TOLERANCE = 0.1


def feature_scattering(threat: ThreatModel, *, delta: float = 0.5) -> Recipe:
    @CapturableLoss
    def compute_loss(model: nn.Module, batch: Batch) -> Tensor:
        adv_images = generate_scattered_examples(model, batch, threat)
        return smoothed_cross_entropy(model(adv_images), batch.labels, delta)

    return Recipe(compute_loss)


def generate_scattered_examples(model: nn.Module, batch: Batch, threat: ThreatModel) -> Tensor:
    with torch.no_grad():
        clean_features = F.normalize(model.eval()(batch.images).float(), dim=1)

    def compute_transport_distance(logits: Tensor) -> Tensor:
        with torch.autocast(logits.device.type, enabled=False):
            costs = (1 - clean_features @ F.normalize(logits, dim=1).T).clamp_min(0)
            return (compute_transport_plan(costs, is_static=batch.is_static) * costs).sum()

    start = batch.images + threat.noise(batch.images, batch.generator)
    return maximize_loss(model, batch, threat, start, [1.0], compute_transport_distance)


def compute_transport_plan(
    costs: Tensor, tolerance: float = SINKHORN_TOLERANCE, is_static: bool = False
) -> Tensor:
    """Run differentiable log-domain Sinkhorn iterations between uniform marginals.

    With `is_static`, the iterations after convergence are masked instead of skipped. That gives the
    same plan without synchronization.
    """
    log_kernel = -costs / SINKHORN_REGULARIZATION
    log_marginal = -math.log(len(costs))
    row_potentials = torch.zeros_like(costs[:, :1])
    column_potentials = torch.zeros_like(costs[:1])
    has_converged = costs.new_zeros((), dtype=torch.bool)
    for _ in range(SINKHORN_MAX_ITERATIONS):
        previous_potentials = row_potentials
        row_potentials = log_marginal - (log_kernel + column_potentials).logsumexp(1, keepdim=True)
        if is_static:  # the column potentials follow, as a function of these
            row_potentials = torch.where(has_converged, previous_potentials, row_potentials)
        column_potentials = log_marginal - (log_kernel + row_potentials).logsumexp(0, keepdim=True)
        change = (row_potentials - previous_potentials).detach().abs().sum()
        has_converged = SINKHORN_REGULARIZATION * change < tolerance
        if not is_static and has_converged:
            break
    return (log_kernel + row_potentials + column_potentials).exp()
