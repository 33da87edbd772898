"""torchvision's ResNet-18, with the CIFAR stem: a 3×3 convolution and no max-pooling."""

from torch import nn
from torchvision.models import resnet18


def build(shape: tuple[int, int, int], outputs: int) -> nn.Module:
    model: nn.Module = resnet18(num_classes=outputs)
    model.conv1 = nn.Conv2d(shape[0], 64, 3, padding=1, bias=False)
    model.maxpool = nn.Identity()
    return model
