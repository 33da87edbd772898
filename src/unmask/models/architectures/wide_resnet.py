"""WideResNet (Zagoruyko and Komodakis 2016): three stages of pre-activation blocks."""

from torch import nn

from unmask.errors import InputError
from unmask.models.architectures.preactivation import PreActivationBlock

ACTIVATIONS = {"relu": nn.ReLU, "silu": nn.SiLU}


def build(
    shape: tuple[int, int, int],
    outputs: int,
    *,
    depth: int = 28,
    width: int = 10,
    activation: str = "relu",
) -> nn.Module:
    if depth < 10 or (depth - 4) % 6:
        raise InputError(f"wide-resnet needs a depth of 6n + 4 (10, 16, 22, ...), got {depth}")
    if activation not in ACTIVATIONS:
        raise InputError(f"wide-resnet needs the activation relu or silu, got '{activation}'")
    layers: list[nn.Module] = [nn.Conv2d(shape[0], 16, 3, padding=1, bias=False)]
    channels, activation_class = 16, ACTIVATIONS[activation]
    for stage_index in range(3):
        stage_channels = 16 * width * 2**stage_index
        for block_index in range((depth - 4) // 6):
            stride = 2 if stage_index > 0 and block_index == 0 else 1
            layers.append(_build_block(channels, stage_channels, stride, activation_class))
            channels = stage_channels
    head = nn.BatchNorm2d(channels), activation_class(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, *head, nn.Linear(channels, outputs))


def _build_block(
    in_channels: int, out_channels: int, stride: int, activation_class: type[nn.Module]
) -> nn.Module:
    branch = nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False),
        nn.BatchNorm2d(out_channels),
        activation_class(),
        nn.Conv2d(out_channels, out_channels, 3, padding=1, bias=False),
    )
    activation = nn.Sequential(nn.BatchNorm2d(in_channels), activation_class())
    return PreActivationBlock(activation, branch, in_channels, out_channels, stride)
