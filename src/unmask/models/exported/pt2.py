"""Read a `.pt2` archive without running code from it.

`torch.export.load` unpickles the example inputs and some weights, loads compiled libraries, passes
size expressions to `sympify`, and executes guard code and source that it generates from names in
the file. This reader parses only JSON and raw tensor bytes, and resolves only ATen operators.
"""

import hashlib
import json
import math
import operator
import sys
import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn

from unmask.errors import InputError
from unmask.models.exported.operators import HIGHER_ORDER_FUNCTIONS
from unmask.models.exported.program import ProgramModel, Subgraph
from unmask.models.file_type import check_is_binary

SCHEMA_MAJOR_VERSION = 8
PROGRAM_MEMBER = "models/model.json"
# The values of the enums in `torch._export.serde.schema`, which takes seconds to import.
DTYPES = {
    1: torch.uint8,
    2: torch.int8,
    3: torch.int16,
    4: torch.int32,
    5: torch.int64,
    6: torch.float16,
    7: torch.float32,
    8: torch.float64,
    10: torch.complex64,
    11: torch.complex128,
    12: torch.bool,
    13: torch.bfloat16,
}
MEMORY_FORMATS = {
    1: torch.contiguous_format,
    2: torch.channels_last,
    3: torch.channels_last_3d,
    4: torch.preserve_format,
}
LAYOUTS = {7: torch.strided}
KEYWORD_ARGUMENT_KIND = 2
LITERAL_TYPES = frozenset(
    f"as_{name}{suffix}" for name in ("int", "bool", "string") for suffix in ("", "s")
)
# The functions on sizes.
SCALAR_FUNCTIONS: dict[str, Any] = {
    **{
        f"_operator.{name}": getattr(operator, name)
        for names in ("add sub mul floordiv truediv mod neg pow", "eq ne lt le gt ge and_ or_")
        for name in names.split()
    },
    **{f"torch.sym_{name}": getattr(torch, f"sym_{name}") for name in ("int", "float", "not")},
    "torch.sym_max": max,
    "torch.sym_min": min,
    "math.trunc": math.trunc,
}
# Operators that access files or the terminal, or that skip bounds checks.
DENIED_OPERATOR_PREFIXES = ("from_file", "_print", "set_", "resize", "_reshape_alias", "_sparse")
SIZE_OPERATORS = ("sym_size", "sym_numel", "sym_stride")  # they may have no dispatcher kernel


def load_pt2_model(path: Path) -> ProgramModel:
    """Return the program that `torch.export.save` wrote to `path`, on the CPU."""
    check_is_binary(path)
    try:
        with zipfile.ZipFile(path) as archive:
            return _ArchiveReader(archive).read_model()
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except Exception as error:  # JSON of an unexpected structure can raise any type
        raise InputError(
            f"{path} is not a valid archive of torch.export.save ({type(error).__name__}: {error})"
        ) from error


def _create_unsupported_error(content: str) -> InputError:
    return InputError(
        f"the archive contains {content}, which cannot be loaded safely; if you trust the file, "
        "specify a function that returns torch.export.load(path).module() as the model"
    )


