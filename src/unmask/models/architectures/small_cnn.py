"""Two strided convolutions and two linear layers: seconds per epoch on one core."""

from torch import nn


def build(
    shape: tuple[int, int, int], outputs: int, *, width: int = 16, hidden: int = 100
) -> nn.Module:
    channels, image_height, image_width = shape
    return nn.Sequential(
        nn.Conv2d(channels, width, 4, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv2d(width, 2 * width, 4, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(2 * width * (image_height // 4) * (image_width // 4), hidden),
        nn.ReLU(),
        nn.Linear(hidden, outputs),
    )
