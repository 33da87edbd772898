"""Interpret the graph of a `torch.export` program, for any batch size and device.

PyTorch's own module rejects `eval()` and any batch size outside the exported range.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import tree_leaves

from unmask.errors import InputError
from unmask.models.backend import fork_seeded_rng
from unmask.models.exported.operators import get_aten_name, translate_operator
from unmask.models.exported.static_batch import (
    GraphModel,
    call_in_batches,
    create_check_images,
    have_close_outputs,
)

RESHAPE_OVERLOADS = ("view.default", "reshape.default", "_unsafe_view.default")
BATCH_NORM_OVERLOADS = (
    "batch_norm.default",
    "native_batch_norm.default",
    "_native_batch_norm_legit.default",
    "_native_batch_norm_legit_functional.default",
)
BATCH_NORM_MEAN_INDEX, BATCH_NORM_TRAINING_INDEX = 3, 5  # among the arguments
DROPOUT_TRAINING_INDEX = 2
DROPOUT_MODULE_PREFIX = "torch.nn.modules.dropout."


@dataclass(frozen=True)
class _Step:
    """A node, and what is precomputed for running it.

    Attributes:
        function: The translated operator, if the node is a call.
        has_batch_in_shape: Whether its second argument is a shape that starts with the batch size.
        released_nodes: The nodes whose values no later step needs.
    """

    node: fx.Node
    function: Callable[..., Any] | None
    has_batch_in_shape: bool
    released_nodes: list[fx.Node]


class ProgramModel(GraphModel):
    """An exported program as a module.

    Args:
        root: The owner of the tensors and subgraphs that `graph` refers to.
        graph: A graph with one input. Its outputs are those that `pack_outputs` receives.
        input_shape: The shape of that input, with None for each dynamic dimension.
        pack_outputs: Builds the program's output structure from the graph's outputs.

    Raises:
        InputError: The program does not take images, or was exported in training mode.
    """

    def __init__(
        self,
        root: nn.Module,
        graph: fx.Graph,
        input_shape: tuple[int | None, ...],
        pack_outputs: Callable[[Any], Any],
    ) -> None:
        super().__init__()
        if len(input_shape) != 4:
            raise InputError("the exported program must have one input, of N×C×H×W images")
        self.root, self._pack_outputs = root, pack_outputs
        self.static_batch_size, self.image_shape = input_shape[0], input_shape[1:]
        self._traced_batch_size = input_shape[0]
        # A closure, so that copies share the steps: `deepcopy` would recurse along the nodes.
        steps_by_graph = {"": _create_steps(graph, self._traced_batch_size)}
        for path, module in root.named_modules():
            if path and isinstance(module, fx.GraphModule | Subgraph):
                steps_by_graph[path] = _create_steps(module.graph, self._traced_batch_size)
        self._get_steps = lambda path: steps_by_graph.get(path)
        if self.static_batch_size and self._is_rescalable(self.static_batch_size):
            self.static_batch_size = None

    def forward(self, images: Tensor) -> Any:
        self.check_image_shape(images)
        return self._pack_outputs(call_in_batches(self._run, images, self.static_batch_size))

    def _run(self, images: Tensor, clones_state: bool = False) -> Any:
        return self._run_graph("", images, clones_state, images)

    def _run_graph(self, path: str, images: Tensor, clones_state: bool, *inputs: Any) -> Any:
        """Run the graph at `path` in `root` on `inputs`, during the call on `images`."""
        values: dict[fx.Node, Any] = {}
        remaining_inputs = iter(inputs)

        def resolve_argument(argument: Any) -> Any:
            if isinstance(argument, fx.Node):
                return values[argument]
            return images.device if isinstance(argument, torch.device) else argument

        for step in self._get_steps(path) or ():
            node = step.node
            args: Any = fx.node.map_aggregate(node.args, resolve_argument)
            if node.op == "output":
                return args[0]
            if step.function:
                if step.has_batch_in_shape and self._traced_batch_size:
                    row_count = args[1][0] // self._traced_batch_size * len(images)
                    args = args[0], [row_count, *args[1][1:]], *args[2:]
                kwargs = {name: resolve_argument(value) for name, value in node.kwargs.items()}
                values[node] = step.function(*args, **kwargs)
            elif node.op == "placeholder":
                values[node] = next(remaining_inputs)
            elif node.op == "get_attr":
                target = f"{path}.{node.target}".removeprefix(".")
                value = attrgetter(target)(self.root)
                if self._get_steps(target):
                    value = partial(self._run_graph, target, images, clones_state)
                elif clones_state and isinstance(value, Tensor):
                    value = value if isinstance(value, nn.Parameter) else value.clone()
                values[node] = value
            for released_node in step.released_nodes:
                values.pop(released_node, None)
        raise InputError("the exported program has no output")

    def _is_rescalable(self, batch_size: int) -> bool:
        """Whether one call with rescaled shapes gives the outputs of calls of `batch_size`."""
        weights = [*self.root.parameters(), *self.root.buffers()]
        template = next((weight for weight in weights if weight.is_floating_point()), None)
        images = create_check_images(batch_size + 2, self.image_shape)
        images = images if template is None else images.to(template)
        run = partial(self._run, clones_state=True)
        # An unsuitable graph may raise any exception type.
        with suppress(Exception), torch.no_grad(), fork_seeded_rng(0, images.device):
            expected = call_in_batches(run, images, batch_size)
            # Equal rows would hide a reshape that mixes the images.
            has_distinct_rows = any(
                isinstance(leaf, Tensor) and leaf.ndim and bool((leaf != leaf[:1]).any())
                for leaf in tree_leaves(expected)
            )
            return has_distinct_rows and have_close_outputs(expected, run(images))
        return False


class Subgraph(nn.Module):
    """A branch or region of a program. Unlike `fx.GraphModule`, it generates no code."""

    def __init__(self, graph: fx.Graph) -> None:
        super().__init__()
        self._get_graph = lambda: graph  # shared between copies

    @property
    def graph(self) -> fx.Graph:
        return self._get_graph()


def is_exported_module(module: object) -> bool:
    """Whether `module` is the result of `ExportedProgram.module()`, or a copy of one."""
    if not isinstance(module, fx.GraphModule):
        return False
    has_tree_spec = getattr(module.graph._codegen, "pytree_info", None) is not None
    return has_tree_spec and any(get_aten_name(node.target) for node in module.graph.nodes)


def unwrap_program(model: Any) -> Any:
    """Return the module of an `ExportedProgram`, which is not callable, or else `model`."""
    return model.module() if isinstance(model, torch.export.ExportedProgram) else model


def create_program_model(module: fx.GraphModule) -> ProgramModel | None:
    """Return an interpreter that shares the tensors of `module`; None unless it takes images."""
    examples = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
    if len(examples) != 1 or not isinstance(examples[0], Tensor) or examples[0].ndim != 4:
        return None
    input_shape = tuple(size if isinstance(size, int) else None for size in examples[0].shape)
    output_spec = module.graph._codegen.pytree_info.out_spec  # type: ignore[attr-defined]
    return ProgramModel(module, module.graph, input_shape, output_spec.unflatten)


def _create_steps(graph: fx.Graph, batch_size: int | None) -> list[_Step]:
    """Translate each node. The only module that an export calls is its check of the input."""
    last_users = {source: node for node in graph.nodes for source in node.all_input_nodes}
    batched_nodes = set(graph.find_nodes(op="placeholder"))
    steps = []
    for node in graph.nodes:
        _check_evaluation_mode(node)
        sources = node.all_input_nodes
        name = get_aten_name(node.target)
        is_reshape = name in RESHAPE_OVERLOADS and node.args[0] in batched_nodes
        has_batch_in_shape = False
        if batch_size and (is_reshape or name == "expand.default") and len(node.args) > 1:
            size = next(iter(node.args[1]), None)
            has_batch_in_shape = isinstance(size, int) and size > 0 and size % batch_size == 0
        if has_batch_in_shape or batched_nodes.intersection(sources):
            batched_nodes.add(node)
        function = translate_operator(node.target) if node.op == "call_function" else None
        released_nodes = [source for source in sources if last_users[source] is node]
        steps.append(_Step(node, function, has_batch_in_shape, released_nodes))
    return steps


def _check_evaluation_mode(node: fx.Node) -> None:
    """Reject a layer that `eval()` would have changed. A direct call of `F.dropout` is valid."""
    name, args = get_aten_name(node.target), node.args
    if name in BATCH_NORM_OVERLOADS and len(args) > BATCH_NORM_TRAINING_INDEX:
        has_statistics = args[BATCH_NORM_MEAN_INDEX] is not None
        is_training = has_statistics and args[BATCH_NORM_TRAINING_INDEX] is True
    elif "dropout" in name and len(args) > DROPOUT_TRAINING_INDEX:
        is_layer = any(
            type_.startswith(DROPOUT_MODULE_PREFIX) for type_ in _iter_module_types(node)
        )
        is_training = is_layer and bool(args[1]) and args[DROPOUT_TRAINING_INDEX] is True
    else:
        return
    if is_training:
        raise InputError(
            f"the program was exported in training mode ({name.partition('.')[0]}); "
            "call model.eval() before torch.export.export"
        )


def _iter_module_types(node: fx.Node) -> Iterator[str]:
    for _, module_type in node.meta.get("nn_module_stack", {}).values():
        yield str(module_type)
