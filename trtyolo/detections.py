"""What was found in one image."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from trtyolo.core.masks import Masks
from trtyolo.core.types import Array, Size
from trtyolo.errors import TrtyoloError


@dataclass(eq=False)
class Detections:
    """Parallel arrays that the caller owns, in the image's own pixels, best first."""

    xyxy: Array
    """[N, 4] float32. For a rotated box, the upright box around it."""
    confidence: Array
    """[N] float32"""
    class_id: Array
    """[N] int32"""
    image_hw: Size
    class_names: Sequence[str] = field(default=(), repr=False)
    """The model's names by class id, where known."""
    keypoints: Array | None = None
    """[N, K, 3] float32: x, y and visibility."""
    xywhr: Array | None = None
    """[N, 5] float32: centre, size, and clockwise rotation in radians."""
    masks: Masks | None = field(default=None, repr=False)
    """What `mask` is made from."""
    host_finished: bool = False
    """The graph could not prove its NMS exact for this image, so the golden decoder finished it."""
    track_id: Array | None = None
    """[N] int32, from a stream that tracks. -1 until an object has been seen in two frames."""

    def __post_init__(self) -> None:
        count = self.confidence.size
        fits = self.xyxy.shape == (count, 4) and self.confidence.shape == self.class_id.shape == (count,)
        if not (fits and self.masks is None and self.keypoints is self.xywhr is self.track_id is None):
            self._check_columns(count)

    def _check_columns(self, count: int) -> None:
        points = self.keypoints.shape[1:2] if self.keypoints is not None else ()
        rows = {"xyxy": (4,), "confidence": (), "class_id": (), "keypoints": (*points, 3), "xywhr": (5,), "masks": (4,)}
        for name, row in (rows | {"track_id": ()}).items():
            column = getattr(self, name)
            if column is not None and (shape := getattr(column, "windows", column).shape) != (count, *row):
                raise TrtyoloError(f"{name} has shape {shape}, and {count} detections need {(count, *row)}.")

    def __len__(self) -> int:
        return len(self.confidence)

    def __getitem__(self, index: int | slice | Sequence[int] | Array) -> "Detections":
        rows = np.atleast_1d(np.arange(len(self))[index])
        return replace(
            self,
            xyxy=self.xyxy[rows],
            confidence=self.confidence[rows],
            class_id=self.class_id[rows],
            keypoints=None if self.keypoints is None else self.keypoints[rows],
            xywhr=None if self.xywhr is None else self.xywhr[rows],
            masks=None if self.masks is None else self.masks[rows],
            track_id=None if self.track_id is None else self.track_id[rows],
        )

    @property
    def class_name(self) -> list[str]:
        return [self.class_names[i] if self.class_names else str(i) for i in self.class_id.tolist()]

    @cached_property
    def mask(self) -> Array | None:
        """[N, H, W] bool, made on first use."""
        return None if self.masks is None else self.masks.full()

    def draw(self, image: Array) -> Array:
        """A copy of the BGR picture that these were found in, with them drawn on it."""
        from trtyolo.core.drawing import draw  # The golden decoder needs no OpenCV.

        if not isinstance(image, np.ndarray) or image.dtype != np.uint8 or image.shape != (*self.image_hw, 3):
            given = f"{image.dtype} {image.shape}" if isinstance(image, np.ndarray) else f"a {type(image).__name__}"
            raise TrtyoloError(f"The image is {given}. Give a BGR array of uint8 {(*self.image_hw, 3)} to draw on.")
        names = self.class_name
        if self.track_id is not None:
            names = [name if one < 0 else f"#{one} {name}" for name, one in zip(names, self.track_id, strict=True)]
        labels = [(f"{name} {score:.2f}", name) for name, score in zip(names, self.confidence.tolist(), strict=True)]
        draw(canvas := np.array(image, order="C"), outlines(self), self.class_id, labels, self.masks, self.keypoints)
        return canvas

    def to_supervision(self) -> Any:
        """The same as a `supervision.Detections`, with names, corners and keypoints under that package's own keys."""
        try:
            import supervision
        except ImportError as error:
            raise TrtyoloError(f"supervision cannot be imported ({error}). Run: pip install supervision") from None
        data: dict[str, Any] = {"class_name": np.array(self.class_name, str)}
        if self.xywhr is not None:
            data["xyxyxyxy"] = corners(self.xywhr)
        if self.keypoints is not None:
            data |= {"keypoints_xy": self.keypoints[..., :2], "keypoints_confidence": self.keypoints[..., 2]}
        return supervision.Detections(
            self.xyxy, self.mask, self.confidence, self.class_id, tracker_id=self.track_id, data=data
        )


def corners(xywhr: Array) -> Array:
    """[N, 5] rotated boxes to their [N, 4, 2] corners."""
    cos, sin = np.cos(xywhr[:, 4:]), np.sin(xywhr[:, 4:])
    along, across = np.hstack([cos, sin]) * xywhr[:, 2:3] / 2, np.hstack([-sin, cos]) * xywhr[:, 3:4] / 2
    offsets = np.stack([-along - across, along - across, along + across, across - along], axis=1)
    return xywhr[:, None, :2] + offsets


def outlines(found: Detections) -> Array:
    """[N, 4, 2]: the corners of each box, upright or rotated."""
    return found.xyxy[:, [[0, 1], [2, 1], [2, 3], [0, 3]]] if found.xywhr is None else corners(found.xywhr)
