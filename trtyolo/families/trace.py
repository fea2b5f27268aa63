"""Find the head by structure: its last convolutions, and the tensor in which the export decodes them."""

from collections import defaultdict
from dataclasses import dataclass

from trtyolo.core.types import Size
from trtyolo.surgery.graph import Graph, Node, Tensor, is_static, producer

_SELECTING = {"TopK", "ArgMax", "ReduceMax", "NonZero", "NonMaxSuppression"}
_REARRANGING = {"Reshape", "Transpose", "Cast", "Identity", "QuantizeLinear", "DequantizeLinear"}
_ACTIVATIONS = {"Mul", "Relu", "LeakyRelu", "HardSwish"}


@dataclass(frozen=True)
class Lineage:
    """What lies between a tensor and the nearest convolutions above it."""

    convolutions: tuple[str, ...] = ()
    """Their outputs, in the order in which they are joined."""
    operators: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Trace:
    levels: dict[Size, list[Tensor]]
    """The outputs of the last convolutions, by their grid."""
    protos: Tensor | None
    decoded: list[Tensor]
    """A row or column an anchor, boxes first. Empty if the export stops before decoding."""
    outputs: list[Tensor]
    lineage: dict[str, Lineage]
    dfl: Node | None

    @property
    def convolutions(self) -> list[Tensor]:
        return [tensor for level in self.levels.values() for tensor in level]

    @property
    def cells(self) -> int:
        return sum(height * width for height, width in self.levels)

    @property
    def operators(self) -> set[str]:
        return {op for tensor in self.outputs for op in self.lineage[tensor.name].operators}


def trace_head(graph: Graph) -> Trace:
    lineage, dfl = _lineages(graph)
    protos = next(filter(_is_activation_map, graph.outputs), None)
    outputs = [tensor for tensor in graph.outputs if tensor is not protos]
    tensors = graph.tensors()
    last = dict.fromkeys(name for output in outputs for name in lineage[output.name].convolutions)
    levels = defaultdict(list)
    if all(is_static(tensors[name]) and len(tensors[name].shape) == 4 for name in last):
        for tensor in map(tensors.get, last):
            levels[tensor.shape[2], tensor.shape[3]].append(tensor)
    cells = sum(height * width for height, width in levels)

    def is_table(tensor: Tensor) -> bool:
        if not (cells and is_static(tensor) and len(tensor.shape) == 3):
            return False
        return not lineage[tensor.name].operators & _SELECTING and any(n % cells == 0 for n in tensor.shape[1:])

    def is_scored(tensor: Tensor) -> bool:
        return "Sigmoid" in lineage[tensor.name].operators

    joins = [node.outputs[0] for node in graph.nodes if node.op == "Concat"]
    joins = [t for t in joins if is_table(t) and is_scored(t) and len(lineage[t.name].convolutions) == len(last)]
    if joins:
        decoded = [max(joins, key=lambda tensor: tensor.shape[1] * tensor.shape[2])]
    else:  # Some exports give boxes and scores as outputs of their own.
        decoded = sorted(filter(is_table, outputs), key=is_scored)
        if not any(map(is_scored, decoded)):
            decoded = []
    return Trace(dict(levels), protos, decoded, outputs, lineage, dfl)


def _lineages(graph: Graph) -> tuple[dict[str, Lineage], Node | None]:
    lineage: dict[str, Lineage] = defaultdict(Lineage)
    dfl = None
    for node in graph.nodes:
        if node.op == "Conv" and not _is_dfl(node):
            lineage[node.outputs[0].name] = Lineage((node.outputs[0].name,))
            continue
        if node.op == "Conv":
            dfl = node
        above = [lineage[tensor.name] for tensor in node.inputs]
        convolutions = tuple(dict.fromkeys(name for one in above for name in one.convolutions))
        operators = frozenset({node.op}).union(*(one.operators for one in above))
        for tensor in node.outputs:
            lineage[tensor.name] = Lineage(convolutions, operators)
    return lineage, dfl


def _is_dfl(convolution: Node) -> bool:
    """Exports write the expectation as a convolution with one output, straight after a softmax."""
    shape = convolution.inputs[1].shape
    return bool(shape) and shape[0] == 1 and _made_by(convolution.inputs[0]) == "Softmax"


def _is_activation_map(tensor: Tensor) -> bool:
    return is_static(tensor) and len(tensor.shape) == 4 and _made_by(tensor) in _ACTIVATIONS


def _made_by(tensor: Tensor) -> str | None:
    while (node := producer(tensor)) is not None and node.op in _REARRANGING:
        tensor = node.inputs[0]
    return None if node is None else str(node.op)
