"""Mapping a dataset's labels to a model's outputs."""

import json

import numpy as np
import pytest
from helpers.image_files import write_tree
from timm.data.imagenet_info import ImageNetInfo

from unmask import InputError
from unmask.data.labels import ClassTable, map_labels_to_outputs, read_imagenet_ids
from unmask.data.splits import prepare_splits

WORDNET_IDS = "n01443537 n02123045 n15075141"


def map_classes(source, *model, **selection):
    """Return the model's output for each class, from the table as a job's result stores it."""
    table = prepare_splits(str(source), train=0, test=1, **selection).class_table
    table = ClassTable.from_dict(json.loads(json.dumps(table.to_dict())))
    return map_labels_to_outputs(np.arange(len(table.names)), table, *model).tolist()


def write_classes(root, names):
    return write_tree(root, [name if "/" in name else f"{name}/x.png" for name in names.split()])


@pytest.mark.parametrize(
    ("names", "drop", "model", "expected"),
    [
        (WORDNET_IDS, [], (1000,), [1, 281, 999]),
        (WORDNET_IDS, [], (1001, 1000), [1, 281, 999]),
        (WORDNET_IDS, ["n01443537"], (1000,), [281, 999]),
        (WORDNET_IDS, [], (3,), [0, 1, 2]),
        ("ant bee cat", ["ant"], (3,), [1, 2]),
        ("ant bee cat", ["ant"], (2,), [0, 1]),
        ("ant bee/ cat", [], (3,), [0, 2]),
        ("ant bee/ cat", [], (2,), [0, 1]),
        ("ant cat", [], (3, None, ["cat", "bee", "ant"]), [2, 0]),
        ("ant cat", [], (2, None, ["0", "1"]), [0, 1]),
        ("2 7 10", [], (20,), [2, 7, 10]),
        ("0 1 2", ["1"], (3, 2), [0, 1]),
        ("2019 2020 2021", [], (3,), [0, 1, 2]),
        ("01 02 10", [], (3, None, ["1", "2", "10"]), [0, 1, 2]),
    ],
)
def test_map_labels_to_outputs_maps_directories(names, drop, model, expected, tmp_path):
    assert map_classes(write_classes(tmp_path, names), *model, drop=drop) == expected


@pytest.mark.parametrize(
    ("names", "model", "message"),
    [
        (WORDNET_IDS, (10,), "3 class directories"),
        ("n01443537 n00000001", (1000,), "2 class directories"),
        ("ant cow", (2, None, ["ant", "bee"]), "trained on ant, bee"),
        ("3 7", (2, None, ["3", "5"]), "trained on 3, 5"),
        ("ant bee", (3, None, ["bee", "ant", "ant"]), "trained on"),
        ("1 2 10", (3,), "orders differ"),
        ("1 2 10", (5,), r"labels span \[1, 10\]"),
    ],
)
def test_map_labels_to_outputs_rejects_mismatch(names, model, message, tmp_path):
    with pytest.raises(InputError, match=message):
        map_classes(write_classes(tmp_path, names), *model)


def test_map_labels_to_outputs_maps_arrays(tmp_path):
    source, images = tmp_path / "set.npz", np.full((10, 4, 4), 9, np.uint8)
    np.savez(source, images=images, labels=np.arange(1, 11))
    assert map_classes(source, 10) == list(range(10))
    assert map_classes(source, 11, keep=["3", "5"]) == [3, 5]
    assert map_classes(source, 2, keep=["3", "5"]) == [0, 1]
    names = {"classes": ["fish", "cat", "paper"], "class_ids": WORDNET_IDS.split()}
    np.savez(source, images=images, labels=np.arange(10) % 3, **names)
    assert map_classes(source, 1000, drop=["fish"]) == [281, 999]


def test_read_imagenet_ids_matches_timm():
    assert read_imagenet_ids() == ImageNetInfo().label_names()
