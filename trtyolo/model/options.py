"""Every option, declared once. The commands' flags, the keys of a recipe and the Python keywords follow from here."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np

from trtyolo.core.letterbox import Resize
from trtyolo.core.types import Size
from trtyolo.errors import TrtyoloError, check_choice, check_count
from trtyolo.model.preprocess import Channels
from trtyolo.model.thresholds import Thresholds

Precision: TypeAlias = Literal["fp32", "fp16", "int8"]
Nms: TypeAlias = Literal["standard", "plugin"]
BackendChoice: TypeAlias = Literal["auto", "tensorrt", "rtx"]

RawFamily: TypeAlias = Literal["yolov5", "yolov5-face"]

MAX_TOP_K = 3840
"""TensorRT's limit for TopK."""
MAX_SIDE = 8192
MAX_BATCH = 1024


class Batch(NamedTuple):
    smallest: int
    optimal: int
    largest: int

    @staticmethod
    def fixed(size: int) -> "Batch":
        return Batch(size, size, size)

    @property
    def is_fixed(self) -> bool:
        return self.smallest == self.largest


def option(text: str, flag: object, *, paths: bool = False, commas: bool = False) -> Any:
    """A field that is None unless it is given, with its help and its type on the command line.

    A recipe's `paths` are relative to it. With `commas`, one word on the command line may hold several values.
    """
    return field(default=None, metadata={"help": text, "flag": flag, "paths": paths, "commas": commas})


Self = TypeVar("Self", bound="Record")


@dataclass(frozen=True, kw_only=True)
class Record:
    @classmethod
    def of(cls: type[Self], *layers: Mapping[str, Any]) -> Self:
        """From keywords, of which later layers override earlier ones. None stands for "not given"."""
        given = {name: value for layer in layers for name, value in layer.items() if value is not None}
        known = [one.name for one in fields(cls)]
        if unknown := sorted(set(given) - set(known)):
            raise TrtyoloError(f"There is no option {unknown[0]!r}. Choose from: {', '.join(known)}.")
        return cls(**given)

    def given(self, part: type["Record"] | None = None) -> dict[str, Any]:
        """The options that were given, or those of them that a base class declares."""
        return {one.name: value for one in fields(part or self) if (value := getattr(self, one.name)) is not None}

    def __post_init__(self) -> None:
        """Each subclass checks its own fields, after those of its bases."""


@dataclass(frozen=True, kw_only=True)
class ExportOptions(Record):
    """What an export's graph does not show."""

    anchors: Sequence[float | Sequence[float]] | None = option(
        "Widths and heights in pixels, for an export that stops at YOLOv5's raw grids.", list[str], commas=True
    )
    outputs: Sequence[str] | None = option(
        "Which of the export's outputs to read, where its structure does not say.", list[str], commas=True
    )
    family: RawFamily | None = option("Whose formula decodes raw grids that could be another's.", RawFamily)
    keypoint_shape: tuple[int, int] | None = option(
        "Keypoints an object and values a keypoint, such as 17 3, where the export does not show them.", tuple[int, int]
    )
    channels: Channels | None = option("The order of colours in the export's input.", Channels)
    input_range: int | None = option(
        "1 or 255: the value of white in the export's input, before --mean and --std.", int
    )
    mean: tuple[float, float, float] | None = option("To subtract from each channel.", tuple[float, float, float])
    std: tuple[float, float, float] | None = option(
        "To divide each channel by, after that.", tuple[float, float, float]
    )
    resize: Resize | None = option("How a picture is scaled and placed in the input.", Resize)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, choices in ("family", RawFamily), ("channels", Channels), ("resize", Resize):
            if getattr(self, name) is not None:
                check_choice(name, getattr(self, name), choices)
        if self.input_range not in (None, 1, 255):
            raise TrtyoloError(f"input_range is {self.input_range!r}. Give 1 or 255.")
        for name, values, least in ("mean", self.mean, -math.inf), ("std", self.std, 0):
            if values is None:
                continue
            if np.shape(values) != (3,) or not all(isinstance(one, Real) and least < one < math.inf for one in values):
                raise TrtyoloError(f"{name} is {values!r}. Give three numbers, and for std numbers above 0.")
            if self.input_range is None:
                raise TrtyoloError(f"{name} could be in either unit. Give input_range too: 1 or 255.")
        if (shape := self.keypoint_shape) is not None:
            if np.shape(shape) != (2,) or shape[1] not in (2, 3):
                raise TrtyoloError(f"keypoint_shape is {shape!r}. Give the number of keypoints, then 2 or 3.")
            check_count("The number of keypoints", shape[0])


