"""Annotated pictures."""

import colorsys
import os
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import cv2
import numpy as np

from trtyolo.core.files import atomic_write
from trtyolo.core.types import Array, PathLike
from trtyolo.detections import Detections, outlines
from trtyolo.errors import TrtyoloError

_FONT = cv2.FONT_HERSHEY_SIMPLEX
_WRITABLE = {".jpg", ".jpeg", ".png", ".webp", ".tif", ".tiff", ".bmp"}
_VISIBLE = 0.5
# COCO's 17 keypoints as chains: head, arms and shoulders, legs and hips, and the two flanks.
_COCO_LIMBS = ([3, 1, 0, 2, 4], [9, 7, 5, 6, 8, 10], [15, 13, 11, 12, 14, 16], [5, 11], [6, 12])

Colour = tuple[int, int, int]


def annotate(image: Array, found: Detections) -> Array:
    """A copy of the BGR image with the detections drawn on it, the best on top."""
    canvas = np.array(image, order="C")
    weight = max(round(sum(image.shape[:2]) / 600), 1)
    order = [(index, _colour(class_id)) for index, class_id in enumerate(found.class_id.tolist())][::-1]
    if found.masks is not None:
        for index, colour in order:
            x1, y1, x2, y2 = found.masks.windows[index]
            patch = canvas[y1:y2, x1:x2]
            tinted = cv2.add(patch >> 1, (*(channel // 2 for channel in colour), 0))
            cv2.copyTo(tinted, found.masks.window(index).view(np.uint8), patch)
    polygons = outlines(found).round().astype(np.int32)
    names = found.class_name
    if found.track_id is not None:
        names = [name if one < 0 else f"#{one} {name}" for name, one in zip(names, found.track_id, strict=True)]
    for index, colour in order:
        cv2.polylines(canvas, [polygons[index]], True, colour, weight, cv2.LINE_AA)
        if found.keypoints is not None:
            _draw_keypoints(canvas, found.keypoints[index], colour, weight)
    for index, colour in order:  # Last, so that no outline strikes one through.
        x, y = min(polygons[index].tolist(), key=lambda point: point[::-1])
        _draw_label(canvas, f"{names[index]} {found.confidence[index]:.2f}", x, y, colour, weight)
    return canvas


def save_annotated(image: Array, found: Detections, path: PathLike) -> None:
    written, encoded = cv2.imencode(Path(path).suffix, annotate(image, found))
    if not written:
        raise TrtyoloError(f"Cannot write {path}: the picture is too large for its format. Give a PNG source.")
    with atomic_write(path) as file:
        file.write(encoded.data)


def picture_paths(files: Sequence[Path], folder: Path) -> dict[Path, Path]:
    """Where each file's picture goes. Folders below the sources' common one are kept, so no names clash."""
    absolute = [Path(os.path.abspath(file)) for file in files]
    root = os.path.commonpath([file.parent for file in absolute])
    paths = [folder / file.relative_to(root) for file in absolute]
    writable = [path if path.suffix.lower() in _WRITABLE else Path(f"{path}.jpg") for path in paths]
    return dict(zip(files, writable, strict=True))


def _colour(class_id: int) -> Colour:
    """Hues a golden angle apart, so that neighbouring classes differ most."""
    red, green, blue = colorsys.hsv_to_rgb((0.33 + class_id * 0.618) % 1, 0.65, 1)
    return round(blue * 255), round(green * 255), round(red * 255)


def _draw_keypoints(canvas: Array, keypoints: Array, colour: Colour, weight: int) -> None:
    seen = {i: (round(x), round(y)) for i, (x, y, v) in enumerate(keypoints.tolist()) if v >= _VISIBLE and x + y >= 0}
    for limb in _COCO_LIMBS if len(keypoints) == 17 else ():
        for start, end in pairwise(limb):
            if start in seen and end in seen:
                cv2.line(canvas, seen[start], seen[end], colour, weight, cv2.LINE_AA)
    for point in seen.values():
        cv2.circle(canvas, point, weight + 1, (255, 255, 255), cv2.FILLED, cv2.LINE_AA)


def _draw_label(canvas: Array, text: str, x: int, y: int, colour: Colour, weight: int) -> None:
    scale, thickness = 0.2 + weight / 8, (weight + 1) // 2
    (width, height), below = cv2.getTextSize(text, _FONT, scale, thickness)
    x, y = max(min(x, canvas.shape[1] - width - 4), 0), max(y, height + below + 2)
    cv2.rectangle(canvas, (x, y - height - below - 2), (x + width + 4, y), colour, cv2.FILLED)
    cv2.putText(canvas, text, (x + 2, y - below), _FONT, scale, (0, 0, 0), thickness, cv2.LINE_AA)
