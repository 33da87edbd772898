"""Identify a loaded model by its tensors, independently of the file that stored them."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from unmask.models.isolation import Model

PICKLE_PROTOCOL = 5


def compute_weights_digest(model: Model) -> str:
    """Return the SHA-256 of a module's state dict and non-persistent buffers, in hexadecimal.

    It covers names, dtypes, shapes and values, and not devices or memory layouts. A bound method
    has its module's digest. All other functions share one digest, since they expose no tensors.
    """
    module = getattr(model, "__self__", model)
    state: dict[str, Any] = {}
    if isinstance(module, nn.Module):
        state = dict(module.named_buffers(remove_duplicate=False)) | module.state_dict()
    return _compute_digest(state, ()).hex()


def _compute_digest(value: object, ancestor_ids: tuple[int, ...]) -> bytes:
    digest = hashlib.sha256()
    if id(value) not in ancestor_ids:  # extra state may refer to itself
        for part in _iter_value_parts(value, (*ancestor_ids, id(value))):
            digest.update(len(part).to_bytes(8) + b":")
            digest.update(part)
    return digest.digest()


def _iter_value_parts(value: Any, ancestor_ids: tuple[int, ...]) -> Iterator[bytes | memoryview]:
    if isinstance(value, Tensor):
        yield from _iter_tensor_parts(value, ancestor_ids)
    elif isinstance(value, Mapping | set | frozenset):
        items = value.items() if isinstance(value, Mapping) else value
        yield b"unordered"
        yield from sorted(_compute_digest(item, ancestor_ids) for item in items)
    elif isinstance(value, list | tuple):
        yield b"sequence"
        yield from (_compute_digest(item, ancestor_ids) for item in value)
    elif isinstance(value, bytes | bytearray):
        yield from (b"bytes", bytes(value))
    elif value is None or isinstance(value, str | int | float | complex | np.dtype | torch.dtype):
        yield repr(value).encode()
    elif hasattr(value, "__qualname__"):  # a class or function
        yield str(value.__qualname__).encode()
    else:
        yield type(value).__qualname__.encode()
        yield _compute_digest(_get_object_state(value), ancestor_ids)


def _get_object_state(value: Any) -> object:
    """Return what pickle would store. A `repr` may hold an address, or abbreviate an array."""
    if isinstance(value, np.ndarray):
        return (
            value.dtype,
            value.shape,
            value.tolist() if value.dtype.hasobject else value.tobytes(),
        )
    with suppress(Exception):  # an object that cannot be pickled may raise any type
        reduced = value.__reduce_ex__(PICKLE_PROTOCOL)
        if isinstance(reduced, str):
            return reduced
        return [list(part) if isinstance(part, Iterator) else part for part in reduced[1:]]
    return None


def _iter_tensor_parts(tensor: Any, ancestor_ids: tuple[int, ...]) -> Iterator[bytes | memoryview]:
    if nn.parameter.is_lazy(tensor):
        yield b"uninitialized"
        return
    if tensor.is_nested:
        yield _compute_digest(tensor.unbind(), ancestor_ids)
        return
    yield f"{tensor.dtype} {tuple(tensor.shape)}".encode()
    components: list[object]
    if is_traceable_wrapper_subclass(tensor):  # as in torchao's quantization
        components = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    elif tensor.is_meta:
        components = []
    elif tensor.is_quantized and tensor.qscheme() == torch.per_tensor_affine:
        components = [tensor.int_repr(), tensor.q_scale(), tensor.q_zero_point()]
    elif tensor.is_quantized:
        scales, zero_points = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
        components = [tensor.int_repr(), scales, zero_points, tensor.q_per_channel_axis()]
    elif tensor.is_mkldnn:
        components = [tensor.to_dense()]
    elif tensor.layout != torch.strided:
        sparse = tensor.detach().cpu().to_sparse_coo().coalesce()
        components = [sparse.indices(), sparse.values()]
    else:
        # A copy, since `contiguous` leaves any stride on a dimension of size 1.
        values = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
        values.view(tensor.shape).copy_(tensor.detach())
        yield values.view(torch.uint8).numpy().data
        return
    yield _compute_digest(components, ancestor_ids)
