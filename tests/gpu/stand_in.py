"""How the TensorRT double runs on a real GPU: the ONNX graph in torch, on the runtime's stream and buffers.

For GPUs where no TensorRT works. It exercises our streams, kernel and CUDA graphs, and says nothing of TensorRT.
"""

import functools
from types import SimpleNamespace

import numpy as np
import onnx
import torch
from torch.nn import functional


def _torch_dtype(onnx_type):
    return torch.from_numpy(np.empty(0, onnx.helper.tensor_dtype_to_np_dtype(onnx_type))).dtype


def _padding(pads):
    assert pads[:2] == pads[2:], "uneven padding"
    return pads[:2]


def _convolution(function):
    def convolve(x, weight, bias=None, *, strides=1, pads=(0,) * 4, dilations=1, group=1, kernel_shape=None):
        return function(x, weight, bias, stride=strides, padding=_padding(pads), dilation=dilations, groups=group)

    return convolve


def _max_pool(x, *, kernel_shape, strides, pads, dilations=1, ceil_mode=0):
    return functional.max_pool2d(x, kernel_shape, strides, _padding(pads), dilations, bool(ceil_mode))


def _resize(x, roi, scales, *, mode, **unused):
    assert mode == b"nearest"
    return functional.interpolate(x, scale_factor=scales[2:], mode="nearest")


def _gather(x, at, *, axis=0):
    shape = (*x.shape[:axis], *at.shape, *x.shape[axis:][1:])
    return x.index_select(axis, at.reshape(-1) % x.shape[axis]).reshape(shape)


def _slice(x, starts, ends, axes, steps=None):
    for start, end, axis, step in zip(starts, ends, axes, steps or [1] * len(axes), strict=True):
        x = x[(slice(None),) * (axis % x.dim()) + (slice(start, end, step),)]
    return x


def _along(scale, x, axis):
    return scale.reshape([-1 if index == axis else 1 for index in range(x.dim())]) if scale.dim() else scale


def _quantize(x, scale, zero, axis=1):
    return (x.float() / _along(scale, x, axis).float()).round().clamp(-128, 127).to(torch.int8)


# Each operator, and how many of its inputs are data. The rest are constants, and arrive as lists.
OPERATORS = {
    "Abs": (torch.abs, 1),
    "Add": (torch.add, 2),
    "And": (torch.logical_and, 2),
    "Cast": (lambda x, to: x.to(_torch_dtype(to)), 1),
    "Concat": (lambda *parts, axis: torch.cat(parts, axis), 99),
    "Conv": (_convolution(functional.conv2d), 3),
    "ConvTranspose": (_convolution(functional.conv_transpose2d), 3),
    "Cos": (torch.cos, 1),
    "DequantizeLinear": (lambda x, scale, zero, axis=1: x.to(scale.dtype) * _along(scale, x, axis), 3),
    "Div": (lambda a, b: torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc"), 2),
    "Equal": (torch.eq, 2),
    "Exp": (torch.exp, 1),
    "Expand": (lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, shape)), 1),
    "Gather": (_gather, 2),
    "GatherElements": (lambda x, at, axis: x.gather(axis, at.long()), 2),
    "Greater": (torch.gt, 2),
    "Less": (torch.lt, 2),
    "LessOrEqual": (torch.le, 2),
    "Log": (torch.log, 1),
    "MatMul": (torch.matmul, 2),
    "Max": (torch.maximum, 2),
    "MaxPool": (_max_pool, 1),
    "Min": (torch.minimum, 2),
    "Mul": (torch.mul, 2),
    "Not": (torch.logical_not, 1),
    "Or": (torch.logical_or, 2),
    "Pad": (lambda x, pads: functional.pad(x, (0, pads[-1])), 1),
    "QuantizeLinear": (_quantize, 3),
    "ReduceMax": (lambda x, axes, keepdims: x.amax(axes, bool(keepdims)), 1),
    "ReduceSum": (lambda x, axes, keepdims: x.sum(axes, bool(keepdims), dtype=x.dtype), 1),
    "Relu": (torch.relu, 1),
    "Reshape": (lambda x, shape, allowzero=0: x.reshape([n or x.shape[i] for i, n in enumerate(shape)]), 1),
    "Resize": (_resize, 1),
    "Sigmoid": (torch.sigmoid, 1),
    "Sin": (torch.sin, 1),
    "Slice": (_slice, 1),
    "Softmax": (lambda x, axis=-1: x.softmax(axis), 1),
    "Split": (lambda x, sizes, axis: x.split(sizes, axis), 1),
    "Sqrt": (torch.sqrt, 1),
    "Sub": (torch.sub, 2),
    "TopK": (lambda x, k, axis: tuple(x.topk(k[0], axis)), 1),
    "Transpose": (lambda x, perm: x.permute(perm), 1),
    "Unsqueeze": (lambda x, axes: functools.reduce(torch.unsqueeze, sorted(axes), x), 1),
    "Where": (torch.where, 3),
}


class TorchGraph:
    """Never waits for the device or copies from the host as it runs, so it can be captured."""

    def __init__(self, model, device):
        constants = {one.name: onnx.numpy_helper.to_array(one) for one in model.graph.initializer}
        self._weights = {name: torch.tensor(value, device=device) for name, value in constants.items()}
        self._steps = []
        for node in model.graph.node:
            assert node.op_type in OPERATORS, f"the stand-in engine has no {node.op_type}"
            function, count = OPERATORS[node.op_type]
            lists = [constants[name].tolist() if name else None for name in node.input[count:]]
            attributes = {one.name: onnx.helper.get_attribute_value(one) for one in node.attribute}
            self._steps.append((function, node.input[:count], lists, attributes, node.output))

    def __call__(self, inputs):
        values = self._weights | inputs
        for function, data, lists, attributes, outputs in self._steps:
            made = function(*(values[name] for name in data), *lists, **attributes)
            values.update(zip(outputs, made if isinstance(made, tuple) else [made], strict=True))
        return values


@functools.cache
def _graph(plan, device):
    torch.backends.cudnn.allow_tf32 = False
    graph = TorchGraph(onnx.load_from_string(plan), torch.device("cuda", device))
    torch.cuda.synchronize(device)
    return graph


def _wrap(tensor):
    interface = {"shape": tensor.shape, "typestr": tensor.dtype.str, "data": (tensor.address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")


class TorchWork:
    """The launches of one execution context."""

    def __init__(self, plan):
        self._graph = _graph(plan, torch.cuda.current_device())
        self._wrapped = {}

    def enqueue(self, inputs, outputs, activations, stream):
        new = {tensor for tensor in (*inputs.values(), *outputs.values()) if tensor not in self._wrapped}
        self._wrapped.update({tensor: _wrap(tensor) for tensor in new})
        with torch.no_grad(), torch.cuda.stream(torch.cuda.ExternalStream(stream)):
            # A capture must find every block in torch's pool for this stream, which takes a few runs to
            # settle. Only this stream ever reuses those blocks, so replays may go on using them.
            for _ in range(3 if new else 1):
                self._run(inputs, outputs)
        return True

    def _run(self, inputs, outputs):
        values = self._graph({name: self._wrapped[tensor] for name, tensor in inputs.items()})
        for name, tensor in outputs.items():
            self._wrapped[tensor].copy_(values[name])
