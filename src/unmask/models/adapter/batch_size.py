"""Derive the largest and the smallest useful batch from a model's activations and its device.

Both follow from measured sizes and not from a timer, so that a seed determines the result.
"""

import math

import torch

from unmask.models.adapter.properties import ModelProperties

CPU_WORKING_SET_BYTES = 2**25  # per thread; larger batches exceed the cache and run slower
CPU_MEMORY_BYTES = 2**30  # the limit of a batch that is enlarged to suit `min_batch_size`
MAX_BATCH_SIZE = 2048
# One core, or one multiprocessor of a GPU, processes an activation of about this size in the time
# that it takes to launch the operation.
LAUNCH_EQUIVALENT_BYTES = 2**17
MAX_ESTIMATED_MIN_BATCH_SIZE = 512
MAX_CPU_MIN_BATCH_SIZE = 8


def select_batch_size(
    properties: ModelProperties, device: torch.device, min_batch_size: int | None = None
) -> int:
    """Return the maximum number of images per call."""
    if device.type == "cuda":
        memory_budget = torch.cuda.get_device_properties(device).total_memory // 8
        return max(1, min(MAX_BATCH_SIZE, memory_budget // properties.activation_bytes))
    working_set_bytes = CPU_WORKING_SET_BYTES * torch.get_num_threads()
    batch_size = max(4, min(512, working_set_bytes // properties.activation_bytes))
    if min_batch_size is None:
        return batch_size
    wide_batch_size = min(MAX_BATCH_SIZE, 8 * min_batch_size)
    return max(batch_size, min(wide_batch_size, CPU_MEMORY_BYTES // properties.activation_bytes))


def estimate_min_batch_size(properties: ModelProperties, device: torch.device) -> int:
    """Return the power of two below which launching the operations takes most of a call's time."""
    processor_count, limit = 1, MAX_CPU_MIN_BATCH_SIZE
    if device.type == "cuda":
        processor_count = torch.cuda.get_device_properties(device).multi_processor_count
        limit = MAX_ESTIMATED_MIN_BATCH_SIZE
    bytes_per_activation = properties.activation_bytes / max(1, properties.activation_count)
    image_count = processor_count * LAUNCH_EQUIVALENT_BYTES / bytes_per_activation
    return min(limit, 1 << max(0, round(math.log2(image_count))))
