"""The anchor-based head of YOLOv5. Every prediction first goes through a sigmoid, and

centre = (cell - 0.5 + 2 * xy) * stride
size   = (2 * wh)**2 * anchor
score  = objectness * class
"""

import numpy as np

from trtyolo.core.types import Array
from trtyolo.golden.boxes import Predictions, sigmoid, to_corners
from trtyolo.model.head import Head


def decode(boxes: Array, scores: Array, extras: Array, grid: Array, head: Head) -> Predictions:
    cell, stride, anchor = np.hsplit(grid, [2, 3])
    xy, wh, objectness = np.hsplit(sigmoid(boxes), [2, 4])
    xyxy = to_corners((cell - 0.5 + 2 * xy) * stride, (2 * wh) ** 2 * anchor)
    return Predictions(xyxy, objectness * sigmoid(scores), extras)
