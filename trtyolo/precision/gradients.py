"""Backpropagation in NumPy, for the operators of YOLO networks.

The gradients only weigh one rounding error against another, so a rough one is better than a refusal: an operator
with no rule hands its gradient on as it is. That is exact for the likes of Reshape.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from trtyolo.core.types import Array
from trtyolo.precision.layers import Site
from trtyolo.precision.network import Values, matmul
from trtyolo.surgery.graph import Graph, Node, constant


def backpropagate(graph: Graph, values: Values, seeds: Values) -> Iterator[tuple[Site, Array]]:
    """The gradient of sum(seed * output) at each input of each node, last first. `values` holds every tensor."""
    gradients = dict(seeds)
    for node in reversed(graph.nodes):
        arrays = [values.get(tensor.name, constant(tensor)) for tensor in node.inputs]
        results = [values[tensor.name] for tensor in node.outputs]
        arrived = [gradients.pop(tensor.name, None) for tensor in node.outputs]
        parts = [np.zeros_like(y) if g is None else g for g, y in zip(arrived, results, strict=True)]
        joined = np.concatenate(parts, node.attrs.get("axis", 0)) if node.op == "Split" else parts[0]
        passed = _RULES.get(node.op, _unchanged)(node, joined, results[0], *arrays)
        for tensor, gradient in zip(node.inputs, passed, strict=False):
            if (name := tensor.name) in values:
                yield Site(name, node.outputs[0].name), gradient
                gradients[name] = gradients[name] + gradient if name in gradients else gradient


@dataclass(frozen=True)
class Window:
    """The sliding window of a convolution or a pooling, as one strided slice for each tap of its kernel."""

    padded_shape: tuple[int, ...]
    inside: tuple[slice, ...]
    """Where the input lies within its padding."""
    slices: Sequence[tuple[slice, ...]]

    @staticmethod
    def of(node: Node, kernel: Sequence[int], source: Sequence[int], result: Sequence[int]) -> "Window":
        """`source` and `result` are NCHW shapes."""
        sides, inside, spans = [], [], []
        for axis, taps in enumerate(kernel):
            stride, dilation = (node.attrs.get(name, (1, 1))[axis] for name in ("strides", "dilations"))
            before, side = node.attrs.get("pads", (0, 0))[axis], source[2 + axis]
            reach = (result[2 + axis] - 1) * stride + 1
            sides.append(max(before + side, (taps - 1) * dilation + reach))
            inside.append(slice(before, before + side))
            spans.append([slice(tap * dilation, tap * dilation + reach, stride) for tap in range(taps)])
        whole = slice(None), slice(None)
        slices = [(*whole, rows, columns) for rows in spans[0] for columns in spans[1]]
        return Window((*source[:2], *sides), (*whole, *inside), slices)

    def taps(self, source: Array, padding: float = 0) -> list[Array]:
        """What each tap sees, at every position of the result."""
        if source.shape != self.padded_shape:
            padded = np.full(self.padded_shape, padding, source.dtype)
            padded[self.inside] = source
            source = padded
        return [source[where] for where in self.slices]

    def spread(self, by_tap: Iterable[Array]) -> Array:
        """The transpose of `taps`: add each value to the place that its tap sees."""
        padded = np.zeros(self.padded_shape, np.float32)
        for where, values in zip(self.slices, by_tap, strict=True):
            padded[where] += values.reshape(padded[where].shape)
        return padded[self.inside]


# A rule takes the node, the gradient at its output, that output, and its inputs.


def _unchanged(node: Node, g: Array, y: Array, x: Array, *_: Array) -> list[Array]:
    return [g.reshape(x.shape) if g.size == x.size else np.resize(g, x.shape)]


def _convolution(node: Node, g: Array, y: Array, x: Array, weights: Array, *_: Array) -> list[Array]:
    groups, (outputs, inputs, *kernel) = node.attrs.get("group", 1), weights.shape
    by_tap = weights.reshape(groups, outputs // groups, inputs, -1).transpose(3, 0, 2, 1).copy()
    rows = g.reshape(groups, outputs // groups, -1)
    product = np.multiply if outputs == groups else matmul
    return [Window.of(node, kernel, x.shape, y.shape).spread(product(tap, rows) for tap in by_tap)]


def _transposed_convolution(node: Node, g: Array, y: Array, x: Array, weights: Array, *_: Array) -> list[Array]:
    groups, (inputs, outputs, *kernel) = node.attrs.get("group", 1), weights.shape
    patches = np.stack(Window.of(node, kernel, y.shape, x.shape).taps(g), axis=2).reshape(
        groups, outputs * prod(kernel), -1
    )
    return [matmul(weights.reshape(groups, inputs // groups, -1), patches).reshape(x.shape)]


def _max_pool(node: Node, g: Array, y: Array, x: Array) -> list[Array]:
    window = Window.of(node, node.attrs["kernel_shape"], x.shape, y.shape)
    winner = np.argmax(window.taps(x, -np.inf), axis=0)
    return [window.spread(g * (winner == tap) for tap in range(len(window.slices)))]


def _average_pool(node: Node, g: Array, y: Array, x: Array) -> list[Array]:
    window = Window.of(node, node.attrs["kernel_shape"], x.shape, y.shape)
    return [window.spread([g / len(window.slices)] * len(window.slices))]


def _resize(node: Node, g: Array, y: Array, x: Array, *_: Array) -> list[Array]:
    for axis in -2, -1:
        g = np.add.reduceat(g, np.arange(x.shape[axis]) * y.shape[axis] // x.shape[axis], axis)
    return [g]


def _slice(
    node: Node, g: Array, y: Array, x: Array, starts: Array, ends: Array, axes: Any = None, steps: Any = None
) -> list[Array]:
    axes, steps = range(len(starts)) if axes is None else axes, np.ones_like(starts) if steps is None else steps
    spans = {axis % x.ndim: slice(*span) for axis, *span in zip(axes, starts, ends, steps, strict=True)}
    passed = np.zeros_like(x)
    passed[tuple(spans.get(axis, slice(None)) for axis in range(x.ndim))] = g
    return [passed]


def _pad(node: Node, g: Array, y: Array, x: Array, pads: Array, *_: Array) -> list[Array]:
    return [g[tuple(slice(before, before + size) for before, size in zip(pads, x.shape, strict=False))]]


def _concat(node: Node, g: Array, y: Array, *xs: Array) -> list[Array]:
    axis = node.attrs["axis"]
    return np.split(g, np.cumsum([x.shape[axis] for x in xs[:-1]]), axis)


def _before_broadcast(g: Array, x: Array) -> Array:
    if g.shape == x.shape:
        return g
    shape = (1,) * (g.ndim - x.ndim) + x.shape
    return g.sum(tuple(axis for axis, size in enumerate(shape) if size == 1)).reshape(x.shape)


_RULES: dict[str, Callable[..., Sequence[Array]]] = {
    "Add": lambda node, g, y, a, b: [_before_broadcast(g, a), _before_broadcast(g, b)],
    "AveragePool": _average_pool,
    "Concat": _concat,
    "Conv": _convolution,
    "ConvTranspose": _transposed_convolution,
    "Div": lambda node, g, y, a, b: [_before_broadcast(g / b, a)],
    "LeakyRelu": lambda node, g, y, x: [np.where(x > 0, g, g * node.attrs.get("alpha", 0.01))],
    "MatMul": lambda node, g, y, a, b: [matmul(g, b.swapaxes(-1, -2)), matmul(a.swapaxes(-1, -2), g)],
    "MaxPool": _max_pool,
    "Mul": lambda node, g, y, a, b: [_before_broadcast(g * b, a), _before_broadcast(g * a, b)],
    "Pad": _pad,
    "Relu": lambda node, g, y, x: [g * (x > 0)],
    "Resize": _resize,
    "Sigmoid": lambda node, g, y, x: [(1 - y) * y * g],
    "Slice": _slice,
    "Softmax": lambda node, g, y, x: [y * (g - (g * y).sum(node.attrs.get("axis", -1), keepdims=True))],
    "Transpose": lambda node, g, y, x: [g.transpose(np.argsort(node.attrs["perm"]))],
}
