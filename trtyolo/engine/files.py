"""Engines on disk.

Ours is a bare plan, and NAME.engine.json beside it. The network's name inside the plan carries the hash of that
JSON file, and the file that of the plan.

Ultralytics' is a 4-byte length, that much JSON, then the plan of an unconverted model. It takes float NCHW images and
stops at the stock outputs, so the golden decoder finishes every frame.
"""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, get_args

import msgspec

from trtyolo.core.extras import command_line
from trtyolo.core.files import indented_json, read_file, read_stored, read_text, write_together
from trtyolo.core.outputs import Kind
from trtyolo.core.types import PathLike
from trtyolo.engine.backend import TITLES, Backend
from trtyolo.errors import TrtyoloError
from trtyolo.model.description import Description, migrate
from trtyolo.model.head import Head, Task, extras_of
from trtyolo.model.options import Batch, Precision, Record, as_flags
from trtyolo.model.thresholds import MAX_DET, Thresholds

FORMAT = 3


@dataclass(frozen=True)
class Manifest:
    """The content of NAME.engine.json."""

    model: Description
    source: str
    """The file name of the ONNX model."""
    source_sha256: str
    backend: Backend
    backend_version: str
    targets: tuple[str, ...]
    """The compute capabilities that the plan runs on, such as sm89."""
    plan_sha256: str = field(default="", compare=False)
    """Known only once the plan is built, and so no part of the network's name."""
    format: int = FORMAT

    @property
    def built_for(self) -> str:
        return f"{TITLES[self.backend]} {self.backend_version} on {', '.join(self.targets)}"

    def to_json(self) -> bytes:
        return indented_json(self)


def network_name(manifest_json: bytes) -> str:
    """Hashes the content and not the spelling, so the pair survives CRLF and reformatting."""
    content = msgspec.json.encode(msgspec.json.decode(manifest_json) | {"plan_sha256": ""}, order="sorted")
    return f"trtyolo:{hashlib.sha256(content).hexdigest()}"


@dataclass(frozen=True)
class Engine:
    plan: bytes
    manifest: Manifest
    network_name: str
    """What the loaded plan must be called, if the description is its own."""
    label: str
    """How messages name this engine."""

    @property
    def description(self) -> Description:
        return self.manifest.model

    @property
    def backend(self) -> Backend:
        return self.manifest.backend

    def refusal(self, cause: str) -> TrtyoloError:
        """The error for a plan that does not load, or that is not the one described."""
        options = {"precision": self.description.precision, **self.description.options().given()}
        command = ["trtyolo", "build", self.manifest.source, "-o", self.label, *as_flags(options)]
        if self.description.quantization and self.description.quantization.images:
            cause += ". Unless its source is already INT8, add --calibrate and the images to the command below"
        return TrtyoloError(
            f"{self.label}, built for {self.manifest.built_for}, cannot be used: {cause}.\n"
            f"Rebuild it here: {command_line(command)}"
        )

    def needs_gpu(self) -> TrtyoloError:
        return TrtyoloError(
            f"{self.label} is an engine for {self.manifest.built_for}, which needs an NVIDIA GPU. "
            f"To run on the CPU, give the ONNX model instead: {self.manifest.source}"
        )

    def save(self, path: PathLike) -> None:
        manifest = replace(self.manifest, plan_sha256=hashlib.sha256(self.plan).hexdigest())
        write_together({manifest_path(path): manifest.to_json(), path: self.plan})

    @staticmethod
    def load(path: PathLike) -> "Engine":
        if has_header(path):
            raise TrtyoloError(
                f"{path} is an engine of Ultralytics', which only Detector, predict, verify and bench take. "
                "Export the weights to ONNX, and give that or what `trtyolo build` makes of it."
            )
        plan = read_file(path, "engine")
        beside = manifest_path(path)
        cure = "Keep the two files that `trtyolo build` wrote together, or build the engine again."
        if not beside.is_file():
            raise TrtyoloError(f"{path} has no description: {beside.name} is missing. {cure}")
        text = read_text(beside, "engine description").encode()
        manifest = read_stored(text, Manifest, FORMAT, _migrate, str(beside), cure)
        engine = Engine(plan, manifest, network_name(text), str(path))
        if manifest.plan_sha256 != hashlib.sha256(plan).hexdigest():  # TensorRT would run damaged weights.
            raise engine.refusal("it is damaged, or the description beside it belongs to another engine")
        return engine


def _migrate(stored: dict[str, Any]) -> dict[str, Any]:
    """The formats differ only in the description that they hold."""
    model = stored.get("model")
    return stored | {"model": migrate(model) if isinstance(model, dict) else model, "format": FORMAT}


def manifest_path(engine: PathLike) -> Path:
    return Path(f"{engine}.json")


def _is_our_plan(path: Path) -> bool:
    return re.search(rb"trtyolo:[0-9a-f]{64}", read_file(path, "engine")) is not None


def _is_our_manifest(path: Path) -> bool:
    return b'"source_sha256"' in read_file(path, "engine description", limit=2**24)


