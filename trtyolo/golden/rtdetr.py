"""The head of RT-DETR: a row a query, with no grid and no NMS.

corners = (centre -+ size / 2) * the input's size
score   = sigmoid(class logit)
"""

import numpy as np

from trtyolo.core.types import Array, Size
from trtyolo.golden.boxes import Predictions, sigmoid, to_corners


def decode(boxes: Array, scores: Array, input_hw: Size) -> Predictions:
    """[queries, 4] centres and sizes, and [queries, classes] logits."""
    xyxy = to_corners(boxes[:, :2], boxes[:, 2:]) * np.array(input_hw[::-1] * 2, np.float32)
    return Predictions(xyxy, sigmoid(scores), boxes[:, :0])


def has_final_rows(rows: Array) -> bool:
    """Whether a stock [B, queries, channels] output has a score and a class id a row, and not a score a class."""
    return rows.shape[2] == 6 and bool((np.diff(rows[..., 4]) <= 0).all() and (rows[..., 5] % 1 == 0).all())


def with_corners(rows: Array) -> Array:
    """Final rows, with corners in place of their centres and sizes."""
    return np.stack([np.hstack([to_corners(image[:, :2], image[:, 2:4]), image[:, 4:]]) for image in rows])
