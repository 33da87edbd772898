"""The residual block of He et al. (2016), with norm and activation before the convolutions."""

from torch import Tensor, nn


class PreActivationBlock(nn.Module):
    def __init__(
        self,
        activation: nn.Module,
        branch: nn.Module,
        in_channels: int,
        out_channels: int,
        stride: int,
    ) -> None:
        super().__init__()
        self.activate, self.branch = activation, branch
        self.shortcut = (
            nn.Conv2d(in_channels, out_channels, 1, stride, bias=False)
            if in_channels != out_channels
            else None
        )

    def forward(self, features: Tensor) -> Tensor:
        activated = self.activate(features)
        residual: Tensor = self.branch(activated)
        identity: Tensor = self.shortcut(activated) if self.shortcut else features
        return residual + identity
