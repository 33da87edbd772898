"""Architectures of published checkpoints, so that their weights can be loaded.

The checkpoints belong to their authors and are not part of this repository:
docs/benchmarks.md says where each comes from.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def build_mnist_net() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 4, 2, 1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 4, 2, 1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(1568, 100),
        nn.ReLU(),
        nn.Linear(100, 10),
    )


def build_tiny_mnist_net() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 4, 5, 2, 2),
        nn.ReLU(),
        nn.Conv2d(4, 8, 5, 2, 2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(392, 128),
        nn.ReLU(),
        nn.Linear(128, 10),
    )


class PaddedBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.padding = (outputs - inputs) // 2
        self.conv1 = nn.Conv2d(inputs, outputs, 3, outputs // inputs, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        branch = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)))))
        if self.padding:
            x = F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.padding, self.padding))
        return F.relu(branch + x)


class ResNet20(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 16, 3, 1, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(16)
        self.layer1, self.layer2, self.layer3 = (
            nn.Sequential(PaddedBlock(a, b), PaddedBlock(b, b), PaddedBlock(b, b))
            for a, b in ((16, 16), (16, 32), (32, 64))
        )
        self.linear = nn.Linear(64, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = F.relu(self.bn1(self.conv1(x)))
        return self.linear(self.layer3(self.layer2(self.layer1(x))).mean((2, 3)))


class PlainBlock(nn.Module):
    def __init__(self, inputs: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, 32, 3, stride, 1)
        self.conv2 = nn.Conv2d(32, 32, 3, 1, 1)
        self.shortcut = nn.Sequential(*([nn.Conv2d(inputs, 32, 1, 2)] if stride == 2 else []))

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.conv2(F.relu(self.conv1(x))) + self.shortcut(x))


class ResNet4B(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 16, 3, 2, 1)
        self.layer1 = nn.Sequential(PlainBlock(16, 2), PlainBlock(32, 1))
        self.layer2 = nn.Sequential(PlainBlock(32, 2), PlainBlock(32, 1))
        self.linear1 = nn.Linear(512, 100)
        self.linear2 = nn.Linear(100, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = self.layer2(self.layer1(F.relu(self.conv1(x))))
        return self.linear2(F.relu(self.linear1(torch.flatten(x, 1))))
