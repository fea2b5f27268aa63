"""Fold a block's last residual Add into the convolution that reads the block's Concat.

A convolution is linear in each group of its input channels, so

    Wa * a + Wb * (a + f)  =  (Wa + Wb) * a + Wb * f

and one over Concat[.., a, a + f] equals one over Concat[.., a, f] with `a`'s weights summed.
"""

import numpy as np

from trtyolo.surgery.graph import Node, Tensor, constant, producer
from trtyolo.surgery.network_edits import convolve_like, is_plain_convolution, joins_channels, replace_tensors
from trtyolo.surgery.ops import Ops, Value


def fold_residual(ops: Ops, convolution: Node) -> bool:
    """Needs an ungrouped convolution with float weights, which alone reads a Concat, which alone reads the sum."""
    if not is_plain_convolution(convolution):
        return False
    joined, weights, *bias = convolution.inputs
    concat, summed = producer(joined), constant(weights)
    if summed is None or concat is None or not joins_channels(concat) or len(joined.outputs) > 1:
        return False
    parts = list(concat.inputs)
    if (found := _residual(parts)) is None:
        return False
    skip, total, branch = found
    starts, width = np.cumsum([0, *(part.shape[1] for part in parts)]), branch.shape[1]
    summed = summed.copy()
    summed[:, starts[skip] : starts[skip] + width] += summed[:, starts[total] : starts[total] + width]
    parts[total] = branch

    rejoined = ops.concat([Value(ops, part) for part in parts], axis=1)
    folded = convolve_like(ops, convolution, "folded", rejoined, summed, *(Value(ops, one) for one in bias))
    replace_tensors(ops.graph, parts, list(convolution.outputs), [folded.tensor])
    return True


def _residual(parts: list[Tensor]) -> tuple[int, int, Tensor] | None:
    """The places of `a` and of `a + f` among a Concat's inputs, and `f`."""
    places = {part.name: index for index, part in enumerate(parts)}
    for index, total in enumerate(parts):
        add = producer(total)
        if add is None or add.op != "Add" or len(total.outputs) > 1:
            continue
        for skip, branch in add.inputs, add.inputs[::-1]:
            if skip.name in places and skip.shape == branch.shape and constant(branch) is None:
                return places[skip.name], index, branch
    return None
