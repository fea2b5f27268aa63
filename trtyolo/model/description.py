"""What a converted model takes and gives. Stored in the ONNX file and beside an engine."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from trtyolo.core.files import read_stored
from trtyolo.core.letterbox import Letterbox, apply_all
from trtyolo.core.types import Array, Size
from trtyolo.model.canvas import Canvases, letterbox_on, shapes_of
from trtyolo.model.format1 import head_from_format_1
from trtyolo.model.head import AnchorBased, AnchorFree, Head, Task
from trtyolo.model.options import Batch, GraphOptions, Nms, Precision
from trtyolo.model.preprocess import Preprocess
from trtyolo.model.thresholds import Thresholds

METADATA_KEY = "trtyolo"
"""The ONNX metadata entry that holds the description, and so marks a model as converted."""
FORMAT = 3


TASK_OUTPUTS: dict[Task, str] = {"segment": "det_coefficients", "pose": "det_keypoints", "obb": "det_angles"}


@dataclass(frozen=True)
class Quantization:
    int8_share: float
    """Of the convolutions' multiply-adds."""
    float_layers: tuple[str, ...]
    """The convolutions that run in FP16."""
    images: int | None
    """How many it was calibrated on. None if the export came with its Q/DQ."""


@dataclass(frozen=True)
class Description:
    head: Head
    class_names: tuple[str, ...]
    size_hw: Size
    """The input's. With several canvases, the least that encloses each."""
    batch: Batch
    precision: Precision
    nms: Nms
    top_k: int
    """The candidates that NMS takes, or the classes that a classifier gives."""
    max_det: int
    classic: bool
    """The input is float NCHW, already normalized, rather than uint8 NHWC BGR."""
    baked: Thresholds | None
    """The thresholds, if they are constants of the graph and not inputs."""
    quantization: Quantization | None = None
    preprocess: Preprocess = field(default_factory=Preprocess)
    canvases: Canvases = ()
    """Empty unless the model is fitted."""
    lightened: tuple[str, ...] = ()
    """The rewrites that have changed the network."""
    format: int = FORMAT

    @property
    def is_stock(self) -> bool:
        """Whether it describes an unconverted model, as Ultralytics' engines hold."""
        return not self.top_k

    @property
    def is_classifier(self) -> bool:
        return self.head.task == "classify"

    @property
    def takes_thresholds(self) -> bool:
        """Whether the graph has inputs besides `images`."""
        return not (self.baked or self.is_classifier)

    @property
    def sizes(self) -> Canvases:
        """Every size that the input takes. With more than one, the graph leaves its height and width open."""
        return self.canvases or (self.size_hw,)

    def at(self, size_hw: Size) -> "Description":
        """As if this were its only size."""
        return replace(self, size_hw=size_hw, canvases=())

    def image_shape(self, size_hw: Size) -> tuple[int, int, int]:
        """Of one row of `images`."""
        return (3, *size_hw) if self.classic else (*size_hw, 3)

    def letterbox(self, image_hw: Size) -> Letterbox:
        return letterbox_on(image_hw, self.size_hw, self.canvases, self.preprocess)

    def options(self) -> GraphOptions:
        """Those that would give the model's inputs and outputs again."""
        return GraphOptions(
            size=max(self.size_hw) if self.canvases else "{}x{}".format(*self.size_hw),
            fit=shapes_of(self.canvases, self.head.step) if self.canvases else None,
            batch=self.batch.largest if self.batch.is_fixed else ":".join(map(str, self.batch)),
            top_k=self.top_k,
            max_det=None if self.is_classifier else self.max_det,
            nms=self.nms if self.baked else None,
            classic=self.classic,
            conf=self.baked.conf if self.baked else None,
            iou=self.baked.iou if self.baked else None,
            **self._input_options(),
        )

    def _input_options(self) -> dict[str, Any]:
        found = self.preprocess
        if found == Preprocess() and isinstance(self.head.boxes, AnchorFree | AnchorBased):
            return {}
        options: dict[str, Any] = {"channels": found.channels, "resize": found.resize, "input_range": 255}
        if any(found.mean) or set(found.scale) not in ({1}, {255}):
            return options | {"mean": found.mean, "std": found.scale}
        return options | {"input_range": 255 // int(found.scale[0])}

    def images_input(self, frames: Sequence[Array], batch: int = 0) -> Array:
        """The graph's `images` for BGR frames that share a canvas, with blank ones up to `batch`."""
        images = apply_all(frames, [self.letterbox(frame.shape[:2]) for frame in frames], batch)
        return self.preprocess.normalize(images) if self.classic else images

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()


def migrate(stored: dict[str, Any]) -> dict[str, Any]:
    """A description in any released format, in the present one. Format 1 always had the default preprocessing."""
    if stored.get("format") == 1:
        stored = stored | {"head": msgspec.to_builtins(head_from_format_1(stored.get("head"))), "format": 2}
    return stored | {"canvases": [], "lightened": [], "format": 3} if stored.get("format") == 2 else stored


def read_description(text: str, model: str) -> Description:
    return read_stored(text, Description, FORMAT, migrate, f"The description in {model}", "Convert the model again.")
