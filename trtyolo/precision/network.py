"""A converted model's network without decoding and NMS, and the means to run it on a CPU one image at a time."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from trtyolo.core.types import Array
from trtyolo.model.onnx_file import cpu_session
from trtyolo.surgery.graph import OPSET, Graph, constant, set_constant, subgraph, to_model

Values: TypeAlias = dict[str, Array]

OUTPUTS = ("raw_boxes", "raw_scores", "raw_extras", "protos")
_SHAPE_INPUTS = {"Reshape": 1, "Resize": 3}


def cut_network(model: onnx.ModelProto) -> Graph:
    """From `images` to the raw head, for a batch of one whatever the model's own, with every shape."""
    graph = gs.import_onnx(model)
    graph = subgraph(graph, [tensor.name for tensor in graph.outputs if tensor.name in OUTPUTS], ["images"])
    batch = graph.inputs[0].shape[0]
    for node in graph.nodes if isinstance(batch, int) else ():
        index = _SHAPE_INPUTS.get(node.op, len(node.inputs))
        shape = constant(node.inputs[index]) if index < len(node.inputs) else None
        if shape is not None and shape[0] >= batch:
            shape = shape.copy()
            shape[0] //= batch
            set_constant(node, index, shape)
    for tensor in *graph.inputs, *graph.outputs:
        tensor.shape = [1, *tensor.shape[1:]]
    return gs.import_onnx(onnx.shape_inference.infer_shapes(to_model(graph)))


def runner(graph: Graph, inner: Iterable[str] = ()) -> Callable[[Array], Values]:
    """A function from an image to the graph's outputs and the named tensors inside it."""
    names = list(dict.fromkeys([*(tensor.name for tensor in graph.outputs), *inner]))
    session = cpu_session(to_model(subgraph(graph, names)), low_memory=True)
    return lambda image: dict(zip(names, session.run(names, {"images": image}), strict=True))


def matmul(a: Array, b: Array) -> Array:
    """`a @ b` for FP32 arrays, by ONNX Runtime.

    The threads of NumPy's BLAS spin while they wait for each other. On a busy machine, or in a container with fewer
    cores than it sees, that makes calibration's many small products several times slower.
    """
    return _matmul_session().run(None, {"a": np.ascontiguousarray(a), "b": np.ascontiguousarray(b)})[0]


@cache
def _matmul_session() -> Any:
    a, b, product = (gs.Variable(name, np.float32) for name in ("a", "b", "product"))
    graph = gs.Graph([gs.Node("MatMul", inputs=[a, b], outputs=[product])], [a, b], [product], opset=OPSET)
    return cpu_session(to_model(graph))
