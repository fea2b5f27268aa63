"""Add a model to a Triton model repository.

Nothing there is ever replaced or removed. A new model arrives by one rename of its folder, and a model that is
already there gains a version, by one rename too, which Triton then serves in place of the last.
"""

import hashlib
import json
import re
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from trtyolo.core.files import atomic_write, draft_in, read_file
from trtyolo.core.outputs import refuse_url_output
from trtyolo.core.types import PathLike
from trtyolo.deploy.common import describe_model, with_measured_fit
from trtyolo.engine.backend import Backend
from trtyolo.engine.files import Engine, is_engine, manifest_path
from trtyolo.engine.profiles import tuned_sizes
from trtyolo.errors import TrtyoloError
from trtyolo.model.description import TASK_OUTPUTS, Description
from trtyolo.model.onnx_file import description_of, load_model

STOCK_BATCH = "1:4:8"
_CONFIG = "config.pbtxt"
_MODEL_PY = b"from trtyolo.deploy.triton_model import TritonPythonModel\n"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}")


@dataclass(frozen=True)
class Written:
    """The version folders that were added."""

    served: Path
    native: Path | None = None
    """For an engine, its plan under the TensorRT backend."""
    backend: Backend | None = None


@dataclass(frozen=True)
class _Entry:
    folder: Path
    config: str
    files: dict[str, bytes]

    @property
    def heading(self) -> str:
        """Marks the configuration as ours and as fitting this model, however it is tuned afterwards."""
        digest = hashlib.sha256(self.config.encode()).hexdigest()[:16]
        return f"# trtyolo {digest}: keep this line, and `trtyolo triton` can add versions without undoing edits."

    def contents(self, version: str) -> dict[Path, bytes]:
        """By their paths inside the repository."""
        files = {Path(self.folder.name, version, name): content for name, content in self.files.items()}
        return files | {Path(self.folder.name, _CONFIG): f"{self.heading}\n{self.config}".encode()}


def write_repository(model: PathLike, repository: PathLike, name: str | None = None, **options: Any) -> Written:
    """`options` are those of `trtyolo.convert`, which the server applies to a stock export as it loads it."""
    refuse_url_output(repository)
    folder = Path(repository, _model_name(model, name))
    if not is_engine(model):
        source = load_model(model)
        files = {"model.onnx": source.SerializeToString()}  # With any external weights folded in.
        entry = None
        if description_of(source, model) is None and "batch" not in options:
            with suppress(TrtyoloError):  # Some exports cannot change their batch. Any other error comes again.
                entry = _served(model, folder, files, {"batch": STOCK_BATCH, **options})
        return Written(_add([entry or _served(model, folder, files, options)])[0])

    engine = Engine.load(model)
    files = {"model.plan": engine.plan, "model.plan.json": read_file(manifest_path(model), "engine description")}
    native = folder.with_name(f"{folder.name}_plan")
    entries = [
        _served(model, folder, files, options),
        _Entry(native, plan_config(native.name, engine.description), files),
    ]
    served, plan = _add(entries)
    return Written(served, plan, engine.backend)


def _model_name(model: PathLike, name: str | None) -> str:
    """It is part of a URL and of a path, so it keeps to characters that mean nothing in either."""
    if name is None:
        name = "_".join(_NAME.findall(Path(model).stem))[:128] or "model"
    if not _NAME.fullmatch(name):
        raise TrtyoloError(
            f"The name {name!r} does not suit Triton. Start with a letter or a digit, "
            "and use at most 128 ASCII letters, digits, dots, dashes and underscores."
        )
    return name


def _served(model: PathLike, folder: Path, files: dict[str, bytes], options: dict[str, Any]) -> _Entry:
    """The entry for the Python backend, whose `Detector` opens the first of `files`."""
    description = describe_model(model, **options)
    config = python_config(folder.name, description)
    arguments = json.dumps({"model": next(iter(files)), **with_measured_fit(options, description)}).encode()
    return _Entry(folder, config, {**files, "model.py": _MODEL_PY, "detector.json": arguments})


def _add(entries: list[_Entry]) -> list[Path]:
    repository = entries[0].folder.parent
    try:
        versions = [entry.folder / str(_next_version(entry)) for entry in entries]
        repository.mkdir(parents=True, exist_ok=True)
        with ExitStack() as cleanup:
            # Triton takes any folder here for a model, and will not start beside one that a kill left half made.
            # So the slow writing goes to loose files, and their folders exist for only a few renames.
            loose = {
                name: _write_loose(content, repository, cleanup)
                for entry, version in zip(entries, versions, strict=True)
                for name, content in entry.contents(version.name).items()
            }
            drafts = Path(cleanup.enter_context(tempfile.TemporaryDirectory(".tmp", ".", repository)))
            for name, file in loose.items():
                (drafts / name).parent.mkdir(parents=True, exist_ok=True)
                file.rename(drafts / name)
            for version in versions:
                target = version if version.parent.exists() else version.parent
                (drafts / target.relative_to(repository)).rename(target)
    except OSError as error:
        raise TrtyoloError(f"Cannot write into {repository}: {error.strerror}. Choose another folder.") from None
    return versions


