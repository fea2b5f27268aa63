"""Letterbox geometry: how an image sits inside the network's input, and the way back."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from trtyolo.core.types import Array, Size

USUAL_SIZE = (640, 640)
"""Of a network's input, where nothing says otherwise."""
PAD = 114
"""The grey that YOLO models are trained to ignore."""


@dataclass(frozen=True)
class Letterbox:
    image_hw: Size
    input_hw: Size
    resized_hw: Size
    top: int
    left: int
    pad: int = PAD

    @staticmethod
    @lru_cache(maxsize=1024)
    def fit(image_hw: Size, input_hw: Size, pad: int = PAD) -> "Letterbox":
        """Scale to fit and centre. Sides round half to even; an odd pixel of padding goes bottom or right."""
        gain = min(input_hw[0] / image_hw[0], input_hw[1] / image_hw[1])
        height, width = (max(round(side * gain), 1) for side in image_hw)
        top, left = (input_hw[0] - height) // 2, (input_hw[1] - width) // 2
        return Letterbox(image_hw, input_hw, (height, width), top, left, pad)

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

    def to_image(self, points_xy: Array) -> Array:
        """Points in input pixels to image pixels. The last axis is x, y, or several such pairs."""
        offset, gain = _placement(self.top, self.left, self.resized_hw, self.image_hw, points_xy.shape)
        return (points_xy - offset) / gain

    def clip(self, points_xy: Array) -> Array:
        """Points in image pixels, moved inside the image."""
        low, high = _limits(self.image_hw, points_xy.shape)
        return np.minimum(np.maximum(points_xy, low), high)


@lru_cache(maxsize=512)
def _placement(top: int, left: int, resized_hw: Size, image_hw: Size, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """The offset, and input pixels per image pixel. The axes differ a little, because the sides were rounded."""
    return _tiled(left, top, shape), _tiled(resized_hw[1] / image_hw[1], resized_hw[0] / image_hw[0], shape)


@lru_cache(maxsize=512)
def _limits(image_hw: Size, shape: tuple[int, ...]) -> tuple[Array, Array]:
    return _tiled(0, 0, shape), _tiled(image_hw[1], image_hw[0], shape)


def _tiled(x: float, y: float, shape: tuple[int, ...]) -> Array:
    """On a few boxes, NumPy takes three times as long to broadcast an operand as to use one of their own shape."""
    tiled = np.empty(shape, np.float32)
    tiled[..., 0::2], tiled[..., 1::2] = x, y
    return tiled
