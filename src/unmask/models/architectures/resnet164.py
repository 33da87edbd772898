"""The pre-activation bottleneck ResNet (He et al. 2016): 18 blocks in each of three stages."""

from torch import nn

from unmask.errors import InputError
from unmask.models.architectures.preactivation import PreActivationBlock


def build(shape: tuple[int, int, int], outputs: int, *, depth: int = 164) -> nn.Module:
    if depth < 11 or (depth - 2) % 9:
        raise InputError(f"resnet164 needs a depth of 9n + 2 (11, 20, 29, ...), got {depth}")
    layers: list[nn.Module] = [nn.Conv2d(shape[0], 16, 3, padding=1, bias=False)]
    channels = 16
    for stage_index in range(3):
        stage_channels = 64 * 2**stage_index
        for block_index in range((depth - 2) // 9):
            stride = 2 if stage_index > 0 and block_index == 0 else 1
            layers.append(_build_bottleneck(channels, stage_channels, stride))
            channels = stage_channels
    head = _build_activation(channels), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, *head, nn.Linear(channels, outputs))


def _build_activation(channels: int) -> nn.Module:
    return nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU())


def _build_bottleneck(in_channels: int, out_channels: int, stride: int) -> nn.Module:
    bottleneck_channels = out_channels // 4
    branch = nn.Sequential(
        nn.Conv2d(in_channels, bottleneck_channels, 1, bias=False),
        _build_activation(bottleneck_channels),
        nn.Conv2d(bottleneck_channels, bottleneck_channels, 3, stride, 1, bias=False),
        _build_activation(bottleneck_channels),
        nn.Conv2d(bottleneck_channels, out_channels, 1, bias=False),
    )
    return PreActivationBlock(
        _build_activation(in_channels), branch, in_channels, out_channels, stride
    )
