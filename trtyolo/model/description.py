"""What a converted model takes and gives. Stored in the ONNX file and beside an engine."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from trtyolo.core.files import read_stored
from trtyolo.core.types import Array, Size
from trtyolo.model.format1 import head_from_format_1
from trtyolo.model.head import AnchorBased, AnchorFree, Head, Task
from trtyolo.model.options import Batch, GraphOptions, Nms, Precision
from trtyolo.model.preprocess import Preprocess
from trtyolo.model.thresholds import Thresholds

METADATA_KEY = "trtyolo"
"""The ONNX metadata entry that holds the description, and so marks a model as converted."""
FORMAT = 2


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
    batch: Batch
    precision: Precision
    nms: Nms
    top_k: int
    max_det: int
    classic: bool
    """The input is float NCHW, already normalized, rather than uint8 NHWC BGR."""
    baked: Thresholds | None
    """The thresholds, if they are constants of the graph and not inputs."""
    quantization: Quantization | None = None
    preprocess: Preprocess = field(default_factory=Preprocess)
    format: int = FORMAT

    @property
    def is_stock(self) -> bool:
        """Whether it describes an unconverted model, as Ultralytics' engines hold."""
        return not self.top_k

    def options(self) -> GraphOptions:
        """Those that would give the model's inputs and outputs again."""
        return GraphOptions(
            size="{}x{}".format(*self.size_hw),
            batch=self.batch.largest if self.batch.is_fixed else ":".join(map(str, self.batch)),
            top_k=self.top_k,
            max_det=self.max_det,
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
        """The graph's `images` for BGR frames, with blank ones up to `batch`."""
        images = self.preprocess.resize_all(frames, self.size_hw, batch)
        return self.preprocess.normalize(images) if self.classic else images

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()


def migrate(stored: dict[str, Any]) -> dict[str, Any]:
    """A description in any released format, in the present one. Format 1 always had the default preprocessing."""
    if stored.get("format") != 1:
        return stored
    return stored | {"head": msgspec.to_builtins(head_from_format_1(stored.get("head"))), "format": 2}


def read_description(text: str, model: str) -> Description:
    return read_stored(text, Description, FORMAT, migrate, f"The description in {model}", "Convert the model again.")
