"""torchvision's VGG-16 with batch norm, and hidden layers of 512 for 32-pixel images."""

from torch import nn
from torchvision.models.vgg import cfgs, make_layers

from unmask.models.normalization import MeanImage


def build(shape: tuple[int, int, int], outputs: int, *, center: bool = False) -> nn.Module:
    """Build VGG-16. With `center`, it subtracts the mean training image, as Abbasi et al. do."""
    features = make_layers(cfgs["D"], batch_norm=True)
    features[0] = nn.Conv2d(shape[0], 64, 3, padding=1)
    for layer in features:
        if isinstance(layer, nn.MaxPool2d):
            layer.ceil_mode = True  # rounding down five times would reduce 28 pixels to 0
    if center:
        features.insert(0, MeanImage(shape))
    hidden_layers: list[nn.Module] = []
    for _ in range(2):
        hidden_layers += [nn.Linear(512, 512), nn.ReLU(), nn.Dropout()]
    return nn.Sequential(
        features, nn.AdaptiveAvgPool2d(1), nn.Flatten(), *hidden_layers, nn.Linear(512, outputs)
    )
