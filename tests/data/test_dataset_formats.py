"""Image encodings, arrays in `.npz` files, and the published layouts of Omniglot and LSUN."""

import hashlib
import io
import struct
import zipfile

import lmdb
import numpy as np
import pytest
from PIL import Image, ImageOps
from torchvision.datasets import Omniglot

from unmask import InputError
from unmask.data.arrays import create_stream_from_arrays
from unmask.data.sources import downloads, npz
from unmask.data.sources.decoding import Decoder
from unmask.data.sources.resolver import open_dataset
from unmask.data.splits import load_splits, prepare_splits

PIXELS = np.random.default_rng(0).integers(0, 256, (20, 6, 8, 3), np.uint8)
GRAY = PIXELS[0, :, :, 0]
LABELS = np.arange(20) % 2


def encode(image, file_format="PNG", **options):
    image.save(file := io.BytesIO(), file_format, **options)
    return file


def save_npz(directory, name="set.npz", **arrays):
    np.savez(directory / name, **arrays)
    return str(directory / name)


@pytest.mark.parametrize("suffix", ["avif", "jfif", "JPE", "jp2", "pnm", "tga", "qoi"])
def test_open_dataset_reads_image_format(suffix, tmp_path):
    Image.new("RGB", (16, 16), (200, 100, 50)).save(tmp_path / f"a.{suffix}")
    images = open_dataset(str(tmp_path)).train.load().images
    assert images.shape == (1, 16, 16, 3) and np.allclose(images, (200, 100, 50), atol=4)


@pytest.mark.parametrize("divisor", [255, 1])
def test_decode_scales_float_tiff(divisor):
    file = encode(Image.fromarray(GRAY.astype(np.float32) / divisor), "TIFF")
    assert np.array_equal(Decoder().decode(file, is_gray=True)[..., 0], GRAY)


@pytest.mark.parametrize(
    "value", [np.float32(-1), np.float32(999), np.float32("nan"), np.int32(-1)]
)
def test_decode_refuses_pixels_out_of_range(value):
    with pytest.raises(InputError, match="pixels span"):
        Decoder().decode(encode(Image.fromarray(np.full((2, 2), value)), "TIFF"))


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
@pytest.mark.parametrize(("ink", "expected"), [(0, 255 - GRAY), (255, GRAY)])
def test_decode_composites_ink_on_transparent_background(mode, ink, expected):
    image = Image.fromarray(np.dstack([np.full_like(GRAY, ink), GRAY])).convert(mode)
    assert np.array_equal(Decoder().decode(encode(image), is_gray=True)[..., 0], expected)


def test_decode_composites_transparent_palette_entry():
    image = Image.frombytes("P", (2, 1), bytes([0, 1]))
    image.putpalette([0] * 6)
    assert Decoder().decode(encode(image, transparency=0))[0, :, 0].tolist() == [255, 0]


def test_decode_drops_alpha_of_photograph():
    image = Image.fromarray(np.dstack([PIXELS[0], np.uint8(255) * (GRAY > 99)]))
    assert np.array_equal(Decoder().decode(encode(image)), PIXELS[0])


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(10))
def test_decode_matches_pillow_orientation(file_format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = encode(Image.fromarray(PIXELS[0]), file_format, exif=exif)
    assert np.array_equal(Decoder().decode(file), ImageOps.exif_transpose(Image.open(file)))
    unrotated = Decoder(applies_exif_orientation=False).decode(file)
    assert np.array_equal(unrotated, Image.open(file).convert("RGB"))


def test_decode_applies_orientation_despite_wrongly_typed_tag():
    orientation = struct.pack("<HHIHH", 0x0112, 3, 1, 6, 0)
    resolution_as_text = struct.pack("<HHI4s", 0x011A, 2, 3, b"72\0\0")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + resolution_as_text + bytes(4)
    file = encode(Image.fromarray(PIXELS[0]), "JPEG", exif=exif)
    assert np.array_equal(Decoder().decode(file), np.rot90(np.asarray(Image.open(file)), -1))


def test_task_splits_refuses_black_image_files(tmp_path):
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
        Image.fromarray(GRAY % 2).save(tmp_path / name / "mask.png")
    with pytest.raises(InputError, match=r"all images .* are black"):
        load_splits(str(tmp_path), test=1)


@pytest.mark.parametrize("dtype", [np.uint8, np.int64, bool])
def test_open_dataset_scales_binary_arrays(dtype, tmp_path):
    images = (PIXELS % 2).astype(dtype)
    source = save_npz(tmp_path, images=images, labels=LABELS)
    for stream in (open_dataset(source).train, create_stream_from_arrays(images, LABELS)):
        assert np.array_equal(stream.load().images, PIXELS % 2 * 255)


def test_open_dataset_keeps_dark_images_among_others(tmp_path, monkeypatch):
    monkeypatch.setattr(npz, "BLOCK_BYTES", 1)
    images = np.concatenate([PIXELS[:19] % 2, PIXELS[19:]])
    source = save_npz(tmp_path, images=images, labels=LABELS)
    assert np.array_equal(open_dataset(source).train.load().images, images)


def test_task_splits_has_ten_classes_for_labels_1_to_10(tmp_path):
    source = save_npz(tmp_path, images=PIXELS, labels=np.arange(20) // 2 + 1)
    test = load_splits(source, train=0, test=20)["test"]
    assert test.classes == tuple(map(str, range(1, 11)))
    assert np.array_equal(test.images[test.labels == 9].sum(0), PIXELS[18:].sum(0))
    assert load_splits(source, test=1, keep=["1", "10"])["test"].classes == ("1", "10")


@pytest.mark.parametrize(
    "names",
    [
        "x_train y_train x_test y_test",
        "X_train Y_train X_val Y_val",
        "images labels test_images test_labels",
        "train_images train_labels test_images test_labels",
        "trainX trainY testX testY",
    ],
)
def test_prepare_task_reads_splits_in_one_npz(names, tmp_path):
    arrays = (PIXELS[:14], LABELS[:14], PIXELS[14:], LABELS[14:])
    source = save_npz(tmp_path, **dict(zip(names.split(), arrays, strict=True)), extra=[1])
    for path in (source, str(tmp_path)):
        prepared = prepare_splits(path)
        assert np.array_equal(prepared.splits["test"].images, PIXELS[14:])
        assert len(prepared.splits["train"]) == 14
        assert prepared.description[-1].endswith("set.npz): extra")


def test_open_dataset_reads_npz_with_only_test_arrays(tmp_path):
    dataset = open_dataset(save_npz(tmp_path, x_test=PIXELS, y_test=LABELS))
    assert np.array_equal(dataset.train.load().images, PIXELS) and dataset.test is None


def test_task_splits_matches_test_classes_by_name(tmp_path):
    save_npz(tmp_path, "train.npz", images=PIXELS, labels=LABELS, classes=["a", "b"])
    save_npz(tmp_path, "test.npz", images=PIXELS, labels=LABELS, classes=["b", "a"])
    assert np.array_equal(load_splits(str(tmp_path))["test"].labels, 1 - LABELS)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x_train": PIXELS, "y_train": LABELS}, "images and x_train are for the same split"),
        ({"images": np.array([GRAY, GRAY.T[:2], None], object)}, "object array.*image files"),
        ({"classes": np.array(["a", "b"], object)}, r"np\.array\(classes\.tolist"),
        ({"classes": ["a"]}, "only 1 classes are named"),
    ],
)
def test_open_dataset_refuses_bad_npz(arrays, message, tmp_path):
    with pytest.raises(InputError, match=message):
        open_dataset(save_npz(tmp_path, **{"images": PIXELS, "labels": LABELS} | arrays))


