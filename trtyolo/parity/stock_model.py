"""An ONNX model that trtyolo did not convert: the stock export, or another tool's work.

It is read by its shapes and metadata and decoded by the golden decoder. Surgery has no say, so a head that
surgery misreads is not misread here in the same way.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import onnx

from trtyolo.core.letterbox import USUAL_SIZE
from trtyolo.core.types import Array, Size
from trtyolo.detections import Detections
from trtyolo.errors import TrtyoloError
from trtyolo.golden import decode_yolo_output
from trtyolo.golden.layout import Hints, split_output
from trtyolo.model.head import Head
from trtyolo.model.onnx_file import class_names, exported_size, keypoint_shape, metadata
from trtyolo.model.options import Precision, StockOptions
from trtyolo.model.preprocess import Preprocess
from trtyolo.model.thresholds import MAX_DET, Thresholds
from trtyolo.precision.network import Simulation

Decoder: TypeAlias = Callable[[Thresholds], Detections]
"""One image's detections at any thresholds."""

_QUANTIZED = {"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "ConvInteger", "QLinearConv"}
_REG_MAX = 16
_PREPROCESS = Preprocess()


class StockModel:
    def __init__(self, model: onnx.ModelProto, label: str, options: StockOptions, simulate: bool = False) -> None:
        facts, operators = metadata(model), {node.op_type for node in model.graph.node}
        self.label, self.precision = label, _precision(model, operators)
        self.options = replace(
            options,
            keypoint_shape=options.keypoint_shape or keypoint_shape(facts),
            rotated=options.rotated or facts.get("task") == "obb",
        )
        self.names = class_names(facts) or ()
        self.session = Simulation(model, label, simulate and self.precision != "fp32")
        self._input, self._dtype, (batch, *_) = _image_input(model, label)
        self.batch = batch or 1
        self.fixed_hw = fixed_size(model, label)
        self.size_hw = self.fixed_hw or exported_size(facts) or USUAL_SIZE
        self.nms_inside = "NonMaxSuppression" in operators or "'nms': True" in facts.get("args", "")
        """Its thresholds are its own, and what it drops cannot be seen."""

        grey = np.full((*self.size_hw, 3), _PREPROCESS.pad, np.uint8)
        outputs = self._outputs([grey], self.size_hw)
        final = _final_rows(outputs)
        self.nms_inside |= final is not None
        self.max_det = MAX_DET if final is None else min(final.shape[1], MAX_DET)
        arrays, hints = self._gather(outputs, self.size_hw)
        with self._explained():
            given = split_output(arrays, hints)
        if not self.names and given.layout != "final":  # That one does not show how many classes there are.
            self.names = tuple(map(str, range(given.scores.shape[2])))

    def name(self, class_id: int) -> str:
        """A faulty candidate can give any id."""
        return self.names[class_id] if 0 <= class_id < len(self.names) else str(class_id)

    def run(self, frames: Sequence[Array], size_hw: Size) -> list[Decoder]:
        """For up to `batch` frames."""
        arrays, hints = self._gather(self._outputs(frames, size_hw), size_hw)
        return [
            partial(self._decode, [array[index : index + 1] for array in arrays], hints, frame.shape[:2])
            for index, frame in enumerate(frames)
        ]

    def _outputs(self, frames: Sequence[Array], size_hw: Size) -> dict[str, Array]:
        images = _PREPROCESS.normalize(_PREPROCESS.resize_all(frames, size_hw, self.batch), self._dtype)
        outputs = self.session.run({self._input: images})
        if unknown := [name for name in self.options.outputs or () if name not in outputs]:
            raise TrtyoloError(f"{self.label} has no output {unknown[0]!r}. Choose from: {', '.join(outputs)}")
        return {name: outputs[name] for name in self.options.outputs or outputs}

    def _gather(self, outputs: dict[str, Array], size_hw: Size) -> tuple[list[Array], Hints]:
        """The outputs as the golden decoder takes them, and what it needs to know of them."""
        hints = Hints(
            size_hw, None, None, _REG_MAX, None, None, self.options.keypoint_shape, bool(self.options.rotated)
        )
        if (rows := _final_rows(outputs)) is not None:
            return [rows], hints._replace(layout="final", keypoint_shape=None, rotated=False)
        floats = [array for array in outputs.values() if array.dtype.kind == "f"]
        tables, grids = ([array for array in floats if array.ndim in ranks] for ranks in ([3], [4, 5]))
        if len(tables) > 1 and not any(4 in table.shape[1:] for table in tables):
            raise TrtyoloError(f"{self.label} has more than one head. Choose one with --outputs: {', '.join(outputs)}")
        if tables:
            # Prototypes come alone. Several grids are the raw ones, which old YOLOv5 exports give as well.
            return [_join(tables), *(grids if len(grids) == 1 else [])], hints
        if self.options.anchors is not None and grids:
            return grids, hints._replace(anchors=self.options.anchors)
        levels = len({grid.shape[2:] for grid in grids})
        if levels < 2 or any(grid.ndim != 4 for grid in grids):
            shapes = ", ".join(str(list(array.shape)) for array in outputs.values())
            raise TrtyoloError(
                f"{self.label} gives {shapes}, which is not a YOLO output. Give a detector's export, "
                "with --anchors if it stops at YOLOv5's raw grids."
            )
        boxes = min(grids, key=lambda grid: grid.shape[1] not in (4, 4 * _REG_MAX))
        direct = boxes.shape[1] == (4 + len(self.names) if len(grids) == levels else 4)
        return grids, hints._replace(layout="logits", reg_max=1 if direct else _REG_MAX)

    def _decode(self, arrays: list[Array], hints: Hints, image_hw: Size, thresholds: Thresholds) -> Detections:
        keywords = hints._asdict()
        keywords["input_shape"] = keywords.pop("input_hw")
        keywords |= {"max_det": thresholds.max_det, "multi_label": thresholds.multi_label}
        with self._explained():
            found = decode_yolo_output(arrays, image_hw, thresholds.conf, thresholds.iou, **keywords)
        assert isinstance(found, Detections)
        return found

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except TrtyoloError as error:
            raise TrtyoloError(
                f"The golden decoder cannot read what {self.label} gives. {error}\nOf those, verify takes "
                "--keypoint-shape, --rotated, --anchors and --outputs. Or export it again with its metadata."
            ) from None


def fixed_size(model: onnx.ModelProto, label: str) -> Size | None:
    *_, height, width = _image_input(model, label)[2]
    return (height, width) if height and width else None


def check_size(stock: str, fixed_hw: Size | None, candidate: str, size_hw: Size) -> None:
    if fixed_hw and fixed_hw != size_hw:
        theirs, ours = ("{}x{}".format(*size) for size in (size_hw, fixed_hw))
        raise TrtyoloError(
            f"{candidate} runs at {theirs}, but {stock} runs only at {ours}, so their answers would differ anyway. "
            f"Verify against a stock export made at {theirs}, or with dynamic=True."
        )


def missing_task(stock: onnx.ModelProto, head: Head) -> dict[str, Any]:
    """`verify`'s options for a stock export with no metadata, for callers that have no such options of their own."""
    return {} if "task" in metadata(stock) else {"keypoint_shape": head.keypoint_shape, "rotated": head.task == "obb"}


def _precision(model: onnx.ModelProto, operators: set[str]) -> Precision:
    if operators & _QUANTIZED:
        return "int8"
    constants = (attribute.t for node in model.graph.node for attribute in node.attribute)
    types = {tensor.data_type for tensor in (*model.graph.initializer, *constants)}
    return "fp16" if onnx.TensorProto.FLOAT16 in types else "fp32"


def _image_input(model: onnx.ModelProto, label: str) -> tuple[str, np.dtype[Any], list[int]]:
    """Its name, type and shape, with 0 for a dynamic axis."""
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in weights]
    shapes = [[max(axis.dim_value, 0) for axis in value.type.tensor_type.shape.dim] for value in inputs]
    if len(shapes) == 1 and len(shapes[0]) == 4 and shapes[0][1] == 3:
        kind = inputs[0].type.tensor_type.elem_type
        if kind in (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16):
            return inputs[0].name, onnx.helper.tensor_dtype_to_np_dtype(kind), shapes[0]
    raise TrtyoloError(
        f"{label} takes {shapes}, not one float [batch, 3, height, width] image. "
        "Give a model with the stock input, or one that `trtyolo convert` wrote."
    )


