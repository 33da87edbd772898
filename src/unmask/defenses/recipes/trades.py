"""TRADES (Zhang et al. 2019): CE(f(x), y) + beta KL(p(x) || p(x')), x' maximizing the KL term."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from unmask.attacks.threat_model import ThreatModel, normal_like
from unmask.defenses.recipe import (
    Batch,
    CapturableLoss,
    Recipe,
    make_training_step_sizes,
    maximize_loss,
    smoothed_cross_entropy,
)


def trades(
    threat: ThreatModel, *, beta: float = 6.0, steps: int = 10, delta: float = 0.0
) -> Recipe:
    @CapturableLoss
    def compute_loss(model: nn.Module, batch: Batch) -> Tensor:
        if beta == 0:
            return smoothed_cross_entropy(model(batch.images), batch.targets, delta)
        with torch.no_grad():
            attack_loss_fn = partial(_compute_kl_divergence, model.eval()(batch.images))
        start = batch.images + 0.001 * normal_like(batch.images, batch.generator)
        step_sizes = make_training_step_sizes(steps)
        adv_images = maximize_loss(model, batch, threat, start, step_sizes, attack_loss_fn)
        clean_logits = model(batch.images)
        clean_loss = smoothed_cross_entropy(clean_logits, batch.targets, delta)
        return clean_loss + beta * _compute_kl_divergence(clean_logits, model(adv_images))

    return Recipe(compute_loss, accepts_soft_labels=True)


def _compute_kl_divergence(clean_logits: Tensor, adv_logits: Tensor) -> Tensor:
    log_p = clean_logits.float().log_softmax(1)
    log_q = adv_logits.float().log_softmax(1)
    return F.kl_div(log_q, log_p, reduction="batchmean", log_target=True)
