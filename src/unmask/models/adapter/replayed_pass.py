"""A model's forward and backward pass as two CUDA graphs, checked against eager calls."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unmask.models.cuda_graph import CaptureError, CudaGraph

# The first replays, and later one in `RECHECK_INTERVAL`, are compared with an eager call. A graph
# freezes what a model computes in Python, which one batch may not reveal.
CHECKED_REPLAY_COUNT = 3
RECHECK_INTERVAL = 64
RELATIVE_TOLERANCE = 0.01  # in ℓ2 norm; kernels that sum in any order differ by rounding

# the gradient of the scores -> the gradient of the images
BackwardFn = Callable[[Tensor], Tensor]


class PassResult(NamedTuple):
    """The results of `ModelAdapter.forward`, and the backward pass of its `scores`."""

    logits: Tensor
    scores: Tensor
    backward: BackwardFn


class ReplayedPass:
    """Replays `run_eagerly`. Each call overwrites the tensors that the previous one returned.

    Raises:
        CaptureError: On construction if the pass cannot be captured, and on a call if the replay
            differs from an eager call.
    """

    def __init__(
        self,
        run_eagerly: Callable[..., PassResult],
        inputs: Sequence[Tensor],
        needs_gradient: bool,
        graph_type: type[CudaGraph[Any]],
    ) -> None:
        self._run_eagerly = run_eagerly
        self._forward = forward = graph_type(run_eagerly, inputs)
        self._backward: CudaGraph[Tensor] | None = None
        if needs_gradient:
            # Capturing executes nothing, and the backward pass needs valid activations.
            scores = forward.replay().scores
            self._backward = graph_type(lambda values: forward.output.backward(values), [scores])
        self._call_count = 0
        self._current_inputs: Sequence[Tensor] = ()

    def __call__(self, *inputs: Tensor) -> PassResult:
        logits, scores, _ = self._forward(*inputs)
        self._current_inputs = inputs

        def run_backward(score_gradients: Tensor) -> Tensor:
            assert self._backward is not None
            if self._current_inputs is not inputs:  # a later call has overwritten the activations
                self._forward(*inputs)
                self._current_inputs = inputs
            return self._backward(score_gradients)

        result = PassResult(logits, scores, run_backward)
        if self._call_count < CHECKED_REPLAY_COUNT or self._call_count % RECHECK_INTERVAL == 0:
            self._check(result, self._run_eagerly(*inputs))
        self._call_count += 1
        return result

    def _check(self, actual: PassResult, expected: PassResult) -> None:
        pairs = {"logits": (actual.logits, expected.logits)}
        if self._backward is not None:
            weights = expected.logits.softmax(1)
            pairs["gradients"] = actual.backward(weights), expected.backward(weights)
        for name, tensors in pairs.items():
            replayed, eager = (tensor.nan_to_num(0, 0, 0) for tensor in tensors)
            if not torch.dist(replayed, eager) <= RELATIVE_TOLERANCE * eager.norm():
                raise CaptureError(f"the replayed {name} differ from those of an eager call")
