"""Backpropagation in NumPy, for the operators of YOLO networks.

An operator with no rule is refused, since a wrong gradient would quietly choose wrong ranges.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from trtyolo.core.types import Array
from trtyolo.errors import TrtyoloError
from trtyolo.model.onnx_file import cpu_session
from trtyolo.precision.layers import Site
from trtyolo.precision.network import Values, matmul
from trtyolo.surgery.graph import OPSET, Graph, Node, constant, to_model


def backpropagate(graph: Graph, values: Values, seeds: Values) -> Iterator[tuple[Site, Array]]:
    """The gradient of sum(seed * output) at each input of each node, last first. `values` holds every tensor."""
    gradients = dict(seeds)
    for node in reversed(graph.nodes):
        arrived = [gradients.pop(tensor.name, None) for tensor in node.outputs]
        if all(g is None for g in arrived):
            continue
        if node.op not in _RULES:
            raise TrtyoloError(
                f"INT8 calibration cannot follow errors through the model's {node.op} "
                f"({node.name or node.outputs[0].name}). "
                "Use --precision fp16, or an export that has its own Q/DQ."
            )
        arrays = [values.get(tensor.name, constant(tensor)) for tensor in node.inputs]
        results = [values[tensor.name] for tensor in node.outputs]
        parts = [np.zeros_like(y) if g is None else g for g, y in zip(arrived, results, strict=True)]
        joined = np.concatenate(parts, node.attrs.get("axis", 0)) if node.op == "Split" else parts[0]
        passed = _RULES[node.op](node, joined, results[0], *arrays)
        for tensor, gradient in zip(node.inputs, passed, strict=False):
            if (name := tensor.name) in values and values[name].dtype.kind == "f":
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


def _reshape(node: Node, g: Array, y: Array, x: Array, *_: Array) -> list[Array]:
    return [g.reshape(x.shape)]


def _evaluate(node: Node, arrays: Sequence[Array | None]) -> Array:
    """The node's result for other inputs."""
    feed = {str(index): np.asarray(array) for index, array in enumerate(arrays) if array is not None}
    inputs = [
        gs.Variable(name, feed[name].dtype) if name in feed else gs.Variable.empty()
        for name in map(str, range(len(arrays)))
    ]
    result = gs.Variable("result", next(array.dtype for array in feed.values() if array.dtype.kind == "f"))
    alone = gs.Node(node.op, attrs=node.attrs, inputs=inputs, outputs=[result])
    graph = gs.Graph([alone], [tensor for tensor in inputs if tensor.name], [result], opset=OPSET)
    return cpu_session(to_model(graph), optimize=False, threads=1).run(None, feed)[0]


def _elementwise(node: Node, g: Array, y: Array, *xs: Array) -> list[Array]:
    """Each result depends on one value of each input, so one central difference gives every slope."""
    passed = []
    for index, (tensor, x) in enumerate(zip(node.inputs, xs, strict=True)):
        if x is None or constant(tensor) is not None:
            passed.append(x)
            continue
        step = 1e-3 * (1 + np.abs(x))
        above, below = (_evaluate(node, [*xs[:index], x + move, *xs[index + 1 :]]) for move in (step, -step))
        passed.append(_before_broadcast(g * np.nan_to_num((above - below) / (2 * step)), x))
    return passed


def _picking(node: Node, g: Array, y: Array, *xs: Array) -> list[Array]:
    """Each result is a copy of one input value. Given their own numbers as values, the node shows which."""
    floats = [x for x in xs if x.dtype.kind == "f"]
    starts = np.cumsum([0, *(x.size for x in floats)])
    numbers = (
        np.arange(x.size, dtype=float).reshape(x.shape) + start for x, start in zip(floats, starts, strict=False)
    )
    origins = _evaluate(node, [next(numbers) if x.dtype.kind == "f" else x for x in xs]).astype(np.intp)
    sums = iter(np.split(np.bincount(origins.ravel(), g.ravel(), starts[-1]).astype(np.float32), starts[1:-1]))
    return [next(sums).reshape(x.shape) if x.dtype.kind == "f" else x for x in xs]


