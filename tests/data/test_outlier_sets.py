"""The outlier sets as they are published, and the built-in lists of classes."""

import io

import lmdb
import numpy as np
import pytest
from PIL import Image

from unmask import InputError
from unmask.data.class_filter import resolve_kept_labels
from unmask.data.class_lists import CLASS_LISTS
from unmask.data.image_dataset import ImageDataset, ImageStream
from unmask.data.sources.resolver import open_source
from unmask.data.splits import load_outlier_splits, load_splits
from unmask.jobs.tasks import prepare_outliers
from unmask.jobs.tasks.context import TaskContext


def splits(source, shape=(4, 4, 3), **options):
    return load_outlier_splits(str(source), shape, {"train": set(), "test": set()}, **options)


def shades(images):
    return sorted(images.images[:, 0, 0, 0].tolist())


def save(path, shade):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (8, 8), shade).save(path, "PNG")


def test_notmnist_has_empty_files_which_only_outliers_may_skip(tmp_path):
    for shade, name in enumerate(("A/a.png", "A/b.png", "B/a.png", "B/b.png")):
        save(tmp_path / name, shade)
    (tmp_path / "A/empty.png").touch()
    assert shades(splits(tmp_path)["test"]) == [0, 1, 2, 3]
    with pytest.raises(InputError, match=r"empty\.png"):
        load_splits(str(tmp_path), test=1)


def test_tiny_imagenet_is_filtered_by_id_word_or_list(tmp_path):
    known = {"n01443537": "goldfish, Carassius auratus", "n02123045": "tabby, tabby cat"}
    for shade, wordnet in enumerate(known):
        save(tmp_path / f"train/{wordnet}/images/{wordnet}_0.JPEG", shade)
        save(tmp_path / f"val/images/val_{1 - shade}.JPEG", 10 + shade)
    save(tmp_path / "test/images/test_0.JPEG", 99)
    (tmp_path / "words.txt").write_text("".join(f"{a}\t{b}\n" for a, b in known.items()))
    (tmp_path / "val/val_annotations.txt").write_text(
        "val_0.JPEG\tn02123045\t0\t0\t9\t9\r\nval_1.JPEG\tn01443537\t0\t0\t9\t9\r\n\r\n"
    )
    for name in ("n02123045", "tabby cat", "tiny-imagenet-like-cifar10"):
        found = splits(tmp_path, drop=[name], train=5)
        assert (shades(found["train"]), shades(found["test"])) == ([0], [10])
    with pytest.raises(InputError, match="'cifar100-like-cifar10' names none of these"):
        splits(tmp_path, drop=["cifar100-like-cifar10"])
    with pytest.raises(InputError, match="did you mean 'tabby'"):
        splits(tmp_path, drop=["taby"])


def test_lsun_is_read_from_its_databases(tmp_path):
    for scene, (name, count) in enumerate((("bedroom", 3), ("church_outdoor", 2))):
        with lmdb.open(str(tmp_path / f"{name}_val_lmdb")) as made, made.begin(write=True) as put:
            for number in range(count):
                image = Image.new("RGB", (12, 9), (10 * scene + number,) * 3)
                image.save(encoded := io.BytesIO(), "WEBP", lossless=True)
                put.put(bytes([number]), encoded.getvalue())
    assert shades(splits(tmp_path)["test"]) == [0, 1, 2, 10, 11]
    assert shades(splits(tmp_path, drop=["bedroom"])["test"]) == [10, 11]
    assert shades(splits(tmp_path / "bedroom_val_lmdb")["test"]) == [0, 1, 2]
    (tmp_path / "bedroom_val_lmdb/data.mdb").write_bytes(b"cut short" * 999)
    with pytest.raises(InputError, match=r"cannot read the database .*bedroom"):
        splits(tmp_path)


def test_no_outlier_that_is_trained_on_is_among_the_tasks_test_images(tmp_path):
    pixels = np.arange(10, dtype=np.uint8).repeat(16).reshape(10, 4, 4, 1)
    ImageDataset(pixels, np.zeros(10, np.int64), ("a",)).save(tmp_path / "pool.npz")
    ImageDataset(pixels[:4] / np.float32(255), np.zeros(4, np.int64), ("a",)).save(
        tmp_path / "own.npz"
    )
    spec = {"sets": [["pool", {"source": str(tmp_path / "pool.npz"), "train": 10, "test": 0}]]}
    inputs = {"the task's test": tmp_path / "own.npz"}
    prepare_outliers.run(TaskContext(spec, inputs, tmp_path, "cpu", print, tmp_path))
    assert shades(ImageDataset.load(tmp_path / "train.npz")) == [4, 5, 6, 7, 8, 9]


def test_the_lists_match_the_real_sets(real_images):
    cifar = open_source(str(real_images("cifar100")), "test")
    bare = ImageStream(cifar.read, cifar.labels, cifar.classes)  # as torchvision gives it
    assert len(cifar.class_aliases) == 20
    for superclass, members in cifar.class_aliases.items():
        assert resolve_kept_labels(bare, [superclass], []) == members
    assert len(resolve_kept_labels(bare, [], ["cifar100-like-cifar10"])) == 75
    tiny = open_source(str(real_images("tiny_imagenet")), "train")
    for name, left in (("tiny-imagenet-like-cifar10", 169), ("tiny-imagenet-like-cifar100", 130)):
        assert set(CLASS_LISTS[name]) <= set(tiny.class_aliases)
        assert len(resolve_kept_labels(tiny, [], [name])) == left
