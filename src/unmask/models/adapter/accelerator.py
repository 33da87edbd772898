"""Run an attack's passes in reduced precision, as CUDA graphs, and on several devices.

Only the search uses these paths. Clean predictions and verification run eagerly in float32.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import StrEnum
from functools import partial
from typing import Any

import torch
from torch import Tensor

from unmask.models.adapter.consistency import have_different_logits
from unmask.models.adapter.model_adapter import GradientMode, ModelAdapter, is_out_of_memory
from unmask.models.adapter.properties import PassCounter
from unmask.models.adapter.replayed_pass import PassResult, ReplayedPass
from unmask.models.cuda_graph import CaptureError, CudaGraph, format_error_summary
from unmask.models.exported.static_batch import pad_rows
from unmask.models.float32_precision import allow_tf32
from unmask.models.isolation import copy_to_device

# Eager calls of one shape before it is captured, which takes about as long as they do.
CALLS_BEFORE_CAPTURE = 24
# A larger batch hides the latency of its kernel launches, and its graph would hold much memory.
MAX_GRAPH_BATCH_FACTOR = 4  # times `min_batch_size`


class Precision(StrEnum):
    FLOAT32 = "float32"
    TF32 = "TF32"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"


AUTOCAST_DTYPES = {Precision.FLOAT16: torch.float16, Precision.BFLOAT16: torch.bfloat16}


class Accelerator:
    """A replacement for `ModelAdapter.forward`, with the same arguments and results.

    Args:
        devices: The devices that share each batch. All but the model's get a copy of it.
        graph_type: Captures a function; None runs every pass eagerly.

    Attributes:
        precision: The precision of the passes.
        fallback_reasons: Why a faster path is not in use.
    """

    def __init__(
        self,
        model: ModelAdapter,
        devices: Sequence[torch.device],
        graph_type: type[CudaGraph[Any]] | None,
    ) -> None:
        self._model, self._graph_type = model, graph_type
        self._replicas = [
            replace(
                model,
                float32_model=copy_to_device(model.float32_model, device),
                device=device,
                passes=PassCounter(),
            )
            for device in devices
        ]
        self._call_counts: Counter[tuple[object, ...]] = Counter()
        self._graphs: dict[tuple[object, ...], ReplayedPass] = {}
        self.precision = Precision.FLOAT32
        self.fallback_reasons: list[str] = []

    def describe_paths(self) -> list[str]:
        """Return the paths that are in use, followed by `fallback_reasons`."""
        clauses = [f"search in {self.precision}"]
        if self._graphs:
            clauses.append("CUDA graphs")
        if len(self._replicas) > 1:
            clauses.append(f"{len(self._replicas)} devices")
        return clauses + self.fallback_reasons

    def reject_precision(self, reason: str) -> None:
        """Return to float32, and record why."""
        self.fallback_reasons.append(f"no {self.precision}: {reason}")
        self.precision = Precision.FLOAT32

    def check_replicas(self, images: Tensor) -> None:
        """Use only the first device if a copy of the model fails or differs on another."""
        first, *others = self._replicas
        for replica in others:
            try:
                logits = replica.compute_logits(images.to(replica.device)).to(first.device)
                is_different = have_different_logits(first.compute_logits(images), logits)
                reason = "gives other logits" if is_different else None
            except Exception as error:
                reason = f"raised {format_error_summary(error)}"
            if reason:
                self.fallback_reasons.append(
                    f"one device, since the copy on {replica.device} {reason}"
                )
                self._replicas = [first]
                return

    def __call__(self, images: Tensor, mode: GradientMode) -> tuple[Tensor, Tensor]:
        min_batch_size = self._model.min_batch_size
        part_count = max(1, min(len(self._replicas), len(images) // min_batch_size))
        smoothing = mode.smoothing
        if isinstance(smoothing, float):
            smoothing = images.new_full((len(images),), smoothing)
        inputs = [images] if smoothing is None else [images, smoothing]
        parts = zip(*(tensor.tensor_split(part_count) for tensor in inputs), strict=True)
        needs_gradient = images.requires_grad and torch.is_grad_enabled()
        # Every device gets its work before any result is awaited.
        results = []
        for index, part in enumerate(parts):
            run_pass = partial(self._run_pass, index, mode.use_logits, needs_gradient)
            device = self._replicas[index].device
            results.append(_PassFunction.apply(run_pass, *(tensor.to(device) for tensor in part)))
        self._model.passes.count_forward(len(images))
        logits, scores = (
            torch.cat([tensor.to(images.device) for tensor in tensors])
            for tensors in zip(*results, strict=True)
        )
        return logits, scores

    def _run_pass(
        self, replica_index: int, use_logits: bool, needs_gradient: bool, *inputs: Tensor
    ) -> PassResult:
        """Run one pass, padded to one of a few batch sizes, each of which needs its own kernels."""
        row_count = len(inputs[0])
        bucket_size = self._get_bucket_size(row_count)
        inputs = tuple(pad_rows(tensor, bucket_size) for tensor in inputs)
        try:
            logits, scores, backward = self._dispatch_pass(
                replica_index, use_logits, needs_gradient, inputs
            )
        except Exception as error:
            if self.precision is Precision.FLOAT32 or is_out_of_memory(error):
                raise
            self.reject_precision(f"it raised {format_error_summary(error)}")
            logits, scores, backward = self._dispatch_pass(
                replica_index, use_logits, needs_gradient, inputs
            )

        def run_backward(score_gradients: Tensor) -> Tensor:
            return backward(pad_rows(score_gradients, bucket_size))[:row_count]

        return PassResult(logits[:row_count], scores[:row_count], run_backward)

    def _dispatch_pass(
        self, replica_index: int, use_logits: bool, needs_gradient: bool, inputs: Sequence[Tensor]
    ) -> PassResult:
        """Replay the pass as a graph, or run it eagerly if its shape is rare or large."""
        replica = self._replicas[replica_index]
        replica.properties = self._model.properties
        run_eagerly = partial(_run_eagerly, replica, self.precision, use_logits, needs_gradient)
        batch_size = len(inputs[0])
        key = (replica_index, self.precision, use_logits, needs_gradient, len(inputs), batch_size)
        self._call_counts[key] += 1
        if (
            self._graph_type is None
            or self._call_counts[key] <= CALLS_BEFORE_CAPTURE
            or batch_size > MAX_GRAPH_BATCH_FACTOR * self._model.min_batch_size
        ):
            return run_eagerly(*inputs)
        try:
            if key not in self._graphs:
                self._graphs[key] = ReplayedPass(
                    run_eagerly, inputs, needs_gradient, self._graph_type
                )
            return self._graphs[key](*inputs)
        except CaptureError as error:
            self.fallback_reasons.append(f"no CUDA graphs: {error}")
            self._graph_type = None
            self._graphs.clear()
        return run_eagerly(*inputs)

    def _get_bucket_size(self, row_count: int) -> int:
        bucket_size = self._model.min_batch_size
        while bucket_size < row_count:
            bucket_size *= 2
        return max(row_count, min(bucket_size, self._model.batch_size))


class _PassFunction(torch.autograd.Function):
    """Connects a `PassResult` to autograd.

    Each image's gradient passes through the model at unit scale, so that it cannot underflow in
    float16.
    """

    @staticmethod
    def forward(
        ctx: Any, run_pass: Callable[..., PassResult], *inputs: Tensor
    ) -> tuple[Tensor, Tensor]:
        logits, scores, ctx.run_backward = run_pass(*inputs)
        ctx.input_count = len(inputs)
        logits = logits.clone()  # a replay overwrites its outputs
        ctx.mark_non_differentiable(logits)
        return logits, scores.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor, score_gradients: Tensor) -> tuple[Tensor | None, ...]:
        scales = score_gradients.abs().amax(1, keepdim=True).clamp_min(1e-30)
        gradients = ctx.run_backward(score_gradients / scales) * scales[:, :, None, None]
        return None, gradients, *[None] * (ctx.input_count - 1)


def _run_eagerly(
    model: ModelAdapter,
    precision: Precision,
    use_logits: bool,
    needs_gradient: bool,
    images: Tensor,
    smoothing: Tensor | None = None,
) -> PassResult:
    images = images.detach().requires_grad_(needs_gradient)
    uses_tf32 = precision is not Precision.FLOAT32
    dtype = AUTOCAST_DTYPES.get(precision)
    with (
        torch.set_grad_enabled(needs_gradient),
        allow_tf32(uses_tf32),
        torch.autocast(images.device.type, dtype, enabled=dtype is not None, cache_enabled=False),
    ):
        logits, scores = model.forward(images, GradientMode(use_logits, smoothing=smoothing))

    def run_backward(score_gradients: Tensor) -> Tensor:
        if not scores.requires_grad:
            return torch.zeros_like(images)
        with allow_tf32(uses_tf32):
            return torch.autograd.grad(
                scores, images, score_gradients, retain_graph=True, materialize_grads=True
            )[0]

    return PassResult(logits, scores.detach(), run_backward)
