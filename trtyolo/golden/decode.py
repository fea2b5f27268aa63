"""A stock model's output to `Detections`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from trtyolo.core.letterbox import Letterbox, Resize, refuse_crop
from trtyolo.core.types import Array, Size
from trtyolo.detections import Detections
from trtyolo.errors import TrtyoloError, check_choice
from trtyolo.golden.boxes import Candidates, Predictions, to_corners
from trtyolo.golden.layout import Hints, Layout, SplitOutput, check_scores, split_output
from trtyolo.golden.logits import decode_logits
from trtyolo.golden.nms import select, survivors
from trtyolo.golden.restore import restore
from trtyolo.model.head import Head
from trtyolo.model.thresholds import CONF, IOU, MAX_DET, Classes, Thresholds, class_ids

_MOST_CLASSES = 2**16


def decode_yolo_output(
    output: Array | Sequence[Array],
    img_shape: Sequence[int] | Sequence[Sequence[int]],
    conf_threshold: float = CONF,
    iou_threshold: float = IOU,
    *,
    max_det: int = MAX_DET,
    classes: Classes | None = None,
    agnostic: bool = False,
    multi_label: bool = False,
    class_names: Sequence[str] = (),
    input_shape: Size | None = None,
    layout: Layout | None = None,
    normalized: bool | None = None,
    strides: Sequence[int] | None = None,
    reg_max: int = 16,
    anchors: Sequence[Any] | None = None,
    protos: Array | None = None,
    keypoint_shape: tuple[int, int] | None = None,
    rotated: bool = False,
    resize: Resize | None = None,
) -> Detections | list[Detections]:
    """Decode what a stock YOLO model gave for letterboxed images.

    Args:
        output: [B, channels, A] or [B, A, channels], with or without B; or the list that ONNX Runtime
            returns; or the head's raw grids, with `anchors` for YOLOv5's.
        img_shape: the original image's (height, width, ...), or one such for each image.
        multi_label: report an anchor once for each class above the threshold, as mAP is measured.
        input_shape: the network's (height, width). By default the square that the anchor count fits,
            and 640x640 for an output with no anchor grid.
        layout: what the channels hold, where shape and values cannot tell.
        normalized: coordinates are fractions of the input, not pixels. By default their values tell.
        strides, reg_max: for undecoded logits. `reg_max=1` means distances without DFL.
        anchors: for raw grids, width and height pairs in pixels, finest grid first.
        protos, keypoint_shape, rotated: what follows the class scores.
        resize: how the image was put into the input. By default letterbox; for the layout yolox, corner; and
            for rtdetr, stretch.

    Returns:
        `Detections` for one image; a list for a batch, or for a list of shapes.
    """
    thresholds = Thresholds(conf_threshold, iou_threshold, max_det, bool(agnostic), multi_label=bool(multi_label))
    if layout is not None:
        check_choice("layout", layout, Layout)
    resize = resize or ("corner" if layout == "yolox" else "stretch" if layout == "rtdetr" else "letterbox")
    check_choice("resize", resize, Resize)
    refuse_crop(resize)
    input_hw = None if input_shape is None else _size(input_shape, "input_shape")
    levels = None if strides is None else tuple(strides)
    given = split_output(output, Hints(input_hw, layout, levels, reg_max, anchors, protos, keypoint_shape, rotated))
    thresholds = replace(thresholds, classes=_wanted_classes(given, classes, class_names))

    shapes, listed = _image_shapes(img_shape, len(given.boxes))
    results = [
        decode_image(
            given, index, Letterbox.fit(image_hw, given.input_hw, rule=resize), thresholds, class_names, normalized
        )
        for index, image_hw in enumerate(shapes)
    ]
    return results if listed else results[0]


def decode_image(
    given: SplitOutput,
    index: int,
    letterbox: Letterbox,
    thresholds: Thresholds,
    class_names: Sequence[str] = (),
    normalized: bool | None = None,
) -> Detections:
    protos = None if given.protos is None else given.protos[index].copy()
    return restore(_kept(given, index, thresholds, normalized), given.head, letterbox, class_names, protos)


def _kept(given: SplitOutput, index: int, thresholds: Thresholds, normalized: bool | None) -> Candidates:
    boxes, scores, extras = given.boxes[index], given.scores[index], given.extras[index]
    if given.layout == "logits":
        predictions = decode_logits(boxes.T, scores.T, extras.T, given.head, given.input_hw, thresholds.conf)
        return select(predictions, given.head, thresholds)
    if _are_fractions(boxes, given.layout) if normalized is None else normalized:
        boxes, extras = _in_pixels(boxes, extras, given.head, given.input_hw)
    if given.layout == "final":
        return survivors(_final_candidates(boxes, scores, extras, given.head, thresholds), given.head, thresholds)
    if given.layout == "corners":
        check_scores(scores)
        return select(Predictions(boxes, scores, extras), given.head, thresholds)
    return select(_decoded(boxes, scores, extras), given.head, thresholds)


def _wanted_classes(given: SplitOutput, classes: Classes | None, names: Sequence[str]) -> tuple[int, ...] | None:
    if given.layout == "final":  # It does not show how many classes the model has.
        count = _MOST_CLASSES
    elif (count := given.scores.shape[2]) != len(names) > 0:
        raise TrtyoloError(f"The output has {count} classes, but class_names has {len(names)}.")
    return None if classes is None else class_ids(classes, names or [str(index) for index in range(count)])


def _are_fractions(boxes: Array, layout: Layout) -> bool:
    """In pixels, anchors spread over the input. Final rows may hold one small box, so they get less room."""
    places, room = (boxes[:, :4], 1.5) if layout == "final" else (boxes[:, :2], 4)
    return not (np.abs(places) > room).any()


def _in_pixels(boxes: Array, extras: Array, head: Head, input_hw: Size) -> tuple[Array, Array]:
    height, width = input_hw
    boxes = boxes * np.array([width, height, width, height, 1][: boxes.shape[1]], np.float32)
    if head.keypoint_shape:
        points, values = head.keypoint_shape
        extras = extras * np.array([width, height, 1][:values] * points, np.float32)
    return boxes, extras


def _decoded(boxes: Array, scores: Array, extras: Array) -> Predictions:
    check_scores(scores)
    centre, size, objectness = np.hsplit(boxes, [2, 4])
    return Predictions(to_corners(centre, size), scores * objectness if objectness.size else scores, extras)


def _final_candidates(boxes: Array, ids: Array, extras: Array, head: Head, limits: Thresholds) -> Candidates:
    xyxy = to_corners(boxes[:, :2], boxes[:, 2:4]) if head.task == "obb" else boxes[:, :4]
    rows = np.flatnonzero((boxes[:, 4] > limits.conf) & np.isfinite(xyxy).all(axis=1))
    rows = rows[np.argsort(-boxes[rows, 4], kind="stable")]
    if limits.agnostic:  # An anchor's classes repeat its box: keep the best.
        rows = rows[np.sort(np.unique(xyxy[rows], axis=0, return_index=True)[1])]
    return Candidates(xyxy[rows], boxes[rows, 4], ids[rows, 0].astype(np.int32), extras[rows])


def _image_shapes(img_shape: Sequence[Any], batch: int) -> tuple[list[Size], bool]:
    """A size for each image, and whether the caller expects a list back."""
    if not (hasattr(img_shape, "__len__") and len(img_shape) and np.ndim(img_shape[0])):
        return [_size(img_shape, "img_shape")] * batch, batch != 1
    if len(img_shape) != batch:
        raise TrtyoloError(f"The output has {batch} images, but img_shape has {len(img_shape)} shapes.")
    return [_size(shape, "img_shape") for shape in img_shape], True


def _size(shape: Sequence[int], name: str) -> Size:
    if np.shape(shape) not in {(2,), (3,)} or min(shape[:2]) < 1:
        raise TrtyoloError(f"{name} is {shape!r}. Give (height, width) in pixels.")
    return int(shape[0]), int(shape[1])
