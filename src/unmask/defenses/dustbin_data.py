"""Blend each image with its nearest neighbour of another class (Abbasi et al.).

Load a set of outliers from Python, as the pipeline does.

Pair images that a naive network finds alike, yet rightly puts in different classes.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from unmask.data.image_dataset import ImageDataset, Pixels
from unmask.data.splits import create_seen_images, load_outlier_splits
from unmask.data.tensors import (
    to_image_dataset,
    to_nchw_float,
    to_nhwc_array,
    to_tensors,
    validate_images,
)
from unmask.errors import InputError, UnmaskError
from unmask.models.features import extract_features

BLOCK_VALUES = 2**24  # distances held at once


def find_nearest_of_other_class(features: Tensor, labels: Tensor, rows: Tensor) -> Tensor:
    return find_nearest_neighbors(features, rows, lambda block: labels[block, None] == labels)


@torch.no_grad()
def find_nearest_neighbors(
    features: Tensor, rows: Tensor, is_barred: Callable[[Tensor], Tensor]
) -> Tensor:
    """For each of `rows`, the closest row, by Euclidean distance, that it is not barred from."""
    features = features - features.mean(0)  # centred, so that the expansion below keeps its digits
    squares = features.square().sum(1)
    partners = torch.empty_like(rows)
    size = max(1, BLOCK_VALUES // len(features))
    room = features.new_empty(min(size, len(rows)), len(features))  # new memory is slow to touch
    for block, found in zip(rows.split(size), partners.split(size), strict=True):
        distances = torch.addmm(
            squares, features[block], features.T, alpha=-2, out=room[: len(block)]
        )
        found.copy_(distances.masked_fill_(is_barred(block), torch.inf).argmin(1))
    return partners


def interpolate_images(first: Pixels, second: Pixels) -> Pixels:
    mean: Pixels = (first.astype(np.float32) + second) / 2
    return mean.round().astype(np.uint8) if first.dtype == np.uint8 else mean


def load_outliers(
    source: str | Path,
    like: Any,
    *,
    keep: Sequence[str] | str = (),
    drop: Sequence[str] | str = (),
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """Images to train on and images to test, shaped like the test images `like`, and sharing none
    with each other or, for training, with those. `options` are the keys of an `outliers` entry."""
    like = validate_images(like)
    seen = create_seen_images(tested := to_nhwc_array(like.float()))
    keep, drop = ([names] if isinstance(names, str) else names for names in (keep, drop))
    splits = load_outlier_splits(
        str(source), tested.shape[1:], seen, keep=keep, drop=drop, **options
    )
    train, test = (to_tensors(splits[name], like.device)[0] for name in ("train", "test"))
    return train, test


CHUNK_VALUES = 2**24


def interpolate(naive: nn.Module, images: Any, labels: Any, count: int, *, seed: int = 0) -> Tensor:
    """Up to `count` blends of two classes, for a dustbin to train on."""
    if count < 1:
        raise InputError(f"count {count} must be positive")
    pairs = find_cross_class_neighbors(
        naive, to_image_dataset(images, labels), count, seed, images.device
    )
    return to_nchw_float(torch.as_tensor(interpolate_images(*pairs), device=images.device))


def find_cross_class_neighbors(
    naive: nn.Module,
    data: ImageDataset,
    count: int,
    seed: int = 0,
    device: torch.device | str = "cpu",
    progress: Callable[[float], None] = lambda _: None,
) -> tuple[Pixels, Pixels]:
    """Up to `count` random images, and each one's nearest neighbour of another class."""
    right, features = [], []
    for start in range(0, len(data), chunk := max(1, CHUNK_VALUES // data.images[0].size)):
        images, labels = to_tensors(data[start : start + chunk], device)
        scores, found = extract_features(naive, images)
        right.append(scores.argmax(1).to(device) == labels)
        features.append(found.to(device)[right[-1]])
        progress(0.5 * start / len(data))
    data = data[torch.cat(right).cpu().numpy()]
    if len(np.unique(data.labels)) < 2:
        raise UnmaskError("the naive network gets fewer than two classes right; train it longer")
    rows = np.random.default_rng(seed).permutation(len(data))[:count]
    partners = find_nearest_of_other_class(
        torch.cat(features), *(torch.as_tensor(each, device=device) for each in (data.labels, rows))
    )
    return data.images[rows], data.images[partners.cpu().numpy()]