def _reduction(node: Node, g: Array, y: Array, x: Array, axes: Any = None) -> list[Array]:
    every = range(2 if node.op.startswith("Global") else 0, x.ndim)
    reduced = {axis % x.ndim for axis in (node.attrs.get("axes", every) if axes is None else axes)}
    g, y = (one.reshape([1 if axis in reduced else size for axis, size in enumerate(x.shape)]) for one in (g, y))
    if "Max" in node.op:
        return [g * (x == y)]
    if "L2" in node.op:
        return [g * x / np.maximum(y, 1e-12)]
    return [np.broadcast_to(g if "Sum" in node.op else g * (y.size / x.size), x.shape)]


def _product(node: Node, g: Array, y: Array, a: Array, b: Array) -> list[Array]:
    rows, columns = a if a.ndim > 1 else a[None], b if b.ndim > 1 else b[:, None]
    g = g.reshape(*np.broadcast_shapes(rows.shape[:-2], columns.shape[:-2]), rows.shape[-2], columns.shape[-1])
    return [
        _before_broadcast(matmul(g, columns.swapaxes(-1, -2)), rows).reshape(a.shape),
        _before_broadcast(matmul(rows.swapaxes(-1, -2), g), columns).reshape(b.shape),
    ]


def _gemm(node: Node, g: Array, y: Array, a: Array, b: Array, *_: Array) -> list[Array]:
    passed = node.attrs.get("alpha", 1) * g @ (b if node.attrs.get("transB") else b.T)
    return [passed.T if node.attrs.get("transA") else passed]


def _einsum(node: Node, g: Array, y: Array, *xs: Array) -> list[Array]:
    operands, _, result = node.attrs["equation"].replace(" ", "").partition("->")
    terms, passed = operands.split(","), []
    for index, x in enumerate(xs):
        others = [*terms[:index], result, *terms[index + 1 :], terms[index]]
        arrays = [*xs[:index], g, *xs[index + 1 :], np.ones_like(x)]
        passed.append(_before_broadcast(np.einsum(f"{','.join(others)}->{terms[index]}", *arrays, optimize=True), x))
    return passed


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


_KINDS: dict[Callable[..., Sequence[Array]], str] = {
    _reshape: "Cast Dropout Flatten Identity Reshape Split Squeeze Unsqueeze",
    _elementwise: "Abs BatchNormalization Celu Clip Cos Elu Erf Exp Gelu HardSigmoid HardSwish Log Max Min Mish "
    "Neg Pow PRelu Reciprocal Selu Sin Softplus Softsign Sqrt Sum Tanh",
    _picking: "DepthToSpace Expand Gather GatherElements GatherND ScatterND SpaceToDepth Tile Where",
    _reduction: "GlobalAveragePool GlobalMaxPool ReduceL2 ReduceMax ReduceMean ReduceSum",
}
_RULES: dict[str, Callable[..., Sequence[Array]]] = {
    **{op: rule for rule, ops in _KINDS.items() for op in ops.split()},
    "Add": lambda node, g, y, a, b: [_before_broadcast(g, a), _before_broadcast(g, b)],
    "AveragePool": _average_pool,
    "Concat": _concat,
    "Conv": _convolution,
    "ConvTranspose": _transposed_convolution,
    "Div": lambda node, g, y, a, b: [_before_broadcast(g / b, a), _before_broadcast(-g * y / b, b)],
    "Einsum": _einsum,
    "Gemm": _gemm,
    "LeakyRelu": lambda node, g, y, x: [np.where(x > 0, g, g * node.attrs.get("alpha", 0.01))],
    "MatMul": _product,
    "MaxPool": _max_pool,
    "Mul": lambda node, g, y, a, b: [_before_broadcast(g * b, a), _before_broadcast(g * a, b)],
    "Pad": _pad,
    "Relu": lambda node, g, y, x: [g * (x > 0)],
    "Resize": _resize,
    "Sigmoid": lambda node, g, y, x: [(1 - y) * y * g],
    "Slice": _slice,
    "Softmax": lambda node, g, y, x: [y * (g - (g * y).sum(node.attrs.get("axis", -1), keepdims=True))],
    "Sub": lambda node, g, y, a, b: [_before_broadcast(g, a), _before_broadcast(-g, b)],
    "Transpose": lambda node, g, y, x: [g.transpose(np.argsort(node.attrs["perm"]))],
}
