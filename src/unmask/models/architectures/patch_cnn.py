"""A small network on whitened 4×4 patches, shaped for robust accuracy per CPU second.

Robust features have low frequencies, so the patches lose little. Muon trains it without batch norm.
"""

from torch import Tensor, nn

from unmask.models.architectures.whitening import PatchWhitening

PATCH_SIZE = 4
COMPONENT_COUNT = 16


class ResidualConvolution(nn.Sequential):
    def __init__(self, channels: int) -> None:
        super().__init__(nn.Conv2d(channels, channels, 3, padding=1), nn.SiLU())

    def forward(self, features: Tensor) -> Tensor:
        residual: Tensor = super().forward(features)
        return features + residual


def build(
    shape: tuple[int, int, int],
    outputs: int,
    *,
    width: int = 32,
    blocks: int = 0,
    hidden: int = 256,
) -> nn.Module:
    """`blocks` is the number of residual convolutions, at an eighth of the image size."""
    channels, image_height, image_width = shape
    stride = 2 * PATCH_SIZE
    # Padded, because pixels beyond a multiple of the stride would be ignored.
    bottom, right = -image_height % stride, -image_width % stride
    position_count = (image_height + bottom) * (image_width + right) // stride**2
    return nn.Sequential(
        nn.ZeroPad2d((0, right, 0, bottom)) if bottom or right else nn.Identity(),
        PatchWhitening(channels, COMPONENT_COUNT, PATCH_SIZE),
        nn.Conv2d(COMPONENT_COUNT, width, 3, padding=1),
        nn.SiLU(),
        nn.Conv2d(width, 2 * width, 2, stride=2),
        nn.SiLU(),
        *(ResidualConvolution(2 * width) for _ in range(blocks)),
        nn.Flatten(),
        nn.Linear(2 * width * position_count, hidden),
        nn.SiLU(),
        nn.Linear(hidden, outputs),
    )
