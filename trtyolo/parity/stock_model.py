"""An ONNX model that trtyolo did not convert: the stock export, or another tool's work.

An output in a stock form is read by its shapes and metadata alone, so a head that conversion misreads is not misread
here in the same way. Any other is read at the tensors that conversion found, as the export's own nodes compute them.
Either way the golden decoder does the rest, and surgery has no say unless a static export has to be resized.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from math import prod
from typing import TypeAlias

import numpy as np
import onnx

from trtyolo.core.letterbox import USUAL_SIZE, Letterbox, apply_all
from trtyolo.core.types import Array, Size
from trtyolo.detections import Detections
from trtyolo.errors import TrtyoloError, UnsettledInputError
from trtyolo.families.export import Export, read_export
from trtyolo.families.read_input import ImageInput, as_given
from trtyolo.families.trace import SELECTING
from trtyolo.golden.decode import decode_image
from trtyolo.golden.layout import Hints, split_output
from trtyolo.model.canvas import Canvases, letterbox_on
from trtyolo.model.head import AnchorBased, AnchorFree
from trtyolo.model.onnx_file import class_names, exported_size, has_nms_inside, keypoint_shape, metadata
from trtyolo.model.options import Precision, StockOptions
from trtyolo.model.preprocess import Preprocess
from trtyolo.model.thresholds import MAX_DET, Thresholds
from trtyolo.parity.resized_export import ResizedExport, decode_classes, decode_export
from trtyolo.precision.network import Simulation

Decoder: TypeAlias = Callable[[Thresholds], Detections]
"""One image's detections at any thresholds."""

