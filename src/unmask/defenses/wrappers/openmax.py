"""OpenMax (Bendale and Boult 2016): move logits to an unknown class, the more the further they
lie from each class's mean.

    d_k = |f - mean_k| / 200 + 1 - cos(f, mean_k)
    f_k <- f_k (1 - W_k(d_k) (A + 1 - i) / A)    for the class ranked i <= A

W_k is a Weibull distribution fitted to the largest d_k of class k's correctly classified training
images, shifted so that the smallest is 10,000. Its shape is huge, so it is kept in logarithms.

pytorch-ood's version gives no gradients, and measures distances only to the classes that are
predicted somewhere in the batch, so that an answer depends on the other images.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from unmask.data.tensors import validate_images, validate_labels
from unmask.defenses.wrappers.threshold import Detector
from unmask.errors import InputError
from unmask.models.adapter.probing import compute_model_logits
from unmask.models.isolation import Model

SHIFT = 10_000


def openmax(model: Model, *, accept: float = 0.9, tail: int = 20, ranks: int = 10) -> Detector:
    """Fit it with training images too: `.fit(validation, images, labels)`."""
    if tail < 2 or ranks < 1:
        raise InputError("openmax needs a tail of at least 2 and at least 1 rank")
    return _OpenMax(model, accept, tail, ranks)


def fit_weibull(logs: Tensor) -> tuple[Tensor, Tensor]:
    """The likeliest shape and log scale, from the logarithms of a sample."""
    low, high = logs.new_tensor(-5.0), logs.new_tensor(30.0)
    for _ in range(60):  # the likelihood's slope falls with the shape
        shape = (middle := (low + high) / 2).exp()
        is_rising = 1 / shape + logs.mean() > (shape * logs).softmax(0) @ logs
        low, high = (middle, high) if is_rising else (low, middle)
    return shape, ((shape * logs).logsumexp(0) - logs.new_tensor(len(logs)).log()) / shape


class _OpenMax(Detector):
    means: Tensor
    weibulls: Tensor  # rows: each class's least distance in the tail, shape and log scale

    def __init__(self, model: Model, accept: float, tail: int, ranks: int) -> None:
        super().__init__(model, accept)
        self.tail, self.ranks = tail, ranks

    def fit_statistics(self, images: Any, labels: Any) -> None:
        if images is None or labels is None:
            raise InputError("openmax needs training images: fit(validation, images, labels)")
        logits = compute_model_logits(self.model, validate_images(images))
        labels = validate_labels(labels, len(logits)).to(logits.device)
        means, weibulls = [], []
        for label in range(logits.shape[1]):
            own = logits[(labels == label) & (logits.argmax(1) == label)]
            own = own.cpu().double()  # MPS has no float64
            if len(own) < 2:
                raise InputError(
                    f"openmax needs two correctly classified training images of class {label}"
                )
            means.append(own.mean(0))
            tail = _distances(own, means[-1][None]).flatten().sort().values[-self.tail :]
            weibulls.append(torch.stack([tail[0], *fit_weibull(_shifted_log(tail, tail[0]))]))
        self.register_buffer("means", torch.stack(means).to(logits))
        self.register_buffer("weibulls", torch.stack(weibulls, 1).to(logits))

    def recalibrate_logits(self, logits: Tensor) -> Tensor:
        least, shape, log_scale = self.weibulls
        exponent = shape * (_shifted_log(_distances(logits, self.means), least) - log_scale)
        outlying = -(-exponent.clamp_max(30).exp()).expm1()
        ranks = min(self.ranks, logits.shape[1])
        place = logits.argsort(1, descending=True).argsort(1)
        removed = logits * outlying * (1 - place / ranks).clamp_min(0)
        return torch.cat([logits - removed, removed.sum(1, keepdim=True)], 1)


def _distances(logits: Tensor, means: Tensor) -> Tensor:
    euclidean = torch.cdist(logits, means, compute_mode="donot_use_mm_for_euclid_dist")
    return euclidean / 200 + 1 - F.normalize(logits) @ F.normalize(means).T


def _shifted_log(distances: Tensor, least: Tensor) -> Tensor:
    """log(distance - least + SHIFT), less log(SHIFT), which would swallow its digits."""
    return ((distances - least) / SHIFT).log1p()
