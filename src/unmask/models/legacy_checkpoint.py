"""Read the checkpoint format of PyTorch before 1.6, which many published models use.

PyTorch opens it only by unrestricted unpickling, which can execute code. This reader resolves every
global in the file to a local function that creates a tensor, a dictionary or a placeholder.

The file is five pickles (a magic number, a version, the writer's platform, the content, and the
keys of its storages), and then each storage: an 8-byte element count, and the values.
The current format is a zip archive, with the same content pickle and one member per storage.
"""

import os
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, BinaryIO, NamedTuple

import torch
from torch import Tensor

SIGNATURE = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)
STORAGE_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}
# Objects that training scripts save alongside the weights; they become placeholders.
IGNORED_GLOBALS = {
    "argparse.Namespace",
    "numpy.dtype",
    "numpy.core.multiarray.scalar",
    "numpy._core.multiarray.scalar",
    "_codecs.encode",
    "collections.Counter",
    "__builtin__.set",
    "torch.device",
    "torch.Size",
}


class _TensorSpec(NamedTuple):
    """Represents a tensor during unpickling, since a pickle could mutate a real tensor."""

    storage: Tensor
    size: Any
    stride: Any
    offset: int


def load_legacy_checkpoint(file: BinaryIO, skips_unknown_globals: bool = False) -> Any:
    """Return the content of `file`, which must be positioned directly after `SIGNATURE`."""
    storages: dict[str, Tensor] = {}
    file_size = os.fstat(file.fileno()).st_size
    _, _, content, keys = (
        _RestrictedUnpickler(file, storages, file_size, skips_unknown_globals).load()
        for _ in range(4)
    )
    if sorted(keys) != sorted(storages):
        raise pickle.UnpicklingError("the listed storage keys differ from the referenced keys")
    for storage in map(storages.__getitem__, keys):
        if int.from_bytes(file.read(8), "little") != len(storage):
            raise EOFError("the file is truncated")
        _fill_storage(storage, file)
    return _materialize_tensors(content, depth=2)


def read_tensors_only(path: Path) -> Any:
    """Read a file of either format, with a placeholder for every object that is not plain data."""
    with path.open("rb") as file:
        if file.read(len(SIGNATURE)) == SIGNATURE:
            return load_legacy_checkpoint(file, skips_unknown_globals=True)
    storages: dict[str, Tensor] = {}
    with zipfile.ZipFile(path) as archive:
        root = archive.namelist()[0].partition("/")[0]
        with archive.open(f"{root}/data.pkl") as member:
            unpickler = _RestrictedUnpickler(
                member, storages, path.stat().st_size, skips_unknown_globals=True
            )
            content = unpickler.load()
        for key, storage in storages.items():
            with archive.open(f"{root}/data/{key}") as member:
                _fill_storage(storage, member)
    return _materialize_tensors(content, depth=4)  # as deep as a Lightning callback's state dict


def _fill_storage(storage: Tensor, file: IO[bytes]) -> None:
    buffer = memoryview(storage.view(torch.uint8).numpy())
    if file.readinto(buffer) != len(buffer):  # type: ignore[attr-defined]
        raise EOFError("the file is truncated")


def _create_placeholder_class() -> Any:
    """Return a class that accepts, and ignores, every pickle operation on it or on an instance.

    Calling it returns the class again, since dill builds classes by calling functions.
    """
    method_names = ("__setstate__", "__setitem__", "append", "extend")
    methods: dict[str, Any] = dict.fromkeys(method_names, lambda *_: None)
    methods["__call__"] = lambda self, *_: self
    metaclass = type("PlaceholderType", (type,), methods)
    return metaclass("Placeholder", (), methods | {"__init__": lambda *_: None})


def _materialize_tensors(content: Any, depth: int) -> Any:
    """Replace each `_TensorSpec` with its tensor, in up to `depth` levels of dictionaries."""
    if isinstance(content, _TensorSpec):
        # `as_strided` checks the bounds.
        return content.storage.as_strided(content.size, content.stride, content.offset)
    if isinstance(content, dict) and depth:
        return {key: _materialize_tensors(value, depth - 1) for key, value in dict.items(content)}
    return content


class _RestrictedUnpickler(pickle.Unpickler):
    def __init__(
        self,
        file: IO[bytes],
        storages: dict[str, Tensor],
        file_size: int,
        skips_unknown_globals: bool,
    ) -> None:
        super().__init__(file, encoding="latin1")  # for Python 2 strings
        self._storages, self._remaining_bytes = storages, file_size
        self._skips_unknown_globals = skips_unknown_globals

    def find_class(self, module: str, name: str) -> Any:
        """Return a new function or class on every call, since a pickle can set its attributes."""
        if module in ("torch", "torch.cuda") and name in STORAGE_DTYPES:
            return STORAGE_DTYPES[name]
        factories: dict[str, Callable[..., Any]] = {
            "collections.OrderedDict": lambda *items: OrderedDict(*items),
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
            "torch._utils._rebuild_tensor": lambda *args: self._create_tensor_spec(*args),
            "torch._utils._rebuild_tensor_v2": lambda *args: self._create_tensor_spec(*args[:4]),
        }
        if f"{module}.{name}" in factories:
            return factories[f"{module}.{name}"]
        if self._skips_unknown_globals or f"{module}.{name}" in IGNORED_GLOBALS:
            return _create_placeholder_class()
        raise pickle.UnpicklingError(f"the global {module}.{name} is not allowed")

    def persistent_load(self, persistent_id: Any) -> tuple[str, int]:
        """Allocate a storage if it is new, and return its key and the offset of the view."""
        _, dtype, key, _, element_count, *view_fields = persistent_id
        view = view_fields[0] if view_fields else None  # the zip format has no views
        if key not in self._storages:
            self._remaining_bytes -= abs(element_count) * dtype.itemsize
            if self._remaining_bytes < 0:
                raise EOFError("the file is truncated")
            self._storages[key] = torch.empty(element_count, dtype=dtype)
        return key, view[1] if view else 0

    def _create_tensor_spec(
        self, storage_view: tuple[str, int], offset: int, size: Any, stride: Any
    ) -> _TensorSpec:
        key, view_offset = storage_view
        return _TensorSpec(self._storages[key], size, stride, view_offset + offset)
