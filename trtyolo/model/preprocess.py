"""How a picture becomes a network's input. The graph, the CPU path and the CUDA kernel all follow this record."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import DTypeLike

from trtyolo.core.letterbox import PAD, Letterbox
from trtyolo.core.types import Array, Size


@dataclass(frozen=True)
class Preprocess:
    """Resize and pad, put the channels in order, then take (pixel - mean) / scale. The defaults are Ultralytics'."""

    resize: Literal["letterbox"] = "letterbox"
    pad: int = PAD
    channels: Literal["rgb", "bgr"] = "rgb"
    mean: tuple[float, float, float] = (0.0, 0.0, 0.0)
    """In the network's own channel order."""
    scale: float = 255.0

    @property
    def channel_order(self) -> list[int]:
        """For each of the network's channels, its place in a BGR pixel."""
        return ["bgr".index(channel) for channel in self.channels]

    def fit(self, image_hw: Size, input_hw: Size) -> Letterbox:
        return Letterbox.fit(image_hw, input_hw, self.pad)

    def resize_all(self, frames: Sequence[Array], input_hw: Size, batch: int = 0) -> Array:
        """uint8 NHWC BGR, with black images up to `batch`."""
        images = np.empty((max(len(frames), batch), *input_hw, 3), np.uint8)
        for frame, image in zip(frames, images, strict=False):
            self.fit(frame.shape[:2], input_hw).apply(frame, out=image)
        images[len(frames) :] = 0
        return images

    def normalize(self, images: Array, dtype: DTypeLike = np.float32) -> Array:
        """Resized uint8 NHWC BGR images as float NCHW."""
        planes = images.transpose(0, 3, 1, 2)[:, self.channel_order].astype(np.float32, order="C")
        if any(self.mean):
            planes -= np.array(self.mean, np.float32)[:, None, None]
        planes /= np.float32(self.scale)
        return planes.astype(dtype, copy=False)
