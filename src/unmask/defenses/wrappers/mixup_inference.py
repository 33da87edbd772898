"""Mixup Inference (Pang, Xu and Zhu 2020): average p(λx + (1 - λ)s) over random pool images s.

`pl` samples s from the predicted class, and `ol` from the other classes. `combined` returns the
`pl` average, unless that lowers the top probability by 0.2 or more; then it returns the `ol` one.
"""

from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from unmask.errors import InputError
from unmask.models.isolation import Model
from unmask.models.outputs import compute_scores


class _MixingConfig(NamedTuple):
    image_weight: float  # λ
    sample_count: int


MODES = ("combined", "pl", "ol")
SINGLE_MODE_CONFIG = _MixingConfig(image_weight=0.5, sample_count=30)
COMBINED_PL_CONFIG = _MixingConfig(image_weight=0.5, sample_count=5)
COMBINED_OL_CONFIG = _MixingConfig(image_weight=0.4, sample_count=15)
CONFIDENCE_DROP_THRESHOLD = 0.2


def mixup_inference(
    model: Model, pool: Tensor, *, mode: Literal["combined", "pl", "ol"] = "combined"
) -> nn.Module:
    """Average a model's probabilities over mixtures of its input with random pool images.

    Args:
        model: A model from images to logits.
        pool: Floats in [0, 1], classes × images × C × H × W. Use training images, never test
            images.
        mode: `"pl"` samples pool images of the predicted class, and `"ol"` of the other classes.
            `"combined"` uses `"ol"` for inputs whose top probability drops by 0.2 or more under
            `"pl"`, and `"pl"` for the rest.

    Returns:
        A stochastic model that outputs log-probabilities.

    Raises:
        InputError: If `mode` is unknown, or `pool` is not a five-dimensional float tensor.
    """
    if mode not in MODES:
        raise InputError(f"mode '{mode}' must be one of {', '.join(MODES)}")
    if pool.ndim != 5 or not pool.is_floating_point():
        raise InputError("pool must hold floats in [0, 1], as classes × images × C × H × W")
    return _MixupInference(model, pool, mode)


class _MixupInference(nn.Module):
    pool: Tensor

    def __init__(self, model: Model, pool: Tensor, mode: str) -> None:
        super().__init__()
        self.model = model
        self.mode = mode
        self.register_buffer("pool", pool, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        unmixed_outputs = compute_scores(self.model, images).detach().log_softmax(1)
        # A reject class is excluded, because it has no pool images.
        predictions = unmixed_outputs[:, : len(self.pool)].argmax(1)
        if self.mode != "combined":
            return self._average_mixtures(images, predictions, self.mode, SINGLE_MODE_CONFIG)
        pl_outputs = self._average_mixtures(images, predictions, "pl", COMBINED_PL_CONFIG)
        confidence_drops = unmixed_outputs.amax(1).exp() - pl_outputs.detach().amax(1).exp()
        detected_indices = (confidence_drops >= CONFIDENCE_DROP_THRESHOLD).nonzero().flatten()
        if not len(detected_indices):
            return pl_outputs
        ol_outputs = self._average_mixtures(
            images[detected_indices], predictions[detected_indices], "ol", COMBINED_OL_CONFIG
        )
        return pl_outputs.index_copy(0, detected_indices, ol_outputs)

    def _average_mixtures(
        self, images: Tensor, predictions: Tensor, mode: str, config: _MixingConfig
    ) -> Tensor:
        """Return the logarithm of the mean probabilities over the sampled mixtures."""
        class_count, images_per_class = self.pool.shape[:2]
        log_probabilities = []
        for _ in range(config.sample_count):
            class_offsets = torch.randint_like(predictions, 1, class_count) if mode == "ol" else 0
            class_indices = (predictions + class_offsets) % class_count
            image_indices = torch.randint_like(predictions, images_per_class)
            mixtures = images.lerp(self.pool[class_indices, image_indices], 1 - config.image_weight)
            log_probabilities.append(compute_scores(self.model, mixtures).log_softmax(1))
        return torch.stack(log_probabilities).logsumexp(0).log_softmax(1)
