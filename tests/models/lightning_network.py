from torch import nn


def build_network():
    return nn.Sequential(nn.Conv2d(3, 2, 16, 16), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(8, 3))
