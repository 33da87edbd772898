"""Keep the epoch that did best on validation images, since a training may collapse late."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from unmask.attacks.criterion import Criterion
from unmask.attacks.threat_model import ThreatModel
from unmask.data.image_dataset import ImageDataset
from unmask.data.tensors import to_tensors
from unmask.defenses.recipe import Batch, maximize_loss

ATTACKED, CHUNK, STEP_SIZES = 256, 256, [0.5] * 5
CLEAN, UNDER_ATTACK = "validation_accuracy", "validation_attacked"


@dataclass
class BestCheckpointTracker:
    """Judged under a short attack if there is a threat. That shows a collapse, and is no audit."""

    validation: ImageDataset
    threat: ThreatModel | None = None
    weights: dict[str, Tensor] = field(default_factory=dict)

    def note(self, model: nn.Module, curves: list[dict[str, float]], rejects: bool) -> None:
        """Add the model's accuracies to the last row of the curves."""
        device, data = next(model.parameters()).device, self.validation
        parts = (to_tensors(data[at : at + CHUNK], device) for at in range(0, len(data), CHUNK))
        with torch.no_grad():
            right = sum((model.eval()(x.contiguous()).argmax(1) == y).sum() for x, y in parts)
        curves[-1][CLEAN] = int(right) / len(data)
        if self.threat:
            images, labels = to_tensors(data[:ATTACKED], device)
            criterion = Criterion(labels, len(data.classes) if rejects else None)
            curves[-1][UNDER_ATTACK] = _holding(model, images.contiguous(), criterion, self.threat)
        if find_best_epoch(curves) == len(curves):
            self.weights = {name: each.clone() for name, each in model.state_dict().items()}


def get_validation_score(row: dict[str, float]) -> float:
    return row.get(UNDER_ATTACK, row[CLEAN])


def find_best_epoch(curves: list[dict[str, float]]) -> int:
    """Counted from 1; of equals, the latest."""
    return max((get_validation_score(row), epoch) for epoch, row in enumerate(curves, 1))[1]


def _holding(model: nn.Module, images: Tensor, criterion: Criterion, threat: ThreatModel) -> float:
    generator = torch.Generator(images.device).manual_seed(0)
    batch, start = (
        Batch(images, criterion.labels, generator),
        threat.random_point(images, generator),
    )
    points = maximize_loss(
        model, batch, threat, start, STEP_SIZES, lambda s: -criterion.compute_margin(s)
    )
    with torch.no_grad():
        is_right = model.eval()(images).argmax(1) == criterion.labels
        return float((is_right & ~criterion.is_error(model(points).argmax(1))).float().mean())
