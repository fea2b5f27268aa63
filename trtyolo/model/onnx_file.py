"""Opening ONNX files, reading their metadata, and running them on a CPU."""

import ast
import copy
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
from google.protobuf.message import DecodeError

from trtyolo.core.files import atomic_write, read_file
from trtyolo.core.types import Array, PathLike, Size
from trtyolo.errors import TrtyoloError
from trtyolo.model.description import METADATA_KEY, Description, read_description
from trtyolo.model.options import MAX_SIDE

MAX_BYTES = onnx.checker.MAXIMUM_PROTOBUF
BAKED_KEY = "trtyolo.thresholds"
"""In a model for another host, which has no description: the `conf` and `iou` that are baked in."""
_FAULTY = ("LayerNormFusion", "LayerNormFusionL1", "LayerNormFusionL2")
"""ONNX Runtime's names for one optimizer. It swallows a cast from FP16, and then refuses the node that it has made."""
_EXPORT = "Export it first: yolo export model=WEIGHTS.pt format=onnx"
_PLAN = "a TensorRT engine, not an ONNX model. Give the ONNX file that it was built from."
_OTHER_FORMATS = {
    b"PK\x03\x04": f"a PyTorch checkpoint (or another zip archive), not an ONNX model. {_EXPORT}",
    b"\x80": f"a Python pickle, such as an old PyTorch checkpoint, not an ONNX model. {_EXPORT}",
    b"version https://git-lfs": "a Git LFS pointer, not the model itself. Fetch it: git lfs pull",
    b"<": "a web page, not an ONNX model. Download the raw file.",
    b"ftrt": _PLAN,
    b"vtrt": _PLAN,
}


def load_model(path: PathLike) -> onnx.ModelProto:
    start = read_file(path, "model", limit=64).lstrip(b"\r\n ")
    for signature, found in _OTHER_FORMATS.items():
        if start.startswith(signature):
            raise TrtyoloError(f"{path} is {found}")
    _check_size(Path(path).stat().st_size, path)
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        model = onnx.ModelProto()
    if not (model.graph.node and model.opset_import):
        raise TrtyoloError(f"{path} is truncated, or is not an ONNX model. Copy or export it again.")
    try:
        onnx.load_external_data_for_model(model, str(Path(path).parent))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise TrtyoloError(
            f"The weights of {path} are in a separate file that cannot be read ({error}). "
            "Put that file beside the model, whole and under its own name."
        ) from None
    _check_size(sum(len(tensor.raw_data) for tensor in model.graph.initializer), path)
    return model


def weight_files(path: PathLike) -> set[Path]:
    """None for a file that is no model, which says why when it is loaded."""
    try:
        tensors = onnx.load(path, format="protobuf", load_external_data=False).graph.initializer
    except (OSError, DecodeError):
        return set()
    return {
        Path(path).parent / one.value for tensor in tensors for one in tensor.external_data if one.key == "location"
    }


def _check_size(size: int, path: PathLike) -> None:
    if size > MAX_BYTES:
        raise TrtyoloError(f"{path} is over the limit of 2 GB for a model. Is it really a YOLO export?")


def save_model(model: onnx.ModelProto, path: PathLike) -> None:
    with atomic_write(path) as file:
        file.write(model.SerializeToString())


def metadata(model: onnx.ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}


def description_of(model: onnx.ModelProto, label: PathLike) -> Description | None:
    """None for a model that is not converted."""
    text = metadata(model).get(METADATA_KEY)
    return None if text is None else read_description(text, str(label))


def holds_classifier(model: onnx.ModelProto, label: PathLike, outputs: Sequence[str] | None = None) -> bool:
    """A stock export does if it gives one row of scores an image, in each of its outputs or of those that are named."""
    if description := description_of(model, label):
        return description.is_classifier
    graph, operators = model.graph, {node.op_type for node in model.graph.node}
    pooled = operators & {"GlobalAveragePool", "Gemm", "ReduceMean"} and not operators & {"NonMaxSuppression", "TopK"}
    shapes = [one.type.tensor_type.shape.dim for one in graph.output if not outputs or one.name in outputs]
    batches = {0, *(axis.dim_value for one in graph.input[:1] for axis in one.type.tensor_type.shape.dim[:1])}
    return bool(pooled and shapes) and all(len(shape) == 2 and shape[0].dim_value in batches for shape in shapes)


def describe(model: onnx.ModelProto, description: Description) -> None:
    onnx.helper.set_model_props(model, {**metadata(model), METADATA_KEY: description.to_json()})


