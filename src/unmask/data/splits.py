"""Choose classes, bring images to one shape, and split them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unmask.data.arrays import check_not_black
from unmask.data.class_filter import resolve_kept_labels, select_classes
from unmask.data.image_dataset import ImageDataset, ImageStream, Pixels, resize_and_crop, to_uint8
from unmask.data.labels import ClassTable
from unmask.data.sources.dataset import Dataset
from unmask.data.sources.decoding import DEFAULT_DECODER, Decoder, ImageTransform
from unmask.data.sources.directory_listing import join_names
from unmask.data.sources.file_list import open_listed_dataset
from unmask.data.sources.resolver import open_dataset
from unmask.errors import InputError

SPLIT_SEED = 0  # every training seed sees the same split


@dataclass(frozen=True)
class PreparedDataset:
    splits: dict[str, ImageDataset]
    class_table: ClassTable
    description: list[str]


@dataclass(frozen=True)
class _SplitPlan:
    dataset: Dataset
    class_table: ClassTable
    pool: ImageStream  # the selected classes of `dataset.train`
    official_test: ImageStream | None
    rows: NDArray[np.int64]  # of `pool`: held-out test images, then validation, then training
    validation_start: int
    train_start: int


def load_splits(source: str, **options: Any) -> dict[str, ImageDataset]:
    """Return the splits of `prepare_task`."""
    return prepare_splits(source, **options).splits


def prepare_splits(
    source: str,
    *,
    size: Sequence[int] | None = None,
    crop: float = 1.0,
    channels: int | None = None,
    **selection: Any,
) -> PreparedDataset:
    """Load the splits for the pipeline's `data` parameters.

    An official or listed test set stays whole and in order; otherwise `test` images are held out.
    Only the images that some split needs are kept in memory. `selection` has the keywords of
    `_plan_splits`.
    """
    plan = _plan_splits(source, DEFAULT_DECODER, **selection)
    loaded = _loaded(plan.pool, plan.rows, size, channels, crop) if len(plan.rows) else None
    channels = loaded.images.shape[3] if loaded else channels
    official = plan.official_test
    test = _shaped(official, size, channels, crop).load() if official else None
    loaded = loaded or (test and test[:0])
    assert loaded is not None
    splits = {
        "train": loaded[plan.train_start :],
        "validation": loaded[plan.validation_start : plan.train_start],
        "test": test or loaded[: plan.validation_start],
    }
    if splits["test"].images.shape[1:] != loaded.images.shape[1:]:
        raise InputError(f"the test and training images of {source} differ in size; set data.size")
    if plan.dataset.train.is_image_files:
        check_not_black(source, [split.images for split in splits.values() if len(split)])
    sizes = {name: len(split) for name, split in splits.items()}
    if not official:
        sizes["test (held out)"] = sizes.pop("test")
    return PreparedDataset(splits, plan.class_table, plan.dataset.describe(loaded.classes, sizes))


def load_test_split(
    transform: ImageTransform, applies_exif_orientation: bool, /, source: str, **options: Any
) -> ImageDataset:
    """Return the images of `task_splits(source, **options)["test"]`, preprocessed by `transform`.

    They are RGB: `transform` replaces `size`, `crop` and `channels`. It does not apply to arrays,
    which are returned as `task_splits` does.
    """
    selection = {key: options[key] for key in options.keys() - {"size", "crop", "channels"}}
    plan = _plan_splits(source, Decoder(transform, applies_exif_orientation), **selection)
    origin = plan.dataset.test if plan.official_test else plan.dataset.train
    if not (origin and origin.is_image_files):
        return load_splits(source, **options)["test"]
    if plan.official_test:
        return plan.official_test.load()
    return _loaded(plan.pool, plan.rows[: plan.validation_start], None, None)


def _plan_splits(
    source: str,
    decoder: Decoder,
    *,
    keep: Sequence[str] = (),
    drop: Sequence[str] = (),
    train: int | None = None,
    validation: int = 0,
    test: int = 1000,
    test_list: str | None = None,
) -> _SplitPlan:
    if test_list:
        dataset = open_listed_dataset(Path(source).expanduser(), test_list, decoder)
    else:
        dataset = open_dataset(source, decoder)
    if dataset.test is not None and not dataset.has_common_classes:
        names = [dataset.test.classes[label] for label in np.unique(dataset.test.labels)]
        unknown = [name for name in names if name not in dataset.train.classes]
        raise InputError(
            f"the test images of {source} have classes that the training images lack "
            f"({join_names(unknown or names)}); both splits need the same class names"
        )
    kept_labels = resolve_kept_labels(dataset.train, keep, drop)
    pool = select_classes(dataset.train, kept_labels)
    official_test = select_classes(dataset.test, kept_labels) if dataset.test else None
    if train != 0 and len(np.unique(pool.labels)) < 2:
        raise InputError(
            f"{source} must keep at least two classes, each in a directory of its own, "
            f"but has: {join_names(pool.classes) or 'none'}"
        )
    validation_start = 0 if official_test else test
    train_start = validation_start + validation
    if train_start + (train != 0) > len(pool):
        raise InputError(
            f"{source} has {len(pool)} images, and holding out {train_start} leaves none to train "
            "on; lower data.test or data.validation"
        )
    order = np.random.default_rng(SPLIT_SEED).permutation(len(pool))
    rows = order[: None if train is None else train_start + train]
    table = ClassTable.from_stream(dataset.train, kept_labels)
    return _SplitPlan(dataset, table, pool, official_test, rows, validation_start, train_start)


def create_seen_images(images: Pixels) -> dict[str, set[bytes]]:
    """What `outlier_splits` starts from: the task's test images may not be trained on."""
    return {"train": set(), "test": {each.tobytes() for each in to_uint8(images)}}


