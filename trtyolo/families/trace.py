"""Find the head by structure: the tensors that hold its logits, and what the export does after them."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from math import prod

import onnx

from trtyolo.core.types import Size
from trtyolo.surgery.graph import (
    TRANSPARENT,
    Graph,
    Node,
    Tensor,
    UnknownGraph,
    constant,
    is_dfl,
    is_static,
    producer,
    variable_inputs,
)

SELECTING = frozenset({"TopK", "ArgMax", "ReduceMax", "NonZero", "NonMaxSuppression", "plugin", "padding"})
_LINEAR = {"Add", "Sub", "Mul", "Div", "BatchNormalization", "Gather", "Slice"}


@dataclass(frozen=True)
class Lineage:
    """What lies between a tensor and the nearest logits above it."""

    sources: tuple[str, ...] = ()
    """In the order in which they are joined."""
    operators: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Trace:
    graph: Graph
    outputs: list[Tensor]
    """Apart from the prototypes."""
    protos: Tensor | None
    lineage: dict[str, Lineage]

    @cached_property
    def sources(self) -> list[Tensor]:
        """The last convolutions' outputs, after any step that only scales, shifts or picks their channels."""
        tensors = self.graph.tensors()
        names = dict.fromkeys(name for output in self.outputs for name in self.lineage[output.name].sources)
        return [tensors[name] for name in names]

    @cached_property
    def levels(self) -> list[list[Tensor]]:
        """The sources by grid, finest first."""
        if not all(is_static(tensor) and len(tensor.shape) == 4 for tensor in self.sources):
            return []
        grids = sorted({tuple(tensor.shape[2:]) for tensor in self.sources}, reverse=True)
        return [[tensor for tensor in self.sources if tuple(tensor.shape[2:]) == grid] for grid in grids]

    @property
    def cells(self) -> int:
        """Over all the grids."""
        return sum(prod(level[0].shape[2:]) for level in self.levels)

    @property
    def size_hw(self) -> Size:
        height, width = self.graph.inputs[0].shape[2:]
        return height, width

    @property
    def operators(self) -> set[str]:
        """Those after the logits."""
        return {op for tensor in self.outputs for op in self.lineage[tensor.name].operators}

    @property
    def has_silu(self) -> bool:
        """Whether the network multiplies any tensor by that tensor's own sigmoid."""
        gates = (node for node in self.graph.nodes if node.op == "Sigmoid")
        return any(
            reader.op == "Mul" and any(tensor is gate.inputs[0] for tensor in reader.inputs)
            for gate in gates
            for reader in gate.outputs[0].outputs
        )

    def is_selected(self, tensor: Tensor) -> bool:
        """Whether it comes after the export has begun to choose among anchors or classes."""
        return bool(self.lineage[tensor.name].operators & SELECTING)

    def strides(self, levels: list[list[Tensor]]) -> tuple[int, ...]:
        height, width = self.size_hw
        grids = [tuple(level[0].shape[2:]) for level in levels]
        strides = tuple(height // rows for rows, _ in grids)
        if any((h * stride, w * stride) != (height, width) for (h, w), stride in zip(grids, strides, strict=True)):
            raise UnknownGraph(f"its grids {grids} do not divide its input of {height}x{width}")
        return strides


def trace_head(graph: Graph) -> Trace:
    lineage: dict[str, Lineage] = defaultdict(Lineage)
    for node in graph.nodes:
        if _gives_logits(node, lineage):
            lineage[node.outputs[0].name] = Lineage((node.outputs[0].name,))
            continue
        if node.op in {"Shape", "Size"}:  # No value passes through these.
            continue
        above = [lineage[tensor.name] for tensor in node.inputs]
        sources = tuple(dict.fromkeys(name for one in above for name in one.sources))
        operators = frozenset({_kind(node)}).union(*(one.operators for one in above))
        for tensor in node.outputs:
            lineage[tensor.name] = Lineage(sources, operators)
    maps = {output.name: found for output in graph.outputs if (found := _activation_map(output, lineage))}
    if len(maps) != 1 or len(graph.outputs) == 1:
        return Trace(graph, list(graph.outputs), None, lineage)
    ((name, protos),) = maps.items()
    return Trace(graph, [output for output in graph.outputs if output.name != name], protos, lineage)


def _kind(node: Node) -> str:
    """Its operator, but with one name for all NMS plugins, and one for adding empty images or rows."""
    if is_plugin(node):
        return "plugin"
    if node.op == "Concat" and is_static(table := node.inputs[0]) and len(table.shape) == 3 and node.inputs[1:]:
        zeros = all((values := constant(tensor)) is not None and not values.any() for tensor in node.inputs[1:])
        if zeros and node.attrs["axis"] % 3 in (0, table.shape.index(max(table.shape))):
            return "padding"
    return str(node.op)


def is_plugin(node: Node) -> bool:
    return "NMS" in node.op and not onnx.defs.has(node.op)


def is_channelwise(node: Node) -> bool:
    """Whether it only scales, shifts or picks the channels of one grid, which nothing else reads."""
    inputs, result = variable_inputs(node), node.outputs[0]
    if node.op not in _LINEAR or len(inputs) != 1 or len(inputs[0].outputs) != 1:
        return False
    if not (is_static(result) and is_static(inputs[0]) and len(result.shape) == 4):
        return False
    same_grid = [result.shape[0], *result.shape[2:]] == [inputs[0].shape[0], *inputs[0].shape[2:]]
    if node.op == "Gather":
        return same_grid and node.attrs.get("axis", 0) % 4 == 1
    if node.op == "Slice":
        return same_grid and result.shape[1] < inputs[0].shape[1]
    constants = [tensor.shape for tensor in node.inputs if tensor is not inputs[0]]
    uniform = node.op == "BatchNormalization" or all(prod(shape[-2:]) == 1 for shape in constants)
    return same_grid and uniform and (node.op != "Div" or node.inputs[0] is inputs[0])


def dfl_convolution(graph: Graph) -> Node | None:
    return next((node for node in graph.nodes if node.op == "Conv" and is_dfl(node)), None)


def _gives_logits(node: Node, lineage: Mapping[str, Lineage]) -> bool:
    if node.op == "Conv":
        return not is_dfl(node)
    inputs, result = variable_inputs(node), node.outputs[0]
    if len(inputs) != 1 or not (above := lineage[inputs[0].name]).sources:
        return False
    if not above.operators and is_channelwise(node):
        return True
    # An open-vocabulary head scores its classes by a product with their fixed embeddings.
    product = node if node.op == "Einsum" else producer(inputs[0]) if node.op == "Reshape" else None
    return (
        product is not None
        and product.op in {"Einsum", "MatMul"}
        and len(variable_inputs(product)) == len(above.sources) == 1
        and not above.operators & {"Softmax", "Sigmoid"}
        and len(result.shape or ()) == 4
    )


def _activation_map(tensor: Tensor, lineage: Mapping[str, Lineage]) -> Tensor | None:
    """An output that could be mask prototypes, as NCHW: one convolution's, activated, perhaps flat or channels last."""
    while (node := producer(tensor)) is not None and is_static(tensor) and is_static(node.inputs[0]):
        flat = node.op == "Reshape" and tensor.shape == [*node.inputs[0].shape[:2], prod(node.inputs[0].shape[2:])]
        if not (flat or node.op in TRANSPARENT or (node.op == "Transpose" and node.attrs.get("perm") == [0, 2, 3, 1])):
            break
        tensor = node.inputs[0]
    sources, operators = lineage[tensor.name].sources, lineage[tensor.name].operators
    gated = "Mul" in operators and operators & {"Sigmoid", "HardSigmoid", "Tanh"}
    activated = gated or operators & {"Relu", "LeakyRelu", "HardSwish"}
    whole = is_static(tensor) and len(tensor.shape) == 4 and not operators & {"Concat", "Reshape", "Transpose"}
    return tensor if len(sources) == 1 and activated and whole else None
