"""Compute float32 in full precision, regardless of PyTorch's legacy and current flags.

By default cuDNN rounds the inputs of convolutions to TF32, and a caller can enable TF32 or bfloat16
elsewhere, on a CPU too. Reading a legacy flag (`allow_tf32`, `get_float32_matmul_precision`)
raises if it disagrees with the current ones (`fp32_precision`), and `cudnn.flags` reads one. So
both APIs are set, and both are restored.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

OPERATORS = ("conv", "rnn", "matmul")
PRECISION_FLAGS = [(backend, operator) for backend in ("cuda", "mkldnn") for operator in OPERATORS]
# Raw values preserve a flag's inheritance from its parent. The PyTorch of GPU images may lack them.
HAS_RAW_VALUES = hasattr(torch.backends, "_get_fp32_precision_state")
RAW_OPTIONS: dict[str, Any] = {"raw": True} if HAS_RAW_VALUES else {}


@contextmanager
def use_ieee_float32() -> Iterator[None]:
    with ExitStack() as stack:
        # The legacy setters also write the current flags, so these are restored last.
        for flag in PRECISION_FLAGS:
            value = torch._C._get_fp32_precision_getter(*flag, **RAW_OPTIONS)
            stack.callback(torch._C._set_fp32_precision_setter, *flag, value, **RAW_OPTIONS)
        _set_precision_flags_to_ieee()  # which makes the legacy flags readable
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        stack.callback(torch._C._set_cudnn_allow_tf32, _get_cudnn_allow_tf32())
        torch.set_float32_matmul_precision("highest")
        torch._C._set_cudnn_allow_tf32(False)
        _set_precision_flags_to_ieee()
        yield


@contextmanager
def allow_tf32(is_enabled: bool) -> Iterator[None]:
    """Inside `use_ieee_float32`, let a GPU use TF32 for convolutions and matrix products."""
    if not is_enabled:
        yield
        return
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
        _set_precision_flags_to_ieee()


def _set_precision_flags_to_ieee() -> None:
    for flag in PRECISION_FLAGS:
        torch._C._set_fp32_precision_setter(*flag, "ieee")


def _get_cudnn_allow_tf32() -> bool:
    """While the current flags are "ieee", reading this one raises if and only if it is True."""
    try:
        return torch._C._get_cudnn_allow_tf32()
    except RuntimeError:
        return True
