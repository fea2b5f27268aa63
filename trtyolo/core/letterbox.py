"""Letterbox geometry: how an image sits inside the network's input, and the way back."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal, TypeAlias

import numpy as np

from trtyolo.core.types import Array, Size
from trtyolo.errors import TrtyoloError

USUAL_SIZE = (640, 640)
"""Of a network's input, where nothing says otherwise."""
PAD = 114
"""The grey that YOLO models are trained to ignore."""
_LONGEST_WHOLE = 16
"""A sliver that would grow this many times longer has only its middle resized, which can differ by a level."""

Resize: TypeAlias = Literal["letterbox", "centre", "corner", "stretch", "crop"]
"""How an image is scaled and placed. The first three keep its shape, and pad it.

letterbox   Ultralytics': sides rounded, centred; the way back has a gain for each axis
centre      the same, with one gain for both axes
corner      YOLOX's: sides truncated, padded at the right and bottom, with one gain
stretch     to the whole input
crop        a classifier's: scaled with antialiasing until it covers a square input, which takes its middle; or
            stretched, with antialiasing, to an input that is not square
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
    antialias: bool = False
    """It is resized as Pillow does it. Only then can it overhang the input, with `top` or `left` below zero."""

    @staticmethod
    @lru_cache(maxsize=1024)
    def fit(image_hw: Size, input_hw: Size, pad: int = PAD, rule: Resize = "letterbox", margin: int = 0) -> "Letterbox":
        """Sides round half to even, and an odd pixel of padding goes bottom or right. `margin` is always padding."""
        if rule == "crop":
            return _centre_crop(image_hw, input_hw)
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
        if self.antialias:
            out[...] = self._antialiased(image)
            return out
        if self.resized_hw != self.image_hw:
            image = cv2.resize(image, (width, height), interpolation=cv2.INTER_LINEAR)
        out.fill(self.pad)
        out[self.top : self.top + height, self.left : self.left + width] = image
        return out

    @property
    def down_first(self) -> bool:
        """Which pass of an antialiased resize is rounded first. This is Pillow 13's rule, kept with any release."""
        down, across = (side - resized for side, resized in zip(self.image_hw, self.resized_hw, strict=True))
        return down > max(2 * across, 0)

    def _antialiased(self, image: Array) -> Array:
        from PIL import Image

        (height, width), (gain_x, gain_y) = self.input_hw, self.gain_xy
        x, y, picture = -self.left, -self.top, Image.fromarray(np.ascontiguousarray(image))
        if max(self.resized_hw) <= _LONGEST_WHOLE * max(*self.input_hw, *self.image_hw):
            # A pass along one axis leaves the other alone, so each can be cropped as soon as it is done.
            for down in self.down_first, not self.down_first:
                size = (picture.width, self.resized_hw[0]) if down else (self.resized_hw[1], picture.height)
                kept = (0, y, size[0], y + height) if down else (x, 0, x + width, size[1])
                picture = picture.resize(size, Image.Resampling.BILINEAR).crop(kept)
            return np.asarray(picture)
        middle = (
            x / gain_x,
            y / gain_y,
            min((x + width) / gain_x, picture.width),
            min((y + height) / gain_y, picture.height),
        )
        return np.asarray(picture.resize((width, height), Image.Resampling.BILINEAR, middle))

    def to_image(self, points_xy: Array, clip: bool = False) -> Array:
        """Points in input pixels to image pixels. The last axis is x, y, or several such pairs."""
        offset, gain, low, high = _operands(self, points_xy.shape)
        points = (points_xy - offset) / gain
        return np.minimum(np.maximum(points, low, out=points), high, out=points) if clip else points

    def clip(self, points_xy: Array) -> Array:
        """Points in image pixels, moved inside the image."""
        *_, low, high = _operands(self, points_xy.shape)
        return np.clip(points_xy, low, high)


def refuse_crop(rule: Resize | None) -> None:
    if rule == "crop":
        raise TrtyoloError("resize is 'crop', which is for classifiers: it would hide objects. Choose another rule.")


def _centre_crop(image_hw: Size, input_hw: Size) -> Letterbox:
    """The longer side is truncated, and the offset rounds half to even."""
    height, width = input_hw
    if height == width:
        height, width = (input_hw[0] * side // min(image_hw) for side in image_hw)
    top, left = -round((height - input_hw[0]) / 2), -round((width - input_hw[1]) / 2)
    gain_xy = width / image_hw[1], height / image_hw[0]
    return Letterbox(image_hw, input_hw, (height, width), top, left, gain_xy, antialias=True)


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
