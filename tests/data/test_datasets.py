import zipfile

import numpy as np
import pytest
import torch
from helpers.image_files import write_class_directories
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.spatial.distance import cdist
from torchvision import transforms

from unmask import InputError
from unmask.data.image_dataset import resize_and_crop
from unmask.data.sources.resolver import open_source
from unmask.data.splits import load_outlier_splits, load_splits
from unmask.defenses import dustbin_data

RNG = np.random.default_rng(0)
PIXELS = RNG.integers(0, 256, (30, 6, 8, 3), np.uint8)
LABELS = np.arange(30) % 3


def contents(images):
    return {image.tobytes() for image in images}


@pytest.mark.parametrize(
    "stored",
    [
        PIXELS,
        PIXELS.transpose(0, 3, 1, 2),
        np.asfortranarray(PIXELS),
        PIXELS.astype(np.int64),
        PIXELS / 255,
        (PIXELS / 255).astype(">f4").transpose(0, 3, 1, 2),
    ],
)
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_in_any_layout(stored, save, tmp_path):
    save(tmp_path / "set.npz", images=stored, labels=LABELS[:, None].astype(float))
    loaded = open_source(str(tmp_path / "set.npz"), "train").load()
    assert np.allclose(loaded.images * (255 if loaded.images.dtype.kind == "f" else 1), PIXELS)
    assert np.array_equal(loaded.labels, LABELS)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": PIXELS, "b": LABELS}, "named images and labels"),
        ({"images": PIXELS, "labels": LABELS[1:]}, "each of 30"),
        ({"images": PIXELS / 1.0, "labels": LABELS}, "divide by 255"),
        ({"images": PIXELS / 128 - 1, "labels": LABELS}, "normalised"),
        ({"images": PIXELS.reshape(30, -1), "labels": LABELS}, "N×H×W×C"),
        ({"images": PIXELS, "labels": LABELS.astype(object)}, r"object array.*np\.array\(labels"),
        ({"images": PIXELS, "labels": LABELS - 1}, "from 0"),
    ],
)
def test_bad_npz_is_named(arrays, message, tmp_path):
    np.savez(tmp_path / "set.npz", **arrays)
    with pytest.raises(InputError, match=f"set.npz.*{message}"):
        open_source(str(tmp_path / "set.npz"), "train").load()


