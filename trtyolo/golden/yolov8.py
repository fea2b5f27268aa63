"""The anchor-free head of YOLOv8 to YOLO26.

distance = sum(i * softmax(logits)[i])          for each of left, top, right and bottom
edge     = (cell + 0.5 -+ distance) * stride
score    = sigmoid(class logit)
"""

import numpy as np

from trtyolo.core.types import Array
from trtyolo.golden.boxes import Predictions, sigmoid
from trtyolo.model.head import AnchorFree, Angle, Head


def expected_distance(logits: Array, bins: Array) -> Array:
    """The DFL expectation: [..., reg_max] logits to [...] distances in cells."""
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return weights @ bins / weights.sum(axis=-1)


def decode(boxes: Array, scores: Array, extras: Array, grid: Array, head: Head) -> Predictions:
    assert isinstance(head.boxes, AnchorFree)
    if bins := head.boxes.bins:
        boxes = expected_distance(boxes.reshape(-1, 4, len(bins)), np.array(bins, np.float32))
    before, after = np.hsplit(boxes, 2)
    centre, stride = grid[:, :2] + 0.5, grid[:, 2:3]
    if isinstance(head.extras, Angle):
        extras = (sigmoid(extras) - 0.25) * np.pi if head.extras.sigmoid else extras
        # The distances are measured along the box's own axes, so its centre turns about the cell's.
        dx, dy = np.hsplit((after - before) / 2, 2)
        cos, sin = np.cos(extras), np.sin(extras)
        centre = centre + np.hstack([dx * cos - dy * sin, dx * sin + dy * cos])
        before = after = (before + after) / 2
    return Predictions(np.hstack([centre - before, centre + after]) * stride, sigmoid(scores), extras)
