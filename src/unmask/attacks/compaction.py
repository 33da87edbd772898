"""Decide when an attack removes its finished samples from the batch.

An attack step has a fixed shape and masks its finished samples, so it reads nothing back from the
device. Removing them does, which stalls a GPU, and gains nothing below `min_batch_size`.
"""

from torch import Tensor

# A device that so few images saturate loses little by waiting for every step.
MAX_SYNCHRONOUS_BATCH_SIZE = 16
COMPACTION_INTERVAL = 4  # steps
# In steps, for a batch that cannot get cheaper, but may finish.
COMPLETION_CHECK_INTERVAL = 32
# A step on this many times `min_batch_size` takes much longer than a synchronization.
LARGE_BATCH_FACTOR = 4


def is_synchronization_cheap(batch_size: int, min_batch_size: int) -> bool:
    is_large = batch_size >= LARGE_BATCH_FACTOR * min_batch_size
    return is_large or min_batch_size <= MAX_SYNCHRONOUS_BATCH_SIZE


def select_active_rows(active_mask: Tensor, step: int, min_batch_size: int) -> Tensor | None:
    """Return the rows to keep after `step`, or None to continue with the whole batch."""
    batch_size = len(active_mask)
    if not is_synchronization_cheap(batch_size, min_batch_size):
        can_get_cheaper = batch_size > min_batch_size
        if (step + 1) % (COMPACTION_INTERVAL if can_get_cheaper else COMPLETION_CHECK_INTERVAL):
            return None
    rows = active_mask.nonzero().flatten()
    return rows if len(rows) < batch_size else None
