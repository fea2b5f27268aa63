"""A converted model's convolutions, and where TensorRT needs Q/DQ to run some of them in INT8.

A convolution runs in INT8 if its input and weights come from DQ. It also writes INT8, in the same kernel, if

- the skip input of a residual Add after it comes from DQ too, and
- everything that reads its result wants one scale. TensorRT moves Q up through Concat, MaxPool and the like,
  so that includes the readers of whatever the result is joined with.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from math import prod
from typing import NamedTuple

from trtyolo.core.types import Array
from trtyolo.errors import TrtyoloError
from trtyolo.surgery.graph import Graph, Node, Tensor, constant, is_dfl, producer

_ACTIVATIONS = {"Mul", "Sigmoid", "Relu", "LeakyRelu", "HardSwish", "HardSigmoid"}
_MOVING = {"Concat", "Split", "Slice", "MaxPool", "Resize"}


class Site(NamedTuple):
    """A place for Q/DQ: a tensor, as one node reads it."""

    tensor: str
    reader: str
    """The output of that node. Nodes need not have names."""


@dataclass(frozen=True, eq=False)
class Layer:
    node: Node
    macs: int
    above: frozenset[str]
    """The outputs of the convolutions that feed it, with no other between."""
    input: Site
    skip: Site | None
    """The other input of the residual Add that follows."""

    @property
    def key(self) -> str:
        return self.input.reader

    @property
    def name(self) -> str:
        return self.node.name or self.key

    @property
    def sites(self) -> list[Site]:
        return [self.input, self.skip] if self.skip else [self.input]

    @property
    def weights(self) -> Array:
        return self.node.inputs[1].values

    @property
    def groups(self) -> int:
        return int(self.node.attrs.get("group", 1))


def find_layers(graph: Graph) -> list[Layer]:
    """Every convolution in order. `graph` is sorted, and its tensors have shapes."""
    layers = []
    nearest: dict[str, frozenset[str]] = {}
    ancestors: dict[str, frozenset[str]] = {}
    for node in graph.nodes:
        names = [tensor.name for tensor in node.inputs]
        above = frozenset[str]().union(*(nearest.get(name, ()) for name in names))
        before = frozenset(names).union(*(ancestors.get(name, ()) for name in names))
        if node.op in {"Conv", "ConvTranspose"} and not is_dfl(node):
            source, result = node.inputs[0], node.outputs[0]
            macs = prod(node.inputs[1].shape) * prod((result if node.op == "Conv" else source).shape[2:])
            layers.append(Layer(node, macs, above, Site(source.name, result.name), _skip(result, before)))
            above = frozenset([result.name])
        for tensor in node.outputs:
            nearest[tensor.name], ancestors[tensor.name] = above, before
    return layers


def quantizable(layers: list[Layer]) -> list[Layer]:
    """Never a last convolution: rounded logits tie, and ties change what NMS keeps."""
    inner = {key for layer in layers for key in layer.above}
    ordinary = (
        layer
        for layer in layers
        if layer.node.op == "Conv"
        and len(layer.node.inputs[0].shape) == 4
        and all(constant(tensor) is not None for tensor in layer.node.inputs[1:] if tensor.name)
    )
    return [layer for layer in ordinary if layer.key in inner]


def sites_of(graph: Graph, layers: list[Layer]) -> list[list[Site]]:
    """The Q/DQ that puts just these layers in INT8, in groups that must share a scale."""
    tensors = graph.tensors()
    groups: list[tuple[set[str], list[Site]]] = []
    for layer in reversed(layers):
        # A sum that only float layers read is written as float anyway, and rounding its skip would gain nothing.
        fused = layer.skip and any(layer.skip.reader in sources for sources, _ in groups)
        for site in layer.sites if fused else [layer.input]:
            sources, sites = _sources(tensors[site.tensor]), [site]
            for other in [group for group in groups if group[0] & sources]:
                groups.remove(other)
                sources, sites = sources | other[0], sites + other[1]
            groups.append((sources, sites))
    return [sites for _, sites in groups]


def share_of_macs(some: Iterable[Layer], layers: list[Layer]) -> float:
    return sum(layer.macs for layer in some) / sum(layer.macs for layer in layers)


def _skip(tensor: Tensor, ancestors: frozenset[str]) -> Site | None:
    for reader in tensor.outputs:
        if reader.op in _ACTIVATIONS and (site := _skip(reader.outputs[0], ancestors)):
            return site
        for other in reader.inputs if reader.op == "Add" else ():
            if other.name in ancestors and constant(other) is None:
                return Site(other.name, reader.outputs[0].name)
    return None


def _sources(tensor: Tensor) -> set[str]:
    """The computed tensors whose values this one only rearranges."""
    node = producer(tensor)
    if node is None or node.op not in _MOVING:
        return {tensor.name}
    return set().union(*map(_sources, node.inputs if node.op == "Concat" else node.inputs[:1]))


def named(layers: list[Layer], patterns: Sequence[str]) -> list[Layer]:
    """The layers whose name contains any of the patterns, in which * and ? are wildcards."""
    found: set[Layer] = set()
    for pattern in patterns:
        matches = {layer for layer in layers if pattern and fnmatchcase(layer.name, f"*{pattern}*")}
        if not matches:
            raise TrtyoloError(
                f"keep-float is {pattern!r}, which matches no convolution. Give part of a name, with * and ? as "
                f"wildcards. The names run from {layers[0].name!r} to {layers[-1].name!r}."
            )
        found |= matches
    return [layer for layer in layers if layer in found]
