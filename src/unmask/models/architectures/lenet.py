"""The LeNet of Abbasi et al., with the layers of cuda-convnet's "18%" network.

Pooling rounds down (28 → 13 → 6 → 2), which gives their 256 features.
"""

from torch import Tensor, nn
from torch.nn import functional as F

from unmask.errors import InputError

MIN_IMAGE_SIZE = 15


def build(shape: tuple[int, int, int], outputs: int) -> nn.Module:
    channels, height, width = shape
    if min(height, width) < MIN_IMAGE_SIZE:
        raise InputError(
            f"lenet needs images of at least {MIN_IMAGE_SIZE}×{MIN_IMAGE_SIZE} pixels, "
            f"got {height}×{width}; set data.size"
        )
    feature_height, feature_width = (height - 7) // 8, (width - 7) // 8
    return nn.Sequential(
        nn.Conv2d(channels, 32, 5, padding=2),
        nn.MaxPool2d(3, 2),  # before the ReLU, with which it commutes: a quarter of the cost
        nn.ReLU(),
        _LocalResponseNorm(),
        nn.Conv2d(32, 32, 5, padding=2),
        nn.ReLU(),
        nn.AvgPool2d(3, 2),
        _LocalResponseNorm(),
        nn.Conv2d(32, 64, 5, padding=2),
        nn.ReLU(),
        nn.AvgPool2d(3, 2),
        nn.Flatten(),
        nn.Dropout(),
        nn.Linear(64 * feature_height * feature_width, outputs),
    )


class _LocalResponseNorm(nn.Module):
    """x / (1 + 5e-5 mean x²)^0.75, over 3×3 pixels within each channel."""

    def forward(self, features: Tensor) -> Tensor:
        inverse_sqrt = (1 + 5e-5 * F.avg_pool2d(features * features, 3, 1, 1)).rsqrt()
        return (
            features * inverse_sqrt * inverse_sqrt.sqrt()
        )  # several times faster than a fractional power
