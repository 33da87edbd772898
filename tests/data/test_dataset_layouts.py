"""Which images, classes and splits are read from a directory, and which layouts are rejected."""

import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from helpers.image_files import write_tree
from hypothesis import given
from hypothesis import strategies as st
from PIL import ImageOps
from torchvision.datasets import ImageFolder

from unmask import InputError
from unmask.data.class_filter import resolve_kept_labels
from unmask.data.sources.resolver import open_dataset, open_source
from unmask.data.splits import load_splits, load_test_split, prepare_outliers, prepare_splits
from unmask.jobs.tasks import prepare_dataset
from unmask.jobs.tasks.context import TaskContext


def get_indices(stream):
    """Identify each image by the intensity that `write_tree` gave it."""
    return [int(image[0, 0, 0]) - 10 for image in stream.read()]


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training", "testing"),
        ("training_set", "test_set"),
        ("training", "validation"),
        ("train", "testing"),
        ("train", "eval"),
        ("Train", "Valid"),
        ("trainset", "TestImages"),
        ("seg_train", "seg_test"),
        ("train2017", "val2017"),
    ],
)
def test_prepare_splits_recognizes_split_directories(train, test, tmp_path):
    paths = f"{train}/0/a.png {train}/1/a.png {train}/1/b.png {test}/0/a.png {test}/1/a.png"
    prepared = prepare_splits(write_tree(tmp_path, paths))
    assert sorted(get_indices(prepared.splits["train"].to_stream())) == [0, 1, 2]
    assert get_indices(prepared.splits["test"].to_stream()) == [3, 4]
    assert prepared.description == [
        "Classes (2): 0, 1",
        f"Found: 3 train images in {train}/; 2 test images in {test}/",
        "Used: 3 train, 0 validation, 2 test",
    ]


SPLITS = "train/a/x.png train/b/x.png val/a/x.png val/b/x.png"


@pytest.mark.parametrize(
    ("paths", "train", "test", "ignored"),
    [
        (f"{SPLITS} testing/a/x.png testing/b/x.png", [0, 1], [4, 5], "val/"),
        (f"{SPLITS} test/b/x.png", [0, 1], [4], "val/"),
        (f"{SPLITS} test/x.png", [0, 1], [2, 3], "test/"),
        (f"{SPLITS} test/images/x.png", [0, 1], [2, 3], "test/"),
        (f"{SPLITS} unlabeled/x.png", [0, 1], [2, 3], "unlabeled/"),
        (f"{SPLITS} val_blurred/a/x.png val_blurred/b/x.png", [0, 1], [2, 3], "val_blurred/"),
        (f"{SPLITS} cache.npz", [0, 1], [2, 3], "cache.npz"),
        (f"{SPLITS} train/annotations/x.xml", [0, 1], [2, 3], "train/annotations/"),
        ("mnist_train.npz mnist_test.npz examples.png", [0, 0], [1, 1], "examples.png"),
        ("a/x.png b/x.png cache.npz", [0, 1], None, "cache.npz"),
        ("a/x.png b/x.png cover.png", [0, 1], None, "cover.png"),
        ("a/x.png b/x.png a/.thumbnails/x.png", [0, 1], None, "a/.thumbnails"),
        ("a/x.png b/x.png a/y.heic", [0, 1], None, "a/y.heic"),
        ("a/x.png b/x.png a/x.xml b/x.xml", [0, 1], None, "2 files like a/x.xml"),
        ("a/x.png b/x.png __MACOSX/a/._x.png", [0, 1], None, "__MACOSX/"),
        ("x.png y.png annotations/x.xml", [0, 1], None, "annotations/"),
    ],
)
def test_open_dataset_reports_what_it_ignores(paths, train, test, ignored, tmp_path):
    dataset = open_dataset(write_tree(tmp_path, paths))
    assert get_indices(dataset.train) == train
    assert (dataset.test and get_indices(dataset.test)) == test
    assert any(line.endswith(f": {ignored}") for line in dataset.ignored), dataset.ignored


