"""Read the mask of a threat model from a file. Needs no PyTorch."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from unmask.errors import InputError


def read_mask(path: str | Path) -> NDArray[np.bool_]:
    """Return an `.npy` array of booleans or of 0 and 1, or a black and white image as H×W.

    True, 1 and white mark the pixels that may change.
    """
    path = Path(path).expanduser()
    try:
        if path.suffix.lower() == ".npy":
            values, true_value = np.asarray(np.load(path, allow_pickle=False)), 1
        else:
            with Image.open(path) as image:
                values, true_value = np.asarray(image.convert("L")), 255
    except (OSError, ValueError, EOFError, Image.DecompressionBombError) as error:
        raise InputError(
            f"cannot read the mask {path} as an image or .npy file: {error}"
        ) from error
    if values.dtype.kind not in "uifb" or not np.isin(values, (0, true_value)).all():
        raise InputError(
            f"the mask {path} must contain only 0 and {true_value}, where {true_value} marks a "
            "pixel that may change; threshold it, and save an image as PNG"
        )
    return values.astype(bool)
