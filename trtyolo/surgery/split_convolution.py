"""Turn a convolution whose result is split into a convolution for each part, so that no part is copied out.

Each output channel has its own weights and bias, and an activation sees one value at a time, so

    act(W * x + b)[part]  =  act(W[part] * x + b[part])

The parts that a Concat joins again are then written straight into it. Where a Concat takes the whole result, the first
convolution stays for it: computing a part twice moves fewer bytes than copying it out and joining the rest.
"""

from math import prod

from trtyolo.surgery.graph import Node, Tensor, constant, producer
from trtyolo.surgery.network_edits import (
    convolve_like,
    is_a_skip,
    is_plain_convolution,
    joins_channels,
    parts_of,
    replace_tensors,
)
from trtyolo.surgery.ops import Ops, Value

_ACTIVATIONS = {"Sigmoid", "Mul", "Relu", "LeakyRelu", "HardSwish", "HardSigmoid", "Clip", "Softplus", "Tanh"}
_QDQ = {"QuantizeLinear", "DequantizeLinear"}


def split_convolution(ops: Ops, convolution: Node) -> bool:
    """Needs an ungrouped convolution and its activation, which nothing reads but a Split or Slices, and Concats."""
    if not is_plain_convolution(convolution):
        return False
    activation = _activation(convolution.outputs[0])
    whole, (source, *parameters) = [convolution, *activation][-1].outputs[0], convolution.inputs
    parts = [part for part in parts_of(whole) if part.tensor.outputs]
    others = [node for node in whole.outputs if not any(producer(part.tensor) is node for part in parts)]
    concats = [*others, *(node for part in parts for node in part.tensor.outputs if joins_channels(node))]
    if not (parts and all(map(joins_channels, others)) and all(map(_is_stored, parameters))):
        return False
    if any(is_a_skip(tensor) for node in concats for tensor in node.inputs):
        return False

    results = []
    for index, (channels, _) in enumerate(parts):
        own = [_rows(ops, tensor, channels) for tensor in parameters]
        result = convolve_like(ops, convolution, f"part{index}", Value(ops, source), *own)
        made = {convolution.outputs[0].name: result}
        for node in activation:
            inputs = [made.get(tensor.name) or Value(ops, tensor) for tensor in node.inputs]
            made[node.outputs[0].name] = result = ops(node.op, *inputs, **node.attrs)
        results.append(result.tensor)
    replace_tensors(ops.graph, [source], [part.tensor for part in parts], results)
    return True


def _activation(result: Tensor) -> list[Node]:
    """The nodes, in order, that make one tensor of a convolution's result, value by value, and that alone read it."""
    nodes: list[Node] = []
    known = {result.name: result}

    def is_ready(node: Node) -> bool:
        others = [constant(tensor) for tensor in node.inputs if tensor.name and tensor.name not in known]
        scalars = all(values is not None and values.size == 1 for values in others)
        return node.op in _ACTIVATIONS and node.outputs[0].name not in known and scalars

    while node := next((node for tensor in known.values() for node in tensor.outputs if is_ready(node)), None):
        nodes.append(node)
        known[node.outputs[0].name] = node.outputs[0]
    inner = list(known.values())[:-1]
    return nodes if all(reader.outputs[0].name in known for tensor in inner for reader in tensor.outputs) else []


def _is_stored(tensor: Tensor) -> bool:
    """A constant, perhaps behind Q/DQ with one scale or one for each output channel."""
    if (node := producer(tensor)) is None:
        return constant(tensor) is not None
    if node.op not in _QDQ or not all(map(_is_stored, node.inputs)):
        return False
    return prod(node.inputs[1].shape) == 1 or node.attrs.get("axis", 1) == 0


def _rows(ops: Ops, stored: Tensor, channels: range) -> Value:
    if (node := producer(stored)) is not None:
        return ops(node.op, *(_rows(ops, tensor, channels) for tensor in node.inputs), **node.attrs)
    values = stored.values
    return ops.constant(values if values.size == 1 else values[channels.start : channels.stop].copy())
