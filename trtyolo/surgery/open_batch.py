"""Give a range of batches to a network that mixes its batch with other axes, as a transformer does.

`resize` cannot follow such a batch. But an export with a dynamic batch can be read at two sizes, and then all that
depends on the batch is in the constants that differ. There are two kinds:

- the shape of a Reshape, whose one axis that differs is left to be inferred;
- a table with rows for each image, such as the offsets of its queries, which is cut to the length that is needed.
"""

import numpy as np

from trtyolo.surgery.graph import Graph, Node, UnknownGraph, constant, set_constant, variable_inputs
from trtyolo.surgery.ops import Ops, Value


def open_batch(graph: Graph, smaller: Graph) -> None:
    """Both are normalized and in one opset. `graph` is for the largest batch, and keeps the shapes of that."""
    ops, twins = Ops(graph, "trtyolo/batch"), {node.outputs[0].name: node for node in smaller.nodes}
    for node in list(graph.nodes):
        if (twin := twins.get(node.outputs[0].name)) is None or twin.op != node.op:
            raise UnknownGraph("its graph differs from batch to batch")
        if node.op == "Reshape":
            _open_reshape(node, twin)
            continue
        for index, tensors in enumerate(zip(node.inputs, twin.inputs, strict=True)):
            whole, part = map(constant, tensors)
            if whole is None or part is None or np.array_equal(whole, part, equal_nan=whole.dtype.kind == "f"):
                continue
            like = [one for one in variable_inputs(node) if one.shape == list(whole.shape)]
            if not (whole.ndim and like and np.array_equal(whole[: len(part)], part)):
                raise UnknownGraph(f"its {node.op} node {node.name!r} is tied to the batch")
            zero, length = np.zeros(1, np.int64), ops("Shape", Value(ops, like[0])).slice(0, 1)
            node.inputs[index] = ops("Slice", whole, zero, length, zero).tensor


def _open_reshape(node: Node, twin: Node) -> None:
    shape = np.array(node.outputs[0].shape, np.int64)
    grows = shape != twin.outputs[0].shape
    if grows.sum() > 1:
        raise UnknownGraph(f"its Reshape node {node.name!r} has the batch in two axes")
    set_constant(node, 1, np.where(grows, -1, shape))
    node.attrs.pop("allowzero", None)
