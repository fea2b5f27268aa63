"""What the rewrites of a network share: finding a tensor's channel parts, and replacing tensors by equal ones."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from trtyolo.core.types import Array
from trtyolo.errors import TrtyoloError
from trtyolo.model.onnx_file import cpu_session
from trtyolo.surgery.graph import TRANSPARENT, Graph, Node, Tensor, constant, producer, reroute, to_model
from trtyolo.surgery.ops import Ops, Value

_SIDES_HW = (7, 6)
_TOLERANCE = 1e-4


class Part(NamedTuple):
    channels: range
    tensor: Tensor


def is_grid(tensor: Tensor) -> bool:
    return len(tensor.shape or ()) == 4


def is_plain_convolution(node: Node) -> bool:
    """In two dimensions and with one group."""
    return node.op == "Conv" and node.attrs.get("group", 1) == 1 and is_grid(node.outputs[0])


def convolve_like(ops: Ops, convolution: Node, part: str, *inputs: Value | Array) -> Value:
    """Its name starts with the original's, so that a pattern for that finds it."""
    result = ops("Conv", *inputs, **convolution.attrs)
    result.tensor.inputs[0].name = f"{convolution.name or convolution.outputs[0].name}/{part}"
    return result


def joins_channels(node: Node) -> bool:
    return node.op == "Concat" and is_grid(node.outputs[0]) and node.attrs["axis"] % 4 == 1


def parts_of(whole: Tensor) -> list[Part]:
    """The runs of channels that a Split or Slices take from a tensor, in order."""
    parts = (part for node in whole.outputs for part in _parts(node)) if is_grid(whole) else ()
    return sorted(parts, key=lambda part: part.channels.start)


def _parts(node: Node) -> list[Part]:
    if node.op == "Split" and node.attrs.get("axis", 0) % 4 == 1:
        ends = np.cumsum([0, *(tensor.shape[1] for tensor in node.outputs)]).tolist()
        return [Part(range(ends[index], ends[index + 1]), tensor) for index, tensor in enumerate(node.outputs)]
    if node.op == "Slice" and all(constant(tensor) is not None for tensor in node.inputs[1:]):
        match [tensor.values.tolist() for tensor in node.inputs[1:]]:
            case [[start], [stop], [1 | -3]] | [[start], [stop], [1 | -3], [1]]:
                return [Part(range(node.inputs[0].shape[1])[start:stop], node.outputs[0])]
    return []


def is_a_skip(tensor: Tensor) -> bool:
    """Whether an Add reads it.

    A Concat's inputs that need no copy become strided views of its result, and TensorRT 11.2 can misread such a view
    in a fused convolution, activation and Add (NVIDIA/TensorRT#4854). So no rewrite may make a view of a skip.
    """
    return any(node.op == "Add" or (node.op in TRANSPARENT and is_a_skip(node.outputs[0])) for node in tensor.outputs)


def replace_tensors(graph: Graph, sources: Sequence[Tensor], old: Sequence[Tensor], new: Sequence[Tensor]) -> None:
    """Make the readers of `old` read `new`, once both have given the same results from random `sources`."""
    random, smallest = np.random.default_rng(0), np.min([one.shape[2:] for one in sources], axis=0)
    shapes = {one.name: (1, one.shape[1], *(one.shape[2:] // smallest * _SIDES_HW)) for one in sources}
    feed = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    results = cpu_session(_between(graph, feed, [*old, *new]), optimize=False, threads=1).run(None, feed)
    for tensor, before, after in zip(old, results[: len(old)], results[len(old) :], strict=True):
        if before.shape != after.shape or not np.abs(after - before).max() <= _TOLERANCE * np.abs(before).max():
            raise TrtyoloError(f"A rewrite changed the tensor {tensor.name!r}. Please report this, with the model.")
    for before, after in zip(old, new, strict=True):
        reroute(before, after)
    for tensor in old:
        _drop_unread(tensor, {one.name for one in graph.outputs})


def _between(graph: Graph, feed: dict[str, Array], outputs: Sequence[Tensor]) -> onnx.ModelProto:
    """A copy of just these nodes. `subgraph` would copy the whole network for each."""
    copies = {name: gs.Variable(name, values.dtype, values.shape) for name, values in feed.items()}
    inputs, nodes = list(copies.values()), []

    def copy(tensor: Tensor) -> Tensor:
        if tensor.name not in copies:
            if (node := producer(tensor)) is None:
                return copies.setdefault(tensor.name, tensor.copy())
            made = [copies.setdefault(one.name, gs.Variable(one.name)) for one in node.outputs]
            nodes.append(node.copy(list(map(copy, node.inputs)), made))
        return copies[tensor.name]

    ends = list(map(copy, outputs))
    return to_model(gs.Graph(nodes, inputs, ends, opset=graph.opset))


def _drop_unread(tensor: Tensor, outputs: set[str]) -> None:
    """At once, since the next rewrite asks what reads each tensor."""
    if (node := producer(tensor)) is not None and not any(one.outputs or one.name in outputs for one in node.outputs):
        sources = list(node.inputs)
        node.inputs.clear()
        node.outputs.clear()
        for source in sources:
            _drop_unread(source, outputs)