@dataclass(frozen=True, kw_only=True)
class GraphOptions(ExportOptions):
    """What graph surgery takes. A converted model has settled these."""

    nms: Nms | None = option("standard (the default) needs no plugin; plugin is NVIDIA's EfficientNMS_TRT.", Nms)
    fit: Any = option(
        "Pad frames only up to the stride: width:height ratios such as 16:9, a source to measure, or any.",
        list[str],
        paths=True,
    )
    size: int | str | Sequence[int] | None = option(
        "N or HxW, such as 384x640; with --fit, the longer side. By default the export's own.", str
    )
    batch: int | str | Sequence[int] | None = option("N, or MIN:OPT:MAX, for a stock export.", str)
    top_k: int | None = option(
        "Candidates that the graph's NMS takes: 1024 at 640x640. An image with more is finished on the host. "
        "For a classifier, the classes that it gives: 5.",
        int,
    )
    max_det: int | None = option("Rows of the outputs: 300 at 640x640, and more for a larger input.", int)
    lighten: bool | None = option("Rewrite the network's layers into equal ones that copy less.", bool)
    classic: bool | None = option("One float NCHW input, with the thresholds baked in.", bool)
    conf: float | None = option("The score threshold to bake in, with --classic or --nms plugin: 0.25.", float)
    iou: float | None = option("The overlap threshold to bake in, likewise: 0.7.", float)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nms is not None:
            check_choice("nms", self.nms, Nms)
        for name, count in ("max_det", self.max_det), ("top_k", self.top_k):
            if count is not None:
                check_count(name, count, MAX_TOP_K)
        if self.baked is None and (self.conf, self.iou) != (None, None):
            raise TrtyoloError(
                "conf and iou are inputs of the converted model: give them when you predict. "
                "To bake them in, add --classic."
            )
        _ = self.batch_range, self.size_hw, self.fits

    @property
    def fits(self) -> list[Any]:
        """The ratios, sources and pictures that `fit` names."""
        if self.fit is None:
            return []
        if not (named := list(self.fit) if isinstance(self.fit, list | tuple | set) else [self.fit]):
            raise TrtyoloError("fit is empty. Give a ratio such as 16:9, a source to measure, or any.")
        numbers = [one for one in named if isinstance(one, int | float)]
        if numbers and (len(named) > 1 or type(numbers[0]) is not int):  # A lone whole number is a camera.
            raise TrtyoloError(f"fit is {self.fit!r}. Give width:height as text, such as '16:9'.")
        return named

    @property
    def baked(self) -> Thresholds | None:
        if not self.classic and self.nms != "plugin":
            return None
        checked = Thresholds().updated(conf=self.conf, iou=self.iou, max_det=self.max_det)
        return Thresholds(float(checked.conf), float(checked.iou), int(checked.max_det))

    @property
    def batch_range(self) -> Batch | None:
        if self.batch is None:
            return None
        sizes = _numbers(self.batch, ":", 3, MAX_BATCH)
        if not sizes or sizes != sorted(sizes):
            raise TrtyoloError(f"batch is {self.batch!r}. Give N or MIN:OPT:MAX, rising from 1 to at most {MAX_BATCH}.")
        return Batch(*sizes)

    @property
    def size_hw(self) -> Size | None:
        if self.size is None:
            return None
        sides = _numbers(self.size, "x", 2, MAX_SIDE)
        if not sides:
            raise TrtyoloError(f"size is {self.size!r}. Give N or HxW, such as 384x640, with sides up to {MAX_SIDE}.")
        return sides[0], sides[1]