class _ArchiveReader:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._directory = archive.namelist()[0].partition("/")[0]

    def read_model(self) -> ProgramModel:
        if f"{self._directory}/{PROGRAM_MEMBER}" not in self._archive.namelist():
            raise _create_unsupported_error("compiled code, several programs or an older format")
        program = json.loads(self._read_member(PROGRAM_MEMBER))
        version = program["schema_version"]["major"]
        if (
            version != SCHEMA_MAJOR_VERSION
            or self._read_member("byteorder") != sys.byteorder.encode()
        ):
            raise _create_unsupported_error(f"schema version {version} or another byte order")
        module = program["graph_module"]
        tensors = dict(self._read_tensors("weights")) | dict(self._read_tensors("constants"))
        root = nn.Module()
        builder = _GraphBuilder(root)
        input_shapes, attributes = [], {}
        for index, input_spec in enumerate(module["signature"]["input_specs"]):
            [(kind, fields)] = input_spec.items()
            if kind == "user_input" and "as_tensor" in fields["arg"]:
                name = fields["arg"]["as_tensor"]["name"]
                builder.nodes[name] = builder.graph.placeholder(f"input_{index}")
                sizes = module["graph"]["tensor_values"][name]["sizes"]
                input_shapes.append(tuple(size.get("as_int") for size in sizes))
            elif kind in ("parameter", "buffer", "tensor_constant"):
                key, attribute = fields[f"{kind}_name"], f"tensor_{index}"
                if kind == "parameter":
                    root.register_parameter(attribute, nn.Parameter(tensors[key], False))
                else:
                    root.register_buffer(attribute, tensors[key])
                attributes[key] = builder.graph.create_node("get_attr", attribute)
                builder.nodes[fields["arg"]["name"]] = attributes[key]
            elif kind != "constant_input":  # the graph contains its value
                raise _create_unsupported_error(f"an input of type {kind}")
        outputs = builder.add_nodes(module["graph"])
        user_outputs = []
        for output, output_spec in zip(outputs, module["signature"]["output_specs"], strict=True):
            [(kind, fields)] = output_spec.items()
            if kind == "user_output":
                user_outputs.append(output)
            elif kind == "buffer_mutation":
                buffer = attributes[fields["buffer_name"]]
                builder.graph.call_function(torch.ops.aten.copy_.default, (buffer, output))
            elif kind != "user_input_mutation":  # the adapter passes a copy
                raise _create_unsupported_error(f"an output of type {kind}")
        builder.graph.output(user_outputs)
        _, output_tree = json.loads(module["module_call_graph"][0]["signature"]["out_spec"])
        field_names = module.get("treespec_namedtuple_fields") or {}
        model = ProgramModel(
            root,
            builder.graph,
            input_shapes[0] if len(input_shapes) == 1 else (),
            partial(_pack_outputs, output_tree, field_names),
        )
        model.register_digest(hashlib.sha256(_describe_graphs(root, builder.graph)).digest())
        return model

    def _read_member(self, name: str) -> bytes:
        return self._archive.read(f"{self._directory}/{name}")

    def _read_tensors(self, group: str) -> Iterator[tuple[str, Tensor]]:
        config = json.loads(self._read_member(f"data/{group}/model_{group}_config.json"))
        for key, payload in config["config"].items():
            if payload["use_pickle"]:
                raise _create_unsupported_error(f"the pickled object '{key}'")
            metadata = payload["tensor_meta"]
            dtype = DTYPES[metadata["dtype"]]
            sizes, strides = (
                [size["as_int"] for size in metadata[name]] for name in ("sizes", "strides")
            )
            content = bytearray(self._read_member(f"data/{group}/{payload['path_name']}"))
            storage = (
                torch.frombuffer(content, dtype=dtype) if content else torch.empty(0).to(dtype)
            )
            # `as_strided` checks the bounds.
            yield key, storage.as_strided(sizes, strides, metadata["storage_offset"]["as_int"])


