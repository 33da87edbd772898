"""Check a threat model's mask and `quantize` on the test images, before any training."""

import numpy as np

from unmask.data.tensors import to_tensors
from unmask.evaluation.threat_inputs import validate_8_bit_images
from unmask.jobs.tasks.context import TaskContext
from unmask.jobs.tasks.schemas import SizesResult, ThreatCheckSpec
from unmask.jobs.tasks.shard import load_mask

CHUNK_SIZE = 256  # images


def run(context: TaskContext[ThreatCheckSpec]) -> SizesResult:
    test_set = context.load_dataset("test")
    load_mask(context)
    if context.spec["quantize"] and test_set.images.dtype != np.uint8:
        chunks = test_set.to_stream().iter_chunks(CHUNK_SIZE)
        validate_8_bit_images(to_tensors(chunk)[0] for chunk in chunks)
    return {"sizes": {"test": len(test_set)}}
