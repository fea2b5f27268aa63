"""Run a converted model's network in FP16.

Surgery leaves a cast to FP32 where the image enters, and one wherever logits leave for box arithmetic. The
first becomes a cast to FP16, and that type spreads forward, constants included, until it meets the others.
"""

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from trtyolo.errors import TrtyoloError
from trtyolo.precision.transformer import keep_fragile_steps_wide
from trtyolo.surgery.graph import Node, constant, has_deformable_attention, producer, rewritten, set_constant
from trtyolo.surgery.image_input import require_input_cast

_LARGEST = float(np.finfo(np.float16).max)
_SMALLEST = float(np.finfo(np.float16).smallest_subnormal)
_QDQ = {"QuantizeLinear", "DequantizeLinear"}


def to_fp16(model: onnx.ModelProto) -> onnx.ModelProto:
    graph = gs.import_onnx(model)
    entry = require_input_cast(graph)
    entry.attrs["to"] = onnx.TensorProto.FLOAT16
    half = {entry.outputs[0].name}
    if has_deformable_attention(graph):
        keep_fragile_steps_wide(graph, half)
    for node in graph.nodes:
        if node.op not in {"Cast", "Shape"} and any(tensor.name in half for tensor in node.inputs):
            _narrow_constants(node)
            half.update(tensor.name for tensor in node.outputs)
    for tensor in graph.outputs:
        if tensor.name in half:
            tensor.dtype = np.dtype(np.float16)
    return rewritten(graph, model)


def _narrow_constants(node: Node) -> None:
    for index, tensor in enumerate(node.inputs[:1] if node.op == "Resize" else node.inputs):  # Scales stay FP32.
        values, source = constant(tensor), producer(tensor)
        if source is not None and source.op in _QDQ:
            _narrow_constants(source)  # Quantized weights come out in the type of their scales.
        elif values is not None and values.dtype == np.float32:
            largest = np.abs(values).max(initial=0, where=np.isfinite(values))
            if largest > _LARGEST:
                raise TrtyoloError(
                    f"{node.op} node {node.name!r} has a constant of {largest:.3g}, past the largest FP16 number "
                    f"({_LARGEST:.0f}). Use --precision fp32."
                )
            if node.op in _QDQ and index == 1:  # TensorRT refuses a scale of zero.
                values = np.asarray(np.maximum(values, _SMALLEST))
            set_constant(node, index, values.astype(np.float16))
