"""Input normalization as part of the model, so that attacks operate on pixels in [0, 1]."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from unmask.errors import InputError
from unmask.models.exported.program import unwrap_program


class Normalized(nn.Module):
    """A classifier that normalizes its input: `model((images - mean) / std)`.

    Wrap a network that expects normalized input in it, so that ε is measured on pixels in [0, 1].

    Args:
        model: A module or function from normalized NCHW images to class scores.
        mean: One value for all channels, or one per channel, for pixels in [0, 1].
        std: The standard deviation, in the same form as `mean`.

    Raises:
        InputError: `std` is not positive, or a value of `mean` or `std` exceeds 2, which indicates
            pixels in [0, 255].
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        model: Callable[[Tensor], Tensor],
        mean: Sequence[float] | float,
        std: Sequence[float] | float,
    ) -> None:
        super().__init__()
        model = unwrap_program(model)
        self.model: Callable[[Tensor], Tensor] = model
        parameter = next(model.parameters(), None) if isinstance(model, nn.Module) else None
        template = torch.empty(0) if parameter is None else parameter  # for the device and dtype
        for name, values in (("mean", mean), ("std", std)):
            buffer = template.new_tensor(values).view(1, -1, 1, 1)
            self.register_buffer(name, buffer, persistent=False)
        if (self.std <= 0).any():
            raise InputError(f"std {std} must be positive")
        if max(self.mean.max(), self.std.max()) > 2:
            raise InputError(
                f"mean {mean} and std {std} must be for pixels in [0, 1]; divide by 255"
            )

    def forward(self, images: Tensor) -> Tensor:
        """Classify `images`.

        Args:
            images: Float NCHW images in [0, 1].

        Returns:
            The outputs of `model` for the normalized images.

        Raises:
            InputError: The length of `mean` or `std` is neither 1 nor the channel count.
        """
        invalid_lengths = {self.mean.numel(), self.std.numel()} - {1, images.shape[1]}
        if invalid_lengths:
            raise InputError(
                f"mean or std has {invalid_lengths.pop()} values, but the images have "
                f"{images.shape[1]} channel(s)"
            )
        return self.model((images - self.mean) / self.std)


class MeanImage(nn.Module):
    """A first layer that subtracts the mean training image. The trainer sets `mean`."""

    mean: Tensor

    def __init__(self, shape: tuple[int, int, int]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape))

    def forward(self, images: Tensor) -> Tensor:
        return images - self.mean
