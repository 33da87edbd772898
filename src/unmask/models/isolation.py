"""Put a caller's model in a state fit to be judged, and hand everything back as it was."""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from unmask.models.backend import fork_seeded_rng, use_deterministic_kernels
from unmask.models.float32_precision import use_ieee_float32

Model = Callable[[Tensor], Any]


def get_first_weight(model: Model) -> Tensor | None:
    owner = getattr(model, "__self__", model)
    if not isinstance(owner, nn.Module):
        return None
    weights = chain(owner.parameters(), owner.buffers())
    return next((weight for weight in weights if weight.is_floating_point()), None)


def copy_to_device(model: Model, device: torch.device, dtype: torch.dtype | None = None) -> Model:
    """The model itself if it is already as asked, else a copy that is."""
    weight = get_first_weight(model)
    if weight is None or (
        weight.device == device and dtype in (None, weight.dtype) and not weight.is_inference()
    ):
        return model
    twin = copy.deepcopy(model)
    getattr(twin, "__self__", twin).to(device=device, dtype=dtype)  # type: ignore[union-attr]
    return twin


@contextmanager
def use_deterministic_float32(seed: int, device: torch.device) -> Iterator[None]:
    """True float32, repeatable kernels and gradients, whatever the caller has switched on."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autocast(device.type, enabled=False))
        stack.enter_context(fork_seeded_rng(seed, device))
        if "torch._dynamo" in sys.modules:  # a compiled model would recompile for each batch size
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(use_ieee_float32())
        if device.type == "cuda":
            stack.enter_context(use_deterministic_kernels())
        yield
