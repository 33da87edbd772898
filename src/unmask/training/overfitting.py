"""Detect catastrophic overfitting: a network resists one gradient step, but not several."""

import torch
from torch import Tensor, nn

from unmask.attacks.threat_model import ThreatModel
from unmask.data.image_dataset import ImageDataset
from unmask.data.tensors import to_tensors
from unmask.defenses.recipe import Batch, generate_pgd_examples, maximize_loss

FALLBACK_KEY = "fallback"  # among the metrics of each epoch that used the fallback loss
PROBE_IMAGE_COUNT = 256
PGD_STEP_COUNT = 7
MAX_ACCURACY_GAP = 0.15  # between FGSM and PGD; healthy CIFAR-10 networks have under half of it


def has_overfitted(model: nn.Module, dataset: ImageDataset, threat: ThreatModel) -> Tensor:
    """Return whether `model` is far more accurate under FGSM than under PGD, as a scalar tensor."""
    device = next(model.parameters()).device
    images, labels = to_tensors(dataset[:PROBE_IMAGE_COUNT], device)
    batch = Batch(images.contiguous(), labels, torch.Generator(device).manual_seed(0))
    fgsm_images = maximize_loss(model, batch, threat, batch.images, [1.0])
    pgd_images = generate_pgd_examples(model, batch, threat, PGD_STEP_COUNT)
    model.eval()
    with torch.no_grad():
        fgsm_accuracy, pgd_accuracy = (
            (model(adv_images).argmax(1) == labels).float().mean()
            for adv_images in (fgsm_images, pgd_images)
        )
    is_detected: Tensor = fgsm_accuracy - pgd_accuracy > MAX_ACCURACY_GAP
    return is_detected
