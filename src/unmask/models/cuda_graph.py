"""Capture a function as a CUDA graph, and replay it with one launch instead of one per kernel.

A replay runs no Python. It repeats the captured kernels on the captured addresses, so Python
numbers and branches are frozen, and state must be updated in place. The caller is responsible for
comparing replays with eager calls.
"""

import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor

from unmask.errors import UnmaskError

# After an invalidated capture, PyTorch's allocators may still hold a pointer to the graph.
_invalidated_graphs: list[torch.cuda.CUDAGraph] = []


class CaptureError(UnmaskError):
    """A function cannot be replayed. The device is still usable, so it can run eagerly."""


class CudaGraph[Output]:
    """`function(*inputs)`, captured. Call it with tensors of the same shapes and dtypes.

    Construction executes `function` `warmup_count` times, with its side effects on tensors and
    generators, and then calls it once more to capture it, which executes no kernel. As with
    `torch.cuda.graph`, other threads must not use CUDA meanwhile. Autocast must have its cache
    disabled.

    Args:
        function: Has static shapes and does not synchronize. The caller must keep alive every
            tensor that it uses besides `inputs`.
        inputs: Example arguments, on one CUDA device. They are copied into static buffers.
        generators: The CUDA generators that `function` uses, besides the default one. A replay
            advances them as an eager call does.
        share_memory_with: A graph whose memory pool to reuse. A replay of either graph then
            invalidates the output of the other.
        warmup_count: Number of eager calls, at least 2. The first initializes libraries, and the
            last detects synchronization.

    Attributes:
        inputs: The static input buffers.
        output: The static result of `function`, which every replay overwrites.

    Raises:
        CaptureError: If `function` synchronizes, runs out of memory or raises any other error.
    """

    def __init__(
        self,
        function: Callable[..., Output],
        inputs: Sequence[Tensor],
        *,
        generators: Sequence[torch.Generator] = (),
        share_memory_with: "CudaGraph[Any] | None" = None,
        warmup_count: int = 2,
    ) -> None:
        self._device = inputs[0].device
        try:
            self.inputs = [tensor.detach().clone() for tensor in inputs]
            self._pool: Any = (
                share_memory_with._pool if share_memory_with else torch.cuda.graph_pool_handle()
            )
            with _use_capture_stream(self._device):
                for _ in range(warmup_count - 1):
                    function(*self.inputs)
                # Detected here, because a synchronization during capture invalidates the stream.
                with _forbid_synchronization():
                    function(*self.inputs)
                self._graph = _create_graph(generators)
                with _capture_into(self._graph, self._pool, generators):
                    self.output = function(*self.inputs)
        except Exception as error:
            raise CaptureError(format_error_summary(error)) from error

    def __call__(self, *inputs: Tensor) -> Output:
        """Copy `inputs` into the static buffers, and replay."""
        with torch.no_grad():
            for buffer, tensor in zip(self.inputs, inputs, strict=True):
                if tensor.shape != buffer.shape:  # `copy_` would broadcast
                    raise ValueError(f"expected shape {buffer.shape}, got {tensor.shape}")
                buffer.copy_(tensor)
        return self.replay()

    def replay(self) -> Output:
        """Replay on the current contents of `inputs`, on the current stream."""
        with torch.cuda.device(self._device):
            self._graph.replay()
        return self.output


def format_error_summary(error: Exception) -> str:
    """Return the type of `error` and the first line of its message."""
    summary = str(error).strip().partition("\n")[0]
    return summary if isinstance(error, CaptureError) else f"{type(error).__name__}: {summary}"


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One stream per device, because a pool reuses memory only within a stream."""
    return torch.cuda.Stream(device)


@contextmanager
def _use_capture_stream(device: torch.device) -> Iterator[None]:
    """Switch to a side stream, since the default stream cannot be captured."""
    torch.cuda.synchronize(device)
    try:
        with torch.cuda.device(device), torch.cuda.stream(_get_capture_stream(device)):
            torch.cuda.empty_cache()  # blocks cached for other streams are of no use on this one
            yield
    finally:
        torch.cuda.synchronize(device)


@contextmanager
def _forbid_synchronization() -> Iterator[None]:
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # it warns that it is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)


def _create_graph(generators: Sequence[torch.Generator]) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with warnings.catch_warnings(action="ignore"):  # recent PyTorch needs no registration
        for generator in generators:
            graph.register_generator_state(generator)
    return graph


@contextmanager
def _capture_into(
    graph: torch.cuda.CUDAGraph, pool: Any, generators: Sequence[torch.Generator]
) -> Iterator[None]:
    """Like `torch.cuda.graph`, but leaves the device usable after a failure."""
    torch.cuda.synchronize()
    # As in Inductor: cuBLAS then allocates its workspace in `pool`, where it outlives the graph.
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()  # memory cannot be freed during capture
    was_gc_enabled = gc.isenabled()
    gc.disable()  # collecting another graph would invalidate the capture
    try:
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            yield
        finally:
            try:
                graph.capture_end()
            except RuntimeError:
                _recover_from_invalidated_capture(graph, pool, generators)
                raise
    finally:
        torch._C._cuda_clearCublasWorkspaces()
        if was_gc_enabled:
            gc.enable()


def _recover_from_invalidated_capture(
    graph: torch.cuda.CUDAGraph, pool: Any, generators: Sequence[torch.Generator]
) -> None:
    """Do the cleanup that `capture_end` skips when it raises."""
    _invalidated_graphs.append(graph)
    device_index = torch.cuda.current_device()
    with suppress(RuntimeError):  # recent PyTorch has ended the allocation already
        torch._C._cuda_endAllocateToPool(device_index, pool)
        torch._C._cuda_releasePool(device_index, pool)
    # Generators refuse eager use until a capture that includes them succeeds.
    trivial_graph = _create_graph(generators)
    trivial_graph.capture_begin(capture_error_mode="thread_local")
    torch.zeros(1, device=device_index)
    trivial_graph.capture_end()
