"""Run `DataParallel` in the calling thread.

On several devices it starts a thread for each, and function modes and dispatch modes are
thread-local. BPDA, the recorder and the detection of blocked gradients would intercept no calls.
"""

from itertools import chain

from torch import nn


def get_single_thread_device_ids(module: nn.DataParallel[nn.Module]) -> list[int]:
    """Return the `device_ids` with which `module` calls its network directly."""
    if not module.device_ids:
        return []
    tensors = chain(module.parameters(), module.buffers())
    if all(tensor.device == module.src_device_obj for tensor in tensors):
        return list(module.device_ids[:1])  # it still moves the input to that device
    return []  # a copy on another device, which `DataParallel` would reject
