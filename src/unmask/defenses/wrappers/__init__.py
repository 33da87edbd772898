"""Inference-time defenses, which wrap a trained network. `WrapperFactory` is their interface."""

from typing import Any, Protocol

from torch import nn


class WrapperFactory(Protocol):
    """A wrapper function, which the `wrap` key of `params.yaml` names as `file.py:function`.

    Example:
        ```python
        def average_pooling(model, *, size=3):
            return nn.Sequential(nn.AvgPool2d(size, stride=1, padding=size // 2), model)
        ```
    """

    def __call__(self, model: nn.Module, /, *inputs: Any, **options: Any) -> nn.Module:
        """Wrap `model` in the defense.

        Args:
            model: The trained network, from N×C×H×W images in [0, 1] to logits.
            *inputs: The function requests each input by the name of a positional parameter: `eps`
                is the per-pixel perturbation budget, and `pool` a tensor of training images,
                classes × images × C × H × W.
            **options: The function's keyword-only parameters, which users may set.

        Returns:
            The defended model, from images to class scores.

        Raises:
            InputError: If an option is invalid.
        """