def engine_outputs(plan: Path) -> list[tuple[Path, Kind]]:
    """Either file vouches for the other, so that a damaged pair can be built again."""
    manifest = manifest_path(plan)

    def is_ours(_: Path) -> bool:
        return (manifest.is_file() and _is_our_manifest(manifest)) or (plan.is_file() and _is_our_plan(plan))

    return [(plan, Kind("an engine", is_ours)), (manifest, Kind("an engine's description", is_ours))]


def model_files(path: PathLike) -> Iterator[PathLike]:
    """All that a model is made of: an engine's description, or an ONNX file's separate weights."""
    yield from (path, manifest_path(path))
    if not is_engine(path):
        from trtyolo.model.onnx_file import weight_files

        yield from weight_files(path)


def has_header(path: PathLike) -> bool:
    """Whether a length and a JSON object come before the plan, as Ultralytics writes them."""
    start = read_file(path, "engine", limit=6)
    return start[3:] == b'\0{"'


def is_engine(path: PathLike) -> bool:
    suffix = Path(path).suffix.lower()
    return suffix in {".engine", ".plan", ".trt"} or (suffix != ".onnx" and manifest_path(path).is_file())


_Count = Annotated[int, msgspec.Meta(ge=1, le=2**14)]
_CURE = "Export the weights to ONNX, then run: trtyolo build MODEL.onnx -o MODEL.engine"


@dataclass
class _Header:
    task: str
    batch: _Count
    imgsz: tuple[_Count, _Count]
    names: dict[int, str]
    head: str = ""
    channels: int = 3
    end2end: bool = False
    dla: int | str | None = None
    kpt_shape: tuple[_Count, Literal[2, 3]] | None = None
    args: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class StockEngine:
    plan: bytes
    description: Description
    label: str
    nms_inside: bool
    backend: ClassVar[Backend] = "tensorrt"

    def refusal(self, cause: str) -> TrtyoloError:
        return TrtyoloError(f"{self.label}, an engine of Ultralytics', cannot be used: {cause}.\n{_CURE}")

    def needs_gpu(self) -> TrtyoloError:
        return self.refusal("it needs an NVIDIA GPU, and on the CPU only an ONNX model runs")


def refuse_options(engine: PathLike, precision: Precision | None, options: Record) -> None:
    if given := [*["precision"] * bool(precision), *options.given()]:
        raise TrtyoloError(
            f"{engine} is already built, so it takes no conversion options. Give {', '.join(given)} to `build`."
        )


def load_engine(path: PathLike) -> Engine | StockEngine:
    """Either kind of engine file."""
    if not has_header(path):
        return Engine.load(path)
    content = read_file(path, "engine")
    end = 4 + int.from_bytes(content[:4], "little")
    try:
        header = msgspec.json.decode(content[4:end], type=_Header)
    except (msgspec.MsgspecError, UnicodeError) as error:
        raise TrtyoloError(f"The metadata at the start of {path} is damaged ({error}). {_CURE}") from None
    if problem := _problem(header):
        raise TrtyoloError(f"{path} {problem}")
    return StockEngine(content[end:], _describe(header), str(path), bool(header.args.get("nms")))


def _problem(header: _Header) -> str | None:
    if header.task == "classify" or "RTDETR" in header.head:
        kind = "an RT-DETR" if "RTDETR" in header.head else "a classifier"
        return f"is {kind} that Ultralytics built, and of its engines only YOLO detectors run as they are. {_CURE}"
    if header.task not in get_args(Task) or header.channels != 3:
        kind = f"{header.head or header.task} model with {header.channels} input channels"
        return f"is a {kind}. Give a YOLO model for colour images, of one of the tasks {', '.join(get_args(Task))}."
    if header.dla is not None:
        return f"was built for a Jetson's DLA, and trtyolo runs only on the GPU. {_CURE}"
    if sorted(header.names) != list(range(len(header.names) or 1)) or (header.task == "pose" and not header.kpt_shape):
        return f"lacks some class names, or its keypoints' shape. {_CURE}"
    return None


def _describe(header: _Header) -> Description:
    arguments, names = header.args, tuple(name for _, name in sorted(header.names.items()))
    task = next(task for task in get_args(Task) if task == header.task)
    final = header.end2end or bool(arguments.get("nms"))
    head = Head(len(names), (), extras=extras_of(task, header.kpt_shape), selection="top_pairs" if final else "nms")
    bits = str(8 if arguments.get("int8") else 16 if arguments.get("half") else arguments.get("quantize"))
    precision: Precision = "int8" if "8" in bits else "fp16" if "16" in bits else "fp32"
    batch = Batch(1 if arguments.get("dynamic") else header.batch, header.batch, header.batch)
    inside = {"conf": arguments.get("conf"), "iou": arguments.get("iou"), "agnostic": arguments.get("agnostic_nms")}
    baked = Thresholds().updated(**inside) if arguments.get("nms") and not header.end2end else None
    return Description(head, names, header.imgsz, batch, precision, "standard", 0, MAX_DET, classic=True, baked=baked)