class _Session(onnxruntime.InferenceSession):  # type: ignore[misc]
    label: str
    cure: str

    def run(self, names: Sequence[str] | None, feed: Mapping[str, Array]) -> Any:
        try:
            results = super().run(names, feed)
        except Exception as error:  # Its exceptions share no base class.
            raise TrtyoloError(f"ONNX Runtime cannot run {self.label}: {error}\n{self.cure}") from None
        # For an output that is also an input, ONNX Runtime 1.23 returns memory that it does not keep alive.
        names = names or [output.name for output in self.get_outputs()]
        return [feed.get(name, result) for name, result in zip(names, results, strict=True)]


def cpu_session(
    model: onnx.ModelProto,
    label: str | None = None,
    *,
    optimize: bool = True,
    threads: int = 0,
    low_memory: bool = False,
) -> Any:
    """An ONNX Runtime session. Without `optimize` it starts sooner, and computes just what the graph says.

    `label` names the user's file that the graph is, or is part of. With none, the graph is trtyolo's own.
    """
    if label is None:
        label, cure = "a graph that trtyolo made", "Please report this, with the model and the command."
    elif METADATA_KEY in metadata(model):
        cure = "Convert it again from the stock export. If that export runs in ONNX Runtime and this fails, report it."
    else:
        cure = "Export it again."
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Its errors also arrive as exceptions.
    options.intra_op_num_threads = threads
    # Threads that spin while they wait make a frame many times slower wherever the cores are shared.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if low_memory:  # Nodes run in order, so results are soon freed.
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    # Its integer kernels saturate on some CPUs, and it would quantize biases and further tensors to suit them.
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    serialized = _quantizing_in_fp32(model).SerializeToString()
    try:
        session = _Session(
            serialized, options, ["CPUExecutionProvider"], enable_fallback=False, disabled_optimizers=set(_FAULTY)
        )
    except Exception as error:
        raise TrtyoloError(f"ONNX Runtime cannot load {label}: {error}\n{cure}") from None
    session.label, session.cure = label, cure
    return session


def _quantizing_in_fp32(model: onnx.ModelProto) -> onnx.ModelProto:
    """The ONNX Runtime releases for Python 3.10 truncate where they should round, when they quantize FP16."""
    halves = {tensor.name for tensor in model.graph.initializer if tensor.data_type == onnx.TensorProto.FLOAT16}

    def affected(node: onnx.NodeProto) -> bool:
        return node.op_type == "QuantizeLinear" and node.input[1] in halves

    if not any(map(affected, model.graph.node)):
        return model
    model = copy.deepcopy(model)
    for node in list(filter(affected, model.graph.node)):
        for index in 0, 1:
            wide = f"{node.output[0]}/fp32_{index}"
            cast = onnx.helper.make_node("Cast", [node.input[index]], [wide], to=onnx.TensorProto.FLOAT)
            model.graph.node.append(cast)  # It sorts the nodes itself.
            node.input[index] = wide
    return model


def _literal(text: str) -> object:
    """Exporters write Python literals, which are never executed."""
    for parse in json.loads, ast.literal_eval:
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            continue
    return None


def class_names(metadata: Mapping[str, str], count: int | None = None) -> tuple[str, ...] | None:
    """None unless there is a name for each class."""
    names = _literal(metadata.get("names", ""))
    if isinstance(names, dict):
        by_id = {str(key): name for key, name in names.items()}
        names = [by_id.get(str(index)) for index in range(len(by_id))]
    if not isinstance(names, list | tuple) or count not in (None, len(names)) or None in names:
        return None
    return tuple(str(name).encode(errors="replace").decode() for name in names)


def keypoint_shape(metadata: Mapping[str, str]) -> tuple[int, int] | None:
    match _literal(metadata.get("kpt_shape", "")):
        case [int(points), 2 | 3 as values] if points > 0:
            return points, values
    return None


def exported_size(metadata: Mapping[str, str]) -> Size | None:
    match _literal(metadata.get("imgsz", "")):
        case [int(height), int(width)] if 0 < min(height, width) <= max(height, width) <= MAX_SIDE:
            return height, width
    return None


def stated_thresholds(metadata: Mapping[str, str]) -> dict[str, float]:
    match _literal(metadata.get(BAKED_KEY, "")):
        case [float(conf), float(iou)]:
            return {"conf": conf, "iou": iou}
    return {}


def has_nms_inside(metadata: Mapping[str, str]) -> bool:
    """Whether Ultralytics exported it with `nms=True`."""
    return "'nms': True" in metadata.get("args", "")
