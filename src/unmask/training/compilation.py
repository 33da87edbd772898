"""Run a network through `torch.compile` during training steps only."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from unmask.errors import UnmaskError
from unmask.models.cuda_graph import format_error_summary

# Each mode and batch size is a variant. Past the limit, which all networks of a process share,
# PyTorch would run eagerly, with other rounding.
MAX_VARIANT_COUNT = 256
INDUCTOR_OPTIONS: dict[str, Any] = {
    "deterministic": True,  # no choice of kernel by timing, so that resumed runs round alike
    "fallback_random": True,  # dropout draws the same numbers as without compilation
}


class CompiledForward:
    """The compiled `forward` of `model`. Hooks and the state dict's keys are unaffected."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._forward = torch.compile(model.forward, dynamic=False, options=INDUCTOR_OPTIONS)

    def __call__(self, images: Tensor, *args: Any, **kwargs: Any) -> Any:
        if type(images) is not Tensor:  # attacks on a CPU pass a subclass
            images = images.as_subclass(Tensor)
        return self._forward(images, *args, **kwargs)

    @contextmanager
    def install(self) -> Iterator[None]:
        """Replace the model's `forward` temporarily.

        Raises:
            UnmaskError: If compilation fails.
        """
        from torch._dynamo import config, exc  # slow to import

        instance_forward = vars(self._model).get("forward")
        self._model.forward = self
        try:
            with config.patch(recompile_limit=MAX_VARIANT_COUNT):
                yield
        except exc.TorchDynamoException as error:
            summary = format_error_summary(error)
            raise UnmaskError(f"torch.compile failed ({summary}); unset train.compile") from error
        finally:
            del self._model.forward
            if instance_forward:
                self._model.forward = instance_forward
