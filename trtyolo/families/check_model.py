"""Run the export and its conversion on one image, and refuse the conversion if they differ."""

from dataclasses import replace

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from trtyolo.core.types import Array, Size
from trtyolo.errors import TrtyoloError
from trtyolo.families.export import Export
from trtyolo.families.head_layout import StockDecoder
from trtyolo.model.description import Description
from trtyolo.model.onnx_file import cpu_session
from trtyolo.model.options import Batch
from trtyolo.model.thresholds import Thresholds
from trtyolo.surgery.graph import subgraph, to_model

_COMPARED = 20


def check_model(export: Export, description: Description) -> None:
    """Checks a twin that ONNX Runtime can run beside the export: its size, and no plugin or threshold."""
    batch = (
        export.batch if description.batch == Batch.fixed(export.batch) else 1 if description.batch.largest == 1 else 2
    )
    top_k = min(description.top_k, export.head.anchor_count(export.size_hw))
    twin = replace(description, nms="standard", size_hw=export.size_hw, top_k=top_k, baked=Thresholds(conf=0.0))
    converted = export.convert(replace(twin, batch=Batch.fixed(batch)))
    cut = [tensor.name for tensor in export.trace.convolutions]
    if export.trace.protos is not None:
        cut.append(export.trace.protos.name)

    bgr = _probe_image(export.size_hw)
    (planes,) = description.preprocess.normalize(bgr[None])
    theirs = _run_stock(export, planes, cut)
    inner = [tensor.name for tensor in export.trace.convolutions]
    converted.graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner)
    session = cpu_session(converted, optimize=False)
    wanted = ["num_dets", "det_boxes", "det_scores", "det_classes", *inner, *["protos"][: len(cut) - len(inner)]]
    feed = {"images": np.stack([planes if description.classic else bgr] * batch)}
    count, boxes, scores, classes, *ours = (result[-1] for result in session.run(wanted, feed))

    rounded = _is_half(export) or any(node.op == "DequantizeLinear" for node in export.graph.nodes)
    tolerance = 0.05 if rounded else 1e-3
    for mine, original in zip(ours, theirs, strict=False):
        if not np.abs(mine - original[0]).max() <= tolerance * max(np.abs(original).max(), 1):
            raise _refusal(export, "last convolutions")
    if table := export.layout.decoded:
        # Through the export's decoding alone, which leaves out any Q/DQ in the decoding, as the converted model does.
        rows = StockDecoder(export.graph, export.trace, export.label)(
            {name: logits[0] for name, logits in zip(inner, theirs, strict=False)}
        )
        stock_boxes, stock_scores = table.boxes(rows), table.scores(rows, export.head)
        for index in range(min(count.item(), _COMPARED)):
            near = np.abs(stock_boxes - boxes[index]).max(axis=1) <= tolerance * max(export.size_hw)
            if not (np.abs(stock_scores[near, classes[index]] - scores[index]) <= tolerance).any():
                raise _refusal(export, "boxes")
        if not abs(stock_scores.max() - scores[0]) <= tolerance:
            raise _refusal(export, "best scores")


def _probe_image(size_hw: Size) -> Array:
    """Coloured blocks, so that channels and axes in the wrong order show."""
    blocks = np.random.default_rng(0).integers(0, 256, (7, 5, 3), np.uint8)
    rows, columns = (np.arange(side) * count // side for side, count in zip(size_hw, (7, 5), strict=True))
    return blocks[rows][:, columns]


def _run_stock(export: Export, planes: Array, names: list[str]) -> list[Array]:
    # The twin computes in FP32, and an FP16 export's own rounding can grow past any tolerance.
    graph = subgraph(export.graph if _is_half(export) else gs.import_onnx(export.model), names)
    return cpu_session(to_model(graph), export.label, optimize=False).run(
        None, {graph.inputs[0].name: np.stack([planes] * export.batch)}
    )


def _is_half(export: Export) -> bool:
    graph = export.model.graph
    types = [tensor.data_type for tensor in graph.initializer] + [one.type.tensor_type.elem_type for one in graph.input]
    return onnx.TensorProto.FLOAT16 in types


def _refusal(export: Export, what: str) -> TrtyoloError:
    return TrtyoloError(
        f"On a probe image, the converted model's {what} differ from those of {export.label}, or are not numbers, "
        "so nothing was written. Export the model again in FP32 with the stock exporter."
    )
