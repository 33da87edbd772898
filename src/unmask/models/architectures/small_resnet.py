"""A residual network with batch norm, small enough to train adversarially on a CPU."""

from torch import nn
from torchvision.models.resnet import BasicBlock


def build(shape: tuple[int, int, int], outputs: int, *, width: int = 16) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(shape[0], width, 4, stride=2, padding=1, bias=False),
        nn.BatchNorm2d(width),
        nn.ReLU(),
        _build_downsampling_block(width),
        _build_downsampling_block(2 * width),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(16 * width, outputs),
    )


def _build_downsampling_block(width: int) -> nn.Module:
    shortcut = nn.Sequential(
        nn.Conv2d(width, 2 * width, 1, stride=2, bias=False), nn.BatchNorm2d(2 * width)
    )
    block: nn.Module = BasicBlock(width, 2 * width, stride=2, downsample=shortcut)
    return block
