"""YOLOv5, and YOLOv7, YOLOR, YOLOv5-Lite and YOLOv5-face: anchor boxes and objectness, from one convolution a stride.

centre = (cell - 0.5 + 2 * sigmoid(xy)) * stride
size   = (2 * sigmoid(wh))**2 * anchor
score  = sigmoid(objectness) * sigmoid(class)
"""

from math import prod
from typing import Any

import numpy as np

from trtyolo.core.types import Array
from trtyolo.errors import TrtyoloError
from trtyolo.families.head_layout import Branches, HeadLayout, sigmoid
from trtyolo.families.table import StockDecoding
from trtyolo.families.trace import Trace
from trtyolo.media.generated import probe_images, shapes_of_size
from trtyolo.model.head import (
    AnchorBased,
    Anchors,
    Extras,
    Head,
    Keypoints,
    MaskCoefficients,
    NoExtras,
    anchors_by_level,
)
from trtyolo.model.onnx_file import class_names, keypoint_shape
from trtyolo.model.options import ExportOptions
from trtyolo.model.preprocess import Preprocess
from trtyolo.surgery.graph import UnknownGraph, producer
from trtyolo.surgery.ops import Ops, Value
from trtyolo.surgery.select import columns
from trtyolo.surgery.state import Logits, Places

CODING: type[Any] = AnchorBased


_USUAL_ANCHORS = (10, 13, 16, 30, 33, 23, 30, 61, 62, 45, 59, 119, 116, 90, 156, 198, 373, 326)


def recognise(found: Branches, options: ExportOptions) -> HeadLayout | None:
    if len(found.widths) != 1:
        return None
    if found.decoding:
        anchors, source = _anchors_in_the_table(found.decoding, found), "from the graph"
    else:
        _refuse_other_formulas(found, options)
        if options.anchors is not None:
            anchors, source = anchors_by_level(options.anchors, len(found.levels)), "as given"
        else:
            anchors, source = _usual_anchors(found), "the usual ones, with which it measures drawn shapes rightly"
    (channels,), per_cell = found.widths, len(anchors[0])
    width, protos = channels // per_cell, found.trace.protos
    extras: Extras = NoExtras() if protos is None else MaskCoefficients()
    if protos is None and not found.decoding:
        extras = _keypoints(found, width, options) or extras
    count = prod(extras.shape) if isinstance(extras, Keypoints) else 0 if protos is None else protos.shape[1]
    if channels % per_cell or width - count <= 5:
        raise UnknownGraph(f"{channels} channels do not hold {per_cell} anchor boxes with their classes")
    _check_order(found, per_cell)
    levels = found.levels
    if isinstance(extras, Keypoints) and extras.by_anchor:  # They come before the classes.
        order = np.arange(channels).reshape(per_cell, -1)[
            :, [*range(5), *range(5 + count, width), *range(5, 5 + count)]
        ]
        levels = [[branch.picked(order.ravel().tolist())] for (branch,) in levels]
    head = Head(width - count - 5, found.strides, AnchorBased(anchors), extras)
    return HeadLayout(head, levels, evidence=f"{per_cell} anchor boxes a cell, {source}")


