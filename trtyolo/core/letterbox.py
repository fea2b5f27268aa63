"""Letterbox geometry: how an image sits inside the network's input, and the way back."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal, TypeAlias

import numpy as np

from trtyolo.core.types import Array, Size

USUAL_SIZE = (640, 640)
"""Of a network's input, where nothing says otherwise."""
PAD = 114
"""The grey that YOLO models are trained to ignore."""


Resize: TypeAlias = Literal["letterbox", "centre", "corner", "stretch"]
"""How an image is scaled and placed. All but the last keep its shape.

letterbox   Ultralytics': sides rounded, centred; the way back has a gain for each axis
centre      the same, with one gain for both axes
corner      YOLOX's: sides truncated, padded at the right and bottom, with one gain
stretch     to the whole input
"""


@dataclass(frozen=True, eq=False)
class Letterbox:
    """Hashed by identity, which is quick: `fit` gives the same object for the same sizes."""

    image_hw: Size
    input_hw: Size
    resized_hw: Size
    top: int
    left: int
    gain_xy: tuple[float, float]
    """Input pixels per image pixel, for the way back."""
    pad: int = PAD

    @staticmethod
    @lru_cache(maxsize=1024)
    def fit(image_hw: Size, input_hw: Size, pad: int = PAD, rule: Resize = "letterbox", margin: int = 0) -> "Letterbox":
        """Sides round half to even, and an odd pixel of padding goes bottom or right. `margin` is always padding."""
        gain = min((room - margin) / side for room, side in zip(input_hw, image_hw, strict=True))
        height, width = (max(int(side * gain) if rule == "corner" else round(side * gain), 1) for side in image_hw)
        if rule == "stretch":
            height, width = input_hw
        top, left = _offsets(input_hw, (height, width), rule)
        gain_xy = (gain, gain) if rule in ("centre", "corner") else (width / image_hw[1], height / image_hw[0])
        return Letterbox(image_hw, input_hw, (height, width), top, left, gain_xy, pad)

    def on(self, canvas_hw: Size, rule: Resize) -> "Letterbox":
        """The image at the same scale, on a canvas that holds it with less padding."""
        top, left = _offsets(canvas_hw, self.resized_hw, rule)
        return replace(self, input_hw=canvas_hw, top=top, left=left)

    def apply(self, image: Array, out: Array | None = None) -> Array:
        """The network's view of an HxWx3 uint8 image."""
        import cv2  # Not at the top: the golden decoder needs only the geometry.

        height, width = self.resized_hw
        if out is None:
            out = np.empty((*self.input_hw, 3), np.uint8)
        if self.resized_hw != self.image_hw:
            image = cv2.resize(image, (width, height), interpolation=cv2.INTER_LINEAR)
        out.fill(self.pad)
        out[self.top : self.top + height, self.left : self.left + width] = image
        return out

    def to_image(self, points_xy: Array, clip: bool = False) -> Array:
        """Points in input pixels to image pixels. The last axis is x, y, or several such pairs."""
        offset, gain, low, high = _operands(self, points_xy.shape)
        points = (points_xy - offset) / gain
        return np.minimum(np.maximum(points, low, out=points), high, out=points) if clip else points

    def clip(self, points_xy: Array) -> Array:
        """Points in image pixels, moved inside the image."""
        *_, low, high = _operands(self, points_xy.shape)
        return np.clip(points_xy, low, high)


def _offsets(input_hw: Size, resized_hw: Size, rule: Resize) -> Size:
    return (0, 0) if rule == "corner" else ((input_hw[0] - resized_hw[0]) // 2, (input_hw[1] - resized_hw[1]) // 2)


@lru_cache(maxsize=512)
def _operands(box: Letterbox, shape: tuple[int, ...]) -> list[Array]:
    """The offset, the gain, and the image's corners."""
    pairs = (box.left, box.top), box.gain_xy, (0, 0), box.image_hw[::-1]
    return [_tiled(x, y, shape) for x, y in pairs]


def _tiled(x: float, y: float, shape: tuple[int, ...]) -> Array:
    """On a few boxes, NumPy takes three times as long to broadcast an operand as to use one of their own shape."""
    tiled = np.empty(shape, np.float32)
    tiled[..., 0::2], tiled[..., 1::2] = x, y
    return tiled


def apply_all(frames: Sequence[Array], letterboxes: Sequence[Letterbox], batch: int = 0) -> Array:
    """uint8 NHWC BGR, with black images up to `batch`. The letterboxes share one input size."""
    images = np.empty((max(len(frames), batch), *letterboxes[0].input_hw, 3), np.uint8)
    for frame, letterbox, image in zip(frames, letterboxes, images, strict=False):
        letterbox.apply(frame, out=image)
    images[len(frames) :] = 0
    return images
