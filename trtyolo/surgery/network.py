"""A converted model's network alone: from `images` to the raw head, without decoding and NMS."""

import onnx
import onnx_graphsurgeon as gs

from trtyolo.core.types import Size
from trtyolo.surgery.graph import (
    Graph,
    constant,
    fold,
    has_deformable_attention,
    infer,
    is_static,
    set_constant,
    subgraph,
    to_model,
)

OUTPUTS = ("raw_boxes", "raw_scores", "raw_extras", "protos")


_SHAPE_INPUTS = {"Reshape": 1, "Resize": 3}


def cut_network(model: onnx.ModelProto, size_hw: Size) -> Graph:
    """With every shape, and for a batch of one unless it is tied to its own. An open size is fixed at `size_hw`."""
    graph = gs.import_onnx(model)
    graph = subgraph(graph, [tensor.name for tensor in graph.outputs if tensor.name in OUTPUTS], ["images"])
    if not (has_deformable_attention(graph) and isinstance(graph.inputs[0].shape[0], int)):
        _set_batch_of_one(graph)
    if not is_static(image := graph.inputs[0]):
        image.shape = [{"height": size_hw[0], "width": size_hw[1]}.get(side, side) for side in image.shape]
        for node in graph.toposort().nodes:
            infer(node, graph.opset)
            fold(node, graph.opset)
    return gs.import_onnx(onnx.shape_inference.infer_shapes(to_model(graph)))


def _set_batch_of_one(graph: Graph) -> None:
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
