"""Decode image files to 8-bit pixels."""

import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

import numpy as np
from PIL import ExifTags, Image

from unmask.data.image_dataset import Pixels, to_uint8
from unmask.errors import InputError

MAX_PIXELS = 80_000_000
SAME_COLOR_TOLERANCE = 32
# ImageOps.exif_transpose also rewrites the other tags, and fails on those of a wrong type.
EXIF_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

ImageTransform = Callable[[Image.Image], Image.Image]


@dataclass(frozen=True)
class Decoder:
    """Decodes image files.

    Attributes:
        transform: Applied to each image in RGB, such as a model library's resize and crop.
        applies_exif_orientation: Whether images are first rotated by their EXIF tag.
    """

    transform: ImageTransform | None = None
    applies_exif_orientation: bool = True

    def decode(self, file: str | IO[bytes], is_gray: bool = False) -> Pixels:
        with _open_image(file) as stored:
            stored.load()
            image = _resolve_transparency(_convert_to_8_bits(stored))
            image = image.convert("L" if is_gray and not self.transform else "RGB")
            if self.applies_exif_orientation:
                orientation = stored.getexif().get(ExifTags.Base.Orientation, 1)
                if orientation in EXIF_TRANSPOSITIONS:
                    image = image.transpose(EXIF_TRANSPOSITIONS[orientation])
        return np.atleast_3d(np.asarray(self.transform(image) if self.transform else image))


DEFAULT_DECODER = Decoder()


def is_gray_file(file: str) -> bool:
    with _open_image(file) as image:
        return image.mode != "P" and Image.getmodebase(image.mode) == "L"


@contextmanager
def _open_image(file: str | IO[bytes]) -> Iterator[Image.Image]:
    malformed = (OSError, ValueError, TypeError, SyntaxError, EOFError, struct.error)
    try:
        with Image.open(file) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it exceeds the limit of {MAX_PIXELS:,} pixels")
            yield image
    except (*malformed, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {file}: {error}") from error


def _convert_to_8_bits(image: Image.Image) -> Image.Image:
    """Scale 16-bit and floating-point pixels, which `convert` would clip or truncate."""
    is_float = image.mode == "F"
    if not (is_float or image.mode.startswith("I")):
        return image
    pixels, limit = np.asarray(image), 255 if is_float else 65535
    if not 0 <= pixels.min() <= pixels.max() <= limit:
        raise ValueError(
            f"its pixels span [{pixels.min():.7g}, {pixels.max():.7g}]; "
            f"scale them to [0, {1 if is_float else limit}]"
        )
    if not is_float:
        return Image.fromarray((pixels / 257).round().astype(np.uint8))
    # Resampling can push pixels of [0, 1] slightly above 1.
    return Image.fromarray(to_uint8(pixels)) if pixels.max() < 2 else image


def _resolve_transparency(image: Image.Image) -> Image.Image:
    """Composite on a contrasting background if dropping alpha would erase the foreground.

    Otherwise alpha is dropped, as in the loaders of torchvision and timm.
    """
    if not image.has_transparency_data:
        return image
    rgba = image.convert("RGBA")
    pixels = np.asarray(rgba)
    is_background = pixels[..., 3] == pixels[..., 3].min()
    if is_background.all():
        return rgba
    background_color = np.median(pixels[is_background][:, :3], axis=0)
    contrast = np.abs(pixels[~is_background][:, :3] - background_color).max(axis=1)
    if np.median(contrast) > SAME_COLOR_TOLERANCE:
        return rgba
    canvas = Image.new("RGBA", rgba.size, "white" if background_color.mean() < 128 else "black")
    return Image.alpha_composite(canvas, rgba)