def load_outlier_splits(
    source: str, shape: Sequence[int], seen: dict[str, set[bytes]], **options: Any
) -> dict[str, ImageDataset]:
    """Return the splits of `prepare_outliers`."""
    return prepare_outliers(source, shape, seen, **options)[0]


def prepare_outliers(
    source: str,
    shape: Sequence[int],
    seen: dict[str, set[bytes]],
    *,
    keep: Sequence[str] = (),
    drop: Sequence[str] = (),
    crop: float = 1.0,
    invert: bool = False,
    train: int = 0,
    test: int = 1000,
) -> tuple[dict[str, ImageDataset], list[str]]:
    """Return up to `train` and `test` distinct images, and the data set's description.

    `seen` holds the images of earlier sets by split, and gains these: no image that one set
    trains on may test another.
    """
    dataset = open_dataset(source, skip_empty_files=True)
    splits = {}
    streams = {"test": dataset.test or dataset.train, "train": dataset.train}
    for split, count in (("test", test), ("train", train)):
        stream = select_classes(streams[split], resolve_kept_labels(streams[split], keep, drop))
        if not stream:
            raise InputError(f"no images of {source} are left after keep and drop")
        order = np.random.default_rng(SPLIT_SEED).permutation(len(stream))
        # Twice as many as needed are read, to leave room for duplicates.
        loaded = _loaded(stream, order[: 2 * (test + train)], shape[:2], shape[2], crop)
        pixels = to_uint8(loaded.images)  # so that sets can be joined and compared
        loaded = ImageDataset(255 - pixels if invert else pixels, loaded.labels, loaded.classes)
        banned, rows = set(seen["train" if split == "test" else "test"]), list[int]()
        for row, image in enumerate(loaded.images):
            if len(rows) < count and (content := image.tobytes()) not in banned:
                rows.append(row)
                banned.add(content)
                seen[split].add(content)
        if count and not rows:
            raise InputError(f"{source} has no distinct images left to {split} on; ask for fewer")
        splits[split] = loaded[np.array(rows, np.int64)]
    sizes = {split: len(splits[split]) for split in ("train", "test")}
    return splits, dataset.describe(splits["train"].classes, sizes)


def _loaded(
    stream: ImageStream,
    rows: NDArray[np.int64],
    size: Sequence[int] | None,
    channels: int | None,
    crop: float = 1.0,
) -> ImageDataset:
    """Just these images, in this order."""
    chosen = stream.filter_by_mask(np.isin(np.arange(len(stream)), rows))
    return _shaped(chosen, size, channels, crop).load()[rows.argsort().argsort()]


def _shaped(
    stream: ImageStream, size: Sequence[int] | None, channels: int | None, crop: float = 1.0
) -> ImageStream:
    sides = (size[0], size[1]) if size else None
    return stream.map(partial(resize_and_crop, size=sides, channels=channels, crop=crop))
