"""What a head's channels mean: how its family codes a box, and what its task adds to one."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, TypeAlias

import msgspec
import numpy as np

from trtyolo.core.types import Array, Size
from trtyolo.errors import TrtyoloError

Task: TypeAlias = Literal["detect", "segment", "pose", "obb", "classify"]
Selection: TypeAlias = Literal["nms", "top_anchors", "top_pairs"]
"""NMS; or, for an NMS-free head, the best anchors with one class each, or the best pairs of anchor and class."""
Anchors: TypeAlias = tuple[tuple[tuple[float, float], ...], ...]
"""For each stride, the width and height of each anchor box in input pixels."""


class AnchorFree(msgspec.Struct, frozen=True, tag_field="family", tag="yolov8"):
    """A box is the distance from its cell's centre to each of its sides."""

    bins: tuple[float, ...] = ()
    """The distance in cells that each DFL logit stands for. Empty where distances are predicted directly."""


class AnchorBased(msgspec.Struct, frozen=True, tag_field="family", tag="yolov5"):
    """A box is a centre within its cell, a size relative to its anchor box, and objectness."""

    anchors: Anchors


class LogSize(msgspec.Struct, frozen=True, tag_field="family", tag="yolox"):
    """A box is a centre's offset from its cell, the logarithm of its size in cells, and objectness."""


class Decoded(msgspec.Struct, frozen=True, tag_field="family", tag="decoded"):
    """The export's own decoding is kept: the raw head holds corners in pixels, final scores and decoded extras."""

    rows: int


class Queries(msgspec.Struct, frozen=True, tag_field="family", tag="rtdetr"):
    """There is no grid. Each row is a query, whose box is a centre and a size in fractions of the input."""

    rows: int


class WholeImage(msgspec.Struct, frozen=True, tag_field="family", tag="classifier"):
    """There is no box. The raw head holds one logit a class, for all that the input shows."""


class NoExtras(msgspec.Struct, frozen=True, tag_field="task", tag="detect"):
    task: ClassVar[Task] = "detect"


class MaskCoefficients(msgspec.Struct, frozen=True, tag_field="task", tag="segment"):
    task: ClassVar[Task] = "segment"


class Keypoints(msgspec.Struct, frozen=True, tag_field="task", tag="pose"):
    """A keypoint lies at (cell + offset + gain * prediction) * stride."""

    task: ClassVar[Task] = "pose"
    shape: tuple[int, int]
    """Keypoints an object, and values a keypoint: x, y and perhaps visibility."""
    gain: float = 2.0
    offset: float = 0.0
    by_anchor: bool = False
    """The prediction is in sizes of the anchor box, as YOLOv5-face's is, and not in cells."""


class Angle(msgspec.Struct, frozen=True, tag_field="task", tag="obb"):
    task: ClassVar[Task] = "obb"
    sigmoid: bool = True
    """The angle is (sigmoid(prediction) - 1/4) * pi, or else the prediction itself."""


BoxCoding: TypeAlias = AnchorFree | AnchorBased | LogSize | Decoded | Queries | WholeImage
Extras: TypeAlias = NoExtras | MaskCoefficients | Keypoints | Angle


@dataclass(frozen=True)
class Head:
    classes: int
    strides: tuple[int, ...]
    boxes: BoxCoding = field(default_factory=AnchorFree)
    extras: Extras = field(default_factory=NoExtras)
    """What follows the class scores."""
    selection: Selection = "nms"

    @property
    def task(self) -> Task:
        return "classify" if isinstance(self.boxes, WholeImage) else self.extras.task

    @property
    def keypoint_shape(self) -> tuple[int, int] | None:
        return self.extras.shape if isinstance(self.extras, Keypoints) else None

    @property
    def nms_free(self) -> bool:
        return self.selection != "nms"

    @property
    def anchors(self) -> Anchors:
        """Empty for an anchor-free head."""
        return self.boxes.anchors if isinstance(self.boxes, AnchorBased) else ()

    @property
    def anchors_per_cell(self) -> int:
        return len(self.anchors[0]) if self.anchors else 1

    @property
    def step(self) -> int:
        """What an input's sides must be multiples of."""
        return max((32, *self.strides))

    def grids(self, input_hw: Size) -> list[Size]:
        return [(input_hw[0] // stride, input_hw[1] // stride) for stride in self.strides]

    def anchor_count(self, input_hw: Size) -> int:
        if isinstance(self.boxes, Decoded | Queries):
            return self.boxes.rows
        return self.anchors_per_cell * sum(height * width for height, width in self.grids(input_hw))


def extras_of(task: Task, keypoint_shape: tuple[int, int] | None = None) -> Extras:
    """A task's extras, coded as YOLOv8 codes them."""
    if task == "pose" and keypoint_shape:
        return Keypoints(keypoint_shape)
    return MaskCoefficients() if task == "segment" else Angle() if task == "obb" else NoExtras()


def anchors_by_level(anchors: Sequence[Any], levels: int) -> Anchors:
    """Widths and heights in any nesting, finest grid first, as a model's YAML file lists them."""
    try:
        sizes: Array = np.array(anchors, float).reshape(levels, -1, 2)
    except (TypeError, ValueError):
        sizes = np.empty(0)
    if not (sizes.size and (np.isfinite(sizes) & (sizes > 0)).all()):
        raise TrtyoloError(
            f"anchors is {anchors!r}. Give a width and a height in pixels for each anchor box, "
            f"and the same number of boxes for each of the {levels} grids."
        )
    return tuple(tuple((width, height) for width, height in level) for level in sizes.tolist())
