"""What the axes and channels of a stock output mean, told from its shape and values; and that output as one row
for each anchor, split into boxes, scores and extras.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from trtyolo.core.letterbox import USUAL_SIZE
from trtyolo.core.types import Array, Size
from trtyolo.errors import TrtyoloError
from trtyolo.golden import rtdetr
from trtyolo.model.head import (
    AnchorBased,
    AnchorFree,
    Angle,
    Head,
    Keypoints,
    LogSize,
    MaskCoefficients,
    anchors_by_level,
)

Layout: TypeAlias = Literal["decoded", "objectness", "logits", "final", "corners", "landmarks", "yolox", "rtdetr"]
"""The channels of each layout; mask coefficients, keypoints or an angle follow them.

decoded     centre x, centre y, w, h, a score a class (YOLOv8 and later)
objectness  centre x, centre y, w, h, objectness, a score a class (YOLOv5)
logits      4 * reg_max box logits, a logit a class (a head cut at its last convolutions)
final       x1, y1, x2, y2, score, class id (NMS-free heads, and exports with NMS inside)
corners     x1, y1, x2, y2, a score a class (YOLO-NAS)
landmarks   as objectness, but with the keypoints before the classes (YOLOv5-face)
yolox       YOLOX's undecoded x, y, w, h, then objectness and the classes, as scores or as logits
rtdetr      RT-DETR's centre x, centre y, w, h as fractions; then a score and a class id, or a score a class
"""

USUAL_STRIDES = (8, 16, 32)
_KNOWN_STRIDES = (USUAL_STRIDES, (4, 8, 16, 32), (8, 16, 32, 64), (16, 32))
_V5_ANCHORS_PER_CELL = 3

Grid: TypeAlias = tuple[Size, tuple[int, ...]]
"""An input size and strides."""


def fitting_grids(cells: float, input_hw: Size | None, strides: tuple[int, ...] | None) -> list[Grid]:
    """The grids with that many cells. An input of unknown size is taken to be square."""
    found = []
    for levels in [strides] if strides else _KNOWN_STRIDES:
        side = round(math.sqrt(cells / sum(stride**-2 for stride in levels)))
        height, width = input_hw or (side, side)
        whole = height > 0 and height % max(levels) == width % max(levels) == 0
        if whole and sum((height // stride) * (width // stride) for stride in levels) == cells:
            found.append(((height, width), levels))
    # Two levels is a rarity, and its counts collide with the usual ones.
    return [grid for grid in found if len(grid[1]) > 2] or found


def channels_first(output: Array, input_hw: Size | None, strides: tuple[int, ...] | None) -> bool:
    """Whether a [B, m, n] output has its anchors last."""

    def is_grid(count: int) -> bool:
        return any(fitting_grids(count / per_cell, input_hw, strides) for per_cell in (1, 3))

    _, m, n = output.shape
    if min(m, n) < 5:  # Too few to be channels.
        return m >= 5
    if is_grid(m) != is_grid(n) and max(m, n) == (m if is_grid(m) else n):
        return is_grid(n)
    if _are_scores(output[:, 4]) != _are_scores(output[:, :, 4]):
        return _are_scores(output[:, 4])
    return bool(m < n)


def infer_layout(
    rows: Array, extras: int, was_channels_first: bool, input_hw: Size | None, strides: tuple[int, ...] | None
) -> Layout:
    """The layout of [B, A, channels] rows, whose last `extras` channels are known."""
    count, channels = rows.shape[1:]
    if not _are_scores(rows[..., 4]):
        return "logits"
    if fitting_grids(count, input_hw, strides):
        return "decoded"
    if fitting_grids(count / _V5_ANCHORS_PER_CELL, input_hw, strides):
        if was_channels_first:
            raise TrtyoloError(
                f"{count} anchors may be YOLOv5's, three a cell, or those of a rectangular input. "
                "Pass layout='objectness', or input_shape=(height, width)."
            )
        return "objectness"
    if not was_channels_first and channels == 6 + extras:
        best_first, whole_ids = (np.diff(rows[..., 4]) <= 0).all(), (rows[..., 5] % 1 == 0).all()
        if best_first and whole_ids:
            boxes = rows[..., :4]
            if _are_scores(boxes) and (boxes[..., 2:] < boxes[..., :2]).any(axis=2).mean() > 0.25:
                raise TrtyoloError(
                    "The output's rows are fractions, and many cannot be corners. For RT-DETR's, pass layout='rtdetr'."
                )
            return "final"
    return "decoded"


def infer_grid(count: int, layout: Layout, input_hw: Size | None, strides: tuple[int, ...] | None) -> Grid:
    """The input size, and the strides where the layout needs them."""
    if layout == "final" or (input_hw and layout != "logits"):
        return input_hw or USUAL_SIZE, ()
    cells = count / _V5_ANCHORS_PER_CELL if layout == "objectness" else count
    grids = fitting_grids(cells, input_hw, strides)
    if len(grids) == 1:
        return grids[0]
    # Each cell of the coarsest level brings 1 + 4 + 16 cells, or 85 with a fourth level.
    if layout != "logits" and not grids and cells % 21 and cells % 85:
        return USUAL_SIZE, ()  # Some rows picked from an output, not a whole grid.
    readings = " or ".join(f"{height}x{width} with strides {levels}" for (height, width), levels in grids)
    given = f"{input_hw[0]}x{input_hw[1]}" if input_hw else "square"
    raise TrtyoloError(
        f"{count} anchors fit {readings or f'no {given} input with the usual strides'}. "
        "Pass the network's input_shape=(height, width), and strides=(...) if they are unusual."
    )


def _are_scores(values: Array) -> bool:
    """ONNX Runtime's sigmoid can pass 0 or 1 by a rounding error."""
    return not ((values < -1e-6) | (values > 1 + 1e-6)).any()


