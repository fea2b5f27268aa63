"""Which source pixels OpenCV's INTER_LINEAR blends, and by how much, in the layout that `letterbox.cu` reads.

Output position i samples the source at p = (i + 0.5) * source / resized - 0.5, from floor(p) and its
neighbour. So a shrink by more than 2 skips rows, and one by an odd whole number reads a single row of each
group. Rows that are never read are never uploaded.

A shrink by an even whole number reads only the middle 2x2 pixels of each block. From 6 up, as from 4K to 640, it
pays to skip columns too: each pair of pixels is copied as one 8-byte word, which NumPy does faster than 6 bytes.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from trtyolo.core.letterbox import Letterbox
from trtyolo.core.types import Array, Size

_TAP = np.dtype([("index", np.int32, 2), ("weight", np.int16, 2)])
_ONE = 2048
WORD = np.dtype(np.uint64)


def source_dtype(size_hw: Size) -> np.dtype[Any]:
    """The kernel's `Source` and the taps that follow it. All zeros stands for an image of padding alone."""
    header = [("blue", np.uint64), ("steps", np.int64, 3)]
    return np.dtype([*header, ("taps", _TAP, (sum(size_hw),))], align=True)


class Sampling(NamedTuple):
    rows: Array
    """The frame's rows that the resize reads, ascending."""
    taps: Array
    """A tap for each output row, counting in `rows`, then one for each output column."""


def _axis_taps(source: int, resized: int, snap_edges: bool) -> Array:
    # The order of operations and the step down to float32 are OpenCV's: either changes some weights.
    position = ((np.arange(resized) + 0.5) * (1 / (resized / source)) - 0.5).astype(np.float32)
    if snap_edges:
        position = position.clip(0, source - 1)
    first = np.floor(position)
    fraction = position - first
    weight = np.rint(np.stack([1 - fraction, fraction], axis=1) * _ONE)
    index = (first.astype(np.intp)[:, None] + (0, 1)).clip(0, source - 1)
    taps = np.empty(resized, _TAP)
    taps["weight"] = weight
    taps["index"] = np.where(weight == 0, index[:, ::-1], index)
    return taps


@functools.lru_cache(maxsize=256)
def sampling(letterbox: Letterbox, every_row: bool = False) -> Sampling:
    """`every_row` is for a frame that is on the device whole."""
    (height, width), (resized_height, resized_width) = letterbox.image_hw, letterbox.resized_hw
    # Past the edge OpenCV gives a column all the weight, but blends a row with itself, which rounds lower.
    down = _axis_taps(height, resized_height, snap_edges=False)
    across = _axis_taps(width, resized_width, snap_edges=True)
    rows = np.arange(height) if every_row else np.unique(down["index"]).astype(np.intp)
    down["index"] = np.searchsorted(rows, down["index"])

    taps = np.zeros(sum(letterbox.input_hw), _TAP)
    taps[letterbox.top :][:resized_height] = down
    taps[letterbox.input_hw[0] + letterbox.left :][:resized_width] = across
    return Sampling(rows, taps)


def reads_pairs(letterbox: Letterbox) -> bool:
    (height, width), block = letterbox.resized_hw, letterbox.image_hw[0] // letterbox.resized_hw[0]
    return block >= 6 and block % 2 == 0 and letterbox.image_hw == (block * height, block * width)


def pair_taps(letterbox: Letterbox) -> Array:
    """The taps for rows of words. Columns count in bytes."""
    taps, width = sampling(letterbox).taps.copy(), letterbox.resized_hw[1]
    taps["index"][letterbox.input_hw[0] + letterbox.left :][:width] = WORD.itemsize * np.arange(width)[:, None] + (0, 3)
    return taps


def pairs_of(frame: Array, shape: tuple[int, ...]) -> Array:
    """A contiguous frame's [resized height, 2, resized width] words, as a view."""
    block, pitch = len(frame) // shape[0], frame.strides[0]
    return np.ndarray(shape, WORD, frame, (block // 2 - 1) * (pitch + 3), (block * pitch, pitch, block * 3))
