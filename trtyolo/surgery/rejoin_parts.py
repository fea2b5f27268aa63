"""Give a Concat the tensor that was split, in place of its parts.

    Concat[.., x[:c], x[c:], ..]  =  Concat[.., x, ..]

This is for a part that is also the skip of a residual Add, and so must not lie inside the Concat. Once it is out of
there, `split_convolution` can give it a convolution of its own.
"""

from trtyolo.surgery.graph import Node, producer
from trtyolo.surgery.network_edits import is_a_skip, joins_channels, parts_of, replace_tensors
from trtyolo.surgery.ops import Ops, Value


def rejoin_parts(ops: Ops, concat: Node) -> bool:
    """Needs all of a tensor's parts side by side, a skip among them, and none among the Concat's other inputs."""
    if not joins_channels(concat) or not any(map(is_a_skip, concat.inputs)):
        return False
    names = [tensor.name for tensor in concat.inputs]
    for first, split in enumerate(map(producer, concat.inputs)):
        if split is None or not (parts := parts_of(whole := split.inputs[0])):
            continue
        last = first + len(parts)
        side_by_side = names[first:last] == [part.tensor.name for part in parts]
        complete = [channel for part in parts for channel in part.channels] == list(range(whole.shape[1]))
        inputs = [*concat.inputs[:first], whole, *concat.inputs[last:]]
        if side_by_side and complete and not any(map(is_a_skip, inputs)):
            joined = ops.concat([Value(ops, tensor) for tensor in inputs], axis=1)
            replace_tensors(ops.graph, inputs, list(concat.outputs), [joined.tensor])
            return True
    return False
