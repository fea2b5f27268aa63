"""YOLOv8 to YOLO26: anchor-free, with a branch each for boxes, classes and any masks, keypoints or angle.

    corners = (cell + 0.5 -+ distance) * stride
    score   = sigmoid(class)

Each distance is a DFL expectation or, from YOLO26 on, is predicted directly.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from trtyolo.core.types import Array
from trtyolo.errors import TrtyoloError
from trtyolo.families.head_layout import Branches, DecodedLayout, HeadLayout
from trtyolo.families.trace import Trace
from trtyolo.model.head import AnchorFree, Angle, Extras, Head, Keypoints, MaskCoefficients
from trtyolo.model.options import ExportOptions
from trtyolo.model.preprocess import Preprocess
from trtyolo.surgery.fold_dfl import expected_distance
from trtyolo.surgery.graph import UnknownGraph, constant, producer
from trtyolo.surgery.ops import Ops, Value
from trtyolo.surgery.select import columns
from trtyolo.surgery.state import Logits, Places

CODING: type[Any] = AnchorFree
PREPROCESS = Preprocess()
_USUAL_REG_MAX = 16


def recognise(found: Branches, options: ExportOptions) -> HeadLayout | None:
    if not (found.decoder and found.decoded):
        return _undecoded(found, ordered=bool(options.outputs))
    if len(found.widths) not in (2, 3) or found.decoded.first_score not in (4, 5):
        return None
    head = Head(found.widths[1], found.strides, AnchorFree(_bins(found.trace, found.widths[0])))
    if len(found.widths) == 3:
        answers = found.decoder({}), found.decoder({level[2]: 1.0 for level in found.names})
        head = replace(head, extras=_extras(found, head, found.decoded, *answers))
    return HeadLayout(head, found.names, found.decoded)


def _undecoded(found: Branches, ordered: bool) -> HeadLayout:
    trace, widths = found.trace, found.widths
    joined = any(len(set(found.names[0]) & set(trace.lineage[t.name].convolutions)) > 1 for t in trace.outputs)
    boxes = [index for index, width in enumerate(widths) if width in (4, 4 * _USUAL_REG_MAX)]
    if len(widths) != 2 or not boxes or trace.protos is not None:
        raise UnknownGraph(f"it stops at undecoded branches of {widths} channels, whose meaning it does not show")
    if len(boxes) > 1 and not (joined or ordered):
        raise TrtyoloError(
            f"The export stops at undecoded branches of {widths[0]} and {widths[1]} channels, and either could be "
            f"the boxes. List its outputs with --outputs, boxes first: {', '.join(t.name for t in trace.outputs)}"
        )
    head = Head(widths[1 - boxes[0]], found.strides, AnchorFree(_bins(trace, widths[boxes[0]])))
    return HeadLayout(head, [[level[boxes[0]], level[1 - boxes[0]]] for level in found.names], None)


def _bins(trace: Trace, box_channels: int) -> tuple[float, ...]:
    if box_channels % 4:
        raise UnknownGraph(f"its box branch has {box_channels} channels, which is not four sides")
    if box_channels == 4:
        return ()
    weights = None if trace.dfl is None else constant(trace.dfl.inputs[1])
    source = None if trace.dfl is None else producer(trace.dfl.inputs[1])
    if source is not None and source.op == "DequantizeLinear" and (stored := constant(source.inputs[0])) is not None:
        weights = stored * source.inputs[1].values  # Stored as integers, so the float weights are gone.
    return tuple(map(float, range(box_channels // 4) if weights is None else weights.flat))


def _extras(found: Branches, head: Head, decoded: DecodedLayout, zeros: Array, ones: Array) -> Extras:
    """`zeros` and `ones` are the export's answers to a third branch of those values."""
    at_zero = decoded.extras(zeros, head)
    count = at_zero.shape[1]
    if found.trace.protos is not None and found.trace.protos.shape[1] == count:
        return MaskCoefficients()
    if count == 1:
        return Angle(sigmoid=bool(at_zero[0, 0]))
    # Visibility is the same half in every cell, where a coordinate moves with its cell.
    values = 3 if count > 2 and np.all(at_zero[:, 2] == 0.5) else 2
    if not count or count % values:
        raise UnknownGraph(f"its third branch of {count} channels is not masks, keypoints or an angle")
    head = replace(head, extras=Keypoints(shape := (count // values, values)))
    offset, moved = (float(decoded.extras(rows[:1], head)[0, 0]) / head.strides[0] for rows in (zeros, ones))
    return Keypoints(shape, gain=round(moved - offset, 2), offset=round(offset, 2))


def _dfl_bins(head: Head) -> tuple[float, ...]:
    assert isinstance(head.boxes, AnchorFree)
    return head.boxes.bins


def title(head: Head) -> str:
    if not _dfl_bins(head):
        return "YOLO26, NMS-free" if head.nms_free else "YOLO26"
    return "YOLOv10, NMS-free" if head.nms_free else "YOLOv8 (or v5u, v6, v9, 11, 12: the same head)"


def evidence(layout: HeadLayout) -> str:
    bins = _dfl_bins(layout.head)
    return f"a softmax over {len(bins)} bins a side" if bins else "four distances, with no DFL"


def split_branches(level: list[Value], head: Head) -> list[Value]:
    return level


def anchor_scores(ops: Ops, logits: Logits, best_class: Value) -> Value:
    return best_class


def decode_boxes(ops: Ops, logits: Logits, anchor: Value, at: Places, head: Head) -> tuple[Value, Value | None]:
    box, bins, angle = columns(logits.boxes, anchor), _dfl_bins(head), None
    before, after = (expected_distance(ops, box, bins) if bins else box).split(2, 2)
    centre = at.cell + 0.5
    if isinstance(head.extras, Angle) and logits.extras:
        angle = columns(logits.extras, anchor)
        if head.extras.sigmoid:
            angle = (ops("Sigmoid", angle) - 0.25) * np.pi
        dx, dy = ((after - before) / 2).split(1, 1)
        cos, sin = ops("Cos", angle), ops("Sin", angle)
        centre = centre + ops.concat([dx * cos - dy * sin, dx * sin + dy * cos])
        before = after = (before + after) / 2
    return ops.concat([centre - before, centre + after]) * at.stride, angle


def objectness(boxes: Array) -> Array:
    return np.ones_like(boxes[0])


def box_seeds(boxes: Array, head: Head, edge_weight: float, random: np.random.Generator) -> Array:
    noise = random.standard_normal((4, 1, boxes.shape[1]), np.float32)
    return (noise * _edge_slopes(boxes, _dfl_bins(head)) * edge_weight).reshape(boxes.shape)


def _edge_slopes(boxes: Array, dfl_bins: tuple[float, ...]) -> Array:
    """[4, bins, A]: how far each logit moves its edge, as a share of the box's side."""
    logits = boxes.reshape(4, len(dfl_bins) or 1, -1)
    distances, slopes = logits, np.ones_like(logits)
    if dfl_bins:
        bins = np.array(dfl_bins, np.float32)[:, None]
        shares = np.exp(logits - logits.max(axis=1, keepdims=True))
        shares /= shares.sum(axis=1, keepdims=True)
        distances = (shares * bins).sum(axis=1, keepdims=True)
        slopes = shares * (bins - distances)
    return slopes / np.maximum(distances + np.roll(distances, 2, axis=0), 1)