_QUANTIZED = {"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "ConvInteger", "QLinearConv"}
_REG_MAX = 16


class StockModel:
    def __init__(
        self, model: onnx.ModelProto, label: str, options: StockOptions, stock: "StockModel | None" = None
    ) -> None:
        """With `stock`, this model is a candidate: it is fed as that one is, and its precision is simulated."""
        facts, operators = metadata(model), {node.op_type for node in model.graph.node}
        self.label, self.precision = label, _precision(model, operators)
        self._entry = ImageInput.of(model, label)
        self.batch, self.fixed_hw = self._entry.batch or 1, self._entry.fixed_hw
        self.size_hw: Size = self.fixed_hw or (stock.size_hw if stock else exported_size(facts) or USUAL_SIZE)
        self._export = cache(partial(read_export, model, label, options))
        self._resized = cache(self._resize)
        export = self._read(stock, not operators >= {"GridSample", "TopK"} and facts.get("task") != "classify")
        # Metadata may tell of a task whose outputs have since been cut off.
        shape, task = (
            (export.head.keypoint_shape, export.head.task) if export else (keypoint_shape(facts), facts.get("task"))
        )
        self.options = replace(
            options, keypoint_shape=options.keypoint_shape or shape, rotated=options.rotated or task == "obb"
        )
        self.is_classifier: bool = task == "classify" or bool(stock and stock.is_classifier and not export)
        self._has_queries: bool = export.has_queries if export else stock._has_queries if stock else False
        self.preprocess: Preprocess = export.preprocess if export else as_given(Preprocess(), options)
        if stock and self._entry.dtype != np.uint8:
            self.preprocess = stock.preprocess
        self.names = export.class_names if export else class_names(facts) or ()
        self.nms_inside = False
        """Its thresholds are its own, and what it drops cannot be seen."""
        self.max_det = MAX_DET

        simulate = stock is not None and self.precision != "fp32"
        # A candidate's own selection is part of what is being judged.
        self._by_shapes = not export or _has_a_stock_form(export) or bool(stock and export.trace.operators & SELECTING)
        if export and not self._by_shapes:
            self.session = Simulation(
                export.untouched([*_ends(export), *filter(None, [export.protos])]), label, simulate
            )
            return
        self.session = Simulation(model, label, simulate)
        blank = np.full((*self.size_hw, 3), self.preprocess.pad, np.uint8)
        outputs = self._chosen(self._outputs([blank], [self.preprocess.fit(self.size_hw, self.size_hw)]))
        if self.is_classifier:
            if [array.ndim for array in outputs.values()] != [2]:
                raise TrtyoloError(f"{label} does not give one row of scores an image, as a classifier does.")
            return
        final = _final_rows(outputs)
        self.nms_inside = "NonMaxSuppression" in operators or has_nms_inside(facts) or final is not None
        self.max_det = MAX_DET if final is None else min(final.shape[1], MAX_DET)
        arrays, hints = self._gather(outputs, self.size_hw)
        with self._explained():
            given = split_output(arrays, hints)
        if self._has_queries:
            self.max_det = min(given.boxes.shape[1], MAX_DET)
        if not self.names and given.layout != "final":  # That one does not show how many classes there are.
            self.names = tuple(map(str, range(given.scores.shape[2])))

    def _read(self, stock: "StockModel | None", by_shapes: bool) -> Export | None:
        """None for a model that conversion refuses, such as one quantized for ONNX Runtime. Its shapes may still do.

        Not so with a classifier or a DETR, whose shapes do not show how it is fed.
        """
        try:
            return self._export(self.size_hw)
        except TrtyoloError as error:
            if (isinstance(error, UnsettledInputError) or not by_shapes) and not stock:
                raise
            return None

    def name(self, class_id: int) -> str:
        """A faulty candidate can give any id."""
        return self.names[class_id] if 0 <= class_id < len(self.names) else str(class_id)

    def run(self, frames: Sequence[Array], size_hw: Size, canvases: Canvases = ()) -> list[Decoder]:
        """For up to `batch` frames that share a canvas."""
        letterboxes = [letterbox_on(frame.shape[:2], size_hw, canvases, self.preprocess) for frame in frames]
        if self.is_resized(size_hw, canvases):
            return list(map(self._resized(size_hw, canvases).run, frames, letterboxes))
        outputs, size_hw = self._outputs(frames, letterboxes), letterboxes[0].input_hw
        if self.is_classifier:
            (scores,) = self._chosen(outputs).values()
            return [partial(decode_classes, row, box.image_hw) for row, box in zip(scores, letterboxes, strict=False)]
        if self._by_shapes:
            arrays, hints = self._gather(self._chosen(outputs), size_hw)
            return [
                partial(self._decode, [array[index : index + 1] for array in arrays], hints, letterbox)
                for index, letterbox in enumerate(letterboxes)
            ]
        export = self._export(size_hw)
        each = {name: np.split(array, self.batch) for name, array in outputs.items()}
        return [
            partial(decode_export, export, export.layout.table, {name: rows[index] for name, rows in each.items()}, box)
            for index, box in enumerate(letterboxes)
        ]

    def is_resized(self, size_hw: Size, canvases: Canvases) -> bool:
        """Whether it is static, and has to be resized to run at these sizes."""
        return self.fixed_hw is not None and (canvases or (size_hw,)) != (self.fixed_hw,)

    def _resize(self, size_hw: Size, canvases: Canvases) -> ResizedExport:
        try:
            return ResizedExport(self._export(self.size_hw), size_hw, canvases)
        except TrtyoloError as error:
            raise TrtyoloError(
                "A candidate runs at {}x{}, but {} runs only at {}x{}. ".format(
                    *(canvases or [size_hw])[0], self.label, *self.size_hw
                )
                + f"Verify against a stock export made at that size, or with dynamic=True.\n{error}"
            ) from None

    def _outputs(self, frames: Sequence[Array], letterboxes: Sequence[Letterbox]) -> dict[str, Array]:
        return self.session.run(self._entry.feed(apply_all(frames, letterboxes, self.batch), self.preprocess))

    def _chosen(self, outputs: dict[str, Array]) -> dict[str, Array]:
        if unknown := [name for name in self.options.outputs or () if name not in outputs]:
            raise TrtyoloError(f"{self.label} has no output {unknown[0]!r}. Choose from: {', '.join(outputs)}")
        return {name: outputs[name] for name in self.options.outputs or outputs}

    def _gather(self, outputs: dict[str, Array], size_hw: Size) -> tuple[list[Array], Hints]:
        """The outputs as the golden decoder takes them, and what it needs to know of them."""
        hints = Hints(
            size_hw, None, None, _REG_MAX, None, None, self.options.keypoint_shape, bool(self.options.rotated)
        )
        if self._has_queries and len(outputs) == 1:
            return list(outputs.values()), hints._replace(layout="rtdetr")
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

    def _decode(self, arrays: list[Array], hints: Hints, letterbox: Letterbox, thresholds: Thresholds) -> Detections:
        with self._explained():
            return decode_image(split_output(arrays, hints), 0, letterbox, thresholds)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except TrtyoloError as error:
            raise TrtyoloError(
                f"The golden decoder cannot read what {self.label} gives. {error}\nOf those, verify takes "
                "--keypoint-shape, --rotated, --anchors and --outputs. Or export it again with its metadata."
            ) from None


def _has_a_stock_form(export: Export) -> bool:
    """Whether it ends as Ultralytics' and YOLOv5's exports do: in one table of centres and sizes, or in final rows."""
    table, head = export.layout.table, export.head
    if not export.layout.levels:  # RT-DETR and classifiers are read only in such a form.
        return True
    outputs = [tensor for tensor in export.trace.outputs if len(tensor.shape or ()) != 5]  # Not YOLOv5's raw grids.
    if table is None or len(outputs) != 1 or len(outputs[0].shape or ()) != 3:
        return False
    if export.protos and export.protos not in {tensor.name for tensor in export.trace.graph.outputs}:
        return False
    if export.trace.operators & SELECTING:
        return "end2end" in (facts := metadata(export.model)) and (head.nms_free or has_nms_inside(facts))
    columns = [*table.box, *([] if table.objectness is None else [table.objectness]), *table.classes, *table.extras]
    return (
        isinstance(head.boxes, AnchorFree | AnchorBased)
        and not (table.corners or table.top_left or head.nms_free)
        and (table.objectness is None) != bool(head.anchors)
        and columns == list(range(prod(outputs[0].shape[1:]) // table.rows))
        and outputs[0].shape[2 - bool(head.anchors)] == table.rows > len(columns)
    )


def _ends(export: Export) -> list[str]:
    return list(export.layout.table.tensors) if export.layout.table else export.layout.ends


def _precision(model: onnx.ModelProto, operators: set[str]) -> Precision:
    if operators & _QUANTIZED:
        return "int8"
    constants = (attribute.t for node in model.graph.node for attribute in node.attribute)
    types = {tensor.data_type for tensor in (*model.graph.initializer, *constants)}
    return "fp16" if onnx.TensorProto.FLOAT16 in types else "fp32"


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
