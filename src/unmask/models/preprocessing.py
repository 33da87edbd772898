"""The preprocessing that a model library publishes with its weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from PIL import Image

Normalization = tuple[tuple[float, ...], tuple[float, ...]]  # mean and std


@dataclass(frozen=True)
class Preprocessing:
    """A library's evaluation transform, split at the conversion to a tensor.

    Attributes:
        transform: The library's resize and crop, from one RGB image to another. It raises
            `InputError` if the weights could belong to versions with different transforms.
        size: The height and width of `transform`'s output.
        mean: The normalization's mean per channel, or None if the model normalizes its input.
        std: Its standard deviation per channel, or None likewise.
        applies_exif_orientation: Whether the library's image loader rotates by the EXIF tag.
    """

    transform: Callable[[Image.Image], Image.Image]
    size: tuple[int, int]
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    applies_exif_orientation: bool = False

    @classmethod
    def from_compose(
        cls, compose: Any, mean: Sequence[float] | None = None, std: Sequence[float] | None = None
    ) -> Self:
        """Take all steps of a torchvision `Compose` but the last, which converts to a tensor."""
        transform = type(compose)(compose.transforms[:-1])
        width, height = transform(Image.new("RGB", (1, 1))).size
        if mean is None or std is None:
            return cls(transform, (height, width))
        return cls(transform, (height, width), tuple(mean), tuple(std))
