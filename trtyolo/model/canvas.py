"""Canvases: inputs that are padded only up to the model's stride, as Ultralytics pads when it runs a `.pt` file.

A frame's own canvas is the frame scaled so that its longer side is the model's size, with its shorter side rounded up
to the stride. At 640, a 16:9 frame's is 384x640.
"""

import math
import re
from collections.abc import Iterable, Sequence
from fractions import Fraction
from functools import lru_cache
from typing import TypeAlias

from trtyolo.core.letterbox import Letterbox
from trtyolo.core.types import Size
from trtyolo.errors import TrtyoloError
from trtyolo.model.preprocess import Preprocess

Canvases: TypeAlias = tuple[Size, ...]
"""Smallest first. All have the same longer side."""

ANY = "any"
_RATIO = re.compile(r"\s*(\d{1,9}(?:\.\d{1,9})?)\s*:\s*(\d{1,9}(?:\.\d{1,9})?)\s*")


def is_shape(word: object) -> bool:
    """Whether a word of `fit` is a ratio or "any". All else is a source."""
    return isinstance(word, str) and (word.lower() == ANY or _RATIO.fullmatch(word) is not None)


def as_ratio(size_hw: Size) -> str:
    return "{1}:{0}".format(*(side // math.gcd(*size_hw) for side in size_hw))


def own_canvas(image_hw: Size, side: int, step: int, preprocess: Preprocess) -> Size:
    height, width = (-(-used // step) * step for used in preprocess.fit(image_hw, (side, side)).resized_hw)
    return height, width


def every_canvas(side: int, step: int) -> Canvases:
    return _ordered(canvas for short in range(step, side + 1, step) for canvas in ((short, side), (side, short)))


def canvases_for(shapes: Sequence[str], side: int, step: int, preprocess: Preprocess) -> Canvases:
    """`shapes` are ratios of width to height, or "any"."""
    if not preprocess.pads:
        how = "stretched" if preprocess.resize == "stretch" else "cropped"
        raise TrtyoloError(f"This model takes its pictures {how}, with no padding to save. Leave out --fit.")
    if side % step:
        nearest = max(round(side / step), 1) * step
        raise TrtyoloError(f"size is {side}, but this model's sides must be multiples of {step}. Try {nearest}.")
    if ANY in map(str.lower, shapes):
        return every_canvas(side, step)
    return _ordered(own_canvas(_as_size(shape), side, step, preprocess) for shape in shapes)


def shapes_of(canvases: Canvases, step: int) -> tuple[str, ...]:
    """The `fit` that gives these canvases again."""
    return (ANY,) if canvases == every_canvas(max(canvases[0]), step) else tuple(map(as_ratio, canvases))


def enclosing(canvases: Canvases) -> Size:
    return max(height for height, _ in canvases), max(width for _, width in canvases)


@lru_cache(maxsize=1024)
def letterbox_on(image_hw: Size, size_hw: Size, canvases: Canvases, preprocess: Preprocess) -> Letterbox:
    """On the smallest canvas that holds the image at full scale, or else on the one that shrinks it least.

    With no canvases, on the whole of `size_hw`.
    """
    if not canvases:
        return preprocess.fit(image_hw, size_hw)
    full = preprocess.fit(image_hw, (side := max(canvases[0]), side))
    for canvas in canvases:
        if canvas[0] >= full.resized_hw[0] and canvas[1] >= full.resized_hw[1]:
            return full.on(canvas, preprocess.resize)
    return max((preprocess.fit(image_hw, canvas) for canvas in canvases), key=lambda box: math.prod(box.resized_hw))


def _as_size(ratio: str) -> Size:
    width, height = map(Fraction, ratio.replace(":", " ").split())
    if not (width and height):
        raise TrtyoloError(f"fit is {ratio!r}. Give width:height with both above 0, such as 16:9.")
    return (width / height).denominator, (width / height).numerator


def _ordered(canvases: Iterable[Size]) -> Canvases:
    return tuple(sorted(set(canvases), key=lambda canvas: (math.prod(canvas), canvas)))
