"""Select the precision, kernels and memory format, and seed the global random generators."""

import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import numpy as np
import torch
from torch import Tensor, nn


def select_training_dtype(device: torch.device, precision: str = "auto") -> torch.dtype:
    """Resolve `precision`. "auto" selects bfloat16 only where it is native: emulation is slow."""
    if precision == "auto":
        return torch.bfloat16 if has_native_bfloat16(device) else torch.float32
    return {"float32": torch.float32, "bfloat16": torch.bfloat16}[precision]


def use_mixed_precision(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Return an autocast context without the cache of cast weights.

    Older PyTorch, as on GPU images, may fill the cache during a pass without gradients, as in
    TRADES, and then never update those weights.
    """
    is_enabled = dtype != torch.float32
    return torch.autocast(device.type, torch.bfloat16, enabled=is_enabled, cache_enabled=False)


def use_deterministic_kernels() -> AbstractContextManager[None]:
    return _override_attributes(torch.backends.cudnn, benchmark=False, deterministic=True)


@contextmanager
def _override_attributes(target: object, **attributes: object) -> Iterator[None]:
    with ExitStack() as stack:
        for name, value in attributes.items():
            stack.callback(setattr, target, name, getattr(target, name))
            setattr(target, name, value)
        yield


def has_native_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    # oneDNN's check also passes on basic AVX-512, where it emulates bfloat16.
    return device.type == "cpu" and bool(torch.cpu._is_avx512_bf16_supported())


@contextmanager
def fork_seeded_rng(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and PyTorch, and restore their states on exit.

    Networks use them for dropout, weight initialization and randomized defenses.
    """
    accelerators = [] if device.type == "cpu" else [device]
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(accelerators, device_type=device.type if accelerators else "cuda"):
        # An offset keeps the network's noise independent of a generator with the same seed.
        offset_seed = (seed + 0x9E3779B9) % 2**32
        random.seed(offset_seed)
        np.random.seed(offset_seed)
        torch.default_generator.manual_seed(offset_seed)
        if accelerators:
            state = torch.Generator(device).manual_seed(offset_seed).get_state()
            torch.get_device_module(device).set_rng_state(state, device)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def get_rng_fingerprint(device: torch.device) -> int:
    """Return a hash of the global generators' states, which changes whenever one is used."""
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    _, keys, *position = np.random.get_state()
    numpy_state = np.asarray(keys).tobytes(), *position
    return hash((random.getstate(), numpy_state, *(state.numpy().tobytes() for state in states)))


def select_inference_memory_format(
    model: Callable[[Tensor], Tensor], images: Tensor
) -> torch.memory_format:
    """Return channels-last, unless `model` needs contiguous input, as when it calls `view`."""
    try:
        with torch.no_grad():
            model(images.clone(memory_format=torch.channels_last))
    except RuntimeError:
        return torch.contiguous_format
    return torch.channels_last


def select_training_memory_format(model: nn.Module, images: Tensor) -> torch.memory_format:
    """Return the inference memory format, unless a bug in PyTorch 2.16 affects `model`.

    In channels-last on a CPU, the weight gradient of a strided 1×1 convolution with fewer than
    eight input channels overruns a buffer.
    """
    has_affected_convolution = any(
        isinstance(module, nn.Conv2d)
        and module.kernel_size == (1, 1)
        and module.stride != (1, 1)
        and module.in_channels < 8
        for module in model.modules()
    )
    if images.is_cpu and has_affected_convolution:
        return torch.contiguous_format
    return select_inference_memory_format(model, images)
