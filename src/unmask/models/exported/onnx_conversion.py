"""Prepare an ONNX graph for onnx2pytorch, and convert it."""

import copy
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import nn

from unmask.models.optional_imports import import_optional

onnx = import_optional("onnx", "onnx")

# Their integer results carry no gradient.
INTEGER_OPERATOR_PREFIXES = ("QLinear", "ConvInteger", "MatMulInteger", "DynamicQuantizeLinear")


def convert_model(proto: Any, static_batch_size: int | None) -> tuple[nn.Module, bool]:
    """Return a float32 module for `proto`, and whether it omits the rounding of quantization.

    Args:
        static_batch_size: The batch size to replace with that of the input in each `Reshape`.
    """
    converter = import_optional("onnx2pytorch", "onnx")
    inliner = import_optional("onnx.inliner", "onnx")
    proto = inliner.inline_local_functions(proto) if proto.functions else copy.deepcopy(proto)
    graph = proto.graph
    for node in _iter_nodes(graph):
        # The converter calls `torch.NAME` for an operator that it does not know.
        is_standard = node.domain in ("", "ai.onnx") and onnx.defs.has(node.op_type)
        if not is_standard or node.op_type.startswith(INTEGER_OPERATOR_PREFIXES):
            raise NotImplementedError(f"the operator {node.op_type} has no gradient")
    _fold_constants(graph)
    is_quantized = _remove_quantization(graph)
    if static_batch_size:
        _free_batch_dimension(graph, static_batch_size)
    with warnings.catch_warnings(action="ignore"):  # the caller compares the outputs
        network: nn.Module = converter.ConvertModel(proto)
    return network.float().eval().requires_grad_(False), is_quantized


def _iter_nodes(graph: Any) -> Iterator[Any]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            for subgraph in (attribute.g, *attribute.graphs):
                yield from _iter_nodes(subgraph)


def _add_initializer(graph: Any, name: str, array: Any) -> str:
    graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return name


def _read_initializer(graph: Any, name: str) -> Any:
    tensor = next((tensor for tensor in graph.initializer if tensor.name == name), None)
    return None if tensor is None else onnx.numpy_helper.to_array(tensor)


def _fold_constants(graph: Any) -> None:
    """Store constants and dequantized weights as initializers, as the converter's layers need."""
    for node in list(graph.node):
        attributes = {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}
        if node.op_type == "Constant" and "value" in attributes:
            array = onnx.numpy_helper.to_array(attributes["value"])
        elif node.op_type in ("Identity", "DequantizeLinear"):
            array, *parameters = (_read_initializer(graph, name) for name in node.input)
            if array is None:
                continue
            if parameters:
                shape = [1] * array.ndim
                if parameters[0].size > 1:
                    shape[attributes.get("axis", 1)] = -1
                scale, *zero_point = (np.float32(value).reshape(shape) for value in parameters)
                array = (array.astype(np.float32) - sum(zero_point)) * scale
        else:
            continue
        _add_initializer(graph, node.output[0], array)
        graph.node.remove(node)


def _remove_quantization(graph: Any) -> bool:
    """Keep only the saturation of each quantized activation: its straight-through gradient."""
    nodes = [node for node in graph.node if node.op_type in ("QuantizeLinear", "DequantizeLinear")]
    for node in nodes:
        source, output = node.input[0], node.output[0]
        replacement = onnx.helper.make_node("Identity", [source], [output])
        if node.op_type == "QuantizeLinear":
            scale, *optional = (_read_initializer(graph, name) for name in node.input[1:])
            zero_point = optional[0] if optional else np.uint8(0)
            limits = np.iinfo(zero_point.dtype)
            bounds = [
                _add_initializer(
                    graph,
                    f"{output}_{name}",
                    np.float32(scale.item() * (limit - zero_point.item())),
                )
                for name, limit in (("min", limits.min), ("max", limits.max))
            ]
            replacement = onnx.helper.make_node("Clip", [source, *bounds], [output])
        node.CopyFrom(replacement)
    return bool(nodes)


def _free_batch_dimension(graph: Any, batch_size: int) -> None:
    """Replace `batch_size` with the input's batch size in each `Reshape` and class token.

    The result may be wrong, so the caller compares it with the original graph.
    """
    nodes = []
    for node in map(copy.deepcopy, graph.node):
        shape = _read_initializer(graph, node.input[1]) if node.op_type == "Reshape" else None
        if shape is not None and shape[:1].tolist() == [batch_size]:
            # -1 infers the size, and 0 copies that of the input.
            free_shape = np.array([0 if -1 in shape else -1, *shape[1:]], np.int64)
            node.input[1] = _add_initializer(graph, f"{node.output[0]}_shape", free_shape)
            del node.attribute[:]  # `allowzero`
        elif node.op_type == "Concat":
            nodes += _expand_class_token(graph, node, batch_size)
        nodes.append(node)
    del graph.node[:]
    graph.node.extend(nodes)


def _expand_class_token(graph: Any, concat: Any, batch_size: int) -> list[Any]:
    """Return nodes that repeat a constant first input of `concat` for each row of its last."""
    token = _read_initializer(graph, concat.input[0])
    if token is None or token.ndim != 3 or len(token) != batch_size:
        return []
    shape, rows, size, expanded = (
        f"{concat.output[0]}_{suffix}" for suffix in ("shape", "rows", "size", "expanded")
    )
    first_index, token_size, first_token = (
        _add_initializer(graph, f"{concat.output[0]}_{suffix}", array)
        for suffix, array in (
            ("first_index", np.zeros(1, np.int64)),
            ("token_size", np.array(token.shape[1:], np.int64)),
            ("first_token", token[:1]),
        )
    )
    concat.input[0] = expanded
    return [
        onnx.helper.make_node("Shape", [concat.input[-1]], [shape]),
        onnx.helper.make_node("Gather", [shape, first_index], [rows]),
        onnx.helper.make_node("Concat", [rows, token_size], [size], axis=0),
        onnx.helper.make_node("Expand", [first_token, size], [expanded]),
    ]
