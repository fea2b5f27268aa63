"""YOLOX: anchor-free, with a branch each for boxes, objectness and classes, of which the first two share their input.

centre = (cell + xy) * stride
size   = exp(wh) * stride
score  = sigmoid(objectness) * sigmoid(class)
"""

from itertools import permutations
from typing import Any

import numpy as np

from trtyolo.core.types import Array
from trtyolo.families import yolov5
from trtyolo.families.head_layout import Branch, Branches, HeadLayout
from trtyolo.families.trace import Trace, is_channelwise
from trtyolo.model.head import Head, LogSize
from trtyolo.model.options import ExportOptions
from trtyolo.model.preprocess import Preprocess
from trtyolo.surgery.graph import Tensor, UnknownGraph, producer, variable_inputs
from trtyolo.surgery.ops import Ops, Value
from trtyolo.surgery.select import columns
from trtyolo.surgery.state import Logits, Places

CODING: type[Any] = LogSize
class_scores, anchor_scores, objectness = yolov5.class_scores, yolov5.anchor_scores, yolov5.objectness


def recognise(found: Branches, options: ExportOptions) -> HeadLayout | None:
    order = _order(found.levels[0], found.trace)
    if order is None or found.trace.protos is not None:
        return None
    levels = [[level[index] for index in order] for level in found.levels]
    for boxes, *_ in levels:
        if boxes != Branch(boxes.name, 4) or np.any(found.sigmoid.get(boxes.name, False)):
            raise UnknownGraph("it has YOLOX's head, but changes its boxes without decoding them")
    evidence = "four values and objectness from one input, and classes from another"
    return HeadLayout(Head(levels[0][2].width, found.strides, LogSize()), levels, evidence=evidence)


def _order(level: list[Branch], trace: Trace) -> tuple[int, ...] | None:
    """Of boxes, objectness and classes among one stride's branches, if they are YOLOX's."""
    tensors = trace.graph.tensors()

    def feature(branch: Branch) -> Tensor:
        node = producer(tensors[branch.name])
        while node and is_channelwise(node):
            node = producer(variable_inputs(node)[0])
        return node and node.inputs[0]

    for order in permutations(range(3)) if len(level) == 3 else ():
        boxes, objects, _ = (level[index] for index in order)
        if (boxes.width, objects.width) == (4, 1) and feature(boxes) is feature(objects):
            return order
    return None


def custom(layout: HeadLayout, trace: Trace) -> tuple[Preprocess, str] | None:
    if _order(layout.levels[0], trace) is None:
        return None
    return Preprocess(resize="corner", channels="bgr", scale=(1.0, 1.0, 1.0)), "YOLOX"


def title(head: Head) -> str:
    return "YOLOX"


def decode_boxes(ops: Ops, logits: Logits, anchor: Value, at: Places, head: Head) -> tuple[Value, Value | None]:
    xy, wh = columns(logits.boxes, anchor).split(2, 2)
    centre, half = (at.cell + xy) * at.stride, ops("Exp", wh) * at.stride / 2
    return ops.concat([centre - half, centre + half]), None


def box_seeds(boxes: Array, head: Head, edge_weight: float, random: np.random.Generator) -> Array:
    edges = np.vstack([np.exp(-np.maximum(boxes[2:4], 0)), np.full_like(boxes[:2], 0.5)]) * edge_weight
    return random.standard_normal(boxes.shape, np.float32) * np.vstack([edges, 1 - objectness(boxes)])
