"""Write a calibration into a graph as TensorRT takes it.

Symmetric, with zero point 0. An activation has one scale, weights have one for each output channel, and the bias
stays a float.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from trtyolo.core.types import Array
from trtyolo.precision.layers import Site
from trtyolo.surgery.graph import constant, reroute, rewritten
from trtyolo.surgery.ops import Ops, Value

LEVELS = 127
SMALLEST_SCALE = float(np.finfo(np.float16).smallest_normal)
"""Scales end up in FP16, where a smaller one loses its digits and soon has no reciprocal."""


class Weights(NamedTuple):
    integers: Array
    scales: Array
    bias: Array


@dataclass(frozen=True)
class Calibration:
    scales: dict[Site, float]
    weights: dict[str, Weights]
    """By the output of each convolution that is to run in INT8."""


def round_trip(values: Array, scale: np.float32) -> Array:
    """What Q and then DQ give."""
    return np.clip(np.rint(values / scale), -LEVELS - 1, LEVELS) * scale


def insert_qdq(model: onnx.ModelProto, calibration: Calibration) -> onnx.ModelProto:
    ops = Ops(gs.import_onnx(model), "trtyolo/int8")
    rounded: dict[str, Value] = {}
    for (name, reader), scale in calibration.scales.items():
        if name not in rounded:
            rounded[name] = _dequantize(_quantize(ops[name], np.array(scale)), np.array(scale))
        inputs = ops[reader].tensor.inputs[0].inputs
        inputs[[tensor.name for tensor in inputs].index(name)] = rounded[name].tensor
    for key, (integers, scales, bias) in calibration.weights.items():
        convolution = ops[key].tensor.inputs[0]
        weights = _dequantize(ops.constant(integers), scales, axis=0)
        convolution.inputs = [convolution.inputs[0], weights.tensor, ops.constant(bias).tensor]
        # Optional in ONNX, but TensorRT 10.3 cannot infer it from dequantized weights.
        convolution.attrs["kernel_shape"] = list(integers.shape[2:])
    return rewritten(ops.graph, model)


def with_fp32_scales(model: onnx.ModelProto) -> onnx.ModelProto:
    """The same INT8 model in the form that TensorRT has taken longest: FP32 scales, and float weights behind Q and DQ.

    Needs a network in FP16, to which casts join each pair.
    """
    ops = Ops(gs.import_onnx(model), "trtyolo/fp32_scales")
    for node in [node for node in ops.graph.nodes if node.op in {"QuantizeLinear", "DequantizeLinear"}]:
        source, scale = Value(ops, node.inputs[0]), node.inputs[1].values.astype(np.float32)
        if (stored := constant(source.tensor)) is not None:
            if node.op == "DequantizeLinear":
                others = [axis for axis in range(stored.ndim) if axis != node.attrs.get("axis", 1) % stored.ndim]
                stored = stored * (np.expand_dims(scale, others) if scale.size > 1 else scale)
            source = ops.constant(stored.astype(np.float32))
        elif node.op == "QuantizeLinear":
            source = source.cast(np.float32)
        if node.op == "QuantizeLinear" or stored is not None:
            source = _quantize(source, scale, **node.attrs)
        if node.op == "DequantizeLinear":
            source = _dequantize(source, scale, **node.attrs).cast(np.float16)
        reroute(node.outputs[0], source.tensor)
    return rewritten(ops.graph, model)


def _quantize(values: Value, scale: Array, **attributes: int) -> Value:
    return values.ops("QuantizeLinear", values, scale.astype(np.float32), np.zeros(scale.shape, np.int8), **attributes)


def _dequantize(integers: Value, scale: Array, **attributes: int) -> Value:
    zero = np.zeros(scale.shape, np.int8)
    return integers.ops("DequantizeLinear", integers, scale.astype(np.float32), zero, **attributes)
