"""A video frame as its decoder left it, and how that becomes the picture that a player shows."""

import threading
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple

import cv2
import numpy as np

from trtyolo.core.types import Array, Size

if TYPE_CHECKING:
    import av

CHROMA_SHIFTS = {
    **dict.fromkeys(["yuv420p", "yuvj420p", "nv12", "cuda"], (1, 1)),
    **dict.fromkeys(["yuv422p", "yuvj422p"], (0, 1)),
    **dict.fromkeys(["yuv444p", "yuvj444p"], (0, 0)),
}
"""The formats that the letterbox kernel reads: a pixel's chroma is at its row and column shifted right by these."""
LUMA_WEIGHTS = {
    1: (0.2126, 0.0722),
    **dict.fromkeys([2, 5, 6], (0.299, 0.114)),
    4: (0.30, 0.11),
    7: (0.212, 0.087),
    9: (0.2627, 0.0593),
}
"""Red's and blue's, by H.273's number for the matrix. Where a stream names none (2), FFmpeg takes BT.601."""
FULL_RANGE = 2
_LEAST_STRETCHED_HEIGHT = 720
"""The kernel resizes once where a picture is resized twice. Below this, that can change more boxes than FP16 does."""

_per_thread = threading.local()


class Nvdec(NamedTuple):
    """The GPU to decode on, and what makes the runtime's context current there."""

    gpu: int
    context: AbstractContextManager[None]


class Display(NamedTuple):
    """From the stored pixels to the picture: transpose, then flip, then stretch to `size_hw`."""

    size_hw: Size
    transposed: bool = False
    flip_rows: bool = False
    flip_columns: bool = False


class YuvLayout(NamedTuple):
    """All that frames must have in common to be read in the same way."""

    display: Display
    stored_hw: Size
    format: str
    """FFmpeg's name. "cuda" is NV12 on a GPU."""
    pitches: tuple[int, ...]
    chroma_offset: int
    """On a GPU, the bytes from the luma plane to the chroma plane."""
    matrix: int
    full_range: bool


class YuvFrame:
    """8-bit YUV planes, on the host or a GPU. The decoder does not reuse their memory while this lives."""

    __slots__ = ("_image", "address", "decoded", "layout", "planes", "shape")

    def __init__(self, decoded: "av.VideoFrame", display: Display) -> None:
        self.decoded, self.shape = decoded, (*display.size_hw, 3)
        self.planes: tuple[Any, ...] = decoded.planes
        name, pitches = decoded.format.name, tuple(plane.line_size for plane in self.planes)
        full_range = decoded.color_range == FULL_RANGE or name.startswith("yuvj")
        self.address = self.planes[0].buffer_ptr if name == "cuda" else 0
        """Of the luma plane, if that is on a GPU."""
        offset = self.address and self.planes[1].buffer_ptr - self.address
        stored_hw = decoded.height, decoded.width
        self.layout = YuvLayout(display, stored_hw, name, pitches, offset, decoded.colorspace, full_range)
        self._image: Array | None = None

    @property
    def strides(self) -> YuvLayout:
        """As with an array, frames of one shape and strides lie in memory alike."""
        return self.layout

    def __array__(self, dtype: object = None, copy: object = None) -> Array:
        """The BGR picture, made on first use."""
        if self._image is None:
            self._image = to_bgr(self.decoded, self.layout.display)
        return self._image

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (np.asarray(self),)


def pixels_of(decoded: "av.VideoFrame", display: Display) -> YuvFrame | Array:
    """What the kernel cannot read, such as 10 bits or RGB, is converted now."""
    name, stretched = decoded.format.name, display.size_hw[not display.transposed] != decoded.width
    small = stretched and decoded.height < _LEAST_STRETCHED_HEIGHT and name != "cuda"
    if name in CHROMA_SHIFTS and decoded.colorspace in LUMA_WEIGHTS and not small:
        frame = YuvFrame(decoded, display)
        if min(pitches := frame.layout.pitches) > 0 and pitches[1] == pitches[-1]:
            return frame
    return to_bgr(decoded, display)


def to_bgr(decoded: "av.VideoFrame", display: Display) -> Array:
    if not hasattr(_per_thread, "reformatter"):
        from av.video.reformatter import VideoReformatter

        _per_thread.reformatter = VideoReformatter()
    # Nearest chroma, as in the kernel. The colours are named since PyAV 17 loses them as it downloads a frame.
    image = _per_thread.reformatter.reformat(
        decoded,
        format="bgr24",
        src_colorspace=decoded.colorspace,
        src_color_range=decoded.color_range,
        interpolation="POINT",
        threads=1,
    ).to_ndarray()
    if display.transposed:
        image = cv2.transpose(image)
    if display.flip_rows or display.flip_columns:
        image = cv2.flip(image, int(display.flip_columns) - 2 * (display.flip_rows and display.flip_columns))
    if image.shape[:2] != display.size_hw:
        image = cv2.resize(image, display.size_hw[::-1])
    return np.require(image, requirements=["C", "W"])
