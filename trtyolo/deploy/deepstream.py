"""A model, its nvinfer configuration and its labels, for a parser that DeepStream ships. Nothing needs compiling."""

import hashlib
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from trtyolo.conversion import Converted, prepare
from trtyolo.core.files import write_together
from trtyolo.core.outputs import CONVERTED_MODEL, Kind, claim_outputs, marked
from trtyolo.core.reporting import Progress, silent
from trtyolo.core.types import PathLike
from trtyolo.deploy.common import refuse_classifier
from trtyolo.errors import TrtyoloError, check_count
from trtyolo.model.description import METADATA_KEY, Description
from trtyolo.model.onnx_file import BAKED_KEY, description_of, holds_classifier, load_model, metadata
from trtyolo.model.options import MAX_BATCH, Options, Precision
from trtyolo.model.preprocess import Preprocess
from trtyolo.surgery.graph import to_model
from trtyolo.surgery.image_input import require_input_cast
from trtyolo.surgery.ops import Ops, Value

MOST_OBJECTS = 200
"""The parser stops at about this many."""
_CONFIG, _LABELS = "config_infer.txt", "labels.txt"
_HEADING = "# Written by trtyolo, for nvinfer in DeepStream 9.1."
_CONFIGURATION = marked("an nvinfer configuration", rb"\A# Written by trtyolo, for nvinfer")
_MODEL_NAME = re.compile(rb"^onnx-file=(model-[0-9a-f]{12}\.onnx)\r?$", re.MULTILINE)


class Written(NamedTuple):
    model: Path
    config: Path
    labels: Path
    description: Description


def write_deepstream(
    model: PathLike,
    folder: PathLike,
    *,
    precision: Precision | None = None,
    batch: int = 1,
    force: bool = False,
    progress: Progress = silent,
    **options: Any,
) -> Written:
    """`options` are those of `trtyolo.convert`. `batch` is the most frames that nvinfer runs at once."""
    check_count("batch", batch, MAX_BATCH)
    config, labels, source = Path(folder, _CONFIG), Path(folder, _LABELS), load_model(model)
    refuse_classifier(model, holds_classifier(source, model, options.get("outputs")))
    is_ours = config.is_file() and _CONFIGURATION.recognises(config)
    claim_outputs([(config, _CONFIGURATION), (labels, Kind("a list of labels", lambda _: is_ours))], [model], force)
    converted, description = _convert(source, str(model), precision, batch, options, progress)
    _check(description, str(model), batch)

    content = _for_the_parser(converted, description).SerializeToString()
    # nvinfer keeps an engine under its model's file name and never checks it, so another model needs another name.
    path = Path(folder, f"model-{hashlib.sha256(content).hexdigest()[:12]}.onnx")
    earlier = [Path(folder, name.decode()) for name in _MODEL_NAME.findall(config.read_bytes())] if is_ours else []
    claim_outputs([(path, CONVERTED_MODEL)], [model], force)
    settings = nvinfer_config(description, path.name, batch).encode()
    write_together({config: settings, labels: label_lines(description.class_names).encode(), path: content})
    for stale in earlier:
        if stale != path and stale.is_file() and CONVERTED_MODEL.recognises(stale):
            stale.unlink()
    return Written(path, config, labels, description)


def _convert(
    source: onnx.ModelProto,
    label: str,
    precision: Precision | None,
    batch: int,
    options: dict[str, Any],
    progress: Progress,
) -> Converted:
    """With an open batch where the export allows it, since DeepStream's applications set their own."""
    if description_of(source, label):
        return prepare(source, label, precision, Options.of(options, {"classic": True}), progress)
    chosen = Options.of({"max_det": MOST_OBJECTS}, options, {"classic": True})
    with suppress(*[TrtyoloError] * (batch == 1)):  # Any error that is not the batch's comes again.
        return prepare(source, label, precision, replace(chosen, batch=(1, batch, max(batch, 2))), progress)
    return prepare(source, label, precision, replace(chosen, batch=1), progress)


