"""Read the outputs of an export that does not decode: which logits each holds, and what has been done to them.

With its sigmoids left out, the export's ending is given logits that are their own channel's number, and then their own
cell's. That maps every output value to its logit, however the outputs are shaped. The map is then tested on noise.
"""

from math import prod

import numpy as np

from trtyolo.core.types import Array
from trtyolo.families.head_layout import Branch, sigmoid
from trtyolo.families.table import StockDecoder
from trtyolo.families.trace import SELECTING, Trace
from trtyolo.surgery.graph import Tensor, UnknownGraph, is_static


def read_raw_outputs(trace: Trace, label: str) -> tuple[list[list[Branch]], dict[str, Array]]:
    """Each stride's branches in the order in which they are given, and which of their channels pass a sigmoid."""
    # Rockchip's exports add the sum of each cell's scores, as a hint for their own decoder.
    names = [
        t.name for t in trace.outputs if trace.lineage[t.name].operators & {"ReduceSum", "Softmax"} != {"ReduceSum"}
    ]
    refusal = UnknownGraph(
        "it gives no decoded box for each anchor, and the steps after its last convolutions "
        f"({', '.join(sorted(trace.operators)) or 'none'}) are not those of any known family"
    )
    if not names or trace.operators & SELECTING or not all(is_static(t) for t in trace.outputs):
        raise refusal
    real, linear = StockDecoder(trace, names, label), StockDecoder(trace, names, label, without="Sigmoid")
    shapes, batch = real.shapes, trace.graph.inputs[0].shape[0]
    starts = dict(zip(shapes, np.cumsum([0, *(shape[1] for shape in shapes.values())]).tolist(), strict=False))

    def flat(values: dict[str, Array]) -> Array:
        return np.concatenate([value.ravel()[: value.size // batch] for value in values.values()]).astype(np.float64)

    offset = flat(linear({}))
    gain = (flat(linear({}, rest=1024)) - offset) / 1024
    numbers = [
        {name: starts[name] + np.arange(shape[1])[:, None, None] for name, shape in shapes.items()},
        {name: np.arange(prod(shape[2:])).reshape(shape[2:]) for name, shape in shapes.items()},
    ]
    if not (np.isfinite(gain).all() and gain.all()):
        raise refusal
    channel, cell = (np.nan_to_num(np.rint((flat(linear(one)) - offset) / gain)).astype(np.intp) for one in numbers)

    noise = real.noise(2)
    by_channel = [plane.ravel() for values in noise.values() for plane in values]
    sizes = np.array([len(plane) for plane in by_channel])
    if not ((channel >= 0) & (channel < len(sizes))).all() or not ((cell >= 0) & (cell < sizes[channel])).all():
        raise refusal
    logits = gain * np.concatenate(by_channel)[(np.cumsum(sizes) - sizes)[channel] + cell] + offset
    given = flat(real(noise))
    is_logit, is_sigmoid = (np.abs(given - one) <= 1e-4 * (1 + np.abs(one)) for one in (logits, sigmoid(logits)))

    used, first = np.unique(channel, return_index=True)
    first_of = np.zeros(len(sizes), np.intp)
    first_of[used] = first
    counts, passes = np.bincount(channel, minlength=len(sizes)), np.bincount(channel, is_sigmoid, len(sizes))
    is_gated = passes == counts
    uniform = all(np.allclose(values, values[first_of[channel]], rtol=1e-3, atol=1e-4) for values in (gain, offset))
    if not (uniform and (counts[used] == sizes[used]).all() and (is_gated[channel] | is_logit).all()):
        raise refusal

    in_order, levels, sigmoids = used[np.argsort(first)], [], {}
    for level in trace.levels:
        branches = []
        for tensor in (tensor for tensor in level if tensor.name in shapes):
            own = in_order[(in_order >= starts[tensor.name]) & (in_order < starts[tensor.name] + tensor.shape[1])]
            if len(own):
                branch = _branch(tensor, own - starts[tensor.name], gain[first_of[own]], offset[first_of[own]])
                branches.append((first_of[own[0]], branch))
                sigmoids[tensor.name] = is_gated[own]
        levels.append([branch for _, branch in sorted(branches, key=lambda pair: pair[0])])
    return levels, sigmoids


def _branch(tensor: Tensor, channels: Array, gain: Array, offset: Array) -> Branch:
    return Branch(
        tensor.name,
        len(channels),
        None if channels.tolist() == list(range(tensor.shape[1])) else tuple(channels.tolist()),
        None if np.allclose(gain, 1, rtol=1e-6) else tuple(gain.tolist()),
        tuple(offset.tolist()) if offset.any() else None,
    )
