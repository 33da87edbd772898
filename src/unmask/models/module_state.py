"""Keep a caller's modules in evaluation mode, and revert the side effects of their calls."""

import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from unmask.models.data_parallel import get_single_thread_device_ids
from unmask.models.exported.program import create_program_model, is_exported_module
from unmask.models.exported.static_batch import GraphModel


class ForwardReplaced(BaseException):
    """A call reached an exported module before its `forward` was replaced, and must be repeated.

    It is not an `Exception`, which the model could catch.
    """


def set_eval_mode(module: nn.Module) -> None:
    """Call `eval`, except on exported modules, which raise: their mode is part of their graph."""
    with ExitStack() as stack:
        for exported in filter(is_exported_module, module.modules()):
            _override_attributes(stack, exported, train=lambda mode=True: None, eval=lambda: None)
        module.eval()


def _override_attributes(stack: ExitStack, module: nn.Module, **values: object) -> None:
    """Set instance attributes until `stack` closes, bypassing `nn.Module.__setattr__`."""
    attributes = vars(module)
    for name, value in values.items():
        if name in attributes:
            stack.callback(attributes.__setitem__, name, attributes[name])
        else:
            stack.callback(attributes.pop, name)
        attributes[name] = value


@dataclass(frozen=True)
class _TensorSnapshot:
    """A parameter, buffer or tensor attribute of a module, and a copy of its values."""

    module: nn.Module
    name: str
    tensor: Tensor
    values: Tensor
    gradient: Tensor | None
    was_leaf: bool

    @property
    def is_rebound(self) -> bool:
        return getattr(self.module, self.name, None) is not self.tensor

    def restore(self, has_changed_values: bool) -> None:
        # BPDA ignores `detach`, so an in-place update attaches a buffer to the autograd graph.
        if self.was_leaf and not self.tensor.is_leaf and self.tensor._base is None:
            self.tensor.detach_()
        if has_changed_values:
            with torch.inference_mode(self.tensor.is_inference()):
                self.tensor.data = self.values.clone()
        if self.is_rebound:
            setattr(self.module, self.name, self.tensor)
        if isinstance(self.tensor, nn.Parameter) and not (
            self.tensor.grad is self.gradient or _have_equal_values(self.tensor.grad, self.gradient)
        ):
            self.tensor.grad = None if self.gradient is None else self.gradient.clone()


