"""Do without a Concat of pooled or upsampled tensors, which cannot be written straight into one and so are copied.

A convolution over joined channels is the sum of one over each part, and each Add fuses with its convolution. One of
1x1 treats all pixels alike, so it may come before an upsampling, where it has a quarter of the pixels:

    W * Concat[up(x), y] + b  =  up(Wx * x) + (Wy * y + b)
"""

import numpy as np

from trtyolo.surgery.graph import Node, Tensor, constant, producer
from trtyolo.surgery.network_edits import convolve_like, is_plain_convolution, joins_channels, replace_tensors
from trtyolo.surgery.ops import Ops, Value
from trtyolo.surgery.resize import scale_instead_of_size


def distribute_convolution(ops: Ops, concat: Node) -> bool:
    """Needs a Concat of a MaxPool's result or an upsampled tensor, read only by 1x1 convolutions with float weights."""
    if not joins_channels(concat) or not all(map(_is_pointwise, readers := list(concat.outputs[0].outputs))):
        return False
    parts = list(concat.inputs)
    makers = [producer(part) for part in parts]
    if not all(makers) or not any(node and (node.op == "MaxPool" or _upsamples(node)) for node in makers):
        return False
    sources = [node.inputs[0] if node and _upsamples(node) else part for node, part in zip(makers, parts, strict=True)]
    biased = max((index for index, part in enumerate(parts) if sources[index] is part), default=None)
    if biased is None or not readers:
        return False
    starts = np.cumsum([part.shape[1] for part in parts])[:-1]
    weights = [np.split(reader.inputs[1].values, starts, axis=1) for reader in readers]

    def terms(index: int) -> list[Value]:
        """One part's share of each reader's result. Ahead of an upsampling, one convolution serves them all."""
        source, name = Value(ops, sources[index]), f"term{index}"
        columns = [own[index].copy() for own in weights]
        if sources[index] is parts[index]:
            biases = [[Value(ops, one) for one in reader.inputs[2:] if index == biased] for reader in readers]
            return [
                convolve_like(ops, reader, name, source, own, *bias)
                for reader, own, bias in zip(readers, columns, biases, strict=True)
            ]
        small = convolve_like(ops, readers[0], name, source, np.concatenate(columns))
        shares = small.split(*map(len, columns), axis=1) if len(readers) > 1 else [small]
        return [_upsampled(share, parts[index]) for share in shares]

    sums = [sum(row[1:], row[0]).tensor for row in zip(*map(terms, range(len(parts))), strict=True)]
    replace_tensors(ops.graph, sources, [node.outputs[0] for node in readers], sums)
    return True


def _is_pointwise(node: Node) -> bool:
    if not is_plain_convolution(node) or (weights := constant(node.inputs[1])) is None:
        return False
    return (
        weights.shape[2:] == (1, 1)
        and set(node.attrs.get("strides", [1])) == {1}
        and not any(node.attrs.get("pads", ()))
    )


def _upsamples(node: Node) -> bool:
    """By repeating each pixel a whole number of times, for this Concat alone."""
    if node.op != "Resize" or node.attrs.get("mode", "nearest") != "nearest" or len(node.outputs[0].outputs) > 1:
        return False
    before, after = node.inputs[0].shape, node.outputs[0].shape
    return before[:2] == after[:2] and not np.mod(after, before).any()


def _upsampled(small: Value, like: Tensor) -> Value:
    ops, (resize,) = small.ops, like.inputs
    scale_instead_of_size(resize, resize.inputs[0].shape, like.shape)  # Sizes hold the old number of channels.
    return ops("Resize", small, *(Value(ops, tensor) for tensor in resize.inputs[1:]), **resize.attrs)
