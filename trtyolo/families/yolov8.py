"""YOLOv8 to YOLO26, and YOLO-World, YOLOE, Meituan's YOLOv6 and YOLO-NAS: anchor-free, with a branch each for boxes,
classes and any masks, keypoints or angle.

    corners = (cell + 0.5 -+ distance) * stride
    score   = sigmoid(class)

Each distance is a DFL expectation or, from YOLO26 on, is predicted directly.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from trtyolo.core.types import Array
from trtyolo.errors import TrtyoloError
from trtyolo.families.head_layout import Branch, Branches, HeadLayout
from trtyolo.families.table import StockDecoding
from trtyolo.families.trace import Trace, dfl_convolution
from trtyolo.model.head import AnchorFree, Angle, Extras, Head, Keypoints, MaskCoefficients
from trtyolo.model.onnx_file import class_names, keypoint_shape
from trtyolo.model.options import ExportOptions
from trtyolo.model.preprocess import Preprocess
from trtyolo.surgery.fold_dfl import expected_distance
from trtyolo.surgery.graph import UnknownGraph, constant, producer
from trtyolo.surgery.ops import Ops, Value
from trtyolo.surgery.select import columns
from trtyolo.surgery.state import Logits, Places

CODING: type[Any] = AnchorFree


_BOX_WIDTHS = (4, 4 * 16, 4 * 17)


def recognise(found: Branches, options: ExportOptions) -> HeadLayout | None:
    if len(found.widths) not in (2, 3):
        return None
    order = range(len(found.widths)) if found.decoding else _undecoded_order(found, ordered=bool(options.outputs))
    levels = [[level[index] for index in order] for level in found.levels]
    boxes, classes, *third = levels[0]
    head = Head(classes.width, found.strides, AnchorFree(bins := _bins(found.trace, boxes.width)))
    if third and found.decoding:
        head = replace(head, extras=_decoded_extras(found.decoding, [level[2].name for level in levels], head))
    elif third:
        head = replace(head, extras=_undecoded_extras(found, third[0], bool(bins), options))
    elif found.trace.protos is not None:
        return None
    evidence = f"a softmax over {len(bins)} bins a side" if bins else "four distances, with no DFL"
    return HeadLayout(head, levels, evidence=evidence)


def _undecoded_order(found: Branches, ordered: bool) -> list[int]:
    """Boxes are known by their width. Classes come before any extras, unless only they pass a sigmoid."""
    trace, widths, level = found.trace, found.widths, found.levels[0]
    sigmoid = [found.sigmoid[branch.name].any() for branch in level]
    joined = any(len({one.name for one in level} & set(trace.lineage[t.name].sources)) > 1 for t in trace.outputs)
    boxes = [index for index, width in enumerate(widths) if width in _BOX_WIDTHS and not sigmoid[index]]
    if not boxes or any(one[boxes[0]] != Branch(one[boxes[0]].name, widths[boxes[0]]) for one in found.levels):
        raise UnknownGraph(f"it stops at undecoded branches of {widths} channels, whose meaning it does not show")
    if len(boxes) > 1 and not (joined or ordered):
        raise TrtyoloError(
            f"The export stops at undecoded branches of {' and '.join(map(str, widths))} channels, and either could be "
            f"the boxes. List its outputs with --outputs, boxes first: {', '.join(t.name for t in trace.outputs)}"
        )
    rest = [index for index in range(len(widths)) if index != boxes[0]]
    named = len(class_names(found.metadata) or ())
    coefficients = None if trace.protos is None else trace.protos.shape[1]
    return [
        boxes[0],
        *sorted(
            rest, key=lambda i: (not found.sigmoid[level[i].name].all(), widths[i] != named, widths[i] == coefficients)
        ),
    ]


def _undecoded_extras(found: Branches, branch: Branch, dfl: bool, options: ExportOptions) -> Extras:
    """YOLO26 dropped DFL, and changed how angles and keypoints are coded."""
    protos, width = found.trace.protos, branch.width
    given = options.keypoint_shape or keypoint_shape(found.metadata)
    if protos is not None and protos.shape[1] == width:
        return MaskCoefficients()
    if width == 1 and found.metadata.get("task") == "obb":
        return Angle(sigmoid=dfl)
    shapes = [
        (width // values, values) for values in (3, 2) if width % values == 0 and (not given or given[1] == values)
    ]
    if protos is not None or not shapes or (given and tuple(given) != shapes[0]):
        raise UnknownGraph(f"its third branch of {width} channels is not shown to be masks, keypoints or an angle")
    if len(shapes) > 1:
        raise TrtyoloError(
            f"The export's {width} undecoded channels could be {shapes[0]} or {shapes[1]} keypoints. "
            "Give --keypoint-shape."
        )
    return Keypoints(shapes[0]) if dfl else Keypoints(shapes[0], gain=1.0, offset=0.5)


def _decoded_extras(decoding: StockDecoding, names: list[str], head: Head) -> Extras:
    """From the export's answers to a third branch of zeros, and of ones."""
    kind = decoding.table.kind
    if not isinstance(kind, Angle | Keypoints):
        return kind
    zero, one = (float(decoding(dict.fromkeys(names, value))["raw_extras"][0, 0]) for value in (0, 1))
    if isinstance(kind, Angle):
        return Angle(sigmoid=bool(zero))
    return Keypoints(kind.shape, gain=round((one - zero) / head.strides[0], 2), offset=round(zero / head.strides[0], 2))


def custom(layout: HeadLayout, trace: Trace) -> tuple[Preprocess, str] | None:
    widths, table = [branch.width for branch in layout.levels[0]], layout.table
    if len(widths) not in (2, 3) or not (widths[0] in _BOX_WIDTHS or isinstance(layout.head.boxes, AnchorFree)):
        return None
    # YOLOv6 has 17 bins and transposed convolutions too, but SiLU in its head, where YOLO-NAS has only ReLU.
    upsamples = any(node.op == "ConvTranspose" for node in trace.graph.nodes)
    if widths[0] == 4 * 17 and upsamples and not trace.has_silu and (table is None or table.corners):
        if layout.head.task == "pose":
            return Preprocess(resize="corner", pad=127, channels="bgr"), "YOLO-NAS pose"
        return Preprocess(resize="centre", margin=4 * (trace.size_hw == (640, 640))), "YOLO-NAS"
    return Preprocess(), "Ultralytics and YOLOv6"


def _bins(trace: Trace, box_channels: int) -> tuple[float, ...]:
    if box_channels % 4:
        raise UnknownGraph(f"its box branch has {box_channels} channels, which is not four sides")
    if box_channels == 4:
        return ()
    dfl = dfl_convolution(trace.graph)
    weights = None if dfl is None else constant(dfl.inputs[1])
    source = None if dfl is None else producer(dfl.inputs[1])
    if source is not None and source.op == "DequantizeLinear" and (stored := constant(source.inputs[0])) is not None:
        weights = stored * source.inputs[1].values  # Stored as integers, so the float weights are gone.
    return tuple(map(float, range(box_channels // 4) if weights is None else weights.flat))


def _dfl_bins(head: Head) -> tuple[float, ...]:
    assert isinstance(head.boxes, AnchorFree)
    return head.boxes.bins


def title(head: Head) -> str:
    if not _dfl_bins(head):
        return "YOLO26, NMS-free" if head.nms_free else "YOLO26 (or v6)"
    return "YOLOv10, NMS-free" if head.nms_free else "YOLOv8 (or v5u, v6, v9, 11, 12, NAS, World, E: the same head)"


def class_scores(ops: Ops, logits: Value) -> Value:
    return ops("Sigmoid", logits)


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
