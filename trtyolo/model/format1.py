"""The head as format 1 stores it: in descriptions, and in the names of calibrations."""

from dataclasses import dataclass, replace

import msgspec

from trtyolo.model import head as current


@dataclass(frozen=True)
class Head:
    """Its `repr` is part of a calibration's name, so neither this class's name nor its fields may change."""

    classes: int
    strides: tuple[int, ...]
    bins: tuple[float, ...] = ()
    anchors: current.Anchors = ()
    nms_free: bool = False
    multi_label: bool = False
    task: current.Task = "detect"
    keypoint_shape: tuple[int, int] | None = None
    keypoint_gain: float = 2.0
    keypoint_offset: float = 0.0
    angle_sigmoid: bool = True


def head_from_format_1(stored: object) -> current.Head:
    old = msgspec.convert(stored, Head)
    extras = current.Angle(old.angle_sigmoid) if old.task == "obb" else current.extras_of(old.task)
    if old.keypoint_shape:
        extras = current.Keypoints(old.keypoint_shape, old.keypoint_gain, old.keypoint_offset)
    boxes = current.AnchorBased(old.anchors) if old.anchors else current.AnchorFree(old.bins)
    selection: current.Selection = "top_pairs" if old.multi_label else "top_anchors" if old.nms_free else "nms"
    return current.Head(old.classes, old.strides, boxes, extras, selection)


def head_in_format_1(head: current.Head) -> Head | None:
    """None for a head that format 1 could not hold."""
    if not isinstance(head.boxes, current.AnchorFree | current.AnchorBased) or getattr(head.extras, "by_anchor", False):
        return None
    bins = head.boxes.bins if isinstance(head.boxes, current.AnchorFree) else ()
    old = Head(head.classes, head.strides, bins, head.anchors, head.nms_free, head.selection == "top_pairs", head.task)
    match head.extras:
        case current.Keypoints(shape, gain, offset):
            return replace(old, keypoint_shape=shape, keypoint_gain=gain, keypoint_offset=offset)
        case current.Angle(sigmoid):
            return replace(old, angle_sigmoid=sigmoid)
    return old