@pytest.mark.parametrize(
    ("shape", "message"),
    [((2, 10**6, 10**6, 1), "4096×4096"), ((10**10, 28, 28), "1024 GiB"), ((2, 9, 9), "cut short")],
)
def test_an_npz_that_claims_too_much_is_refused_unread(shape, message, tmp_path):
    with zipfile.ZipFile(tmp_path / "huge.npz", "w") as archive:
        with archive.open("images.npy", "w") as stream:
            header = {"descr": "|u1", "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(stream, header)
        with archive.open("labels.npy", "w") as stream:
            np.save(stream, np.arange(2))
    with pytest.raises(InputError, match=message):
        open_source(str(tmp_path / "huge.npz"), "train")


def test_a_folder_of_mixed_sizes_asks_for_one(tmp_path):
    for number, (name, size) in enumerate([("a", (9, 9)), ("a", (30, 12)), ("b", (8, 20))] * 2):
        (tmp_path / name).mkdir(exist_ok=True)
        Image.new("L" if number else "RGB", size, "white").save(tmp_path / name / f"{number}.JPG")
    with pytest.raises(InputError, match="size"):
        load_splits(str(tmp_path), test=2)
    images = load_splits(str(tmp_path), test=2, size=(8, 8))["train"].images
    assert images.shape == (4, 8, 8, 3) and images.min() == 255


def test_image_files_as_people_have_them(tmp_path):
    grey = PIXELS[0, :, :, 0]
    plain, folder = Image.fromarray(grey), tmp_path / "cat"
    (folder / ".thumbnails").mkdir(parents=True)
    plain.save(folder / "a.PNG")
    plain.convert("P").save(folder / "b.png")
    plain.convert("RGBA").save(folder / "c.png")
    Image.fromarray(grey.astype(np.uint16) * 257).save(folder / "d.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    plain.transpose(Image.Transpose.ROTATE_90).save(folder / "e.png", exif=exif)
    plain.save(folder / ".thumbnails/f.png")
    (folder / "._a.png").write_text("resource fork")
    (folder / "notes.txt").write_text("no image")
    loaded = open_source(str(tmp_path), "train").load()
    assert np.array_equal(loaded.images, np.broadcast_to(grey[None, ..., None], (5, 6, 8, 3)))

    (folder / "g.jpg").write_text("cut short")
    with pytest.raises(InputError, match=r"g\.jpg"):
        open_source(str(tmp_path), "train").load()


def test_numbered_folders_are_their_own_labels(tmp_path):
    write_class_directories(tmp_path, PIXELS[:3], [0, 1, 2], ["2", "10", "7"])
    assert sorted(open_source(str(tmp_path), "train").labels) == [2, 7, 10]


def test_a_test_folder_that_lacks_a_class_keeps_the_training_labels(tmp_path):
    write_class_directories(tmp_path / "train", PIXELS, LABELS, ["ant", "bee", "cat"])
    write_class_directories(tmp_path / "val", PIXELS[:2], [0, 2], ["ant", "bee", "cat"])
    assert load_splits(str(tmp_path))["test"].labels.tolist() == [0, 2]


def test_an_official_test_set_stays_whole_and_in_order(tmp_path):
    np.savez(tmp_path / "train.npz", images=PIXELS[:20], labels=LABELS[:20])
    np.savez(tmp_path / "test.npz", images=PIXELS[20:], labels=LABELS[20:])
    splits = load_splits(str(tmp_path), validation=5, test=3)
    assert np.array_equal(splits["test"].images, PIXELS[20:])
    assert (len(splits["train"]), len(splits["validation"])) == (15, 5)
    assert contents([*splits["train"].images, *splits["validation"].images]) == contents(
        PIXELS[:20]
    )


def test_the_bundled_digits_are_shuffled_and_split_apart(digits):
    assert (len(digits["train"]), len(digits["validation"]), len(digits["test"])) == (4800, 0, 200)
    assert set(digits["test"].labels[:60]) == set(range(10))
    assert not contents(digits["train"].images) & contents(digits["test"].images)


def test_classes_are_chosen_by_name_number_or_superclass(tmp_path):
    names = {"classes": ["ant", "bee", "cat"], "coarse_classes": ["insect", "pet"]}
    np.savez(tmp_path / "s.npz", images=PIXELS, labels=LABELS, coarse_labels=LABELS // 2, **names)
    source = str(tmp_path / "s.npz")
    for choice in (
        {"keep": ["cat", "1"]},
        {"drop": ["ant"]},
        {"keep": ["insect", "pet"], "drop": ["0"]},
    ):
        train = load_splits(source, test=2, **choice)["train"]
        assert train.classes == ("bee", "cat")
        assert contents(train.images[train.labels == 1]) <= contents(PIXELS[LABELS == 2])
    with pytest.raises(InputError, match="did you mean 'cat'"):
        load_splits(source, drop=["cats"])


def test_no_outlier_is_repeated_or_both_trained_and_tested_on(tmp_path):
    np.savez(tmp_path / "twice.npz", images=np.tile(PIXELS, (2, 1, 1, 1)), labels=np.zeros(60))
    seen, source = {"train": set(), "test": set()}, str(tmp_path / "twice.npz")
    first = load_outlier_splits(source, (6, 8, 3), seen, train=100, test=10)
    second = load_outlier_splits(source, (6, 8, 3), seen, test=100)
    assert (len(first["train"]), len(first["test"]), len(second["test"])) == (20, 10, 10)
    assert contents(first["train"].images) | contents(second["test"].images) == contents(PIXELS)


def test_font_letters_are_distinct_and_light_on_dark():
    letters = load_outlier_splits(
        "font-letters", (28, 28, 1), {"train": set(), "test": set()}, test=200
    )
    assert len(contents(letters["test"].images)) == 200
    assert 10 < letters["test"].images.mean() < 110


@given(st.integers(20, 90), st.integers(20, 90))
def test_resizing_matches_torchvision(height, width):
    image = np.random.default_rng(height).integers(0, 256, (height, width, 3), np.uint8)
    theirs = transforms.CenterCrop(14)(transforms.Resize(16)(Image.fromarray(image)))
    assert np.array_equal(resize_and_crop(image, (14, 14), crop=0.875), np.asarray(theirs))


@given(st.integers(0, 1000))
def test_neighbours_match_brute_force(seed):
    rng = np.random.default_rng(seed)
    features, labels = rng.normal(100, 1, (60, 5)), np.arange(60) % 3
    distances = np.where(labels[:, None] == labels, np.inf, cdist(features, features))
    rows = rng.permutation(60)[:25]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dustbin_data, "BLOCK_VALUES", 400)
        given = map(torch.tensor, (features.astype(np.float32), labels, rows))
        assert (
            dustbin_data.find_nearest_of_other_class(*given).tolist()
            == distances.argmin(1)[rows].tolist()
        )


def test_named_sets_are_read_through_torchvision(tmp_path, monkeypatch):
    """Its own files, already in place, so that nothing is downloaded."""
    monkeypatch.setenv("UNMASK_DOWNLOADS", str(tmp_path))
    for name, source in (("MNIST", "mnist"), ("FashionMNIST", "fashion-mnist")):
        (raw := tmp_path / name / "raw").mkdir(parents=True)
        for split, rows in (("train", slice(20)), ("t10k", slice(20, 30))):
            for kind, array in (
                ("images-idx3", PIXELS[rows, :, :, 0]),
                ("labels-idx1", LABELS[rows]),
            ):
                header = np.array([0x800 + array.ndim, *array.shape], ">u4").tobytes()
                (raw / f"{split}-{kind}-ubyte").write_bytes(
                    header + array.astype(np.uint8).tobytes()
                )
        assert np.array_equal(load_splits(source)["test"].images, PIXELS[20:, :, :, :1])


def test_real_sets_keep_their_published_sizes(real_images):
    splits = load_splits(str(real_images("mnist")), validation=10_000)
    assert [len(each) for each in splits.values()] == [50_000, 10_000, 10_000]
    assert splits["test"].labels[:5].tolist() == [7, 2, 1, 0, 4]
    seen = {"train": set(), "test": set()}
    letters = load_outlier_splits(str(real_images("notmnist")), (28, 28, 1), seen, train=20_000)
    assert len(letters["train"]) + len(letters["test"]) == 18_232


def test_a_listed_test_set_keeps_its_order_and_trains_on_the_rest(tmp_path):
    for shade, name in enumerate(("cat/1.png", "cat/2.png", "dog/1.png", "dog/my 2.png")):
        (tmp_path / "pets" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), shade).save(tmp_path / "pets" / name)
    listed = tmp_path / "list.txt"
    listed.write_text("dog\\my 2.png \n\n./cat/1.png\n", "utf-8-sig", newline="\r\n")
    splits = load_splits(str(tmp_path / "pets"), test_list=str(listed))
    assert splits["test"].images[:, 0, 0, 0].tolist() == [3, 0]
    assert splits["test"].labels.tolist() == [1, 0]
    assert sorted(splits["train"].images[:, 0, 0, 0]) == [1, 2]
    listed.write_text("cat/3.png")
    with pytest.raises(InputError, match=r"3\.png is on the test list"):
        load_splits(str(tmp_path / "pets"), test_list=str(listed))
