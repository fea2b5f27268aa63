"""Run the export and the graph that will ship on the same images, and refuse the conversion if they differ."""

from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from trtyolo.core.types import Array
from trtyolo.errors import TrtyoloError
from trtyolo.families.export import Export, is_half
from trtyolo.families.head_layout import RowLayout
from trtyolo.media.generated import probe_images
from trtyolo.model.description import Description
from trtyolo.model.onnx_file import cpu_session
from trtyolo.model.options import Batch
from trtyolo.surgery.graph import subgraph, to_model, widened

_COMPARED = 20
_Run = tuple[list[Array], list[dict[str, Array]]]


def check_model(export: Export, model: onnx.ModelProto, description: Description) -> None:
    """A static export cannot run at another size, so there `model` is only run.

    One with an open size is then compared at the export's. For any other, the same rewrites are made again at that.
    """
    sizes = list(dict.fromkeys([description.sizes[0], description.sizes[-1]]))
    session = _session(model, description)
    if export.entry.fixed_hw and sizes != [export.size_hw]:
        if not all(np.isfinite(values).all() for values in _run(session, description.at(sizes[0]))[1][-1].values()):
            raise _refusal(export, "results")
        if len(sizes) == 1:
            top_k = min(description.top_k, export.head.anchor_count(export.size_hw) or export.head.classes)
            description = replace(description.at(export.size_hw), top_k=top_k, batch=Batch(1, 2, 2))
            del session
            session = _session(export.convert(description), description)
        sizes = [export.size_hw]
    runs = {size_hw: _run(session, description.at(size_hw)) for size_hw in sizes}
    del session  # Its memory is free for the export's.
    for size_hw, run in runs.items():
        _compare(export, run, description.at(size_hw), has_every_anchor=prod(size_hw) <= prod(description.sizes[-1]))


def _compare(export: Export, run: _Run, description: Description, has_every_anchor: bool) -> None:
    """At a size past its largest canvas, a graph selects among only the first anchors."""
    layout, protos = export.layout, [export.protos] if export.protos else []
    table = layout.table if description.size_hw == export.size_hw else None
    names = list(dict.fromkeys([*layout.ends, *protos, *(table.tensors if table else ())]))
    # The converted model computes in FP32, and an FP16 export's own rounding can grow past any tolerance.
    half, quantized = is_half(export.model), any(node.op == "DequantizeLinear" for node in export.trace.graph.nodes)
    stock = export.untouched(names)
    session = cpu_session(widened(stock) if half else stock, export.label, optimize=False)
    entry = replace(export.entry, dtype=np.dtype(np.float32)) if export.entry.dtype == np.float16 else export.entry
    tolerance, preprocess = 0.05 if half or quantized else 1e-3, description.preprocess

    for image, ours in zip(*run, strict=True):
        feed = entry.feed(preprocess.resize_all([image] * (export.entry.batch or 1), description.size_hw), preprocess)
        theirs = dict(zip(names, session.run(names, feed), strict=True))
        for name, wanted in (layout.raw_head(theirs) | ({"protos": theirs[protos[0]][0]} if protos else {})).items():
            # The network ranks its own queries, so rounding can change their order.
            error = np.sort(ours[name]) - np.sort(wanted) if export.has_queries else ours[name] - wanted
            if not np.abs(error).max() <= tolerance * max(np.abs(wanted).max(), 1):
                raise _refusal(export, "last layers")
        # Q/DQ in the export's decoding goes with that decoding, and `read_head` has compared what is left.
        if table and "num_dets" in ours and not quantized:
            _compare_boxes(export, ours, table.raw_head(theirs), tolerance, description, has_every_anchor)
        elif isinstance(layout, RowLayout) and description.is_classifier:
            _compare_classes(export, ours, layout.decode(layout.raw_head(theirs))["raw_scores"], tolerance)
        elif isinstance(layout, RowLayout):
            _compare_boxes(export, ours, layout.decode(layout.raw_head(theirs)), tolerance, description, True)


def _session(model: onnx.ModelProto, description: Description) -> Any:
    if description.nms == "plugin":  # ONNX Runtime cannot run it.
        raw = [output.name for output in model.graph.output if output.name.startswith("raw_")]
        model = to_model(subgraph(gs.import_onnx(model), raw))
    return cpu_session(model, optimize=False)


def _run(session: Any, description: Description) -> _Run:
    """The images, of which there are two if the batch allows, and the converted model's outputs for each."""
    count = max(description.batch.smallest, min(description.batch.largest, 2))
    images = probe_images(description.size_hw, min(count, 2))
    feed = {"images": description.images_input([images[0]] * (count - 1) + images[-1:])}
    if description.takes_thresholds:
        shapes = {"conf": (0, 1), "iou": (1, 1), "agnostic": (0, 1), "classes": (1, description.head.classes)}
        feed |= {name: np.full((count, width), value, np.float32) for name, (value, width) in shapes.items()}
    names = [output.name for output in session.get_outputs()]
    results = session.run(names, feed)
    return images, [
        {name: rows[row] for name, rows in zip(names, results, strict=True)} for row in (0, -1)[: len(images)]
    ]


def _compare_boxes(
    export: Export,
    ours: dict[str, Array],
    theirs: dict[str, Array],
    tolerance: float,
    description: Description,
    has_every_anchor: bool,
) -> None:
    boxes, scores, count = theirs["raw_boxes"].T, theirs["raw_scores"], ours["num_dets"].item()
    for box, score, class_id in zip(
        *(ours[f"det_{name}"][: min(count, _COMPARED)] for name in ("boxes", "scores", "classes")), strict=True
    ):
        near = np.abs(boxes - box).max(axis=1) <= tolerance * max(*export.size_hw, *np.abs(box))
        if not (np.abs(scores[class_id, near] - score) <= tolerance).any():
            raise _refusal(export, "boxes")
    conf = description.baked.conf if description.baked else 0
    if has_every_anchor and not abs(max(scores.max(), conf) - max(ours["det_scores"][0], conf)) <= tolerance:
        raise _refusal(export, "best scores")


def _compare_classes(export: Export, ours: dict[str, Array], scores: Array, tolerance: float) -> None:
    best = np.sort(scores)[::-1][: len(ours["top_scores"])]
    if not np.abs(ours["top_scores"] - [best, scores[ours["top_classes"]]]).max() <= tolerance:
        raise _refusal(export, "best classes")


def _refusal(export: Export, what: str) -> TrtyoloError:
    return TrtyoloError(
        f"On a probe image, the converted model's {what} differ from those of {export.label}, or are not numbers, "
        "so nothing was written. Export the model again in FP32, with the batch and size that you need."
    )
