"""What every ONNX-to-ONNX rewrite needs of onnx-graphsurgeon."""

from typing import Any, TypeAlias

import onnx
import onnx_graphsurgeon as gs

from trtyolo.core.types import Array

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


class UnknownGraph(Exception):
    """The graph is not one that can be converted. The message says what was found."""


def rewritten(graph: Graph, model: onnx.ModelProto) -> onnx.ModelProto:
    """A changed graph as a model, with the metadata of the one that it came from."""
    result = to_model(graph)
    result.metadata_props.extend(model.metadata_props)
    return result
