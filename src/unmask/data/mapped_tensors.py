"""Float32 image tensors in temporary files, so that memory does not grow with the image count."""

import math
import mmap
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

MAX_RESIDENT_BYTES = 2**26  # a smaller tensor is kept in memory, and holds no file descriptor
BYTES_PER_VALUE = 4

_mapping_by_address = weakref.WeakValueDictionary[int, mmap.mmap]()


def create_mapped_tensor(shape: Sequence[int], directory: Path | None = None) -> Tensor:
    """Return an uninitialized tensor whose file is in `directory`, by default `TMPDIR`."""
    byte_count = BYTES_PER_VALUE * math.prod(shape)
    if byte_count <= MAX_RESIDENT_BYTES:
        return torch.empty(tuple(shape), dtype=torch.float32, device="cpu")
    with tempfile.TemporaryFile(dir=directory) as file:
        # On a full disk this raises an OSError now, whereas a later write would cause SIGBUS.
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, byte_count)
        file.truncate(byte_count)
        return _map_file(file).view(*shape)


def concatenate_to_mapped_tensor(batches: Iterable[Tensor]) -> Tensor:
    """Concatenate one or more batches of equally shaped images, holding one at a time."""
    with tempfile.SpooledTemporaryFile(MAX_RESIDENT_BYTES) as file:
        for batch in batches:
            image_shape = batch.shape[1:]
            file.write(batch.to("cpu", torch.float32).contiguous().numpy().data)
        if file.tell() > MAX_RESIDENT_BYTES:
            file.flush()
            return _map_file(file).view(-1, *image_shape)
        file.seek(0)
        return torch.frombuffer(bytearray(file.read()), dtype=torch.float32).view(-1, *image_shape)


def release_pages(tensor: Tensor) -> None:
    """Remove a mapped tensor's pages from this process. Its values remain in the file."""
    mapping = _mapping_by_address.get(tensor.untyped_storage().data_ptr())
    if mapping is not None and hasattr(mmap, "MADV_DONTNEED"):
        mapping.madvise(mmap.MADV_DONTNEED)


def iter_rows(tensor: Tensor, indices: Sequence[int], chunk_size: int) -> Iterator[Tensor]:
    """Yield `tensor[indices]` in chunks, which may be views. `tensor` need not be mapped."""
    for start in range(0, len(indices), chunk_size):
        rows = list(indices[start : start + chunk_size])
        is_contiguous = rows == list(range(rows[0], rows[0] + len(rows)))
        yield tensor[rows[0] : rows[-1] + 1] if is_contiguous else tensor[rows]
        release_pages(tensor)


def _map_file(file: IO[bytes]) -> Tensor:
    mapping = mmap.mmap(file.fileno(), 0)  # shared, so that releasing a page loses nothing
    tensor = torch.frombuffer(mapping, dtype=torch.float32)
    _mapping_by_address[tensor.data_ptr()] = mapping
    return tensor
