"""What every rewrite needs of onnx-graphsurgeon, and the shapes and values of one node's outputs."""

import copy
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import helper, numpy_helper

from trtyolo.core.types import Array
from trtyolo.model.onnx_file import cpu_session

# onnx-graphsurgeon ships no type information.
Graph: TypeAlias = Any
Node: TypeAlias = Any
Tensor: TypeAlias = Any

OPSET = 19
"""The first with FP16 quantization scales. The parser of TensorRT 10.3 takes up to 20."""
IR_VERSION = 9


def producer(tensor: Tensor) -> Node | None:
    return tensor.inputs[0] if tensor.inputs else None


def constant(tensor: Tensor) -> Array | None:
    return tensor.values if isinstance(tensor, gs.Constant) else None


def set_constant(node: Node, index: int, values: Array) -> None:
    """Give a node an input of its own, since exporters share equal constants between nodes."""
    node.inputs[index] = gs.Constant(f"{node.outputs[0].name}/input{index}", values)


def variable_inputs(node: Node) -> list[Tensor]:
    return [tensor for tensor in node.inputs if tensor.name and not isinstance(tensor, gs.Constant)]


def reroute(old: Tensor, new: Tensor) -> None:
    """Make every reader of `old` read `new`."""
    for reader in list(old.outputs):
        for index, tensor in enumerate(reader.inputs):
            if tensor is old:
                reader.inputs[index] = new


def subgraph(graph: Graph, outputs: list[str], inputs: list[str] | None = None) -> Graph:
    """A copy that computes only the named tensors, from the named inputs or else the graph's own."""
    part = graph.copy()
    tensors = part.tensors()
    part.outputs = [tensors[name] for name in outputs]
    if inputs is not None:
        part.inputs = [tensors[name] for name in inputs]
        for tensor in part.inputs:
            tensor.inputs.clear()
    return part.cleanup()


def to_model(graph: Graph) -> onnx.ModelProto:
    """Only inputs and outputs keep their shapes: those between go stale as soon as the batch changes."""
    graph.cleanup().toposort()
    domains = sorted({node.domain for node in graph.nodes} - {None, "", "ai.onnx"})
    opsets = [onnx.helper.make_opsetid("", graph.opset)]
    opsets += [onnx.helper.make_opsetid(domain, 1) for domain in domains]
    model: onnx.ModelProto = gs.export_onnx(graph, do_type_check=False, opset_imports=opsets)
    del model.graph.value_info[:]
    model.ir_version = IR_VERSION
    return model


TRANSPARENT = {"Cast", "Identity", "QuantizeLinear", "DequantizeLinear"}


class UnknownGraph(Exception):
    """The graph is not one that can be converted. The message says what was found."""


def rewritten(graph: Graph, model: onnx.ModelProto) -> onnx.ModelProto:
    """A changed graph as a model, with the metadata of the one that it came from."""
    result = to_model(graph)
    result.metadata_props.extend(model.metadata_props)
    return result


_SMALL = 64
"""Constants up to this many elements may be shapes, axes or scales, which inference needs to see."""


def is_static(tensor: Tensor) -> bool:
    return tensor.shape is not None and all(isinstance(size, int) for size in tensor.shape)


def infer(node: Node, opset: int) -> None:
    """Set the types and shapes of a node's outputs. They are left unknown where ONNX cannot tell."""
    for tensor in node.outputs:
        tensor.shape = None
    inputs = [tensor for tensor in node.inputs if tensor.name]
    if any(tensor.dtype is None for tensor in inputs):
        return
    try:
        types = {
            tensor.name: helper.make_tensor_type_proto(
                helper.np_dtype_to_tensor_dtype(np.dtype(tensor.dtype)), tensor.shape
            )
            for tensor in inputs
        }
        values = {
            tensor.name: numpy_helper.from_array(tensor.values)
            for tensor in inputs
            if isinstance(tensor, gs.Constant) and np.prod(tensor.shape) <= _SMALL
        }
        proto = gs.exporters.onnx_exporter.OnnxExporter.export_node(node)
        found = onnx.shape_inference.infer_node_outputs(onnx.defs.get_schema(node.op, opset), proto, types, values)
    except (onnx.defs.SchemaError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return
    for tensor in node.outputs:
        if tensor.name in found and (kind := found[tensor.name].tensor_type).elem_type:
            tensor.dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type)
            if kind.HasField("shape"):
                tensor.shape = [size.dim_value if size.HasField("dim_value") else "?" for size in kind.shape.dim]


def fold(node: Node, opset: int, label: str | None = None) -> bool:
    """Make a node's outputs constants, in FP32 rather than FP16, if they do not depend on the image."""
    if (values := evaluate(node, opset, label)) is None:
        return False
    for tensor, value in zip(list(node.outputs), values, strict=True):
        tensor.to_constant(value.astype(np.float32) if value.dtype == np.float16 else value)
    node.outputs.clear()
    return True


def evaluate(node: Node, opset: int, label: str | None) -> list[Array] | None:
    """A node's outputs, if they do not depend on the image."""
    if node.op == "Constant" and "value" in node.attrs:
        return [node.attrs["value"].values]
    if node.op == "Shape" and is_static(node.inputs[0]):
        return [np.array(node.inputs[0].shape, np.int64)[node.attrs.get("start") : node.attrs.get("end")]]
    # Quantized weights must reach TensorRT as they are.
    if node.op in {"QuantizeLinear", "DequantizeLinear", "If", "Loop"}:
        return None
    if any(tensor.name and constant(tensor) is None for tensor in node.inputs):
        return None
    if node.op == "Identity":
        return [node.inputs[0].values]
    inputs = {tensor.name: tensor.copy() for tensor in node.inputs}
    outputs = [gs.Variable(tensor.name) for tensor in node.outputs]
    alone = node.copy([inputs[tensor.name] for tensor in node.inputs], outputs)
    model = to_model(gs.Graph([alone], [], outputs, opset=opset))
    return cpu_session(model, label, optimize=False, threads=1).run(None, {})


def widened(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy that computes in FP32 throughout, with the same rounded weights."""
    wide = copy.deepcopy(model)
    widen(wide.graph)
    return wide


def widen(graph: onnx.GraphProto) -> None:
    del graph.value_info[:]
    for value in *graph.input, *graph.output:
        if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16:
            value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for attribute in attributes:
        if attribute.name in {"to", "output_dtype"} and attribute.i == onnx.TensorProto.FLOAT16:
            attribute.i = onnx.TensorProto.FLOAT
        elif attribute.HasField("g"):
            widen(attribute.g)
    for tensor in *graph.initializer, *(attribute.t for attribute in attributes):
        if tensor.data_type == onnx.TensorProto.FLOAT16:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))


def has_deformable_attention(graph: Graph) -> bool:
    """RT-DETR's decoder samples its features at places that it predicts."""
    return any(node.op == "GridSample" for node in graph.nodes)


def is_dfl(convolution: Node) -> bool:
    """Exports write the expectation as a convolution with one output, straight after a softmax."""
    shape, tensor = convolution.inputs[1].shape, convolution.inputs[0]
    while (node := producer(tensor)) is not None and node.op in {"Reshape", "Transpose", *TRANSPARENT}:
        tensor = node.inputs[0]
    return bool(shape) and shape[0] == 1 and node is not None and node.op == "Softmax"
