"""Bring any export to one form: FP32, a fixed NCHW input, every shape known, no shape arithmetic left.

Opset, simplification, FP16 and dynamic axes then make no difference to the rewrites that follow.
"""

import math

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from trtyolo.core.types import Size
from trtyolo.surgery.graph import Graph, UnknownGraph, constant, fold, infer, is_static, reroute

_MOST_ELEMENTS = 2**31
"""TensorRT's limit for a tensor. Past it, a damaged number would ask for all the memory there is."""


def normalize(graph: Graph, size_hw: Size, label: str) -> None:
    image = graph.inputs[0]
    channels_last = image.shape[1] != 3
    batch = image.shape[0] if isinstance(image.shape[0], int) and image.shape[0] > 0 else 1
    image.shape, image.dtype = [batch, 3, *size_hw], np.dtype(np.float32)
    if channels_last:
        graph.inputs = [gs.Variable(f"{image.name}/channels_first", image.dtype, image.shape)]
        graph.nodes.append(
            gs.Node("Transpose", f"{image.name}/Transpose", {"perm": [0, 2, 3, 1]}, graph.inputs, [image])
        )
    for tensor in graph.tensors().values():
        if isinstance(tensor, gs.Constant) and tensor.dtype == np.float16:
            tensor.values = tensor.values.astype(np.float32)
    outputs = {tensor.name for tensor in graph.outputs}

    for node in graph.toposort().nodes:
        if node.op == "Cast" and node.attrs["to"] == onnx.TensorProto.FLOAT16:
            node.attrs["to"] = onnx.TensorProto.FLOAT
        infer(node, graph.opset)
        if any(is_static(tensor) and math.prod(tensor.shape) > _MOST_ELEMENTS * batch for tensor in node.outputs):
            raise UnknownGraph(f"its {node.op} node gives a tensor of shape {node.outputs[0].shape}")
        if fold(node, graph.opset, label):
            continue
        if node.op in {"Cast", "Identity"} and constant(source := node.inputs[0]) is None:
            result = node.outputs[0]
            if source.dtype == result.dtype and result.name not in outputs:
                reroute(result, source)
    graph.cleanup()
