"""Build any classifier of timm or torchvision, untrained.

Options may come from an untrusted checkpoint, so none is forwarded to the library: some would make
it read or download a file.
"""

from typing import Any

from torch import Tensor, nn

from unmask.models.zoos.timm_models import check_timm_name
from unmask.models.zoos.torchvision_models import check_torchvision_name


def from_timm(shape: tuple[int, int, int], outputs: int, *, name: str) -> nn.Module:
    import timm

    check_timm_name(name)
    config = timm.models.get_pretrained_cfg(name)
    options: dict[str, Any] = {}
    if config and config.fixed_input_size:
        options = {"img_size": shape[1:]}
    return timm.create_model(name, num_classes=outputs, in_chans=shape[0], **options)


def from_torchvision(shape: tuple[int, int, int], outputs: int, *, name: str) -> nn.Module:
    from torchvision import models

    check_torchvision_name(name)
    options: dict[str, object] = {}
    if name in ("googlenet", "inception_v3"):  # auxiliary heads would make the output a tuple
        options = {"aux_logits": False, "init_weights": True}
    elif name.startswith("vit_"):
        options = {"image_size": shape[1]}
    model: nn.Module = models.get_model(name, num_classes=outputs, **options)
    return nn.Sequential(_GrayscaleToRgb(), model) if shape[0] == 1 else model


def resnet50(shape: tuple[int, int, int], outputs: int) -> nn.Module:
    """Build torchvision's ResNet-50, with the ImageNet stem."""
    return from_torchvision(shape, outputs, name="resnet50")


class _GrayscaleToRgb(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return images.expand(-1, 3, -1, -1)
