"""`pooled-cnn` for the real classes, and a smaller one that computes the dustbin's probability.

    p(dustbin | x) = sigmoid(g(x)),    p(class k | x) = (1 - sigmoid(g(x))) softmax(f(x))_k

The factorization is that of ProoD (Meinke, Bitterwolf and Hein 2022). Robust features ignore faint
detail, which distinguishes many outliers, so one network for both tasks is less robust.
"""

import torch
from torch import Tensor, nn

from unmask.models.architectures import pooled_cnn


class DustbinCNN(nn.Module):
    def __init__(self, detector: nn.Module, classifier: nn.Module) -> None:
        super().__init__()
        self.detector = detector
        self.classifier = classifier

    def forward(self, images: Tensor) -> Tensor:
        # The classifier runs last, because feature extraction reads the last convolution's branch.
        dustbin_log_odds, class_logits = self.detector(images), self.classifier(images)
        dustbin_logit = class_logits.logsumexp(1, keepdim=True) + dustbin_log_odds
        return torch.cat([class_logits, dustbin_logit], 1)


def build(
    shape: tuple[int, int, int],
    outputs: int,
    *,
    width: int = 8,
    hidden: int = 100,
    detector_width: int = 8,
    detector_hidden: int = 32,
) -> nn.Module:
    # Built first, so that a seed gives it the initial weights of a plain `pooled-cnn`.
    classifier = pooled_cnn.build(shape, outputs - 1, width=width, hidden=hidden)
    detector = pooled_cnn.build(shape, 1, width=detector_width, hidden=detector_hidden)
    return DustbinCNN(detector, classifier)
