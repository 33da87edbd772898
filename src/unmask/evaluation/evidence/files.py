"""The two forms of evidence: an `.npz` file, and a directory of PNG files. Neither has pickles."""

import json
import shutil
import uuid
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from unmask.data.image_dataset import Pixels, to_uint8
from unmask.data.masks import read_mask
from unmask.data.sources.decoding import DEFAULT_DECODER, is_gray_file
from unmask.data.sources.npz import iter_raw_images, read_arrays, write_npz
from unmask.data.tensors import to_nchw_float, to_nhwc_array
from unmask.errors import InputError, VerificationError
from unmask.evaluation.evidence.header import EvidenceHeader, parse_header
from unmask.evaluation.evidence.paths import (
    MASK_FILENAME,
    METADATA_FILENAME,
    get_png_directory,
    get_png_path,
    validate_png_directory,
)

READ_ERRORS = (OSError, EOFError, MemoryError, RecursionError, zipfile.BadZipFile, zlib.error)
FORMAT_ERRORS = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


@dataclass(frozen=True)
class Evidence:
    """An opened file. `read_examples` yields a C×H×W image for each of `header.indices`."""

    header: EvidenceHeader
    read_examples: Callable[[], Iterator[Tensor]]


def write_npz_evidence(
    path: Path,
    header: EvidenceHeader,
    image_shape: Sequence[int],
    chunks: Iterable[Tensor],
    class_names: Sequence[str] = (),
) -> None:
    """Write the NCHW `chunks`, whose images have the C×H×W `image_shape`."""
    arrays = {
        "metadata": np.array(header.to_json().encode()),
        "indices": np.array(header.indices, np.int64),
        "labels": np.array(header.stored_labels, np.int64),
    }
    if class_names:
        arrays["classes"] = np.array(class_names)
    if header.mask is not None:
        arrays["mask"] = header.mask.numpy()
    shape = (len(header.indices), *image_shape[1:], image_shape[0])
    with write_npz(path, shape, header.metrics.quantize, is_compressed=True, **arrays) as append:
        for chunk in chunks:
            append(to_nhwc_array(chunk))


def write_png_evidence(directory: Path, header: EvidenceHeader, chunks: Iterable[Tensor]) -> None:
    """Write the 8-bit NCHW `chunks`. An earlier export in `directory` is replaced."""
    validate_png_directory(directory)
    directory = directory.resolve()
    temporary_directory = directory.with_name(f".{uuid.uuid4().hex}.partial")
    temporary_directory.mkdir()
    try:
        images = (image for chunk in chunks for image in to_uint8(to_nhwc_array(chunk)))
        for index, label, pixels in zip(header.indices, header.stored_labels, images, strict=True):
            path = get_png_path(temporary_directory, index, label)
            path.parent.mkdir(exist_ok=True)
            Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(path)
        if header.mask is not None:
            np.save(temporary_directory / MASK_FILENAME, header.mask.numpy())
        stored = json.loads(header.to_json()) | {"indices": header.indices}
        (temporary_directory / METADATA_FILENAME).write_text(json.dumps(stored) + "\n")
        if directory.exists():
            shutil.rmtree(directory)
        temporary_directory.rename(directory)
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)


def open_evidence(path: Path) -> Evidence:
    """Read the header, and check that it is consistent.

    Raises:
        InputError: `path` is no evidence.
        VerificationError: It is malformed or contradicts itself.
    """
    if path.suffix.lower() == ".png" and not path.exists():  # the name that it was saved under
        path = get_png_directory(path) or path
    if (path / METADATA_FILENAME).is_file():
        with _convert_errors():
            return _open_png_directory(path)
    if not path.is_file():
        raise InputError(f"{path} is neither a file nor a directory with {METADATA_FILENAME}")
    arrays = read_arrays(path, ("metadata", "indices", "labels", "mask"))
    if "metadata" not in arrays:
        raise InputError(
            f"{path} does not state its threat model, model or data, like the files of Unmask 0.8 "
            "and earlier. Repeat the audit, or classify its images with `unmask audit --eps 0`"
        )
    with _convert_errors():
        mask = torch.from_numpy(arrays["mask"].astype(bool)) if "mask" in arrays else None
        stored = json.loads(arrays["metadata"].item())
        header = parse_header(stored, arrays["indices"].tolist(), mask)
        if arrays["labels"].tolist() != header.stored_labels:
            raise InputError("its array of labels differs from the labels in its metadata")
    return Evidence(header, lambda: _convert_images(iter_raw_images(path, len(header.indices))))


def _open_png_directory(directory: Path) -> Evidence:
    stored = json.loads((directory / METADATA_FILENAME).read_bytes())
    mask_path = directory / MASK_FILENAME
    mask = torch.from_numpy(read_mask(mask_path)) if mask_path.exists() else None
    header = parse_header(stored, stored["indices"], mask)

    def read_files() -> Iterator[Pixels]:
        for index, label in zip(header.indices, header.stored_labels, strict=True):
            file = str(get_png_path(directory, index, label))
            yield DEFAULT_DECODER.decode(file, is_gray_file(file))

    return Evidence(header, lambda: _convert_images(read_files()))


def _convert_images(images: Iterator[Pixels]) -> Iterator[Tensor]:
    with _convert_errors():
        for pixels in images:
            yield to_nchw_float(torch.from_numpy(pixels[None].copy()))[0]


@contextmanager
def _convert_errors() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise VerificationError(f"the evidence is inconsistent: {error}") from None
    except (*READ_ERRORS, *FORMAT_ERRORS) as error:
        raise VerificationError(f"the evidence is malformed: {error!r:.200}") from None
