"""From a head's last convolutions to boxes and scores. Each family's arithmetic has a file of its own."""

from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from trtyolo.core.types import Array, Size
from trtyolo.golden import classifier, rtdetr, yolov5, yolov8, yolox
from trtyolo.golden.boxes import Predictions, sigmoid
from trtyolo.model.head import AnchorBased, AnchorFree, Decoded, Head, Keypoints, LogSize, Queries

_FAMILIES = {AnchorBased: yolov5.decode, AnchorFree: yolov8.decode, LogSize: yolox.decode}
"""Each takes [n, channels] logits of boxes, classes and extras, and those anchors' rows of `anchor_grid`."""


@lru_cache(maxsize=16)
def anchor_grid(head: Head, input_hw: Size) -> Array:
    """[A, 5]: cell x, cell y, stride, anchor width and height. By stride, anchor box, row, then column."""
    rows = []
    for level, (stride, (height, width)) in enumerate(zip(head.strides, head.grids(input_hw), strict=True)):
        y, x = np.divmod(np.arange(height * width), width)
        for anchor in head.anchors[level] if head.anchors else [(0, 0)]:
            rows.append(np.column_stack(np.broadcast_arrays(x, y, stride, *anchor)))
    return np.vstack(rows).astype(np.float32)


@np.errstate(invalid="ignore", over="ignore")  # What is not a number is dropped later.
def decode_logits(
    boxes: Array, scores: Array, extras: Array, head: Head, input_hw: Size, conf: float = 0.0
) -> Predictions:
    """Decode one image's [channels, A] logits, leaving out the anchors that cannot score above `conf`."""
    decoded, best = isinstance(head.boxes, Decoded), scores.max(axis=0)
    rows = np.flatnonzero((best if decoded else sigmoid(best)) > conf)
    boxes, scores, extras = (part[:, rows].T.astype(np.float32) for part in (boxes, scores, extras))
    if decoded:
        return Predictions(boxes, scores, extras)
    if isinstance(head.boxes, Queries):
        return rtdetr.decode(boxes, scores, input_hw)
    grid = anchor_grid(head, input_hw)[rows]
    if isinstance(head.extras, Keypoints):
        extras = _keypoints(extras, grid, head.extras)
    return _FAMILIES[type(head.boxes)](boxes, scores, extras, grid, head)


def _keypoints(logits: Array, grid: Array, coding: Keypoints) -> Array:
    points = logits.reshape(-1, *coding.shape)
    cell, stride = grid[:, None, :2], grid[:, None, 2:3]
    step = grid[:, None, 3:] / stride if coding.by_anchor else 1
    points[..., :2] = (cell + coding.offset + coding.gain * step * points[..., :2]) * stride
    points[..., 2:] = sigmoid(points[..., 2:])
    return points.reshape(logits.shape)


def decode_raw_head(outputs: Mapping[str, Array], head: Head, input_hw: Size, conf: float) -> Predictions:
    """The anchors that can score above `conf`, from one image's rows of a converted model's `raw_*` outputs."""
    if head.task == "classify":
        return classifier.decode(outputs["raw_scores"], input_hw)
    # NumPy has no fast FP16 arithmetic, and the scores are searched whole.
    boxes, scores = outputs["raw_boxes"], outputs["raw_scores"].astype(np.float32, copy=False)
    extras = boxes[:0] if head.task == "detect" else outputs["raw_extras"]
    return decode_logits(boxes, scores, extras, head, input_hw, conf)
