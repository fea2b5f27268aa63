"""Any head that decodes its boxes in a way of its own. That decoding is kept, and only selection and NMS are added."""

from typing import Any

import numpy as np

from trtyolo.core.types import Array
from trtyolo.families.head_layout import Branches, HeadLayout
from trtyolo.families.trace import Trace
from trtyolo.model.head import Decoded, Head
from trtyolo.model.options import ExportOptions
from trtyolo.model.preprocess import Preprocess
from trtyolo.surgery.ops import Ops, Value
from trtyolo.surgery.select import columns
from trtyolo.surgery.state import Logits, Places

CODING: type[Any] = Decoded


def recognise(found: Branches, options: ExportOptions) -> HeadLayout | None:
    """It is what is left when no family's formula is the export's."""
    return None


def custom(layout: HeadLayout, trace: Trace) -> tuple[Preprocess, str] | None:
    return None


def title(head: Head) -> str:
    return "its own decoding"


def class_scores(ops: Ops, logits: Value) -> Value:
    return logits


def anchor_scores(ops: Ops, logits: Logits, best_class: Value) -> Value:
    return best_class


def decode_boxes(ops: Ops, logits: Logits, anchor: Value, at: Places, head: Head) -> tuple[Value, Value | None]:
    angle = columns(logits.extras, anchor) if logits.extras and head.task == "obb" else None
    return columns(logits.boxes, anchor), angle


def objectness(boxes: Array) -> Array:
    return np.ones_like(boxes[0])


def box_seeds(boxes: Array, head: Head, edge_weight: float, random: np.random.Generator) -> Array:
    sides = np.tile(np.maximum(boxes[2:] - boxes[:2], head.strides[0]), (2, 1))
    return random.standard_normal(boxes.shape, np.float32) * edge_weight / sides
