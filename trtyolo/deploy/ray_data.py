"""A Ray Data stage with one `Detector` an actor. Ray does the scheduling, and reruns the work of an actor that dies."""

import os
from collections.abc import Callable, Iterable
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any

from trtyolo.core.extras import install_command
from trtyolo.core.types import PATH_TYPES, Array, PathLike
from trtyolo.deploy.common import Outcome, describe_model, detect_each, with_measured_fit
from trtyolo.detector import Detector
from trtyolo.engine.files import is_engine
from trtyolo.errors import TrtyoloError, check_count
from trtyolo.media.images import decode_image, load_image
from trtyolo.media.records import as_record
from trtyolo.media.sources import find_files
from trtyolo.model.head import Task
from trtyolo.model.thresholds import Classes, class_ids
from trtyolo.runtime.executor import Settings

# This module may be what starts Ray, which should then report to nobody unasked.
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")

try:
    import pyarrow as pa
    import ray.data
except ImportError as error:
    raise TrtyoloError(f"Ray Data cannot be imported ({error}). Install it: {install_command('ray')}") from None


def detect_dataset(
    model: PathLike,
    images: "PathLike | Iterable[PathLike] | ray.data.Dataset",
    *,
    conf: float | None = None,
    iou: float | None = None,
    max_det: int | None = None,
    classes: Classes | None = None,
    agnostic: bool = False,
    actors: int | None = None,
    gpus_per_actor: float | None = None,
    batch_size: int = 64,
    **options: Any,
) -> "ray.data.Dataset":
    """A lazy dataset with a row an image: the fields of `predict --json`, and `error`.

    `images` is files, folders and globs, or a dataset with `path` and `bytes` columns. Every node must see those
    files, and the model, at the same paths. Ray scales the actors unless their number is given. Each takes a GPU
    if the cluster has any. `options` are those of `trtyolo.convert`, for a stock export.
    """
    check_count("batch_size", batch_size)
    if actors is not None:
        check_count("actors", actors)
    description = describe_model(model, **options)
    options = with_measured_fit(options, description)
    ids = class_ids(classes, description.class_names)
    thresholds = {"conf": conf, "iou": iou, "max_det": max_det, "classes": ids, "agnostic": agnostic}
    Settings.choose(description, **thresholds)  # From an actor, a refusal would come late and wrapped in Ray's own.
    dataset = _with_bytes(images) if isinstance(images, ray.data.Dataset) else _of_paths(images)
    gpus = _gpus(model, gpus_per_actor)
    return dataset.map_batches(
        _Actor,
        fn_constructor_args=(Path.cwd(), model, "cuda" if gpus else "cpu", options, thresholds),
        compute=ray.data.ActorPoolStrategy(size=actors),
        batch_size=batch_size,
        batch_format="pyarrow",
        num_cpus=1,
        num_gpus=gpus,
    )


def _with_bytes(dataset: "ray.data.Dataset") -> "ray.data.Dataset":
    if not {"path", "bytes"} <= set(columns := dataset.columns() or ()):
        raise TrtyoloError(
            f"The dataset has the columns {columns}, and needs path and bytes. "
            "Make it with ray.data.read_binary_files(..., include_paths=True)."
        )
    return dataset


def _of_paths(sources: PathLike | Iterable[PathLike]) -> "ray.data.Dataset":
    given = list(sources) if isinstance(sources, Iterable) and not isinstance(sources, PATH_TYPES) else [sources]
    if not given or not all(isinstance(source, PATH_TYPES) for source in given):
        raise TrtyoloError("images is empty, or holds more than paths. Give files, folders, globs or a Ray dataset.")
    # As bytes, since a file's name need not be the UTF-8 that Arrow's strings are.
    return ray.data.from_items([{"path": os.fsencode(file)} for source in given for file in find_files(source)])


def _gpus(model: PathLike, wanted: float | None) -> float:
    if wanted is None:
        wanted = 1 if ray.cluster_resources().get("GPU") else 0
    if not (isinstance(wanted, int | float) and 0 <= wanted <= 1):
        raise TrtyoloError(f"gpus_per_actor is {wanted!r}. Give a share of one GPU from 0 (the CPU) to 1.")
    if not wanted and is_engine(model):
        raise TrtyoloError(
            f"{model} is an engine, and the actors have no GPU. Give the ONNX model, "
            "or gpus_per_actor=1 to wait for a node with one."
        )
    return wanted


class _Actor:
    def __init__(
        self, folder: Path, model: PathLike, device: str, options: dict[str, Any], thresholds: dict[str, Any]
    ) -> None:
        """Relative paths start at `folder`, where the job was made."""
        self._folder, self._thresholds = folder, thresholds
        self._detector = Detector(folder / model, device, **options)
        self._schema = _schema(self._detector.description.head.task)

    def __call__(self, batch: "pa.Table") -> "pa.Table":
        paths = [os.fsdecode(path or "") for path in batch["path"].to_pylist()]
        loaders: list[Callable[[], Array]]
        if "bytes" in batch.column_names:
            files = [BytesIO(encoded or b"") for encoded in batch["bytes"].to_pylist()]
            loaders = [partial(decode_image, file, path) for file, path in zip(files, paths, strict=True)]
        else:
            loaders = [partial(load_image, self._folder / path) for path in paths]
        outcomes = detect_each(self._detector, loaders, **self._thresholds)
        return pa.Table.from_pylist(list(map(_row, paths, outcomes)), self._schema)


def _row(path: str, outcome: Outcome) -> dict[str, Any]:
    fields = {"error": _valid_utf8(str(outcome))} if isinstance(outcome, TrtyoloError) else as_record(outcome)
    return {"source": _valid_utf8(path), **fields}


def _valid_utf8(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _schema(task: Task) -> "pa.Schema":
    """Declared, because a type inferred from a batch with no detection or no error would be null."""
    numbers = pa.list_(pa.float64())
    rle = pa.struct({"size": pa.list_(pa.int32()), "counts": pa.string()})
    by_task = {"segment": {"mask_rle": rle}, "pose": {"keypoints": pa.list_(numbers)}, "obb": {"xywhr": numbers}}
    each = {"xyxy": numbers, "confidence": pa.float64(), "class_id": pa.int32(), "class_name": pa.string()}
    lists = {name: pa.list_(kind) for name, kind in (each | by_task.get(task, {})).items()}
    return pa.schema({"source": pa.string(), "width": pa.int32(), "height": pa.int32(), **lists, "error": pa.string()})