def check_scores(scores: Array) -> None:
    if not _are_scores(scores):
        raise TrtyoloError(
            "The output's class scores are not all between 0 and 1, so other channels must follow them. "
            "Pass protos= for masks, keypoint_shape= for poses or rotated=True; or layout= to decide."
        )


class Hints(NamedTuple):
    """What the caller said of the output. See `decode_yolo_output`."""

    input_hw: Size | None
    layout: Layout | None
    strides: tuple[int, ...] | None
    reg_max: int
    anchors: Sequence[Any] | None
    protos: Array | None
    keypoint_shape: tuple[int, int] | None
    rotated: bool


class SplitOutput(NamedTuple):
    boxes: Array
    """[B, A, channels], as are the next two. Objectness, or a final score, counts as part of the box."""
    scores: Array
    """A channel a class; for the final layout, the class id."""
    extras: Array
    protos: Array | None
    layout: Layout
    head: Head
    input_hw: Size


def split_output(output: Array | Sequence[Array], hints: Hints) -> SplitOutput:
    arrays, protos = _separate(output, hints.protos)
    head, extras = _task(hints, protos)
    layout: Layout = "logits"
    if hints.layout == "rtdetr":
        rows, input_hw = arrays[0].reshape(-1, *arrays[0].shape[-2:]), hints.input_hw or USUAL_SIZE
        rows, layout = (rtdetr.with_corners(rows), "final") if rtdetr.has_final_rows(rows) else (rows, "decoded")
        head = replace(head, selection="top_pairs" if layout == "final" else "top_anchors")
    elif arrays[0].ndim > 3:
        rows, input_hw, head = _flatten_grids(arrays, hints, head, extras)
    else:
        if hints.layout == "corners" and len(arrays) == 2:  # Boxes and scores come apart.
            arrays = [np.concatenate(sorted(arrays, key=lambda array: array.shape[-1] != 4), axis=-1)]
        rows = arrays[0][None] if arrays[0].ndim == 2 else arrays[0]
        if transposed := hints.layout != "final" and channels_first(rows, hints.input_hw, hints.strides):
            rows = rows.transpose(0, 2, 1)
        if rows.shape[2] < 5:
            raise TrtyoloError(f"An output of shape {arrays[0].shape} has no room for a box and a score.")
        layout = hints.layout or infer_layout(rows, extras, transposed, hints.input_hw, hints.strides)
        cells = rows.shape[1]
        if layout == "yolox" or (hints.anchors is not None and not _follow_the_grid(rows)):
            rows, head = _joined_grids(rows, hints, head)
            layout, cells = "logits", cells // head.anchors_per_cell
        elif layout == "landmarks":
            rows = np.concatenate([rows[..., :5], rows[..., 5 + extras :], rows[..., 5 : 5 + extras]], axis=2)
            layout = "objectness"
        elif hints.layout is None and layout in ("decoded", "objectness") and not _follow_the_grid(rows):
            raise TrtyoloError(
                "The output's boxes do not follow its grid, so it is not decoded. For YOLOX's, pass layout='yolox'; "
                "for YOLOv5's, the model's anchors=[...]. Or pass layout= to have it read as it is."
            )
        input_hw, strides = infer_grid(cells, layout, hints.input_hw, hints.strides)
        head = replace(head, strides=strides, selection="top_pairs" if layout == "final" else "nms")

    first_score = {
        "decoded": 4,
        "corners": 4,
        "logits": 4 * hints.reg_max if isinstance(head.boxes, AnchorFree) else 5,
    }.get(layout, 5)
    first_extra = rows.shape[2] - extras
    if first_extra <= first_score or (layout == "final" and first_extra != 6):
        raise TrtyoloError(
            f"{rows.shape[2]} channels do not fit the '{layout}' layout of a {head.task} model. "
            "Pass layout=, reg_max=, protos=, keypoint_shape= or rotated= to say what they hold."
        )
    boxes, scores, rest = np.split(rows, [first_score, first_extra], axis=2)
    return SplitOutput(boxes, scores, rest, protos, layout, head, input_hw)


