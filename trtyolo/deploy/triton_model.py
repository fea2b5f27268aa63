"""What Triton's Python backend runs: encoded images in, detections in each image's own pixels out.

A request holds only bytes and numbers. Its bytes are decoded in memory, and never taken for a path.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from io import BytesIO
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import triton_python_backend_utils as triton

from trtyolo.core.types import Array
from trtyolo.deploy.common import Outcome, detect_each
from trtyolo.detections import Detections
from trtyolo.detector import Detector
from trtyolo.errors import TrtyoloError
from trtyolo.media.images import decode_image, read_header
from trtyolo.media.records import as_record

MAX_MEGAPIXELS = 135.0
"""In one request: 64 frames of 1080p. The parameter `max_megapixels` in config.pbtxt takes its place."""


class _Image(NamedTuple):
    encoded: bytes
    label: str
    conf: float | None
    iou: float | None


class TritonPythonModel:
    """Triton finds this class and its methods by their names."""

    def initialize(self, args: dict[str, str]) -> None:
        folder = Path(args["model_repository"], args["model_version"])
        options = json.loads((folder / "detector.json").read_bytes())
        device = f"cuda:{args['model_instance_device_id']}" if args["model_instance_kind"] == "GPU" else "cpu"
        limit = json.loads(args.get("model_config", "{}")).get("parameters", {}).get("max_megapixels")
        self._megapixels = float(limit["string_value"]) if limit else MAX_MEGAPIXELS
        self._detector = Detector(folder / options.pop("model"), device, **options)

    def execute(self, requests: Sequence[Any]) -> list[Any]:
        asked = [_images(request) for request in requests]
        refusals = list(map(self._refusal, asked))
        taken = [image for images, refusal in zip(asked, refusals, strict=True) if not refusal for image in images]
        outcomes = iter(self._detect(taken))
        return [
            _response([refusal] if refusal else [next(outcomes) for _ in images])
            for images, refusal in zip(asked, refusals, strict=True)
        ]

    def finalize(self) -> None:
        self._detector.close()

    def _refusal(self, images: list[_Image]) -> TrtyoloError | None:
        """From the headers alone, since a small file can decode to gigabytes."""
        try:
            megapixels = sum(prod(read_header(BytesIO(one.encoded), one.label).size) for one in images) / 1e6
        except TrtyoloError as error:
            return error
        if megapixels <= self._megapixels:
            return None
        return TrtyoloError(
            f"The request's images hold {megapixels:.0f} megapixels, and the limit is {self._megapixels:g}. "
            "Send fewer or smaller ones, or raise the parameter max_megapixels in config.pbtxt."
        )

    def _detect(self, images: list[_Image]) -> list[Outcome]:
        """Images that share their thresholds run together."""
        groups = defaultdict(list)
        for index, image in enumerate(images):
            groups[image.conf, image.iou].append(index)
        outcomes: dict[int, Outcome] = {}
        for (conf, iou), indices in groups.items():
            loaders = [partial(decode_image, BytesIO(images[i].encoded), images[i].label) for i in indices]
            try:
                outcomes.update(zip(indices, detect_each(self._detector, loaders, conf=conf, iou=iou), strict=True))
            except TrtyoloError as error:
                outcomes.update(dict.fromkeys(indices, error))
        return [outcomes[index] for index in range(len(images))]


def _images(request: Any) -> list[_Image]:
    encoded = triton.get_input_tensor_by_name(request, "image").as_numpy().ravel()
    conf, iou = (_thresholds(request, name, len(encoded)) for name in ("conf", "iou"))
    return [_Image(image, f"Image {i} of the request", conf[i], iou[i]) for i, image in enumerate(encoded)]


def _thresholds(request: Any, name: str, count: int) -> Sequence[float | None]:
    tensor = triton.get_input_tensor_by_name(request, name)
    # By way of text, so that an FP32 0.3 is the 0.3 that the client wrote, and that a model may have baked in.
    return [None] * count if tensor is None else [float(str(value)) for value in tensor.as_numpy().ravel()]


def _response(outcomes: list[Outcome]) -> Any:
    rows = []
    for outcome in outcomes:
        if isinstance(outcome, TrtyoloError):
            return triton.InferenceResponse(error=triton.TritonError(str(outcome), triton.TritonError.INVALID_ARG))
        rows.append(_fields(outcome))
    return triton.InferenceResponse([triton.Tensor(name, _stacked([row[name] for row in rows])) for name in rows[0]])


def _fields(found: Detections) -> dict[str, Array]:
    fields = {
        "count": np.array([len(found)], np.int32),
        "xyxy": found.xyxy,
        "confidence": found.confidence,
        "class_id": found.class_id,
        "class_name": np.array([name.encode() for name in found.class_name], object),
        "host_finished": np.array([found.host_finished]),
        "keypoints": found.keypoints,
        "xywhr": found.xywhr,
    }
    if found.masks is not None:
        fields["mask_rle"] = np.array([json.dumps(rle).encode() for rle in as_record(found)["mask_rle"]], object)
    return {name: values for name, values in fields.items() if values is not None}


def _stacked(rows: list[Array]) -> Array:
    """One array for a request's images, each padded to the longest."""
    shape, dtype = (len(rows), max(map(len, rows)), *rows[0].shape[1:]), rows[0].dtype
    stacked = np.full(shape, b"" if dtype.hasobject else 0, dtype)
    for padded, row in zip(stacked, rows, strict=True):
        padded[: len(row)] = row
    return stacked