def _check(description: Description, label: str, batch: int) -> None:
    task, preprocess = description.head.task, description.preprocess
    if task != "detect":
        raise TrtyoloError(f"{label} is a {task} model, and DeepStream's parser takes only boxes. Give a detector.")
    if len(description.sizes) > 1:
        raise TrtyoloError("nvinfer runs at one size. Give --fit a single ratio, such as 16:9.")
    if description.max_det > MOST_OBJECTS:
        raise TrtyoloError(f"DeepStream's parser keeps {MOST_OBJECTS} objects. Convert with --max-det {MOST_OBJECTS}.")
    if description.batch.is_fixed and (batch, description.batch.largest) != (1, 1):
        raise TrtyoloError(f"{label} has a fixed batch, and nvinfer needs an open one. Start from the stock export.")
    if len(set(preprocess.scale)) > 1:
        raise TrtyoloError(
            f"{label} divides each colour by a number of its own, and nvinfer has one factor for all. "
            "Export it with that step inside."
        )


def _for_the_parser(model: onnx.ModelProto, description: Description) -> onnx.ModelProto:
    """Exactly four outputs, in the parser's order, with classes as floats. `verify` reads it as any other tool's."""
    ops = Ops(gs.import_onnx(model), "trtyolo/deepstream")
    ops.graph.outputs = [ops[name].tensor for name in ("num_dets", "det_boxes", "det_scores")]
    ops.output("det_classes", ops["det_classes"].cast(np.float32))
    if description.preprocess.resize != "stretch" and description.preprocess.pad:
        entry = require_input_cast(ops.graph)
        entry.inputs = [_repadded(ops["images"], description.preprocess).tensor]
    result, baked = to_model(ops.graph), description.baked
    assert baked
    facts = {key: value for key, value in metadata(model).items() if key != METADATA_KEY}
    onnx.helper.set_model_props(
        result, facts | {"names": json.dumps(description.class_names), BAKED_KEY: json.dumps([baked.conf, baked.iou])}
    )
    return result


def _repadded(image: Value, preprocess: Preprocess) -> Value:
    """nvinfer pads with black, and the model was trained on grey. So black rows and columns at the edges turn grey."""
    ops = image.ops
    levels = np.array([0, 1, preprocess.pad], np.uint8).repeat(3).reshape(3, 1, 1, 3)
    black, darkest, grey = np.split(preprocess.normalize(levels), 3)
    lit = (image - (black + darkest) / 2).max(axis=1, keepdims=True)  # [B, 1, H, W]

    def inside(axis: int) -> Value:
        """From the first line with anything in it to the last."""
        shape = [1, 1, 1, 1]
        shape[axis] = count = image.shape[axis]
        forward = ops.constant(np.arange(1, count + 1, dtype=np.float32).reshape(shape))
        used = lit.max(axis=5 - axis, keepdims=True) > 0
        up, down = (
            place <= ops.where(used, place, 0).max(axis, keepdims=True) for place in (forward, count + 1 - forward)
        )
        return up & down

    return ops.where(inside(2) & inside(3), image, grey)


def nvinfer_config(description: Description, model_name: str, batch: int) -> str:
    preprocess, baked = description.preprocess, description.baked
    assert baked
    properties = {
        "gie-unique-id": 1,
        "onnx-file": model_name,
        "model-engine-file": f"{model_name}_b{batch}_gpu0_fp32.engine",
        "labelfile-path": _LABELS,
        "batch-size": batch,
        "strongly-typed": 1,  # The precision is in the model, so the mode must ask for none.
        "network-mode": 0,
        "network-type": 0,
        "num-detected-classes": description.head.classes,
        "model-color-format": ["rgb", "bgr"].index(preprocess.channels),
        "net-scale-factor": 1 / preprocess.scale[0],
        "offsets": ";".join(map(str, preprocess.mean)),
        "maintain-aspect-ratio": int(preprocess.resize != "stretch"),
        "symmetric-padding": int(preprocess.resize in ("letterbox", "centre")),
        "scaling-compute-hw": 1,  # The GPU
        "scaling-filter": 1,  # Bilinear
        "cluster-mode": 4,  # None, since NMS is in the model
        "parse-bbox-func-name": "NvDsInferParseYoloV5CustomBatchedNMSTLT",
        "custom-lib-path": "/opt/nvidia/deepstream/deepstream/lib/libnvds_infercustomparser.so",
    }
    lines = [_HEADING, "[property]", *(f"{key}={value}" for key, value in properties.items())]
    return "\n".join([*lines, "", "[class-attrs-all]", f"pre-cluster-threshold={baked.conf}", ""])


def label_lines(names: Sequence[str]) -> str:
    """nvinfer ends a name at a semicolon and skips an empty line, which would shift every later class."""
    plain = (re.sub(r"[\x00-\x1f\x7f]", " ", name).replace(";", ",").strip() for name in names)
    return "".join(f"{name or index}\n" for index, name in enumerate(plain))
