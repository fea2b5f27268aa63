"""Fold the DFL expectation and box decoding into the graph, for the selected anchors alone.

    distance = sum(bins * softmax(logits))

The family gives the arithmetic from there to corners. All of it is FP32:
the area of a 256-pixel square is past the largest FP16 number.
"""

import numpy as np

from trtyolo.core.types import Array, Size
from trtyolo.model.head import Angle, Decoded, Head, Keypoints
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
    table = _anchor_table(job.description.head, job.description.size_hw)
    return Places(*job.ops("Gather", table, anchor, axis=0).split(2, 1, 2))


def _anchor_table(head: Head, size_hw: Size) -> Array:
    # Not shared with the golden decoder, which would then repeat any mistake made here.
    levels = []
    for level, grid in enumerate(head.grids(size_hw)):
        table = np.zeros((head.anchors_per_cell, *grid, 5), np.float32)
        table[..., 1], table[..., 0] = np.indices(grid)
        table[..., 2] = head.strides[level]
        if head.anchors:
            table[..., 3:] = np.array(head.anchors[level])[:, None, None]
        levels.append(table.reshape(-1, 5))
    return np.concatenate(levels)