@dataclass(frozen=True, kw_only=True)
class Int8Options(Record):
    calibrate: Any = option(
        "For int8, about 100 images like those that the model will see: a folder, glob, video, list or dataset YAML.",
        list[str],
        paths=True,
    )
    keep_float: str | Sequence[str] | None = option(
        "For int8, further convolutions to leave in FP16: part of a name, with * and ? as wildcards.", list[str]
    )


@dataclass(frozen=True, kw_only=True)
class Options(Int8Options, GraphOptions):
    """Those of `convert`."""


@dataclass(frozen=True, kw_only=True)
class BuilderOptions(Record):
    """How TensorRT builds, and whether its work is checked."""

    workspace: float | None = option(
        "The most GiB of scratch memory that a layer may use. By default all; on a Jetson, a quarter, up to 2.", float
    )
    optimization_level: int | None = option("From 0 to 5: how long TensorRT looks for fast kernels.", int)
    log: Any = option("Write TensorRT's full log of the build to this file.", Path, paths=True)
    probe: bool | None = option("Compare an engine with ONNX Runtime before it is kept, if this GPU runs it.", bool)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.workspace is not None and not (isinstance(self.workspace, Real) and 0 < self.workspace <= 1024):
            raise TrtyoloError(f"workspace is {self.workspace!r}. Give GiB, above 0 and up to 1024, such as 2.")
        if self.optimization_level not in (None, *range(6)):
            raise TrtyoloError(f"optimization_level is {self.optimization_level!r}. Give a whole number from 0 to 5.")


@dataclass(frozen=True, kw_only=True)
class DetectorOptions(BuilderOptions, Options):
    """Those of `Detector`, which converts and builds what is not an engine yet."""


@dataclass(frozen=True, kw_only=True)
class BuildOptions(DetectorOptions):
    """Those of `build`, and so the keys of a recipe."""

    precision: str | Sequence[str] | None = option(
        "One or more of fp32, fp16 and int8. By default fp16, or a converted model's own.", list[str], commas=True
    )
    target: str | Sequence[str] | None = option(
        "Compute capabilities, such as sm89. By default this GPU or, with none, RTX 30 and later.", list[str]
    )
    backend: BackendChoice | None = option(
        "auto (the default) takes TensorRT for this machine's GPU, and TensorRT-RTX for any other.", BackendChoice
    )
    images: Any = option(
        "Verify each engine on these. One that fails is not written, and the exit status is 1.", list[str], paths=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("backend", self.backend or "auto", BackendChoice)
        for precision in self.precisions:
            check_choice("precision", precision, Precision)

    @property
    def precisions(self) -> list[Any]:
        named = self.precision if isinstance(self.precision, list | tuple) else filter(None, [self.precision])
        return list(dict.fromkeys(named))


@dataclass(frozen=True, kw_only=True)
class StockOptions(ExportOptions):
    """Those of `verify`."""

    rotated: bool | None = option("The boxes are rotated, for an export with no metadata.", bool)


def as_flags(options: Mapping[str, object]) -> list[str]:
    """Options as a command line gives them."""
    words = []
    for name, value in options.items():
        if value is not False:
            words += [
                flag_of(name),
                *([] if value is True else map(str, value if isinstance(value, tuple) else [value])),
            ]
    return words


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _numbers(given: object, separator: str, count: int, limit: int) -> list[int]:
    """`count` numbers from one or `count` of them, in text or not. Empty if they are anything else."""
    parts: Sequence[object] = given if isinstance(given, Sequence) else [given]
    if isinstance(given, str):
        parts = [int(part) if part.strip().isdecimal() else None for part in given.lower().split(separator)]
    numbers = [int(part) for part in parts if isinstance(part, Integral) and 1 <= int(part) <= limit]
    if len(numbers) != len(parts) or len(numbers) not in (1, count):
        return []
    return numbers * (count // len(numbers))