def test_open_dataset_says_how_to_convert_other_files(tmp_path):
    np.save(tmp_path / "a.npy", PIXELS)
    (tmp_path / "a.csv").write_text("1,2")
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("cat/a.png", b"")
    for suffix, message in (("npy", "no labels.*savez"), ("csv", "savez"), ("zip", "unpack")):
        with pytest.raises(InputError, match=message):
            open_dataset(str(tmp_path / f"a.{suffix}"))


def test_task_splits_drops_all_classes_of_one_name(tmp_path):
    classes = ["crane", "ant", "crane", "bee"]
    source = save_npz(tmp_path, images=PIXELS, labels=np.arange(20) % 4, classes=classes)
    assert load_splits(source, test=1, drop=["crane"])["train"].classes == ("ant", "bee")


@pytest.mark.parametrize(
    ("names", "train", "test"),
    [
        ("bedroom_train bedroom_val church_train church_val", [2], [3]),
        ("bedroom_train bedroom_val church_val", [2], None),
    ],
)
def test_load_lsun_drops_all_databases_of_a_scene(names, train, test, tmp_path):
    for shade, name in enumerate(names.split()):
        with (
            lmdb.open(str(tmp_path / f"{name}_lmdb")) as database,
            database.begin(write=True) as tx,
        ):
            tx.put(b"key", encode(Image.new("L", (4, 4), shade)).getvalue())
    dataset = open_dataset(str(tmp_path))
    assert dataset.train.classes == ("bedroom", "church")
    assert (dataset.test is None) == (test is None)
    splits = load_splits(str(tmp_path), drop=["bedroom"], train=0, test=1)
    assert splits["test"].images[:, 0, 0, 0].tolist() == (test or train)


def test_omniglot_is_complete_and_sorted_despite_unpacked_copy(tmp_path, monkeypatch):
    names = ["A/character01/1.png", "A/character01/2.png", "A/character02/1.png", "B/c/1.png"]
    (path := tmp_path / "omniglot-py/images_background.zip").parent.mkdir()
    with zipfile.ZipFile(path, "w") as archive:
        for shade, name in reversed(list(enumerate(names))):
            content = encode(Image.new("L", (4, 4), shade)).getvalue()
            archive.writestr(f"images_background/{name}", content)
        archive.extract(archive.namelist()[0], path.parent)
    monkeypatch.setenv("UNMASK_DOWNLOADS", str(tmp_path))
    # With a matching checksum, torchvision downloads nothing.
    checksum = hashlib.md5(path.read_bytes()).hexdigest()
    monkeypatch.setitem(Omniglot.zips_md5, "images_background", checksum)
    monkeypatch.setattr(Omniglot, "download_url_prefix", "http://127.0.0.1:9")
    with pytest.raises(InputError, match="has 4 images; expected 19,280"):
        open_dataset("omniglot")
    monkeypatch.setattr(downloads, "OMNIGLOT_IMAGE_COUNT", 4)
    loaded = open_dataset("omniglot").train.load()
    assert loaded.images[:, 0, 0, 0].tolist() == [0, 1, 2, 3]
    assert loaded.labels.tolist() == [0, 0, 1, 2]
