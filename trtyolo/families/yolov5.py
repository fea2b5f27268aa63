"""YOLOv5: anchor boxes and objectness, with one convolution a stride for all of a cell's predictions.

centre = (cell - 0.5 + 2 * sigmoid(xy)) * stride
size   = (2 * sigmoid(wh))**2 * anchor
score  = sigmoid(objectness) * sigmoid(class)
"""

from dataclasses import replace
from typing import Any

import numpy as np

from trtyolo.core.types import Array
from trtyolo.errors import TrtyoloError
from trtyolo.families.head_layout import Branches, HeadLayout
from trtyolo.model.head import AnchorBased, Anchors, Head, MaskCoefficients, NoExtras, anchors_by_level
from trtyolo.model.options import ExportOptions
from trtyolo.model.preprocess import Preprocess
from trtyolo.surgery.graph import Tensor, UnknownGraph
from trtyolo.surgery.ops import Ops, Value
from trtyolo.surgery.select import columns
from trtyolo.surgery.state import Logits, Places

CODING: type[Any] = AnchorBased
PREPROCESS = Preprocess()


def recognise(found: Branches, options: ExportOptions) -> HeadLayout | None:
    if len(found.widths) != 1:
        return None
    (channels,), decoded = found.widths, found.decoded and replace(found.decoded, first_score=5)
    if found.decoder and decoded:
        anchors = _anchor_boxes(decoded.boxes(found.decoder({})), found.levels)
    elif options.anchors is not None:
        anchors = anchors_by_level(options.anchors, len(found.levels))
    else:
        raise TrtyoloError(
            f"The export stops at YOLOv5's raw grids ({channels} channels at strides {found.strides}), which do "
            "not hold their anchor boxes. Give them as the model's YAML file lists them, such as "
            "--anchors 10,13,16,30,33,23,30,61,62,45,59,119,116,90,156,198,373,326"
        )
    coefficients = 0 if found.trace.protos is None else found.trace.protos.shape[1]
    per_anchor, left_over = divmod(channels, len(anchors[0]))
    if left_over or per_anchor - coefficients <= 5:
        raise UnknownGraph(f"{channels} channels do not hold {len(anchors[0])} anchor boxes with their classes")
    extras = MaskCoefficients() if coefficients else NoExtras()
    head = Head(per_anchor - coefficients - 5, found.strides, AnchorBased(anchors), extras)
    return HeadLayout(head, found.names, decoded)


def _anchor_boxes(xyxy: Array, levels: list[list[Tensor]]) -> Anchors:
    """At zero logits, every box has the size of its anchor."""
    cells = [level[0].shape[2] * level[0].shape[3] for level in levels]
    per_cell = len(xyxy) // sum(cells)
    starts = np.cumsum([0, *np.repeat(cells, per_cell)[:-1]])
    sizes = (xyxy[starts, 2:] - xyxy[starts, :2]).astype(float).round(4)
    if not (sizes > 0).all():
        raise UnknownGraph("its anchor boxes have no size")
    return anchors_by_level(sizes.tolist(), len(levels))


def title(head: Head) -> str:
    return "YOLOv5"


def evidence(layout: HeadLayout) -> str:
    return f"{layout.head.anchors_per_cell} anchor boxes a cell, " + (
        "from the graph" if layout.decoded else "as given"
    )


def split_branches(level: list[Value], head: Head) -> list[Value]:
    """[B, na * channels, h, w] to boxes with objectness, classes and any extras, each [B, n, na, h * w]."""
    channels = level[0].shape[1] // head.anchors_per_cell
    grid = level[0].reshape(head.anchors_per_cell, channels, -1).transpose(0, 2, 1, 3)
    return grid.split(*filter(None, [5, head.classes, channels - 5 - head.classes]), axis=1)


def anchor_scores(ops: Ops, logits: Logits, best_class: Value) -> Value:
    return best_class * ops("Sigmoid", logits.boxes.slice(4, 5, axis=1).reshape(-1).cast(np.float32))


def decode_boxes(ops: Ops, logits: Logits, anchor: Value, at: Places, head: Head) -> tuple[Value, Value | None]:
    xy, wh = (ops("Sigmoid", columns(logits.boxes, anchor)) * 2).split(2, 2)
    centre, half = (at.cell - 0.5 + xy) * at.stride, wh * wh * at.prior / 2
    return ops.concat([centre - half, centre + half]), None


def objectness(boxes: Array) -> Array:
    return 1 / (1 + np.exp(-np.maximum(boxes[4], -20)))


def box_seeds(boxes: Array, head: Head, edge_weight: float, random: np.random.Generator) -> Array:
    slopes = np.vstack([np.full_like(boxes[:4], 0.4 * edge_weight), 1 - objectness(boxes)])
    return random.standard_normal(boxes.shape, np.float32) * slopes
