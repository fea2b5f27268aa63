"""A classifier's head: a logit a class.

    probability = softmax(logits)

To INT8 and to `verify`, its answer is one detection that fills the picture. So what judges detections judges it too.
"""

import numpy as np

from trtyolo.core.types import Array, Size
from trtyolo.detections import Detections
from trtyolo.golden.boxes import Predictions
from trtyolo.model.thresholds import Thresholds


def softmax(logits: Array) -> Array:
    weights = np.exp(logits.astype(np.float64) - logits.max())
    return (weights / weights.sum()).astype(np.float32)


def probabilities(output: Array) -> Array:
    """From one image's stock output, which may stop at its logits. Rounding leaves a sum a little off one."""
    is_distribution = output.min() >= 0 and abs(output.sum(dtype=np.float64) - 1) < 0.02
    return output.astype(np.float32) if is_distribution else softmax(output)


def decode(logits: Array, input_hw: Size) -> Predictions:
    return Predictions(_whole(input_hw, 1), softmax(logits)[None], np.empty((1, 0), np.float32))


def as_detections(confidence: Array, class_id: Array, image_hw: Size, thresholds: Thresholds) -> Detections:
    """The best of these classes or, with `multi_label`, each that is above the threshold."""
    order = np.argsort(-confidence, kind="stable")[: thresholds.max_det if thresholds.multi_label else 1]
    order = order[confidence[order] > thresholds.conf]
    return Detections(_whole(image_hw, len(order)), confidence[order], class_id[order].astype(np.int32), image_hw)


def _whole(size_hw: Size, count: int) -> Array:
    return np.tile(np.array([0, 0, *size_hw[::-1]], np.float32), (count, 1))
