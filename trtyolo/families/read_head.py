"""Read a head's meaning and constants from the graph.

Channel counts collide (64 classes look like the box branch, 4 like a box), and exporters spell the same
formula in many ways. So the export's decoding is run on chosen logits, and its answers say which convolution
feeds which channels, and what the anchor boxes and gains are. `check_head` then tests all of it.
"""

from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

from trtyolo.core.types import Array, Size
from trtyolo.errors import TrtyoloError
from trtyolo.families import FAMILIES, family_of
from trtyolo.families.head_layout import Branches, DecodedLayout, HeadLayout, StockDecoder
from trtyolo.families.trace import Trace
from trtyolo.model.description import Description
from trtyolo.model.onnx_file import cpu_session
from trtyolo.model.options import Batch, ExportOptions
from trtyolo.model.thresholds import Thresholds
from trtyolo.surgery.fold_dfl import decode_extras, fold_dfl
from trtyolo.surgery.graph import OPSET, Graph, Tensor, UnknownGraph, to_model
from trtyolo.surgery.rewrites import run_rewrites
from trtyolo.surgery.select import flatten_head
from trtyolo.surgery.state import Surgery


def read_head(graph: Graph, trace: Trace, size_hw: Size, options: ExportOptions, label: str) -> HeadLayout:
    if len(trace.levels) < 2:
        shapes = [tensor.shape for tensor in trace.outputs]
        raise UnknownGraph(f"its outputs {shapes} do not come from convolutions at two or more strides")
    sources = {frozenset(trace.lineage[tensor.name].convolutions) for tensor in trace.decoded}
    if sum("Sigmoid" in trace.lineage[tensor.name].operators for tensor in trace.decoded) > 1 < len(sources):
        raise TrtyoloError(
            "The export has more than one head, as YOLOv9 with its auxiliary branch does. Choose one with "
            f"--outputs: {', '.join(tensor.name for tensor in trace.decoded)}"
        )
    if not trace.decoded:
        levels = [trace.levels[grid] for grid in sorted(trace.levels, reverse=True)]
        return _recognise(Branches(trace, levels, _strides(levels, size_hw), _widths(levels)), options)
    if options.anchors is not None:
        raise TrtyoloError("This export decodes its own boxes, so it takes no anchors. Leave --anchors out.")

    decoder = StockDecoder(graph, trace, label)
    layout = _recognise(_decoded_branches(trace, decoder, size_hw), options)
    if "TopK" in trace.operators and not trace.operators & {"NonZero", "NonMaxSuppression", "Greater"}:
        head = replace(layout.head, selection="top_anchors" if "ArgMax" in trace.operators else "top_pairs")
        layout = replace(layout, head=head)
    check_head(layout, decoder, size_hw)
    return layout


def _recognise(found: Branches, options: ExportOptions) -> HeadLayout:
    for family in FAMILIES:
        if layout := family.recognise(found, options):
            return layout
    raise UnknownGraph(f"its head has branches of {found.widths} channels")


def _decoded_branches(trace: Trace, decoder: StockDecoder, size_hw: Size) -> Branches:
    base = decoder({})
    first_anchor, first_channel = {}, {}
    for name, shape in decoder.shapes.items():
        changed = decoder({name: np.random.default_rng(0).normal(size=shape[1:])}) != base
        anchors, channels = np.flatnonzero(changed.any(axis=1)), np.flatnonzero(changed.any(axis=0))
        if not anchors.size:
            raise UnknownGraph("one of its last convolutions has no effect on the boxes")
        # An angle moves the box too, so a branch is placed by the last channel that it feeds.
        first_anchor[name], first_channel[name] = anchors[0], channels[-1] + 1 - shape[1]
    levels = [sorted(level, key=lambda t: first_channel[t.name] + t.shape[1]) for level in trace.levels.values()]
    levels.sort(key=lambda level: first_anchor[level[0].name])
    strides, widths = _strides(levels, size_hw), _widths(levels)

    columns = levels[0][0].shape[3]
    step = np.array([base[1, 0] - base[0, 0], base[columns % len(base), 1] - base[0, 1]])
    if not np.all(step > 0):
        raise UnknownGraph("its boxes do not follow its grids")
    # With equal logits every box has the same size, but not the same far corner.
    corners = bool(base[1, 2] - base[0, 2] > step[0] / 2)
    unit_xy = np.array(size_hw[::-1] if step[0] < 1 else (1, 1), np.float32)
    first_score = int(first_channel[levels[0][1].name]) if len(widths) > 1 else 0
    return Branches(trace, levels, strides, widths, decoder, DecodedLayout(corners, unit_xy, first_score))


