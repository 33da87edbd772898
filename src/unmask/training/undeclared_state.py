"""Detect state that a recipe changes without declaring it, which a resumed run would lack.

The detector checksums every value that the recipe's functions can reach: closures, defaults, the
globals that they name, and the attributes and items of those values. It does not enter the globals
of installed libraries, or library objects without a `state_dict`.
"""

import inspect
import itertools
import random
import sys
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from functools import partial
from numbers import Number
from types import CodeType, FunctionType, GeneratorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from unmask.defenses.recipe import CapturableLoss, Recipe, RecipeLog

_SCALAR_TYPES = (Number, str, bytes, bytearray, np.generic, itertools.count, type(None))
_MODULE_INTERNALS = frozenset(vars(nn.Module()))


class UndeclaredStateDetector:
    """Compares the values that `recipe` can reach with those at construction.

    Args:
        recipe_state: The declared state. Attributes outside its `state_dict` are compared too.
        networks: The trained networks, which are skipped.
    """

    def __init__(self, recipe: Recipe, recipe_state: nn.Module | None, networks: nn.Module) -> None:
        self._recipe, self._recipe_state, self._networks = recipe, recipe_state, networks
        loss = recipe.loss.compute_loss if isinstance(recipe.loss, CapturableLoss) else recipe.loss
        self._recipe_package = str(getattr(loss, "__module__", "")).partition(".")[0]
        self._initial_checksums = self._compute_checksums()

    def list_changes(self) -> list[str]:
        """Return the names of the variables whose values have changed."""
        changes = self._compute_checksums().items() ^ self._initial_checksums.items()
        return sorted({name for name, _ in changes})

    def _compute_checksums(self) -> dict[str, int]:
        """Return one checksum for each variable name, by a depth-first traversal."""
        pending: list[tuple[str, Any]] = [
            (field.name, getattr(self._recipe, field.name))
            for field in fields(Recipe)
            if field.name != "rejects"
        ]
        declared: list[Any] = [*self._networks.modules(), *self._networks.parameters()]
        if self._recipe_state is not None:
            declared += [*self._recipe_state.modules(), *self._recipe_state.parameters()]
            pending += _list_unsaved_attributes(self._recipe_state)
        # It holds the objects, so that their ids are not reused.
        visited = {id(value): value for value in declared}
        checksums: dict[str, int] = {}
        while pending:
            name, value = pending.pop()
            content = _serialize_leaf(value)
            if content is None:
                content = type(value).__name__.encode()
                if id(value) not in visited:
                    visited[id(value)] = value
                    pending += self._iter_children(name, value)
            checksums[name] = zlib.crc32(content, checksums.get(name, 0))
        return checksums

    def _iter_children(self, name: str, value: Any) -> Iterator[tuple[str, Any]]:
        """Yield the values that `value` refers to. An item inherits the `name` of its container."""
        if isinstance(value, RecipeLog | ModuleType):
            return
        if isinstance(value, Mapping):
            yield from ((name, item) for pair in value.items() for item in pair)
        elif isinstance(value, list | tuple | set | frozenset | deque):
            yield from ((name, item) for item in value)
        elif isinstance(value, FunctionType):
            yield from self._iter_function_variables(value)
        elif isinstance(value, MethodType):
            yield name, (value.__self__, value.__func__)
        elif isinstance(value, partial):
            yield name, (value.func, value.args, value.keywords)
        elif isinstance(value, GeneratorType):
            yield name, dict(inspect.getgeneratorlocals(value))
        elif isinstance(value, torch.Generator | np.random.RandomState):
            yield name, value.get_state()
        elif isinstance(value, np.random.Generator):
            yield name, value.bit_generator.state
        elif isinstance(value, random.Random):
            yield name, random.Random.getstate(value)
        elif isinstance(value, type):
            if self._is_user_module(value.__module__):
                yield name, value.__bases__
                yield from _iter_attributes(value)
        elif isinstance(value, nn.Module | SimpleNamespace) or self._is_user_module(
            type(value).__module__
        ):
            yield name, type(value)
            yield from _iter_attributes(value)
        elif is_dataclass(value):
            yield name, [getattr(value, field.name) for field in fields(value)]
        elif hasattr(type(value), "state_dict"):  # an optimizer or a scheduler
            yield name, value.state_dict()

    def _iter_function_variables(self, function: FunctionType) -> Iterator[tuple[str, Any]]:
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            try:
                yield name, cell.cell_contents
            except ValueError:  # not assigned yet
                continue
        yield function.__name__, (function.__defaults__, function.__kwdefaults__)
        yield from _iter_attributes(function)
        if not self._is_user_module(function.__globals__.get("__name__")):
            return
        names = sorted(_list_referenced_names(function.__code__))
        namespaces = [function.__globals__]
        for value in map(function.__globals__.get, names):
            if isinstance(value, ModuleType) and self._is_user_module(value.__name__):
                namespaces.append(vars(value))
        for namespace in namespaces:
            yield from ((name, namespace[name]) for name in names if name in namespace)

    def _is_user_module(self, name: str | None) -> bool:
        package = str(name).partition(".")[0]
        if package == "unmask" or package in sys.stdlib_module_names:
            return False
        path = getattr(sys.modules.get(package), "__file__", None) or ""
        is_installed = "site-packages" in path or "dist-packages" in path
        return package == self._recipe_package or not is_installed


def compute_checksum(arrays: Mapping[str, Any] | np.ndarray[Any, Any]) -> int:
    """Return the CRC-32 of an array, or of the tensors in a state dict."""
    checksum = 0
    for value in arrays.values() if isinstance(arrays, Mapping) else [arrays]:
        checksum = zlib.crc32(_serialize_leaf(value) or b"", checksum)
    return checksum


def _serialize_leaf(value: Any) -> bytes | None:
    """Return the content of a scalar, an array or a tensor, and None for any other value."""
    if isinstance(value, _SCALAR_TYPES):
        return repr(value).encode()
    if isinstance(value, Tensor):
        flat = value.detach().to_dense().cpu().contiguous().flatten()
        return flat.view(torch.uint8).numpy().tobytes()
    if isinstance(value, np.ndarray):
        is_read_only_file = isinstance(value, np.memmap) and not value.flags.writeable
        return b"" if is_read_only_file else value.tobytes()
    return None


def _iter_attributes(value: Any) -> Iterator[tuple[str, Any]]:
    attributes = dict(getattr(value, "__dict__", {}))
    for name, descriptor in vars(type(value)).items():
        if inspect.ismemberdescriptor(descriptor):  # from `__slots__`
            attributes[name] = getattr(value, name, None)
    if isinstance(value, nn.Module):
        attributes = {key: item for key, item in attributes.items() if key not in _MODULE_INTERNALS}
        attributes |= {**value._parameters, **value._buffers, **value._modules}
    return ((name, item) for name, item in attributes.items() if not name.startswith("__"))


def _list_unsaved_attributes(state: nn.Module) -> list[tuple[str, Any]]:
    """A module that defines `get_extra_state` is trusted to save its plain attributes."""
    attributes: list[tuple[str, Any]] = []
    for module in state.modules():
        if type(module).get_extra_state is nn.Module.get_extra_state:
            saved_names = {*module._parameters, *module._buffers, *module._modules}
            saved_names -= module._non_persistent_buffers_set
            attributes += [item for item in _iter_attributes(module) if item[0] not in saved_names]
    return attributes


def _list_referenced_names(code: CodeType) -> set[str]:
    nested_code = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*map(_list_referenced_names, nested_code))