def _next_version(entry: _Entry) -> int:
    if not entry.folder.exists():
        return 1
    config = entry.folder / _CONFIG
    if not config.is_file() or entry.heading.encode() not in config.read_bytes():
        raise TrtyoloError(
            f"{entry.folder} already holds something else: another model, or one with other inputs or outputs. "
            "Give another --name, or remove it."
        )
    return 1 + max((int(path.name) for path in entry.folder.iterdir() if path.name.isdecimal()), default=0)


def _write_loose(content: bytes, folder: Path, cleanup: ExitStack) -> Path:
    path = draft_in(folder)
    cleanup.callback(path.unlink, missing_ok=True)
    with atomic_write(path) as file:
        file.write(content)
    return path


MAX_IMAGES = 64
"""The most that Triton hands over at once. `Detector` splits them into the model's own batches."""


class Tensor(NamedTuple):
    """Without a type and dimensions, the TensorRT backend reads them from the plan."""

    name: str
    data_type: str = ""
    dims: tuple[int, ...] = ()
    optional: bool = False


def python_config(name: str, description: Description) -> str:
    head = description.head
    inputs = [Tensor("image", "STRING", (1,)), *(Tensor(rule, "FP32", (1,), optional=True) for rule in ("conf", "iou"))]
    outputs = [
        Tensor("count", "INT32", (1,)),
        Tensor("xyxy", "FP32", (-1, 4)),
        Tensor("confidence", "FP32", (-1,)),
        Tensor("class_id", "INT32", (-1,)),
        Tensor("class_name", "STRING", (-1,)),
        Tensor("host_finished", "BOOL", (1,)),
    ]
    if head.keypoint_shape:
        outputs.append(Tensor("keypoints", "FP32", (-1, head.keypoint_shape[0], 3)))
    if head.task == "obb":
        outputs.append(Tensor("xywhr", "FP32", (-1, 5)))
    if head.task == "segment":
        outputs.append(Tensor("mask_rle", "STRING", (-1,)))
    return _config(name, "python", max(MAX_IMAGES, description.batch.largest), inputs, outputs)


def plan_config(name: str, description: Description) -> str:
    inputs, outputs = _plan_inputs(description), _plan_outputs(description)
    smallest, _, largest = description.batch
    # Triton batches only a plan that takes every size from 1 up. For any other, the batch is one more dimension.
    batched = smallest == 1 < largest
    if not batched:
        batch = largest if smallest == largest else -1
        inputs, outputs = (
            [tensor._replace(dims=(batch, *tensor.dims)) if tensor.dims else tensor for tensor in tensors]
            for tensors in (inputs, outputs)
        )
    names = _quoted(json.dumps(description.class_names))
    # Triton loads only the first profile unless it is given them, and then picks one for each request's shape.
    profiles = json.dumps([str(index) for index in range(len(tuned_sizes(description)))])
    return (
        _config(name, "tensorrt", largest if batched else 0, inputs, outputs)
        + f"instance_group {{ profile: {profiles} }}\n" * (len(tuned_sizes(description)) > 1)
        + f'parameters {{ key: "class_names" value {{ string_value: {names} }} }}\n'
    )


def _plan_inputs(description: Description) -> list[Tensor]:
    size_hw = description.size_hw if len(description.sizes) == 1 else (-1, -1)
    images = Tensor("images", "FP32" if description.classic else "UINT8", description.image_shape(size_hw))
    rules = {"conf": 1, "iou": 1, "agnostic": 1, "classes": description.head.classes}
    return [images, *(Tensor(name, "FP32", (width,)) for name, width in rules.items() if not description.baked)]


def _plan_outputs(description: Description) -> list[Tensor]:
    """The backend refuses a configuration that leaves any output out, so the raw head is listed too."""
    rows, task = description.max_det, description.head.task
    others = ["raw_boxes", "raw_scores"]
    if task != "detect":
        others += [TASK_OUTPUTS[task], "raw_extras"]
    if task == "segment":
        others.append("protos")
    return [
        Tensor("num_dets", "INT32", (1,)),
        Tensor("det_boxes", "FP32", (rows, 4)),
        Tensor("det_scores", "FP32", (rows,)),
        Tensor("det_classes", "INT32", (rows,)),
        Tensor("det_exact", "INT32", (1,)),
        *map(Tensor, others),
    ]


def _config(name: str, backend: str, max_batch: int, inputs: Iterable[Tensor], outputs: Iterable[Tensor]) -> str:
    lines = [f"name: {_quoted(name)}", f'backend: "{backend}"', f"max_batch_size: {max_batch}"]
    if max_batch:
        lines.append("dynamic_batching { }")
    lines += [f"input {{ {_fields(tensor)} }}" for tensor in inputs]
    lines += [f"output {{ {_fields(tensor)} }}" for tensor in outputs]
    return "\n".join(lines) + "\n"


def _fields(tensor: Tensor) -> str:
    layout = f" data_type: TYPE_{tensor.data_type} dims: {list(tensor.dims)}" if tensor.dims else ""
    return f'name: "{tensor.name}"{layout}' + " optional: true" * tensor.optional


def _quoted(text: str) -> str:
    """Printable ASCII as a string of protobuf's text format, whose escapes for it are JSON's."""
    return json.dumps(text)