class ModuleState:
    """Each tracked module's training flag, device ids and tensors, from before its first call.

    Attributes:
        graph_models: The tracked models that run an exported graph. Until `restore`, one of them
            replaces the `forward` of each `torch.export` module.
    """

    def __init__(self) -> None:
        self._was_training: dict[nn.Module, bool] = {}
        self._snapshots: list[_TensorSnapshot] = []
        self._device_ids: dict[nn.DataParallel[nn.Module], list[int]] = {}
        self._overrides = ExitStack()
        self.graph_models: list[GraphModel] = []

    def track(self, model: object) -> None:
        """Take a snapshot of a module, or of a bound method's module, and call its `eval`."""
        root = getattr(model, "__self__", model)
        if not isinstance(root, nn.Module) or root in self._was_training:
            return
        for module in root.modules():
            if module not in self._was_training:
                self._was_training[module] = module.training
                self._snapshots += _take_snapshots(module)
                if isinstance(module, nn.DataParallel):
                    self._device_ids[module] = module.device_ids
                    module.device_ids = get_single_thread_device_ids(module)
                elif isinstance(module, GraphModel):
                    self.graph_models.append(module)
                elif is_exported_module(module) and "forward" not in vars(module):
                    self._replace_forward(module)
        set_eval_mode(root)

    def _replace_forward(self, module: Any) -> None:
        if program := create_program_model(module):
            hooks = OrderedDict(
                (key, hook)
                for key, hook in module._forward_pre_hooks.items()
                if not getattr(hook, "__module__", "").startswith("torch.export")  # input checks
            )
            _override_attributes(
                self._overrides, module, forward=program.forward, _forward_pre_hooks=hooks
            )
            self.graph_models.append(program)

    @contextmanager
    def track_called_modules(self) -> Iterator[None]:
        """Track each module that this thread calls: a plain function does not list its modules."""
        thread, first_new_index = threading.get_ident(), len(self._snapshots)

        def track_module(module: nn.Module, _: object) -> None:
            if threading.get_ident() == thread:
                graph_count = len(self.graph_models)
                self.track(module)
                if len(self.graph_models) > graph_count and is_exported_module(module):
                    raise ForwardReplaced

        try:
            with nn.modules.module.register_module_forward_pre_hook(track_module):
                yield
        finally:
            self._drop_substituted_tensors(first_new_index)

    def get_modules(self) -> list[nn.Module]:
        return list(self._was_training)

    def has_changed(self) -> bool:
        pairs = [
            (getattr(snapshot.module, snapshot.name, None), snapshot.values)
            for snapshot in self._snapshots
        ]
        return any(_find_differences(pairs))

    def restore_tensors(self) -> None:
        differences = _find_differences(
            [(snapshot.tensor, snapshot.values) for snapshot in self._snapshots]
        )
        for snapshot, is_different in zip(self._snapshots, differences, strict=True):
            snapshot.restore(is_different)

    def restore(self) -> None:
        self.restore_tensors()
        self._overrides.close()
        for module, was_training in self._was_training.items():
            module.training = was_training
        for module, device_ids in self._device_ids.items():
            module.device_ids = device_ids

    def _drop_substituted_tensors(self, first_index: int) -> None:
        """Discard the snapshots of modules that ran under `torch.func.functional_call`.

        It substitutes their tensors for one call, so those must not be restored into them.
        """
        new_snapshots = self._snapshots[first_index:]
        substituted_modules = {
            snapshot.module
            for snapshot in new_snapshots
            if snapshot.name in snapshot.module._parameters and snapshot.is_rebound
        }
        self._snapshots[first_index:] = [
            snapshot for snapshot in new_snapshots if snapshot.module not in substituted_modules
        ]


def _take_snapshots(module: nn.Module) -> Iterator[_TensorSnapshot]:
    attributes = [
        *module.named_parameters(recurse=False),
        *module.named_buffers(recurse=False),
        *vars(module).items(),
    ]
    for name, tensor in attributes:
        if _is_dense_tensor(tensor):
            gradient = tensor.grad if isinstance(tensor, nn.Parameter) else None
            gradient = None if gradient is None else gradient.clone()
            yield _TensorSnapshot(
                module, name, tensor, tensor.detach().clone(), gradient, tensor.is_leaf
            )


def _is_dense_tensor(value: object) -> bool:
    if not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
        return False
    return value.layout == torch.strided and not (value.is_meta or value.is_quantized)


def _find_differences(pairs: Sequence[tuple[object, Tensor]]) -> list[bool]:
    """Compare each pair. Where all are equal, that takes one synchronization."""
    flags = [
        (first != second).any()
        for first, second in pairs
        if isinstance(first, Tensor)
        and (first.shape, first.device) == (second.shape, second.device)
    ]
    if flags and len(flags) == len(pairs):
        is_unequal = torch.stack([flag.to(flags[0].device) for flag in flags]).tolist()
    else:
        is_unequal = [True] * len(pairs)
    # NaN is unequal to itself, so each finding is confirmed.
    return [
        flag and not _have_equal_values(*pair) for flag, pair in zip(is_unequal, pairs, strict=True)
    ]


def _have_equal_values(first: object, second: Tensor | None) -> bool:
    if not (isinstance(first, Tensor) and second is not None):
        return False
    if (first.shape, first.device) != (second.shape, second.device):
        return False
    return torch.equal(first, second) or torch.equal(first.nan_to_num(), second.nan_to_num())