def _anchors_in_the_table(decoding: StockDecoding, found: Branches) -> Anchors:
    """At zero logits, every box has the size of its anchor."""
    xyxy, cells = (
        decoding({})["raw_boxes"].T,
        [prod(decoding.decoder.shapes[level[0].name][2:]) for level in found.levels],
    )
    starts = np.cumsum([0, *np.repeat(cells, len(xyxy) // sum(cells))[:-1]])
    sizes = (xyxy[starts, 2:] - xyxy[starts, :2]).astype(float).round(4)
    if not (sizes > 0).all():
        raise UnknownGraph("its anchor boxes have no size")
    return anchors_by_level(sizes.tolist(), len(found.levels))


def _refuse_other_formulas(found: Branches, options: ExportOptions) -> None:
    """Darknet's grids have the same shape, and take the exponential of a size."""
    (branch,), graph = found.levels[0], found.trace.graph
    sigmoid = found.sigmoid[branch.name]
    if sigmoid[:2].all() and not sigmoid[2:4].any():
        raise UnknownGraph(
            "it gives centres after a sigmoid and sizes without, as Darknet does. Export it with its decoding"
        )
    operators = {node.op for node in graph.nodes}
    implicit = all(producer(level[0]).op == "Mul" for level in found.trace.levels)  # type: ignore[union-attr]
    ours = options.family or sigmoid[2:4].all() or implicit or found.trace.has_silu or found.trace.protos is not None
    if not ours and operators & {"LeakyRelu", "Softplus", "Mish"}:
        raise TrtyoloError(
            "The export stops at raw grids, and has Darknet's activations. YOLOv3 and YOLOv4 decode such grids "
            "differently from YOLOv5 and YOLOv7, and the file does not show which it is. For the latter, give "
            "--family yolov5. For Darknet's, export the model with its decoding."
        )


def _check_order(found: Branches, per_cell: int) -> None:
    """An export may drop or reorder classes, but each anchor box must start with its own box and objectness."""
    for (branch,), (tensor, *_) in zip(found.levels, found.trace.levels, strict=True):
        if branch.channels:
            own = np.reshape(branch.channels, (per_cell, -1)) - np.arange(per_cell)[:, None] * (
                tensor.shape[1] // per_cell
            )
            if (own != own[0]).any() or own[0, :5].tolist() != list(range(5)):
                raise UnknownGraph("it gives its anchor boxes' channels in an order that is not known")


def _keypoints(found: Branches, width: int, options: ExportOptions) -> Keypoints | None:
    """YOLOv5-face's have two values, and YOLOv7-pose's three. Undecoded, either could pass for classes."""
    shape = options.keypoint_shape or keypoint_shape(found.metadata)
    if shape is None and options.family == "yolov5-face":
        shape = (5, 2)
    if shape:
        points, values = shape
        return Keypoints((points, 2), gain=1.0, by_anchor=True) if values == 2 else Keypoints((points, 3), offset=-0.5)
    named = len(class_names(found.metadata) or ()) == width - 5
    if not (options.family or named) and width >= 14 and found.respond:
        # An absent class's logit is well below zero, where a coordinate is about zero.
        size_hw = found.trace.size_hw
        logits = (
            found.levels[0][0]
            .array(found.respond(probe_images(size_hw, 1)[0]))
            .reshape(-1, width, *found.trace.levels[0][0].shape[2:])
        )
        if (np.abs(logits[:, 5:].mean(axis=(0, 2, 3))) < 0.7).mean() > 0.5:
            raise TrtyoloError(
                f"The export stops at raw grids whose {width - 5} channels after objectness behave more like "
                "keypoints than like classes. Give --family yolov5-face or --keypoint-shape; or --family yolov5 "
                "if they are classes."
            )
    return None


def _usual_anchors(found: Branches) -> Anchors:
    """A trained head fits its boxes to any shape, so drawn shapes of known size test whether these are its anchors."""
    usual = ",".join(map(str, _USUAL_ANCHORS))
    if found.widths[0] % 3:
        raise TrtyoloError(
            f"The export stops at one undecoded branch of {found.widths[0]} channels a stride, whose meaning it does "
            "not show. If these are YOLOv5's raw grids, give --anchors. Otherwise export it with its decoding."
        )
    anchors = anchors_by_level(_USUAL_ANCHORS, 3)
    if found.strides == (8, 16, 32):
        errors = np.array(
            [
                [_size_error(found, anchors, level, index, factor) for factor in (0.7, 1.4)]
                for level, index in np.ndindex(3, 3)
            ]
        )
        # A box lies a little outside a drawn shape. YOLOv7's anchors, the nearest others in use, are a fifth larger.
        if np.median(errors) > 0 and np.median(np.abs(errors)) < 0.1 and np.abs(errors).min(axis=1).max() < 0.25:
            return anchors
    raise TrtyoloError(
        f"The export stops at raw grids like YOLOv5's ({found.widths[0]} channels at strides {found.strides}), which "
        "do not hold their anchor boxes, and it was not shown to have the usual ones. Give them as the model's YAML "
        f"file lists them, such as --anchors {usual}"
    )


def _size_error(found: Branches, anchors: Anchors, level: int, index: int, factor: float) -> Array:
    """The logarithm of measured over true width and height, for shapes of `factor` times one anchor's size."""
    assert found.respond
    anchor, (branch,), size_hw = np.array(anchors[level][index]), found.levels[level], found.trace.size_hw
    drawn = np.minimum(anchor * factor, np.multiply(size_hw[::-1], 0.7 if factor > 1 else 0.5))
    image, cells = shapes_of_size(size_hw, drawn, found.strides[level], seed=int(factor))
    logits = branch.array(found.respond(image))[index * branch.width // 3 + 2 :][:2, cells[:, 1], cells[:, 0]]
    return np.median(np.log((2 * sigmoid(logits)) ** 2 * (anchor / drawn)[:, None] + 1e-9), axis=1)


def custom(layout: HeadLayout, trace: Trace) -> tuple[Preprocess, str] | None:
    # YOLOv7-pose has a second convolution a stride, for its keypoints.
    anchor_based = (
        layout.table.rows > trace.cells and len(layout.levels[0]) <= 2 if layout.table else layout.head.anchors
    )
    return (Preprocess(), "YOLOv5") if anchor_based else None


def title(head: Head) -> str:
    return "YOLOv5 (or v7, YOLOR, v5-Lite, v5-face: the same head)"


def class_scores(ops: Ops, logits: Value) -> Value:
    return ops("Sigmoid", logits)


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
