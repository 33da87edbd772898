"""Record the class logits and the branch conditions that a forward pass computes internally.

The recorder works at the level of ATen operators, so it also covers exported graphs
and `torch.vmap`.
"""

from collections.abc import Collection
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# A class-shaped output of one of these is a head.
WEIGHT_OPERATORS = frozenset(
    {"addmm", "mm", "bmm", "baddbmm", "linear", "matmul", "einsum"}
    | {"convolution", "_convolution", "conv2d", "_cdist_forward", "_euclidean_dist", "cdist"}
)
# A class-shaped output of one of these is a head, unless the input was class-shaped too:
# pooled class maps, or the members of an ensemble that a single layer computed.
POOLING_OPERATORS = frozenset(
    {"mean", "sum", "amax", "linalg_vector_norm", "avg_pool2d", "adaptive_avg_pool2d"}
    | {"_adaptive_avg_pool2d", "view", "_unsafe_view", "reshape", "slice"}
)
# A class-shaped output of one of these is a head if it transposes a product whose first dimension
# is the classes: `(w @ x.T).T`.
TRANSPOSE_OPERATORS = frozenset({"t", "transpose", "permute"})
COMPARISON_OPERATORS = frozenset({"gt", "ge", "lt", "le"})
SELECTION_OPERATORS = frozenset({"argmax", "argmin", "max", "min", "topk", "_softmax", "softmax"})
MAX_GATE_CHOICES = 16


