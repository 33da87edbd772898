"""A fixed first layer that whitens image patches, as in airbench (Jordan 2024)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# Added to each eigenvalue. It is large, so that directions in which images vary by little more
# than a perturbation are not amplified.
EIGENVALUE_OFFSET = 0.1


class PatchWhitening(nn.Module):
    """Projects each non-overlapping patch onto its leading principal components.

    The trainer calls `fit` before the first step.
    """

    weight: Tensor
    bias: Tensor

    def __init__(self, in_channels: int, out_channels: int, patch_size: int) -> None:
        super().__init__()
        self.patch_size = patch_size
        weight = torch.eye(out_channels, in_channels * patch_size**2)
        self.register_buffer("weight", weight.view(-1, in_channels, patch_size, patch_size))
        self.register_buffer("bias", torch.zeros(out_channels))

    def fit(self, images: Tensor) -> None:
        """Compute the components of NCHW `images`, on a CPU, so that all devices agree."""
        size, component_count = self.patch_size, len(self.weight)
        images = F.pad(images.cpu(), (0, -images.shape[3] % size, 0, -images.shape[2] % size))
        patches = images.unfold(2, size, size).unfold(3, size, size)
        patches = patches.permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(0, 2).double()
        mean = patches.mean(0)
        centered = patches - mean
        eigenvalues, eigenvectors = torch.linalg.eigh(centered.T @ centered / len(patches))
        components = (eigenvectors / (eigenvalues + EIGENVALUE_OFFSET).sqrt()).T
        components = components[-component_count:]  # the eigenvalues are in ascending order
        self.weight.copy_(components.reshape(self.weight.shape))
        self.bias.copy_(-components @ mean)

    def forward(self, images: Tensor) -> Tensor:
        return F.conv2d(images, self.weight, self.bias, (self.patch_size,) * 2, (0, 0), (1, 1), 1)
