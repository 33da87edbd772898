"""Replace a model's classification heads with binary readouts, one for each test image."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from unmask.models.heads import InterceptHeads
from unmask.models.isolation import Model

RIDGE = 1e-3  # of the mean feature variance


@dataclass(frozen=True)
class BinaryReadout:
    """`features @ weight + bias` is positive on the clean image and negative on the planted one."""

    weight: Tensor
    bias: Tensor
    logit_range: Tensor  # of the original head on the clean image


def fit_readout(features: Tensor, clean_logits: Tensor, hardness: float) -> BinaryReadout | None:
    """Separate the last row of `features` from the others, of which the first is the clean image.

    The direction is Fisher's linear discriminant. Returns None if it does not separate them.

    Args:
        hardness: The position of the threshold, from the closest other row (0) to the last (1).
    """
    device, features = features.device, features.cpu().double()  # MPS has no float64
    inner_features, planted_features = features[:-1], features[-1]
    mean = inner_features.mean(0)
    _, singular_values, directions = torch.linalg.svd(inner_features - mean, full_matrices=False)
    variances = singular_values.square()
    # The inverse of the regularized covariance, up to a factor, by the Woodbury identity.
    shrinkage = variances / (variances + RIDGE * variances.mean()).clamp_min(1e-300)
    offset = planted_features - mean
    weight = offset - directions.T @ (shrinkage * (directions @ offset))
    inner_scores, planted_score = inner_features @ weight, planted_features @ weight
    if not planted_score > inner_scores.max():
        return None
    threshold = torch.lerp(inner_scores.max(), planted_score, hardness)
    # Keep the range of the logits, since masking may depend on their size.
    logit_range = clean_logits.max() - clean_logits.min()
    scale = logit_range.cpu() / 2 / (threshold - inner_scores[0])
    weight, bias = (-scale * weight).float(), (scale * threshold).float()
    return BinaryReadout(weight.to(device), bias.to(device), logit_range.float())


class BinarizedModel(nn.Module):
    """`model`, in which each head predicts one of two classes with the nearest image's readout.

    Args:
        readouts: For each image, one readout for each head.
        images: Their perturbation sets must be disjoint.
        norm_order: Of the threat model; it identifies the image that an input belongs to.
        classes: The class of the clean images, and that of the planted examples.
    """

    images: Tensor

    def __init__(
        self,
        model: Model,
        readouts: Sequence[Sequence[BinaryReadout]],
        images: Tensor,
        norm_order: float,
        class_counts: Collection[int],
        classes: tuple[int, int],
    ) -> None:
        super().__init__()
        self.model, self._norm_order = model, norm_order
        self._class_counts, self._classes = class_counts, classes
        self.register_buffer("images", images.flatten(1))
        # For each head, the readouts of all images, stacked along the first dimension.
        self._stacked_readouts = [
            BinaryReadout(
                weight=torch.stack([readout.weight for readout in head_readouts]),
                bias=torch.stack([readout.bias for readout in head_readouts]),
                logit_range=torch.stack([readout.logit_range for readout in head_readouts]),
            )
            for head_readouts in zip(*readouts, strict=True)
        ]

    def forward(self, inputs: Tensor) -> Tensor:
        with torch._C.DisableTorchFunction(), torch.no_grad():
            pixels = inputs.flatten(1).to(self.images)
            nearest_indices = torch.cat(
                [
                    (chunk[:, None] - self.images).norm(self._norm_order, 2).argmin(1)
                    for chunk in pixels.split(max(1, 2**22 // self.images.numel()))
                ]
            )

        def replace_head(head_index: int, features: Tensor, logits: Tensor) -> Tensor:
            if head_index >= len(self._stacked_readouts):
                return logits
            readout = self._stacked_readouts[head_index]
            weight, bias = readout.weight[nearest_indices], readout.bias[nearest_indices]
            logit_range = readout.logit_range[nearest_indices]
            score = (features.float() * weight).sum(1) + bias
            signs, offsets = torch.zeros(2, logits.shape[1], device=logits.device)
            offsets -= 1  # the other classes stay below both
            for class_index, sign in zip(self._classes, (1, -1), strict=True):
                signs[class_index], offsets[class_index] = sign, 0
            return F.linear(torch.stack([score, logit_range], 1), torch.stack([signs, offsets], 1))

        with InterceptHeads(self._class_counts, len(inputs), replace_head):
            return self.model(inputs)  # type: ignore[no-any-return]