class _GraphBuilder:
    """Builds an `fx.Graph` from its serialized form, and adds its subgraphs to `owner`."""

    def __init__(self, owner: nn.Module) -> None:
        self._owner = owner
        self.graph = fx.Graph()
        self.nodes: dict[str, fx.Node] = {}  # by serialized name

    def add_nodes(self, serialized_graph: Any) -> list[Any]:
        """Add the calls of a graph whose inputs are in `nodes`, and return its outputs."""
        for serialized_node in serialized_graph["nodes"]:
            args, kwargs = [], {}
            for named in serialized_node["inputs"]:
                value = self._parse_argument(named["arg"])
                if named["kind"] == KEYWORD_ARGUMENT_KIND:
                    kwargs[named["name"]] = value
                else:
                    args.append(value)
            target = _resolve_operator(serialized_node["target"])
            node = self.graph.call_function(target, tuple(args), kwargs)
            module_stack = serialized_node.get("metadata", {}).get("nn_module_stack", "")
            node.meta["nn_module_stack"] = {"": ("", module_stack.rpartition(",")[2])}
            outputs = serialized_node["outputs"]
            returns_tuple = serialized_node.get("is_hop_single_tensor_return") is False
            if len(outputs) == 1 and not (returns_tuple and "as_tensors" not in outputs[0]):
                self._bind_result(outputs[0], node)
            else:
                self._bind_elements(outputs, node)
        return [self._parse_argument(output) for output in serialized_graph["outputs"]]

    def _bind_result(self, output: Any, node: fx.Node) -> None:
        [(kind, value)] = output.items()
        if kind == "as_tensors":
            self._bind_elements([{"as_tensor": tensor} for tensor in value], node)
        elif isinstance(value, dict) and (name := value.get("name") or value.get("as_name")):
            self.nodes[name] = node

    def _bind_elements(self, outputs: Any, node: fx.Node) -> None:
        for index, output in enumerate(outputs):
            self._bind_result(output, self.graph.call_function(operator.getitem, (node, index)))

    def _parse_argument(self, argument: Any) -> Any:
        [(kind, value)] = argument.items()
        if kind in LITERAL_TYPES:
            return value
        match kind:
            case "as_none":
                return None
            case "as_float":
                return float(value)  # infinity and NaN are strings
            case "as_floats":
                return [float(element) for element in value]
            case "as_name":
                return self.nodes[value]
            case "as_tensor":
                return self.nodes[value["name"]]
            case "as_tensors":
                return [self.nodes[element["name"]] for element in value]
            case "as_sym_int" | "as_sym_bool" | "as_sym_float" | "as_optional_tensor":
                return self._parse_argument(value)
            case "as_sym_ints" | "as_sym_bools" | "as_sym_floats" | "as_optional_tensors":
                return [self._parse_argument(element) for element in value]
            case "as_scalar_type":
                return DTYPES[value]
            case "as_memory_format":
                return MEMORY_FORMATS[value]
            case "as_layout":
                return LAYOUTS[value]
            case "as_device":
                return torch.device("cpu")  # replaced with that of the images
            case "as_graph":
                return self._add_subgraph(value["graph"])
        raise _create_unsupported_error(f"an argument of type {kind}")

    def _add_subgraph(self, serialized_graph: Any) -> fx.Node:
        owner = Subgraph(fx.Graph())
        builder = _GraphBuilder(owner)
        builder.graph = owner.graph
        for index, serialized_input in enumerate(serialized_graph["inputs"]):
            builder._bind_result(serialized_input, builder.graph.placeholder(f"input_{index}"))
        outputs = builder.add_nodes(serialized_graph)
        is_single = serialized_graph["is_single_tensor_return"]
        builder.graph.output(outputs[0] if is_single else outputs)
        name = f"subgraph_{len(self.graph.nodes)}"
        self._owner.add_module(name, owner)
        return self.graph.create_node("get_attr", name)


def _resolve_operator(target: str) -> Any:
    if target in SCALAR_FUNCTIONS:
        return SCALAR_FUNCTIONS[target]
    match target.split("."):
        case ["torch", "ops", "higher_order", name] if name in HIGHER_ORDER_FUNCTIONS:
            return HIGHER_ORDER_FUNCTIONS[name]
        case ["torch", "ops", "aten", name, overload] if not name.startswith(
            DENIED_OPERATOR_PREFIXES
        ):
            qualified_name = f"aten::{name}.{overload}".removesuffix(".default")
            # TorchScript's built-ins, such as `save`, are in this namespace but have no kernel.
            if name in SIZE_OPERATORS or torch._C._dispatch_has_kernel(qualified_name):
                function = getattr(getattr(torch.ops.aten, name), overload)
                if isinstance(function, torch._ops.OpOverload):
                    return function
    raise _create_unsupported_error(f"the operator {target}")


def _describe_graphs(root: nn.Module, graph: fx.Graph) -> bytes:
    """Return the calls of a program, without the source locations that its archive records."""
    graphs = [graph, *(module.graph for module in root.modules() if isinstance(module, Subgraph))]
    calls = [
        (getattr(node.target, "__name__", node.target), node.args, node.kwargs)
        for member in graphs
        for node in member.nodes
    ]
    return repr(calls).encode()


def _pack_outputs(tree: Any, field_names: Any, outputs: Any) -> Any:
    """Rebuild a serialized pytree from dictionaries and tuples, without importing its types."""
    leaves = iter(outputs)

    def build_value(node: Any) -> Any:
        if node["type"] is None:
            return next(leaves)
        children = [build_value(child) for child in node["children_spec"]]
        context = node["context"]
        if node["type"] == "collections.namedtuple":
            keys = field_names.get(context, {}).get("field_names")
        else:
            keys = json.loads(context) if isinstance(context, str) else context
        if isinstance(keys, list) and keys and isinstance(keys[0], list):
            keys = keys[0]  # a dataclass lists the fields that are set, and then the others
        has_keys = isinstance(keys, list) and len(keys) == len(children)
        return dict(zip(keys, children, strict=True)) if has_keys else tuple(children)

    return build_value(tree)