def _follow_the_grid(rows: Array) -> bool:
    """False if a whole grid's boxes all lie within a few units, and yet do not move down as its rows do."""
    down = rows[0, : rows.shape[1] // 5, 1]
    whole = any(fitting_grids(rows.shape[1] / per_cell, None, None) for per_cell in (1, _V5_ANCHORS_PER_CELL))
    if not (
        whole and len(down) > 100 and np.all(down != 0) and down.std() > 0 and np.median(np.abs(rows[0, :, :2])) < 4
    ):
        return True
    return bool(np.corrcoef(down, np.arange(len(down)))[0, 1] > 0.7)


def _joined_grids(rows: Array, hints: Hints, head: Head) -> tuple[Array, Head]:
    """The logits of YOLOX's or YOLOv5's grids, which were joined into rows, perhaps after a sigmoid."""
    first = 4 if hints.anchors is None else 0
    if _are_scores(rows[..., first:]):
        scores = rows[..., first:].astype(np.float64).clip(0, 1)
        with np.errstate(divide="ignore"):
            rows = np.concatenate([rows[..., :first], np.log(scores) - np.log1p(-scores)], axis=2).astype(np.float32)
    if hints.anchors is None:
        return rows, replace(head, boxes=LogSize())
    return rows, replace(head, boxes=AnchorBased(anchors_by_level(hints.anchors, len(hints.strides or USUAL_STRIDES))))


def _task(hints: Hints, protos: Array | None) -> tuple[Head, int]:
    """The head as far as the hints tell it, and how many channels follow its class scores."""
    dfl = hints.reg_max > 1  # YOLO26 dropped DFL, and changed how angles and keypoints are coded.
    head = Head(0, (), AnchorFree(tuple(range(hints.reg_max)) if dfl else ()))
    if protos is not None:
        return replace(head, extras=MaskCoefficients()), protos.shape[1]
    if hints.keypoint_shape:
        points, values = hints.keypoint_shape
        coding = Keypoints((points, values)) if dfl else Keypoints((points, values), gain=1.0, offset=0.5)
        return replace(head, extras=coding), points * values
    return (replace(head, extras=Angle(sigmoid=dfl)), 1) if hints.rotated else (head, 0)


def _separate(output: Array | Sequence[Array], protos: Array | None) -> tuple[list[Array], Array | None]:
    """The head's arrays, and the prototypes if they came along."""
    try:
        parts = output if isinstance(output, list | tuple) and np.ndim(output[0]) >= 3 else [output]
        arrays = [np.asarray(part, np.float32) for part in parts]
    except (TypeError, ValueError, IndexError):
        raise TrtyoloError("output is not an array of numbers. Pass what the model returned.") from None
    if arrays[0].ndim < 2:
        raise TrtyoloError(f"output has shape {arrays[0].shape}. Pass the model's whole [B, C, A] output.")
    if protos is None and [array.ndim for array in arrays] == [3, 4]:
        protos = arrays.pop()
    if protos is not None:
        protos = np.asarray(protos, np.float32).reshape(-1, *np.shape(protos)[-3:])
    return arrays, protos


def _join_branches(grids: list[Array], hints: Hints, extras: int) -> list[Array]:
    """An anchor-free head's logits as one grid a stride, boxes first."""
    sizes = {grid.shape[2:] for grid in grids}
    if any(grid.ndim != 4 for grid in grids) or (len(sizes) == len(grids) and hints.layout != "logits"):
        raise TrtyoloError(
            "Raw grids do not show how they are decoded. For YOLOv5's, pass the model's anchors=[...]; "
            "for those of later heads, layout='logits'."
        )
    grids = sorted(grids, key=lambda grid: grid.shape[1] != 4 * hints.reg_max)
    levels = [[grid for grid in grids if grid.shape[2:] == size] for size in sizes]
    widths = [grid.shape[1] for grid in levels[0]]
    fits = len(widths) == 1 or (widths[0] == 4 * hints.reg_max and widths[2:] in ([], [extras]))
    if not fits or len({tuple(grid.shape[:2] for grid in level) for level in levels}) > 1:
        raise TrtyoloError(
            f"Grids of shapes {[grid.shape for grid in grids]} are not {4 * hints.reg_max} box channels and the "
            "classes for each stride. Pass only those, with reg_max=1 for YOLO26."
        )
    return [np.concatenate(level, axis=1) for level in levels]


def _flatten_grids(grids: list[Array], hints: Hints, head: Head, extras: int) -> tuple[Array, Size, Head]:
    """[B, na * channels, h, w] or [B, na, h, w, channels] grids as [B, A, channels] rows."""
    if hints.anchors is None:
        grids = _join_branches(grids, hints, extras)
    else:
        head = replace(head, boxes=AnchorBased(anchors_by_level(hints.anchors, len(grids))))
    grids, input_hw, strides = sorted(grids, key=lambda grid: -grid.shape[2]), hints.input_hw, hints.strides
    per_cell, finest = head.anchors_per_cell, strides[0] if strides else 8
    if any(grid.shape[1] % per_cell if grid.ndim == 4 else grid.shape[1] != per_cell for grid in grids):
        raise TrtyoloError(f"Grids of shape {grids[0].shape} do not hold {per_cell} anchor boxes a cell.")
    if input_hw is None and strides is None and len(grids) != 3:
        raise TrtyoloError(f"{len(grids)} grids do not tell the input size. Pass input_shape=(height, width).")
    input_hw = input_hw or (grids[0].shape[2] * finest, grids[0].shape[3] * finest)
    levels = []
    for grid in grids:
        if grid.ndim == 4:
            grid = np.moveaxis(grid.reshape(len(grid), per_cell, -1, *grid.shape[2:]), 2, -1)
        levels.append(grid.reshape(len(grid), -1, grid.shape[-1]))
    strides = tuple(input_hw[0] // grid.shape[2] for grid in grids)
    return np.concatenate(levels, axis=1), input_hw, replace(head, strides=strides)