@pytest.mark.parametrize(
    ("paths", "classes"),
    [
        ("bus/x.png car/x.png train/x.png", "bus car train"),
        ("bus/images/x.png train/images/x.png", "bus train"),
        ("invalid/x.png valid/x.png", "invalid valid"),
        ("bullet_train/x.png test_tube/x.png", "bullet_train test_tube"),
        ("__background__/__x.png cat/x.png", "__background__ cat"),
        ("cat/x.png dog/x.png annotations/x.xml", "cat dog"),
        ("cat/x.png dog/x.png cow/", "cat dog"),
        ("2019/x.png 2020/x.png 2021/x.png", "2019 2020 2021"),
        ("1/x.png 2/x.png 10/x.png annotations/x.xml", "1 2 10"),
    ],
)
def test_load_splits_has_one_class_per_image_directory(paths, classes, tmp_path):
    source, expected = write_tree(tmp_path, paths), classes.split()
    test = load_splits(source, train=0, test=len(expected))["test"]
    assert list(test.classes) == expected
    assert test.labels.tolist() == get_indices(test.to_stream())
    assert len(resolve_kept_labels(open_source(source, "train"), (), ())) == len(expected)


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ("one/a/x.png one/b/x.png two/a/x.png two/b/x.png two/c/x.png", "either level"),
        ("a/train/x.png a/test/x.png b/train/x.png b/test/x.png", "either level"),
        ("train/a/x.png train/b/x.png unseen/a/x.png unseen/b/x.png", "unseen/ is not named"),
        ("a/x.png b/x.png test/a/x.png test/b/x.png", "test/ may be a split"),
        ("bus/x.png train/x.png test/x.png", "ambiguous"),
        (f"{SPLITS} training/a/x.png training/b/x.png", "several train splits"),
        (f"{SPLITS} train.npz", "several train splits"),
        ("train/ test/a/x.png test/b/x.png", "train is named like a split but contains no images"),
        ("train/a/x.png train/b/x.png test/a/x.png test/c/x.png", r"lack \(c\)"),
        ("train/a/x.png train/b/x.png test/x.png", r"lack \(test\)"),
        ("one.npz two.npz", "several sets"),
        ("one.npz x.png", "several sets"),
        ("a/x.png b/x.png c/x.heic", "unsupported format, such as x.heic"),
        ("1/x.png 01/x.png", "same class number"),
        ("archive/a/x.png archive/b/x.png", "two classes.*archive"),
        ("images.npy labels.npy", r"no images.*no \.npz file"),
    ],
)
def test_load_splits_rejects_ambiguous_layout(paths, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load_splits(write_tree(tmp_path, paths), test=1)


def test_open_dataset_follows_links_and_rejects_cycles(tmp_path):
    write_tree(tmp_path, "data/a/x.png elsewhere/x.png data/b/x.png")
    (tmp_path / "data/a/y").symlink_to(tmp_path / "elsewhere")
    assert get_indices(open_dataset(str(tmp_path / "data")).train) == [0, 1, 2]
    (tmp_path / "elsewhere/loop").symlink_to(tmp_path / "data")
    with pytest.raises(InputError, match="loop is a symbolic link"):
        open_dataset(str(tmp_path / "data"))


def test_load_splits_accepts_test_list_with_class_named_train(tmp_path):
    write_tree(tmp_path, "data/bus/x.png data/train/x.png data/train/y.png")
    (tmp_path / "list.txt").write_text("train/y.png")
    test = load_splits(str(tmp_path / "data"), test_list=str(tmp_path / "list.txt"))["test"]
    assert (test.classes, get_indices(test.to_stream())) == (("bus", "train"), [2])


def test_prepare_outliers_reads_splits_with_different_classes(tmp_path):
    source = write_tree(tmp_path, "train/a/x.png train/b/x.png test/c/x.png test/d/x.png")
    write_tree(tmp_path, "test/e/x.png")
    (tmp_path / "train/a/empty.png").touch()
    seen = {"train": set(), "test": set()}
    splits, description = prepare_outliers(source, (4, 4, 1), seen, train=9)
    assert [len(splits["train"]), len(splits["test"])] == [1, 3]  # one image is in both
    assert "Ignored (empty file): train/a/empty.png" in description


def test_open_dataset_scans_each_directory_once(tmp_path, monkeypatch):
    source = write_tree(tmp_path, SPLITS)
    scan_counts = Counter()
    original_scandir = os.scandir

    def count_scandir(path):
        scan_counts[path] += 1
        return original_scandir(path)

    monkeypatch.setattr(os, "scandir", count_scandir)
    load_splits(source)
    assert list(scan_counts.values()) == [1] * 7


def test_open_dataset_imports_no_torch(tmp_path):
    code = (
        "import sys; sys.modules['torch'] = None\n"
        "from unmask.data import labels, splits\n"
        "data = splits.prepare_splits(sys.argv[1], train=0, test=1)\n"
        "print(labels.map_labels_to_outputs(data.splits['test'].labels, data.class_table, 1000))"
    )
    source = write_tree(tmp_path, "n02123045/x.png")
    assert subprocess.check_output([sys.executable, "-c", code, source]) == b"[281]\n"


def test_prepare_dataset_job_returns_description_without_absolute_paths(tmp_path):
    source = write_tree(tmp_path / "data", "a/x.png a/y.png b/x.png notes/x.txt")
    result = prepare_dataset.run(
        TaskContext({"source": source, "test": 1}, {}, tmp_path, "cpu", print, tmp_path)
    )
    assert result["description"] == [
        "Classes (2): a, b",
        "Found: 3 images",
        "Used: 2 train, 0 validation, 1 test (held out)",
        "Ignored (no images): notes/",
    ]


@pytest.mark.parametrize(
    "options",
    [
        {"source": "data/train", "test": 4, "validation": 1, "train": 2},
        {"source": "data/train", "test": 3, "drop": ["b"]},
        {"source": "data/train", "test_list": "list.txt"},
        {"source": "data", "keep": ["a", "c"]},
    ],
)
def test_load_test_split_transforms_same_images(options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    splits = ("train", "test")
    write_tree(tmp_path, [f"data/{s}/{c}/{n}.png" for s in splits for c in "abc" for n in range(3)])
    Path("list.txt").write_text("c/1.png\na/2.png")
    options = options | {"size": (8, 8), "crop": 0.5, "channels": 1}
    expected = load_splits(**options)["test"]
    test = load_test_split(lambda image: ImageOps.invert(image).resize((5, 6)), False, **options)
    assert test.images.shape[1:] == (6, 5, 3) and test.classes == expected.classes
    assert np.array_equal(255 - test.images[:, 0, 0, 0], expected.images[:, 0, 0, 0])
    assert np.array_equal(test.labels, expected.labels)


def test_load_test_split_leaves_arrays_untransformed(tmp_path):
    source = write_tree(tmp_path, "train.npz test.npz")
    test = load_test_split(ImageOps.invert, False, source, size=(8, 8))
    assert np.array_equal(test.images, np.full((2, 8, 8, 1), 11))


@pytest.mark.parametrize(
    ("paths", "expected"),
    [(SPLITS, True), ("a/x.png b/x.png cache.npz", True), ("train.npz test.npz x.png", False)],
)
def test_is_image_files_follows_layout(paths, expected, tmp_path):
    assert open_dataset(write_tree(tmp_path, paths)).train.is_image_files == expected
    assert not open_dataset("mnist-5k").train.is_image_files


CLASS_NAMES = ["ant", "Bee", "ant-b", "ant b", "__background__", "bullet_train", "7", "é"]
FILE_NAMES = ["a.png", "B.PNG", "a.b.png", "__c.png", "10.png", "9.png", "a/z.png"]


@given(
    split_names=st.sampled_from([("",), ("train", "val"), ("Training_Set", "testing")]),
    classes=st.lists(st.sampled_from(CLASS_NAMES), min_size=2, max_size=4, unique=True),
    split_like_class=st.sampled_from([[], ["train"], ["test"]]),
    extra_entries=st.sets(
        st.sampled_from(["annotations/a.xml", "empty/", "cache.npz", ".git/a.png"])
    ),
    data=st.data(),
)
def test_load_splits_matches_image_folder(
    split_names, classes, split_like_class, extra_entries, data
):
    file_lists = st.lists(st.sampled_from(FILE_NAMES), min_size=1, max_size=3, unique=True)
    paths = [
        str(Path(split, name, file))
        for split in split_names
        for name in classes + split_like_class
        for file in data.draw(file_lists)
    ]
    with tempfile.TemporaryDirectory() as source:
        root = Path(source)
        write_tree(root, paths)
        references = [ImageFolder(root / split) for split in split_names]
        # ImageFolder is undefined with extra entries, which must not change the result.
        for split in split_names:
            write_tree(root / split, sorted(extra_entries))
        dataset = open_dataset(source)
        kept_labels = resolve_kept_labels(dataset.train, (), ())
        assert [dataset.train.classes[label] for label in kept_labels] == references[0].classes
        streams = [stream for stream in (dataset.train, dataset.test) if stream]
        for stream, reference in zip(streams, references, strict=True):
            labels = map(kept_labels.index, stream.labels)
            samples = zip([root / paths[i] for i in get_indices(stream)], labels, strict=True)
            # ImageFolder lists a directory's files before those of its subdirectories.
            expected = sorted((Path(path), label) for path, label in reference.samples)
            assert list(samples) == expected
        for name in extra_entries:
            assert name.partition("/")[0] in "\n".join(dataset.ignored)
