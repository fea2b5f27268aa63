"""What the axes and channels of a stock output mean, told from its shape and values."""

import math
from typing import Literal, TypeAlias

import numpy as np

from trtyolo.core.letterbox import USUAL_SIZE
from trtyolo.core.types import Array, Size
from trtyolo.errors import TrtyoloError

Layout: TypeAlias = Literal["decoded", "objectness", "logits", "final"]
"""The channels of each layout; mask coefficients, keypoints or an angle follow them.

decoded     centre x, centre y, w, h, a score a class (YOLOv8 and later)
objectness  centre x, centre y, w, h, objectness, a score a class (YOLOv5)
logits      4 * reg_max box logits, a logit a class (a head cut at its last convolutions)
final       x1, y1, x2, y2, score, class id (NMS-free heads, and exports with NMS inside)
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
    return not ((values < 0) | (values > 1)).any()


def check_scores(scores: Array) -> None:
    if not _are_scores(scores):
        raise TrtyoloError(
            "The output's class scores are not all between 0 and 1, so other channels must follow them. "
            "Pass protos= for masks, keypoint_shape= for poses or rotated=True; or layout= to decide."
        )