class InternalRecorder(TorchDispatchMode):
    """Collects heads and gates during one forward pass, in order of execution.

    A head is a tensor with one value per class. A gate is a per-image value that is compared with
    a threshold, or a short vector from which one entry is selected.

    Args:
        class_counts: The sizes that the class dimension of a head may have.
        batch_size: The number of images in the forward pass.
    """

    def __init__(self, class_counts: Collection[int], batch_size: int) -> None:
        super().__init__()
        self._class_counts, self._batch_size = class_counts, batch_size
        # Each head, and its values before any in-place operation.
        self._heads: list[tuple[Tensor, Tensor]] = []
        self._head_index_by_storage: dict[int, int] = {}
        self.external_head_indices: list[int] = []  # computed outside the recorded operators
        # Referenced, so that no other tensor can reuse the storage address.
        self._class_shaped_outputs: dict[int, Tensor] = {}
        self.has_activation_mask = False  # as in k-winners-take-all and MeanSparse
        self._last_product: Tensor | None = None
        # Each gate's input, and the threshold if it is a scalar condition.
        self._gates: list[tuple[Tensor, Tensor | float | None]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """The default imports TorchDynamo, which takes over a second."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for operand in tree_leaves(args):
            if self._is_external_head(operand):
                self._store_external_head(operand)
        if func._schema.is_mutable and args:
            self._preserve_head(args[0])
        output = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if name in WEIGHT_OPERATORS:
            self._last_product = output
        if self._is_class_shaped(output):
            if func.namespace != "aten":  # a quantized or custom operator
                self._store_external_head(output)
            elif self._starts_head(name, args) and not self._is_view_of_head(output):
                self._store_head(len(self._heads), output)
            elif name in ("add", "add_"):
                self._include_bias(args[0], args[1], output)
            self._class_shaped_outputs[_get_storage_id(output)] = output
        elif name in COMPARISON_OPERATORS and self._is_per_image_scalar(args[0]):
            self._gates.append((args[0], args[1]))
        elif name in COMPARISON_OPERATORS:
            self.has_activation_mask |= args[0].is_floating_point() and args[0].ndim > 1
        elif name == "sigmoid" and self._is_per_image_scalar(args[0]):
            self._gates.append((args[0], 0.0))
        elif name in SELECTION_OPERATORS and self._is_choice_vector(args[0]):
            self._gates.append((args[0], None))
        return output

    @property
    def head_count(self) -> int:
        return len(self._heads)

    def get_head(self, index: int) -> Tensor | None:
        """Return a head as rows × classes, or None unless every image has equally many rows."""
        if index >= len(self._heads):
            return None
        tensor, values = self._heads[index]
        with torch._C.DisableTorchFunction():  # `StraightThrough` would ignore the `detach`
            if tensor.shape == values.shape:
                values = values + (tensor - tensor.detach()).nan_to_num(0, 0, 0)
        rows = values.flatten(1) if values.ndim > 3 else values.flatten(0, -2)
        return rows.float() if len(rows) and len(rows) % self._batch_size == 0 else None

    def get_gates(self) -> list[Tensor]:
        """Return images × choices logits for each gate. A condition has two choices."""
        gates = []
        for tensor, threshold in self._gates:
            if threshold is not None:
                difference = (tensor - threshold).reshape(self._batch_size, -1)[:, :1]
                tensor = torch.cat([difference, -difference], 1)
            gates.append(tensor.float())
        return gates

    def _starts_head(self, operator: str, args: Any) -> bool:
        if operator in POOLING_OPERATORS:
            return not self._is_class_shaped(args[0])
        if operator in TRANSPOSE_OPERATORS and self._last_product is not None:
            is_product = _get_storage_id(args[0]) == _get_storage_id(self._last_product)
            return is_product and not self._is_class_shaped(args[0])
        return operator in WEIGHT_OPERATORS

    def _is_view_of_head(self, tensor: Tensor) -> bool:
        index = self._head_index_by_storage.get(_get_storage_id(tensor))
        return index is not None and self._heads[index][0].numel() == tensor.numel()

    def _is_external_head(self, tensor: object) -> TypeGuard[Tensor]:
        """Whether `tensor` has logits from no recorded operator (NumPy, or another thread)."""
        if not (self._is_class_shaped(tensor) and tensor.ndim == 2):
            return False
        is_weight = isinstance(tensor._base if tensor._base is not None else tensor, nn.Parameter)
        is_known = _get_storage_id(tensor) in self._class_shaped_outputs
        return len(tensor) == self._batch_size and not (is_weight or is_known)

    def _store_external_head(self, tensor: Tensor) -> None:
        self.external_head_indices.append(len(self._heads))
        self._store_head(len(self._heads), tensor)
        self._class_shaped_outputs[_get_storage_id(tensor)] = tensor

    def _store_head(self, index: int, tensor: Tensor) -> None:
        head = (tensor, tensor.clone())
        if index < len(self._heads):
            self._heads[index] = head
        else:
            self._heads.append(head)
        self._head_index_by_storage[_get_storage_id(tensor)] = index

    def _preserve_head(self, tensor: object) -> None:
        """Copy a head before an in-place operation, which would change its gradient."""
        for index, (head, values) in enumerate(self._heads):
            if head is tensor:
                with torch.overrides.enable_reentrant_dispatch():
                    self._heads[index] = head.clone(), values

    def _include_bias(self, tensor: Tensor, addend: object, output: Tensor) -> None:
        """After `x @ weight + bias` or `einsum`, the head is complete only with its bias."""
        if not (self._is_class_shaped(tensor) and isinstance(addend, Tensor)):
            return
        is_bias = addend.ndim == 1 or (addend.ndim == 3 and addend.shape[1] == 1)
        if is_bias and output.shape == tensor.shape:
            index = self._head_index_by_storage.pop(_get_storage_id(tensor), None)
            if index is not None:
                self._store_head(index, output)

    def _is_class_shaped(self, tensor: object) -> TypeGuard[Tensor]:
        """Does not depend on the batch size, so that a head has the same index in every call."""
        if not (isinstance(tensor, Tensor) and tensor.is_floating_point()):
            return False
        if tensor.ndim == 4:
            return tensor.shape[1] in self._class_counts and tensor.shape[2:] == (1, 1)
        return tensor.ndim in (2, 3) and tensor.shape[-1] in self._class_counts

    def _is_per_image_scalar(self, tensor: Tensor) -> bool:
        shapes = (self._batch_size,), (self._batch_size, 1)
        return tensor.is_floating_point() and tensor.shape in shapes

    def _is_choice_vector(self, tensor: Tensor) -> bool:
        if not (tensor.is_floating_point() and tensor.ndim == 2):
            return False
        row_count, choice_count = tensor.shape
        is_short = 2 <= choice_count <= MAX_GATE_CHOICES and choice_count not in self._class_counts
        return is_short and row_count == self._batch_size


def _get_storage_id(tensor: Tensor) -> int:
    """Return an identifier that a tensor shares with its views."""
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)
