"""Read and write `.npz` files of images and labels without loading all pixels into memory."""

import math
import uuid
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from unmask.data.arrays import (
    MAX_IMAGE_VALUES,
    check_layout,
    is_binary,
    make_stream,
    validate_label_array,
    validate_pixels,
)
from unmask.data.image_dataset import MAX_LOADED_BYTES, ImageStream, Pixels, to_uint8
from unmask.data.sources.array_names import EVIDENCE_ARRAYS, METADATA_ARRAYS, find_array_pairs
from unmask.data.sources.dataset import Dataset
from unmask.data.sources.directory_listing import describe_ignored
from unmask.data.sources.split_names import select_splits
from unmask.errors import InputError

BLOCK_BYTES = 2**24
MAX_IMAGES_BYTES = 2**40
MAX_METADATA_BYTES = 2**30
DEFLATE_LEVEL = 3
ARCHIVE_COMMENT = b"Written by Unmask"
SAVE_ADVICE = "np.savez(FILE, images=images, labels=labels)"


def open_npz(path: Path) -> ImageStream:
    """Return the file's training split, or all its images if it has no splits."""
    return open_npz_dataset(path).train


def open_npz_dataset(path: Path) -> Dataset:
    with _convert_read_errors(path), _open_archive(path) as archive:
        names = _list_arrays(archive)
        pairs = find_array_pairs(names)
        if not pairs:
            raise InputError(
                f"it needs arrays named images and labels, or x_test and y_test, but has {names}"
            )
        pairs = {role: pairs[split] for role, split in select_splits(pairs).items()}
        metadata = {name: _read_array(archive, name) for name in METADATA_ARRAYS if name in names}
        evidence_arrays = EVIDENCE_ARRAYS if archive.comment == ARCHIVE_COMMENT else ()
        streams = {role: _open_pair(path, archive, *pairs[role], metadata) for role in pairs}
    used = {*metadata, *evidence_arrays, *(name for pair in pairs.values() for name in pair)}
    unused = [name for name in names if name not in used]
    return Dataset(
        streams["train"],
        streams.get("test"),
        {role: f"{path.name}[{images_name}]" for role, (images_name, _) in pairs.items()},
        describe_ignored(unused, f"not a labeled train or test split of {path.name}"),
    )


def has_labeled_images(path: Path) -> bool:
    """Return whether the file may be a dataset. A corrupt file counts, so that it is reported."""
    try:
        with zipfile.ZipFile(path) as archive:
            return bool(find_array_pairs(_list_arrays(archive)))
    except (OSError, zipfile.BadZipFile, InputError):
        return True