def _strides(levels: list[list[Tensor]], size_hw: Size) -> tuple[int, ...]:
    grids = [tuple(level[0].shape[2:]) for level in levels]
    strides = tuple(size_hw[0] // height for height, _ in grids)
    if any((h * stride, w * stride) != size_hw for (h, w), stride in zip(grids, strides, strict=True)):
        raise UnknownGraph(f"its grids {grids} do not divide its input of {size_hw[0]}x{size_hw[1]}")
    return strides


def _widths(levels: list[list[Tensor]]) -> list[int]:
    widths = [[tensor.shape[1] for tensor in level] for level in levels]
    if any(level != widths[0] for level in widths):
        raise UnknownGraph(f"its last convolutions differ from stride to stride, with {widths} channels")
    return widths[0]


def check_head(layout: HeadLayout, decoder: StockDecoder, size_hw: Size) -> None:
    """Compare every anchor on random logits, which reach what no one image does."""
    head, table = layout.head, layout.decoded
    if table is None:
        return
    random = np.random.default_rng(0)
    logits = {name: random.normal(0, 2, (1, *shape[1:])).astype(np.float32) for name, shape in decoder.shapes.items()}
    rows = decoder(logits)
    if len(rows) != head.anchor_count(size_hw):
        raise UnknownGraph(f"it decodes {len(rows)} boxes from {head.anchor_count(size_hw)} anchors")
    anchor, xyxy, score, class_id, *extras = (found[0] for found in _decode_all(layout, logits, size_hw))
    rows = rows[anchor]
    scores = table.scores(rows, head)
    # Wide enough for constants that an FP16 export has rounded, and far below what a wrong formula gives.
    _compare("boxes", xyxy, table.boxes(rows), 0.5)
    _compare("classes", scores.shape[1], head.classes, 0)
    _compare("scores", score, scores[np.arange(len(rows)), class_id], 1e-3)
    ours = extras[0].reshape(len(rows), -1) if extras else rows[:, :0]
    _compare("further channels", ours, table.extras(rows, head), 0.5 if head.task == "pose" else 0.01)


def _compare(what: str, ours: Array | int, theirs: Array | int, tolerance: float) -> None:
    if np.shape(ours) != np.shape(theirs) or not np.allclose(ours, theirs, rtol=1e-3, atol=tolerance):
        raise UnknownGraph(f"it decodes its {what} by another formula")


def _decode_all(layout: HeadLayout, logits: dict[str, Array], size_hw: Size) -> list[Array]:
    graph = gs.Graph(inputs=[gs.Variable(name, x.dtype, x.shape) for name, x in logits.items()], opset=OPSET)
    head, one_class_each = layout.head, Thresholds(conf=0.0, agnostic=True)
    count = head.anchor_count(size_hw)
    wanted = Description(head, (), size_hw, Batch.fixed(1), "fp32", "standard", count, count, False, one_class_each)
    job = run_rewrites(Surgery(graph, wanted, family_of(head), layout.branches), flatten_head, fold_dfl)
    found = job.candidates
    values = [found.anchor, found.xyxy, found.score, found.class_id, found.angle or decode_extras(job, found.anchor)]
    graph.outputs = [value.tensor for value in values if value]
    return cpu_session(to_model(graph), optimize=False, threads=1).run(None, logits)
