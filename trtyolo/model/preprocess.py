"""How a picture becomes a network's input. The graph, the CPU path and the CUDA kernel all follow this record."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from trtyolo.core.letterbox import PAD, Letterbox, Resize, apply_all
from trtyolo.core.types import Array, Size

Channels: TypeAlias = Literal["rgb", "bgr"]


@dataclass(frozen=True)
class Preprocess:
    """Resize and pad, put the channels in order, then take (pixel - mean) / scale. The defaults are Ultralytics'."""

    resize: Resize = "letterbox"
    pad: int = PAD
    channels: Channels = "rgb"
    mean: tuple[float, float, float] = (0.0, 0.0, 0.0)
    scale: tuple[float, float, float] = (255.0, 255.0, 255.0)
    """Both are in the network's own channel order."""
    margin: int = 0
    """Pixels by which the resized image stays short of the input."""

    @property
    def channel_order(self) -> list[int]:
        """For each of the network's channels, its place in a BGR pixel."""
        return ["bgr".index(channel) for channel in self.channels]

    @property
    def pads(self) -> bool:
        return self.resize not in ("stretch", "crop")

    def __str__(self) -> str:
        numbers = {(255.0,) * 3: "0 to 1", (1.0,) * 3: "0 to 255"}.get(self.scale) if not any(self.mean) else None
        mean, scale = (", ".join(f"{value:g}" for value in values) for values in (self.mean, self.scale))
        padding = f", padded with {self.pad}" if self.pads else ""
        return f"{self.channels.upper()}, {numbers or f'less ({mean}) over ({scale})'}; resize {self.resize}{padding}"

    def fit(self, image_hw: Size, input_hw: Size) -> Letterbox:
        return Letterbox.fit(image_hw, input_hw, self.pad, self.resize, self.margin)

    def resize_all(self, frames: Sequence[Array], input_hw: Size, batch: int = 0) -> Array:
        """uint8 NHWC BGR, with black images up to `batch`."""
        return apply_all(frames, [self.fit(frame.shape[:2], input_hw) for frame in frames], batch)

    def normalize(self, images: Array, dtype: DTypeLike = np.float32) -> Array:
        """Resized uint8 NHWC BGR images as float NCHW."""
        planes = images.transpose(0, 3, 1, 2)[:, self.channel_order].astype(np.float32, order="C")
        if any(self.mean):
            planes -= np.array(self.mean, np.float32)[:, None, None]
        planes /= np.array(self.scale, np.float32)[:, None, None]
        return planes.astype(dtype, copy=False)
