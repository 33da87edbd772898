"""Extract the class scores from a model's output: a tensor, or a structure that contains one."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

from unmask.errors import InputError

LOGITS_NAME = "logits"
# A network without a classification head returns only these.
FEATURE_NAME_PATTERN = re.compile("feat|embed|pool|hidden", re.IGNORECASE)


def compute_scores(model: Callable[[Tensor], Any], images: Tensor) -> Tensor:
    """Call `model`, and return the class scores in its output; see `extract_scores`."""
    return extract_scores(model(images))


def extract_scores(output: Any) -> Tensor:
    """Return `output`, its entry `logits`, or the only tensor in it that can be class scores.

    The choice depends on neither values nor the batch size, so it is the same in every call.

    Raises:
        InputError: No entry or several entries can be the class scores.
    """
    if isinstance(output, Tensor):
        return output
    is_mapping = isinstance(output, Mapping)
    logits = output.get(LOGITS_NAME) if is_mapping else getattr(output, LOGITS_NAME, None)
    if isinstance(logits, Tensor):
        return logits
    candidates = {path: leaf for path, leaf in _iter_leaves(output) if _may_be_scores(leaf)}
    if len(candidates) == 1:
        [(path, leaf)] = candidates.items()
        if isinstance(leaf, Tensor) and not FEATURE_NAME_PATTERN.search(path):
            return leaf
    message = f"the model returns a {type(output).__name__}"
    tensors = {path: leaf for path, leaf in candidates.items() if isinstance(leaf, Tensor)}
    if not tensors:
        raise InputError(f"{message}; wrap it to return only the tensor of class scores")
    descriptions = [
        f"{path} of shape {tuple(leaf.shape)}" if path in tensors else path
        for path, leaf in candidates.items()
    ]
    raise InputError(
        f"{message} in which the class scores are ambiguous: {', '.join(descriptions)}; wrap it to "
        f"return only the tensor of class scores, as in `lambda images: model(images)[KEY]`, or "
        f"name that entry '{LOGITS_NAME}'"
    )


def _iter_leaves(value: Any, path: str = "output") -> Iterator[tuple[str, Any]]:
    """Yield each value that is not a container, with the expression that selects it."""
    if isinstance(value, Mapping):
        children = {f"[{key!r}]": child for key, child in value.items()}
    elif dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
        children = {f".{name}": getattr(value, name) for name in names}
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        children = {f".{name}": getattr(value, name) for name in value._fields}
    elif isinstance(value, tuple | list):
        children = {f"[{index}]": child for index, child in enumerate(value)}
    else:
        yield path, value
        return
    for suffix, child in children.items():
        yield from _iter_leaves(child, path + suffix)


def _may_be_scores(leaf: Any) -> bool:
    """Exclude scalars and feature maps. One value per image counts: it may be a binary logit."""
    if not isinstance(leaf, Tensor):
        return not (leaf is None or isinstance(leaf, str | int | float))
    return leaf.ndim > 0 and (leaf.ndim < 4 or leaf.shape[2:].numel() == 1)
