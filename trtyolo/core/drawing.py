"""Drawing outlines, masks, keypoints and labels, each in proportion to its object."""

import colorsys
from collections.abc import Sequence
from itertools import pairwise
from typing import TypeAlias

import cv2
import numpy as np

from trtyolo.core.masks import Masks
from trtyolo.core.types import Array

_FONT = cv2.FONT_HERSHEY_SIMPLEX
_SMALLEST_TEXT = 0.32
VISIBLE = 0.5
"""From this visibility up, a keypoint is drawn, and is labelled as seen."""
_MOST_HIDDEN = 0.2
"""The share of another object, or of another label, that a label may cover."""
# COCO's 17 keypoints as chains: head, arms and shoulders, legs and hips, and the two flanks.
_COCO_LIMBS = ([3, 1, 0, 2, 4], [9, 7, 5, 6, 8, 10], [15, 13, 11, 12, 14, 16], [5, 11], [6, 12])

Colour: TypeAlias = tuple[int, int, int]


def draw(
    canvas: Array,
    outlines: Array,
    class_ids: Array,
    labels: Sequence[Sequence[str]],
    masks: Masks | None,
    keypoints: Array | None,
) -> None:
    """[N, 4, 2] outlines, best first. Each object gets the first of its `labels` that there is room for."""
    colours, polygons = list(map(_colour, class_ids.tolist())), outlines.round().astype(np.int32)
    boxes = np.hstack([polygons.min(axis=1), polygons.max(axis=1)])
    # What suits a large object in this picture, and less for a small one.
    sizes = np.sqrt(_areas(boxes)).clip(0, sum(canvas.shape[:2]) / 6)
    weights = np.maximum(np.round(sizes / 100), 1).astype(int).tolist()
    order = range(len(polygons) - 1, -1, -1)
    for index in order if masks is not None else ():
        assert masks is not None
        x1, y1, x2, y2 = masks.windows[index]
        if (patch := canvas[y1:y2, x1:x2]).size:
            tinted = cv2.add(patch >> 1, (*(channel // 2 for channel in colours[index]), 0))
            cv2.copyTo(tinted, masks.window(index).view(np.uint8), patch)
    for index in order:
        cv2.polylines(canvas, [polygons[index]], True, colours[index], weights[index], cv2.LINE_AA)
        if keypoints is not None:
            _draw_keypoints(canvas, keypoints[index], colours[index], weights[index])

    taken = np.vstack([boxes, np.zeros_like(boxes)])  # The objects, then their labels.
    for index, (polygon, size) in enumerate(zip(polygons.tolist(), sizes.tolist(), strict=True)):
        corner, scale = min(polygon, key=lambda point: point[::-1]), max(size / 500, _SMALLEST_TEXT)
        for text in labels[index]:
            if area := _draw_label(canvas, text, corner, scale, colours[index], taken):
                taken[len(boxes) + index] = area
                break


def _areas(xyxy: Array) -> Array:
    return np.maximum(xyxy[:, 2:] - xyxy[:, :2], 0).astype(float).prod(axis=1)


def _colour(class_id: int) -> Colour:
    """Hues a golden angle apart, so that neighbouring classes differ most."""
    red, green, blue = colorsys.hsv_to_rgb((0.33 + class_id * 0.618) % 1, 0.65, 1)
    return round(blue * 255), round(green * 255), round(red * 255)


def _draw_keypoints(canvas: Array, keypoints: Array, colour: Colour, weight: int) -> None:
    seen = {i: (round(x), round(y)) for i, (x, y, v) in enumerate(keypoints.tolist()) if v >= VISIBLE and x + y >= 0}
    for limb in _COCO_LIMBS if len(keypoints) == 17 else ():
        for start, end in pairwise(limb):
            if start in seen and end in seen:
                cv2.line(canvas, seen[start], seen[end], colour, weight, cv2.LINE_AA)
    for point in seen.values():
        cv2.circle(canvas, point, weight + (weight > 1), (255, 255, 255), cv2.FILLED, cv2.LINE_AA)


def _draw_label(
    canvas: Array, text: str, corner: Sequence[int], scale: float, colour: Colour, taken: Array
) -> tuple[int, int, int, int] | None:
    """Above the corner, or else below it. Returns where, or None if it would hide too much of what is `taken`."""
    thickness = max(round(scale * 1.6), 1)
    (width, height), below = cv2.getTextSize(text, _FONT, scale, thickness)
    width, height = width + 4, height + below + 2
    left = max(min(corner[0], canvas.shape[1] - width), 0)
    for top in corner[1] - height, max(corner[1], 0):
        area = left, top, left + width, top + height
        hidden = _areas(np.hstack([np.maximum(taken[:, :2], area[:2]), np.minimum(taken[:, 2:], area[2:])]))
        if top >= 0 and (hidden <= _MOST_HIDDEN * _areas(taken)).all():
            cv2.rectangle(canvas, area[:2], (area[2] - 1, area[3] - 1), colour, cv2.FILLED)
            cv2.putText(canvas, text, (left + 2, area[3] - below), _FONT, scale, (0, 0, 0), thickness, cv2.LINE_AA)
            return area
    return None
