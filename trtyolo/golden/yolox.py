"""The anchor-free head of YOLOX.

centre = (cell + xy) * stride
size   = exp(wh) * stride
score  = sigmoid(objectness) * sigmoid(class)
"""

import numpy as np

from trtyolo.core.types import Array
from trtyolo.golden.boxes import Predictions, sigmoid, to_corners
from trtyolo.model.head import Head


def decode(boxes: Array, scores: Array, extras: Array, grid: Array, head: Head) -> Predictions:
    cell, stride = grid[:, :2], grid[:, 2:3]
    xy, wh, objectness = np.hsplit(boxes, [2, 4])
    return Predictions(
        to_corners((cell + xy) * stride, np.exp(wh) * stride), sigmoid(objectness) * sigmoid(scores), extras
    )