def is_written_by_unmask(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            # Appending an array keeps the comment, but the file then holds the user's data.
            return archive.comment == ARCHIVE_COMMENT and archive.namelist()[-1:] == ["images.npy"]
    except zipfile.BadZipFile:
        return False


@contextmanager
def write_npz(
    path: Path,
    shape: tuple[int, ...],
    is_8_bit: bool = False,
    is_compressed: bool = False,
    **metadata: NDArray[Any],
) -> Iterator[Callable[[Pixels], object]]:
    """Yield a function that appends float images. `path` is written atomically on exit."""
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    compression = zipfile.ZIP_DEFLATED if is_compressed else zipfile.ZIP_STORED
    dtype = "|u1" if is_8_bit else "<f4"

    def convert_pixels(pixels: Pixels) -> bytes:
        return (to_uint8(pixels) if is_8_bit else pixels).astype(dtype, copy=False).tobytes()

    try:
        with zipfile.ZipFile(
            temporary_path, "x", compression, compresslevel=DEFLATE_LEVEL
        ) as archive:
            archive.comment = ARCHIVE_COMMENT
            for name, array in metadata.items():
                with archive.open(f"{name}.npy", "w") as stream:
                    npy.write_array(stream, array, allow_pickle=False)
            with archive.open("images.npy", "w", force_zip64=True) as stream:
                header = {"descr": dtype, "fortran_order": False, "shape": shape}
                npy.write_array_header_1_0(stream, header)
                yield lambda pixels: stream.write(convert_pixels(pixels))
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def read_arrays(path: Path, names: Iterable[str]) -> dict[str, NDArray[Any]]:
    """Load those of the small arrays `names` that the file has."""
    with _convert_read_errors(path), _open_archive(path) as archive:
        return {name: _read_array(archive, name) for name in names if name in _list_arrays(archive)}


def iter_raw_images(path: Path, image_count: int) -> Iterator[Pixels]:
    """Yield the images of a file from `write_npz`, without checking or converting their values."""
    with zipfile.ZipFile(path) as archive, archive.open("images.npy") as file:
        shape, is_fortran, dtype = _read_header(file, "images")
    is_valid = len(shape) == 4 and math.prod(shape[1:]) <= MAX_IMAGE_VALUES and not is_fortran
    if not (is_valid and shape[0] == image_count and dtype in (np.uint8, np.float32)):
        raise InputError(
            f"images has shape {shape} and dtype {dtype}; expected {image_count} H×W×C images of "
            "uint8 or float32, in row-major order"
        )
    for block in _read_raw_blocks(path, "images"):
        yield from block


@contextmanager
def _convert_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, MemoryError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot use {path}: {error}") from error


def _open_archive(path: Path) -> zipfile.ZipFile:
    with path.open("rb") as file:
        magic = file.read(len(npy.MAGIC_PREFIX))
    if magic == npy.MAGIC_PREFIX:
        raise InputError(f"an .npy file contains one array and no labels; save both: {SAVE_ADVICE}")
    if not magic.startswith(b"PK"):
        raise InputError(
            f"it is not an .npz file; pass a directory of images, or save arrays: {SAVE_ADVICE}"
        )
    return zipfile.ZipFile(path)


def _list_arrays(archive: zipfile.ZipFile) -> list[str]:
    names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
    if archive.namelist() and not names:
        raise InputError("it is a zip archive without NumPy arrays; if it has images, unpack it")
    return names


def _open_pair(
    path: Path,
    archive: zipfile.ZipFile,
    images_name: str,
    labels_name: str,
    metadata: dict[str, NDArray[Any]],
) -> ImageStream:
    with archive.open(f"{images_name}.npy") as file:
        shape, is_fortran, dtype = _read_header(file, images_name)
    check_layout(shape, dtype)
    byte_count = math.prod(shape) * dtype.itemsize
    _check_size(images_name, byte_count, MAX_LOADED_BYTES if is_fortran else MAX_IMAGES_BYTES)
    if archive.getinfo(f"{images_name}.npy").file_size < byte_count:
        raise InputError(f"{images_name}.npy is truncated")
    labels = validate_label_array(_read_array(archive, labels_name), shape[0])

    @cache
    def needs_scaling() -> bool:
        return dtype.kind != "f" and is_binary(_read_blocks(path, images_name))

    def read_images() -> Iterator[Pixels]:
        for block in _read_blocks(path, images_name):
            yield from block * np.uint8(255) if needs_scaling() else block

    names = {
        key: tuple(map(_decode_name, array))
        for key, array in metadata.items()
        if key != "coarse_labels"
    }
    stream = make_stream(read_images, labels, names.get("classes"))
    class_aliases: dict[str, list[int]] = {}
    if "coarse_labels" in metadata and labels_name == "labels":
        coarse_labels = validate_label_array(metadata["coarse_labels"], len(labels))
        for coarse_label, name in enumerate(names.get("coarse_classes", ())):
            class_aliases.setdefault(name, []).extend(
                set(labels[coarse_labels == coarse_label].tolist())
            )
    class_ids = names.get("class_ids", ())
    for label, name in enumerate(class_ids[: len(stream.classes)]):
        class_aliases.setdefault(name, []).append(label)
    return replace(
        stream,
        class_aliases={name: sorted(set(members)) for name, members in class_aliases.items()},
        class_ids=class_ids if len(class_ids) >= len(stream.classes) else (),
    )


def _read_header(file: IO[bytes], name: str) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    is_first_version = npy.read_magic(file) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(file)
    if dtype.hasobject:
        raise InputError(
            f"{name} is an object array, which only unpickling could read; save it as "
            f"np.array({name}.tolist()), or save images of different sizes as image files"
        )
    return shape, is_fortran, dtype


def _read_array(archive: zipfile.ZipFile, name: str) -> NDArray[Any]:
    _check_size(name, archive.getinfo(f"{name}.npy").file_size, MAX_METADATA_BYTES)
    with archive.open(f"{name}.npy") as file:
        _read_header(file, name)
        file.seek(0)
        return np.atleast_1d(npy.read_array(file, allow_pickle=False))


def _check_size(name: str, byte_count: int, limit: int) -> None:
    if byte_count > limit:
        raise InputError(f"{name}.npy exceeds the limit of {limit / 2**30:g} GiB uncompressed")


def _decode_name(name: object) -> str:
    return name.decode() if isinstance(name, bytes) else str(name)


def _read_blocks(path: Path, name: str) -> Iterator[Pixels]:
    with _convert_read_errors(path):
        yield from map(validate_pixels, _read_raw_blocks(path, name))


def _read_raw_blocks(path: Path, name: str) -> Iterator[Pixels]:
    with zipfile.ZipFile(path) as archive, archive.open(f"{name}.npy") as file:
        shape, is_fortran, dtype = _read_header(file, name)
        image_bytes = math.prod(shape[1:]) * dtype.itemsize
        # Column-major files interleave their images, so they can only be read as one block.
        block_size = shape[0] if is_fortran else max(1, BLOCK_BYTES // image_bytes)
        for start in range(0, shape[0], block_size):
            image_count = min(block_size, shape[0] - start)
            flat = np.frombuffer(file.read(image_count * image_bytes), dtype)
            yield flat.reshape(image_count, *shape[1:], order="F" if is_fortran else "C")