def _join(tables: list[Array]) -> Array:
    """Some exports give boxes and scores apart."""
    if len(tables) == 1:
        return tables[0]
    anchors = max(tables[0].shape[1:])
    parts = [table if table.shape[2] == anchors else table.transpose(0, 2, 1) for table in tables]
    parts = sorted((part for part in parts if part.shape[2] == anchors), key=lambda part: part.shape[1] != 4)
    return np.concatenate(parts, axis=1)


def _final_rows(outputs: dict[str, Array]) -> Array | None:
    """A count, corner boxes, scores and classes, under any names, as [B, N, 6] rows."""
    boxes = next((array for array in outputs.values() if array.ndim == 3 and array.shape[2] == 4), None)
    if boxes is None:
        return None
    count = next((array for array in outputs.values() if array.ndim < 3 and array.size == len(boxes)), None)
    columns = [(name, array) for name, array in outputs.items() if array.shape == boxes.shape[:2]]
    if count is None or len(columns) < 2:
        return None
    columns.sort(key=lambda column: (column[1].dtype.kind != "f", "score" not in column[0].lower()))
    rows = np.dstack([boxes, columns[0][1], columns[-1][1]]).astype(np.float32)
    return np.where((np.arange(rows.shape[1]) < count.reshape(-1, 1))[..., None], rows, 0)
