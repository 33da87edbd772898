"""Count what a GPU pays for, on any device: sequential model calls and host synchronizations."""

from collections import Counter
from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

# Operators whose result, or its shape, must reach the host.
SYNCHRONIZING_OPERATORS = {
    "_local_scalar_dense", "nonzero", "masked_select", "equal", "allclose", "_unique2", "bincount",
}  # fmt: skip
INDEXING_OPERATORS = {"index", "index_put", "index_put_", "_index_put_impl_"}
TRANSFER_METHODS = {"tolist", "cpu"}  # on a CPU, these dispatch no operator


class _OperatorCounter(TorchDispatchMode):
    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        has_mask = name in INDEXING_OPERATORS and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        if has_mask or name in SYNCHRONIZING_OPERATORS:
            self.counts["synchronizations"] += 1
        return func(*args, **(kwargs or {}))


class _TransferCounter(TorchFunctionMode):
    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in TRANSFER_METHODS:
            self.counts["synchronizations"] += 1
        return func(*args, **(kwargs or {}))


@contextmanager
def count_calls(model):
    """Yield a counter of the module's `calls` and of all `synchronizations` in the block."""
    counts = Counter()
    hook = model.register_forward_pre_hook(lambda *_: counts.update(["calls"]))
    with hook, _TransferCounter(counts), _OperatorCounter(counts):
        yield counts
