"""PGD adversarial training with clean outliers in a dustbin class (ours; not in Abbasi et al.).

    CE(f(x'), y)  over inliers, where x' maximizes CE(f(x') without the dustbin, y)
  + BCE(p(dustbin | x), x is an outlier)  over the clean inliers and outliers

The first term also trains the dustbin to accept perturbed inliers. A dustbin that rejects them
masks the gradients of the real classes without making them robust. Errors under attack mostly have
low confidence, and the `dustbin-threshold` wrapper rejects those.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from unmask.attacks.threat_model import ThreatModel
from unmask.data.image_dataset import Pixels
from unmask.defenses.recipe import (
    Batch,
    CapturableLoss,
    Recipe,
    apply_epsilon_warmup,
    make_training_step_sizes,
    maximize_loss,
)


def robust_dustbin(
    threat: ThreatModel, outliers: Pixels, *, steps: int = 10, warmup: float = 0.4
) -> Recipe:
    """`steps` and `warmup` are those of `madry`."""
    step_sizes = make_training_step_sizes(steps)

    @CapturableLoss
    def compute_loss(model: nn.Module, batch: Batch) -> Tensor:
        is_inlier = batch.labels < batch.classes
        current_threat = apply_epsilon_warmup(threat, batch, warmup)
        # A captured step has fixed shapes, so it attacks the outliers too and discards the result.
        selection = slice(None) if batch.is_static else is_inlier
        start = current_threat.random_point(batch.images, batch.generator)[selection]
        images, labels = batch.images[selection], batch.labels[selection]
        labels = labels.clamp_max(batch.classes - 1)

        def compute_class_losses(logits: Tensor) -> Tensor:
            return F.cross_entropy(logits[:, :-1], labels, reduction="none")

        adv_images = images
        if len(labels):
            inlier_batch = replace(batch, images=images, labels=labels)
            adv_images = maximize_loss(
                model, inlier_batch, current_threat, start, step_sizes, compute_class_losses
            )
        logits = model(torch.cat([adv_images, batch.images])).float()
        adv_logits, clean_logits = logits.split([len(labels), len(is_inlier)])
        adv_losses = F.cross_entropy(adv_logits, labels, reduction="none")
        adv_loss = (adv_losses * is_inlier[selection]).sum() / is_inlier.sum().clamp_min(1)
        dustbin_log_odds = clean_logits[:, -1] - clean_logits[:, :-1].logsumexp(1)
        return adv_loss + F.binary_cross_entropy_with_logits(dustbin_log_odds, (~is_inlier).float())

    return Recipe(compute_loss, rejects=(outliers,))
