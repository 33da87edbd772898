"""Network-in-Network (Lin, Chen and Yan 2014), with batch norm.

It has three convolutions, each followed by two 1×1 convolutions, and global average pooling.
"""

from torch import nn


def build(shape: tuple[int, int, int], outputs: int, *, width: int = 192) -> nn.Module:
    middle_width, output_width = max(1, width * 5 // 6), max(1, width // 2)
    return nn.Sequential(
        *_build_block(5, shape[0], width, middle_width, output_width),
        nn.MaxPool2d(3, 2, 1),
        nn.Dropout(),
        *_build_block(5, output_width, width, width, width),
        nn.AvgPool2d(3, 2, 1),
        nn.Dropout(),
        *_build_block(3, width, width, width),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(width, outputs),  # the last 1×1 convolution, which commutes with the pooling
    )


def _build_block(kernel_size: int, in_channels: int, *widths: int) -> list[nn.Module]:
    """Return a convolution per width, of `kernel_size` first and then 1×1, with norm and ReLU."""
    layers: list[nn.Module] = []
    for width in widths:
        convolution = nn.Conv2d(
            in_channels, width, kernel_size, padding=kernel_size // 2, bias=False
        )
        layers += [convolution, nn.BatchNorm2d(width), nn.ReLU()]
        in_channels, kernel_size = width, 1
    return layers
