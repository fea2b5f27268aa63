"""Instance masks, kept as prototypes and coefficients until someone asks for pixels.

A mask is where its logits, brought to the image's size, are positive inside its box. The padding can end inside
a prototype pixel, so the logits are first enlarged just enough to cut it off whole, and then resized. Both steps
are bilinear and separable, which makes each image pixel a weighted sum of four rows and four columns.
"""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from trtyolo.core.letterbox import Letterbox
from trtyolo.core.types import Array, Size

_STRIP = 2**16
"""Pixels enlarged at a time. So few stay in the CPU's cache, and depend on only a few rows of the prototypes."""


@dataclass(frozen=True)
class Masks:
    protos: Array
    """[M, h, w], covering the network's whole input, padding included."""
    coefficients: Array
    """[N, M]"""
    windows: Array
    """[N, 4] integer x1, y1, x2, y2: the image pixels inside each box, ends excluded."""
    letterbox: Letterbox

    def __getitem__(self, rows: Array) -> "Masks":
        return replace(self, coefficients=self.coefficients[rows], windows=self.windows[rows])

    def window(self, index: int, step: int = 1) -> Array:
        """One mask inside its window, at the image's pixels whose x and y are multiples of `step`."""
        x1, y1, x2, y2 = self.spans(index, step).tolist()
        mask = np.zeros((max(y2 - y1, 0), max(x2 - x1, 0)), bool)
        if not mask.size:
            return mask
        down, across = (_Resize.of(self.letterbox, self.protos.shape[1:], axis, step) for axis in (0, 1))
        rows, columns = down.reads(y1, y2), across.reads(x1, x2)
        logits = np.tensordot(self.coefficients[index], self.protos[:, rows, columns], 1)
        if not (logits > 0).any():  # No mean of them can be positive.
            return mask
        wide = logits @ across.weights[x1:x2, columns].T
        height = max(_STRIP // mask.shape[1], 1)
        for top in range(y1, y2, height):
            bottom = min(top + height, y2)
            band = down.reads(top, bottom)
            strip = down.weights[top:bottom, band] @ wide[band.start - rows.start : band.stop - rows.start]
            np.greater(strip, 0, out=mask[top - y1 : bottom - y1])
        return mask

    def spans(self, index: int, step: int) -> Array:
        """x1, y1, x2, y2 of `window`, counted in steps."""
        return -(-self.windows[index] // step)

    def full(self) -> Array:
        """[N, H, W] bool."""
        masks = np.zeros((len(self.windows), *self.letterbox.image_hw), bool)
        for index, (x1, y1, x2, y2) in enumerate(self.windows):
            masks[index, y1:y2, x1:x2] = self.window(index)
        return masks

    def occupied(self) -> Array:
        """Which masks have any pixel. A few samples settle most, and a coarse grid nearly all the rest."""
        start, extent = self.windows[:, :2, None], (self.windows[:, 2:] - self.windows[:, :2])[:, :, None]
        x, y = (start + extent * np.array([[2, 1, 3, 1, 3], [2, 1, 1, 3, 3]]) // 4).transpose(1, 0, 2)
        (rows, down), (columns, across) = (
            _taps(self.letterbox, self.protos.shape[1:], axis, pixels) for axis, pixels in enumerate([y, x])
        )
        near = self.protos[:, rows[..., :, None], columns[..., None, :]]  # [M, N, samples, 4, 4]
        logits = np.einsum("nsi,nsij,nsj->ns", down, np.einsum("nm,mnsij->nsij", self.coefficients, near), across)
        occupied: Array = (logits > 1e-3).any(axis=1) & (extent > 0).all(axis=(1, 2))
        step = max(max(self.letterbox.image_hw) // max(self.protos.shape[1:]), 1)
        for index in np.flatnonzero(~occupied).tolist():
            occupied[index] = self.window(index, step).any() or self.window(index).any()
        return occupied


class _Resize(NamedTuple):
    """From prototype pixels to every `step`th image pixel, along one axis."""

    sources: Array
    weights: Array
    """[image pixels, prototype pixels]"""

    @staticmethod
    @lru_cache(maxsize=8)
    def of(box: Letterbox, protos_hw: Size, axis: int, step: int) -> "_Resize":
        sources, taps = _taps(box, protos_hw, axis, np.arange(0, box.image_hw[axis], step))
        weights = np.zeros((len(sources), protos_hw[axis]), np.float32)
        np.add.at(weights, (np.arange(len(sources))[:, None], sources), taps)
        return _Resize(sources, weights)

    def reads(self, start: int, stop: int) -> slice:
        """The prototype pixels that make a run of image pixels."""
        return slice(self.sources.item(start, 0), self.sources.item(stop - 1, -1) + 1)


def _taps(box: Letterbox, protos_hw: Size, axis: int, pixels: Array) -> tuple[Array, Array]:
    """For image pixels along one axis, the [..., 4] prototype pixels that make each, and their weights."""
    cell = max(box.input_hw[axis] // protos_hw[axis], 1)
    fine = math.gcd(cell, box.top, box.left, *box.resized_hw)  # An enlarged pixel, in input pixels.
    start, length = (box.top, box.left)[axis] // fine, box.resized_hw[axis] // fine
    enlarged, outer = _bilinear(pixels, length / box.image_hw[axis], length)
    source, inner = _bilinear(start + enlarged, fine / cell, protos_hw[axis])
    weights = (outer[..., None] * inner).astype(np.float32)
    return source.reshape(*pixels.shape, 4), weights.reshape(*pixels.shape, 4)


def _bilinear(pixels: Array, scale: float, length: int) -> tuple[Array, Array]:
    """The [..., 2] source pixels around each pixel's centre, and their weights."""
    position = np.clip((pixels + 0.5) * scale - 0.5, 0, length - 1)
    before = position.astype(np.intp)
    after = position - before
    return np.stack([before, np.minimum(before + 1, length - 1)], -1), np.stack([1 - after, after], -1)
