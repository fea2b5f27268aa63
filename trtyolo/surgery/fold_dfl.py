"""Fold the DFL expectation and box decoding into the graph, for the selected anchors alone.

    distance = sum(bins * softmax(logits))

The family gives the arithmetic from there to corners. All of it is FP32:
the area of a 256-pixel square is past the largest FP16 number.
"""

from itertools import pairwise

import numpy as np

from trtyolo.model.head import Angle, Decoded, Keypoints, Queries
from trtyolo.surgery.ops import Ops, Value
from trtyolo.surgery.select import columns
from trtyolo.surgery.state import Candidates, Places, Surgery


def expected_distance(ops: Ops, logits: Value, bins: tuple[float, ...]) -> Value:
    """DFL expectation: [B, K, 4 * reg_max] logits to [B, K, 4] distances in cells."""
    return (ops("Softmax", logits.reshape(-1, 4, len(bins)), axis=3) * np.array(bins)).sum()


def fold_dfl(job: Surgery) -> None:
    """Needs `selected`, and leaves `candidates`."""
    ops, selected = job.ops, job.selected
    at = _places(job, selected.anchor)
    xyxy, angle = job.decoding.decode_boxes(ops, job.logits, selected.anchor, at, job.description.head)
    finite = (ops("Abs", xyxy) < np.inf).all()
    job.candidates = Candidates(xyxy, angle, *selected._replace(valid=selected.valid & finite))


def decode_extras(job: Surgery, anchor: Value) -> Value | None:
    """[B, n, M] mask coefficients or [B, n, points, 2 or 3] keypoints of the given anchors."""
    coding = job.description.head.extras
    if job.logits.extras is None or isinstance(coding, Angle):
        return None
    extras = columns(job.logits.extras, anchor)
    if not isinstance(coding, Keypoints):
        return extras
    points = extras.reshape(-1, *coding.shape)
    if isinstance(job.description.head.boxes, Decoded):
        return points
    cell, stride, prior = _places(job, anchor)
    gain = (prior / stride * coding.gain).unsqueeze(2) if coding.by_anchor else coding.gain
    xy = (points.slice(0, 2) * gain + (cell + coding.offset).unsqueeze(2)) * stride.unsqueeze(2)
    return job.ops.concat([xy, job.ops("Sigmoid", points.slice(2, 3))]) if coding.shape[1] == 3 else xy


def _places(job: Surgery, anchor: Value) -> Places:
    """Anchors come in blocks, one for each stride and anchor box, and within a block by row and then column.

    Not shared with the golden decoder, which would then repeat any mistake made here.
    """
    ops, head = job.ops, job.description.head
    if isinstance(head.boxes, Queries):
        whole = (0, 0), (1,), job.description.size_hw[::-1]
        return Places(*(ops.constant(np.array([[values]], np.float32)) for values in whole))
    blocks = [
        (stride, *prior)
        for level, stride in enumerate(head.strides)
        for prior in (head.anchors[level] if head.anchors else [(0, 0)])
    ]
    if job.open_hw:
        height, width = (Value(ops, side).cast(np.int32).reshape(1) for side in job.open_hw)
    else:
        height, width = (ops.constant(np.full((1, 1), side, np.int32)) for side in job.description.size_hw)

    # Each of these is that of the last block that starts at or before the anchor.
    block, within, across = anchor * 0, anchor, width / head.strides[0]
    rest = anchor
    for index, ((before, *_), (stride, *_)) in enumerate(pairwise(blocks), 1):
        rest = rest - (height / before) * (width / before)
        earlier = rest < 0
        block, within = ops.where(earlier, block, index), ops.where(earlier, within, rest)
        across = ops.where(earlier, across, width / stride)
    row = within / across
    cell = ops.concat([(within - row * across).unsqueeze(2), row.unsqueeze(2)]).cast(np.float32)
    return Places(cell, *ops("Gather", np.array(blocks, np.float32), block, axis=0).split(1, 2))
