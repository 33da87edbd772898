"""Replay training steps as CUDA graphs, each of which must first reproduce eager steps."""

import logging
from collections.abc import Callable
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from unmask.models.cuda_graph import CaptureError, CudaGraph, format_error_summary
from unmask.training.state import get_global_rng_states, set_global_rng_states
from unmask.training.step import TrainingStep

GRAPH_CLASSES: dict[str, type[CudaGraph[Tensor]]] = {"cuda": CudaGraph}  # by device type
CHECK_PROGRESS_VALUES = (0.02, 0.5, 0.98)  # of the consecutive steps that are compared
# The largest error of a tensor, relative to its change in those steps. With deterministic
# kernels the error is zero.
CHECK_TOLERANCE = 1e-3

logger = logging.getLogger(__name__)


class StepReplayer:
    """Takes steps with one graph per batch size, or eagerly once a graph has been rejected.

    Capturing and checking a graph leaves the weights, the optimizer and the generators unchanged,
    so a resumed run, which captures at another step, equals an uninterrupted one.

    Attributes:
        eager_reason: Why steps run eagerly on a device that supports graphs, or None.
    """

    def __init__(self, step: TrainingStep, generator: torch.Generator) -> None:
        self._step, self._generator = step, generator
        self._graphs: dict[int, CudaGraph[Tensor]] = {}
        self.eager_reason = step.eager_reason

    @property
    def is_enabled(self) -> bool:
        return self._step.is_static and not self.eager_reason

    def run(self, indices: Tensor, progress: float) -> Tensor:
        """Take one step, and return its loss."""
        if self.is_enabled and len(indices) not in self._graphs:
            self._add_graph(indices)
        if not self.is_enabled:
            return self._step.run(indices, progress, self._generator)
        return self._replay(self._graphs[len(indices)], indices, progress)

    def release_graphs(self) -> None:
        """Free the graphs and their memory. The next `run` captures again."""
        if self._graphs:
            self._graphs.clear()
            self._step.optimizer.zero_grad()  # the gradients are in the graphs' pool

    def disable(self, reason: str) -> None:
        self.eager_reason = reason
        self.release_graphs()
        logger.warning("training runs without a CUDA graph: %s", reason)

    def _replay(self, graph: CudaGraph[Tensor], indices: Tensor, progress: float) -> Tensor:
        return graph(indices, *self._step.create_schedule_values(progress)).clone()

    def _add_graph(self, indices: Tensor) -> None:
        snapshot = _Snapshot(self._step, self._generator)
        try:
            self._graphs[len(indices)] = self._capture_and_check(indices, snapshot)
        except Exception as error:  # the eager step raises it again, unless capture caused it
            self.disable(format_error_summary(error))
        finally:
            snapshot.restore()

    def _capture_and_check(self, indices: Tensor, snapshot: "_Snapshot") -> CudaGraph[Tensor]:
        expected = self._run_check_steps(
            partial(self._step.run, generator=self._generator), indices
        )
        snapshot.check_host_state()
        graph = GRAPH_CLASSES[self._generator.device.type](
            partial(self._step.update_weights, generator=self._generator),
            [indices, *self._step.create_schedule_values(CHECK_PROGRESS_VALUES[0])],
            generators=[self._generator],
            share_memory_with=next(iter(self._graphs.values()), None),
        )
        snapshot.restore()
        actual = self._run_check_steps(partial(self._replay, graph), indices)
        for name, expected_tensor in expected.items():
            initial_tensor = snapshot.values.get(name, torch.zeros_like(expected_tensor))
            change = expected_tensor.double() - initial_tensor.double()
            error = actual[name].double() - expected_tensor.double()
            if not error.norm() <= CHECK_TOLERANCE * change.norm():  # also rejects NaN
                ratio = float(error.norm() / change.norm())
                raise CaptureError(f"replayed and eager steps differ in {name}, by {ratio:.2g}")
        return graph

    def _run_check_steps(
        self, run_step: Callable[[Tensor, float], Tensor], indices: Tensor
    ) -> dict[str, Tensor]:
        """Step on several batches. Return the losses and a copy of the resulting state."""
        losses = [
            run_step((indices + offset) % self._step.image_count, progress)
            for offset, progress in enumerate(CHECK_PROGRESS_VALUES)
        ]
        state = {name: tensor.detach().clone() for name, tensor in _get_tensors(self._step).items()}
        return {"the loss": torch.stack(losses), **state}


class _Snapshot:
    """A copy of everything that a step changes. It is restored in place, as graphs require."""

    def __init__(self, step: TrainingStep, generator: torch.Generator) -> None:
        self._step, self._generator = step, generator
        self._tensors = _get_tensors(step)
        self.values = {name: tensor.detach().clone() for name, tensor in self._tensors.items()}
        self._generator_state = generator.get_state()
        self._rng_states = get_global_rng_states(generator.device)

    @torch.no_grad()
    def restore(self) -> None:
        for name, tensor in _get_tensors(self._step).items():
            if name in self.values:
                tensor.copy_(self.values[name])
            else:  # an optimizer creates its state in the first step, starting from zero
                tensor.zero_()
        self._generator.set_state(self._generator_state)
        set_global_rng_states(self._rng_states, self._generator.device)

    def check_host_state(self) -> None:
        """Raise `CaptureError` if the steps since the snapshot did what a replay cannot repeat."""
        device = self._generator.device
        rng_states = get_global_rng_states(device)
        if any(rng_states[name] != self._rng_states[name] for name in ("python", "numpy")):
            raise CaptureError("the step draws random numbers in Python or NumPy")
        if device.type != "cpu" and not rng_states["torch"].equal(self._rng_states["torch"]):
            raise CaptureError("the step draws random numbers on the CPU")
        tensors = _get_tensors(self._step)
        for name, tensor in self._tensors.items():
            if tensors.get(name) is not tensor:
                raise CaptureError(f"the step replaces {name} instead of updating it in place")


def _get_tensors(step: TrainingStep) -> dict[str, Tensor]:
    """Return all parameters and buffers, and the optimizer's state, by name."""
    tensors: dict[str, Tensor] = dict(step.networks.named_buffers())
    for key, module in step.auxiliary_modules.items():
        tensors.update(chain(module.named_parameters(key), module.named_buffers(key)))
    for name, parameter in step.networks.named_parameters():
        tensors[name] = parameter
        for key, tensor in step.optimizer.state.get(parameter, {}).items():
            tensors[f"the optimizer's {key} of {name}"] = tensor
    return tensors
