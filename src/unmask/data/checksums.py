"""Per-image checksums that identify images up to float32 rounding."""

import hashlib

import numpy as np
from torch import Tensor

CHECKSUM_DECIMALS = 4


def compute_image_checksums(images: Tensor) -> list[float]:
    """Return a sum of each NCHW image's pixels with fixed pseudorandom signs.

    Unlike a hash, it barely changes when another processor rounds a resized image differently.
    """
    value_count = images[0].numel()
    random_bytes = np.frombuffer(hashlib.shake_128(b"unmask").digest(value_count), np.uint8)
    signs = np.where(random_bytes % 2, 1.0, -1.0)
    return [
        round(float((image.numpy().ravel() * signs).sum()), CHECKSUM_DECIMALS)
        for image in images.float().cpu()
    ]
