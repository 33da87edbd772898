"""A faster way from a network's first convolution back to the image, on CPUs.

oneDNN vectorises that gradient over the image's channels, of which there are one or three. In a
small network it is then half of the whole backward pass.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

LANES = 8  # float32 values in an AVX2 register; a partly filled one is slower than a full one


class ImageTensor(Tensor):
    """Follows a batch through any preprocessing, as far as the first convolution.

    That convolution gives no weight gradients, so this is only for attacks.
    """

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func is torch.conv2d and not kwargs and _is_plain(*args):
                return _ThinConvolution.apply(*args[:5])
            output = func(*args, **(kwargs or {}))
            is_image = type(output) is Tensor and output.ndim == 4 and output.shape[1] <= 4
            return output.as_subclass(cls) if is_image and func is not torch.conv2d else output


def _is_plain(images: Tensor, weight: Tensor, *rest: Any) -> bool:
    """As `nn.Conv2d` calls it, with one stride, zero padding, no dilation and no groups."""
    match rest:
        case (_, (down, across), (int(), int()), (1, 1), 1):
            return bool(down == across) and type(weight) is not ImageTensor and images.is_cpu
    return False


class _ThinConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, weight: Tensor, *how: Any) -> Tensor:
        ctx.weight, ctx.size, ctx.stride, ctx.padding = weight, images.shape[2:], how[1][0], how[2]
        return F.conv2d(images, weight, *how)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        found = compute_image_gradient(
            gradient, ctx.weight.to(gradient.dtype), ctx.size, ctx.stride, ctx.padding
        )
        return found, None, None, None, None


def compute_image_gradient(
    gradient: Tensor, weight: Tensor, size: tuple[int, int], stride: int, padding: tuple[int, int]
) -> Tensor:
    outputs, channels, *kernel = weight.shape
    if stride == 1 or channels == 1:  # one matrix product gives every patch; add them up
        patches = weight.flatten(1).T.expand(len(gradient), -1, -1).bmm(gradient.flatten(2))
        return F.fold(patches, size, (kernel[0], kernel[1]), padding=padding, stride=stride)
    # Each offset within a stride is a convolution of its own, so together they fill more lanes.
    rows, columns = (-(-side // stride) for side in kernel)
    weight = F.pad(weight, (0, columns * stride - kernel[1], 0, rows * stride - kernel[0]))
    weight = weight.reshape(outputs, channels, rows, stride, columns, stride).flip(2, 4)
    weight = weight.permute(3, 5, 1, 0, 2, 4).reshape(-1, outputs, rows, columns)
    filled = F.pad(weight, (0,) * 7 + (-len(weight) % LANES,))
    offsets = F.conv2d(gradient, filled, padding=(rows - 1, columns - 1))
    offsets = offsets[:, : len(weight)].permute(0, 2, 3, 1)
    # Interleaved by hand, which takes a third of the time of `pixel_shuffle`.
    count, down, across, _ = offsets.shape
    offsets = offsets.reshape(count, down, across, stride, -1).transpose(2, 3)
    padded = offsets.reshape(count, down * stride, across * stride, channels).permute(0, 3, 1, 2)
    beyond = [size[axis] + padding[axis] - padded.shape[2 + axis] for axis in (0, 1)]
    return F.pad(padded, (-padding[1], beyond[1], -padding[0], beyond[0]))
