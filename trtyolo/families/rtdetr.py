"""RT-DETR as Ultralytics exports it: a transformer decoder gives a box and class logits for each query.

    corners = (centre -+ size / 2) * the input's size
    score   = sigmoid(class)

It needs no NMS. Exports end in the best pairs of query and class or, in older releases, in every query's scores.
"""

from collections.abc import Iterator
from functools import partial
from itertools import permutations
from typing import Any

import numpy as np

from trtyolo.core.types import Array, Size
from trtyolo.errors import TrtyoloError
from trtyolo.families.head_layout import RowLayout, sigmoid
from trtyolo.families.trace import Trace
from trtyolo.model.head import Head, Queries, Selection
from trtyolo.model.onnx_file import cpu_session
from trtyolo.model.options import ExportOptions
from trtyolo.model.preprocess import Preprocess
from trtyolo.model.thresholds import MAX_DET
from trtyolo.surgery.graph import (
    Graph,
    Node,
    Tensor,
    UnknownGraph,
    has_deformable_attention,
    is_static,
    producer,
    subgraph,
    to_model,
)
from trtyolo.surgery.ops import Ops, Value
from trtyolo.surgery.select import columns
from trtyolo.surgery.state import Logits, Places

CODING: type[Any] = Queries
CUSTOM = Preprocess(resize="stretch"), "Ultralytics' RT-DETR"
NO_FIT = "RT-DETR takes its pictures stretched to one size, with no padding to save. Leave out --fit."
NO_INT8 = (
    "RT-DETR does not run in INT8: calibration cannot follow errors through its choice of queries and its "
    "deformable attention. Use fp16, from the float export."
)

_MOVING = {
    "Cast",
    "Concat",
    "Expand",
    "Flatten",
    "Gather",
    "GatherElements",
    "Identity",
    "Reshape",
    "Slice",
    "Split",
} | {"Squeeze", "Tile", "TopK", "Transpose", "Unsqueeze"}
"""What an ending may do to scores and boxes. With no threshold among these, random values show all that it does."""


def is_detr(graph: Graph) -> bool:
    """Of any kind: a transformer's layers, and either deformable attention or a table of boxes among its outputs."""
    operators = {node.op for node in graph.nodes}
    gives_boxes = any(len(tensor.shape or ()) == 3 and tensor.shape[2] == 4 for tensor in graph.outputs)
    transformer = {"MatMul", "Softmax"} <= operators and bool(operators & {"LayerNormalization", "Sqrt"})
    return transformer and (gives_boxes or has_deformable_attention(graph))


def other_detr(label: str, cause: str) -> TrtyoloError:
    return TrtyoloError(
        f"{label} is a DETR, and {cause}. Of DETRs, trtyolo converts only RT-DETR as Ultralytics exports it, and not "
        "DETR, D-FINE, DEIM, RF-DETR, or RT-DETR from another exporter."
    )


def max_det(trace: Trace) -> int:
    """As many rows as the export gives, up to the usual."""
    return min(int(trace.graph.outputs[0].shape[1]), MAX_DET)


def read(trace: Trace, options: ExportOptions, label: str) -> RowLayout:
    """The last two sigmoids give the boxes and the scores. What follows them is run on random values, and replaced."""
    if not is_detr(graph := trace.graph):
        raise UnknownGraph("its network holds a GridSample, which is supported only in RT-DETR's decoder")
    if any(node.op == "DequantizeLinear" for node in graph.nodes):
        raise TrtyoloError(f"{label} is quantized. {NO_INT8}")
    if options.anchors is not None or options.family:
        raise TrtyoloError(f"{label} is a DETR, which has no anchor boxes. Leave out --anchors and --family.")
    gates = _last_sigmoids(graph.outputs[0]) if len(graph.outputs) == 1 else []
    for box_gate, score_gate in permutations(gates, 2) if len(gates) == 2 else ():
        boxes, logits = box_gate.outputs[0], score_gate.inputs[0]
        if not (is_static(boxes) and is_static(logits) and len(logits.shape) == 3):
            continue
        if boxes.shape != [*logits.shape[:2], 4] or not (ending := _read_ending(graph, boxes, logits, label)):
            continue
        head = Head(logits.shape[2], (), Queries(logits.shape[1]), selection=ending)
        ends = "the best pairs of query and class" if ending == "top_pairs" else "every query's scores"
        return RowLayout(
            head,
            [],
            evidence=f"deformable attention, and {logits.shape[1]} queries; the export ends with {ends}",
            tensors={"raw_boxes": boxes.name, "raw_scores": logits.name},
            decode=partial(_decode, size_hw=trace.size_hw),
        )
    raise UnknownGraph("it does not end as Ultralytics' RT-DETR does")


def _last_sigmoids(output: Tensor) -> list[Node]:
    """Empty if a value reaches the output by any step but a move."""
    gates, seen, pending = [], set(), [output]
    while pending:
        if (tensor := pending.pop()).name in seen or (node := producer(tensor)) is None:
            continue
        seen.add(tensor.name)
        if node.op == "Sigmoid":
            gates.append(node)
        elif node.op in _MOVING or not any(map(_holds_values, node.inputs)):
            pending += node.inputs
        else:
            return []
    return gates


def _holds_values(tensor: Tensor) -> bool:
    """Scores or coordinates, and not the positions that a TopK gives, of which the class is worked out."""
    if (node := producer(tensor)) is None or np.dtype(tensor.dtype or np.float32).kind != "f":
        return False
    return node.op in {"Sigmoid", "TopK"} or any(map(_holds_values, node.inputs))


def _read_ending(graph: Graph, boxes: Tensor, logits: Tensor, label: str) -> Selection | None:
    ending = subgraph(graph, [graph.outputs[0].name], [boxes.name, logits.name])
    session = cpu_session(to_model(ending), label, optimize=False, threads=1)
    fitting: set[Selection] = {"top_pairs", "top_anchors"}
    for seed, lowest in enumerate([-16, -4, 0]):
        random, count = np.random.default_rng(seed), np.prod(logits.shape)
        feed = {boxes.name: random.random(boxes.shape, np.float32)}
        feed[logits.name] = random.permutation(np.linspace(lowest, lowest + 4, count, dtype=np.float32)).reshape(
            logits.shape
        )
        for given, xywh, values in zip(session.run(None, feed)[0], *feed.values(), strict=True):
            fitting &= set(_endings_that_give(given, xywh, sigmoid(values)))
    return min(fitting, default=None)


def _endings_that_give(given: Array, xywh: Array, scores: Array) -> Iterator[Selection]:
    """Scores that round to one number may come in either order, so each row is looked up by its box."""
    same = partial(np.allclose, rtol=1e-5, atol=1e-6)
    if given.shape == (len(xywh), 4 + scores.shape[1]) and same(given, np.hstack([xywh, scores])):
        yield "top_anchors"
    if given.ndim == 2 and given.shape[1] == 6 and np.isin(given[:, 5], range(scores.shape[1])).all():
        query = np.abs(given[:, None, :4] - xywh).max(axis=2).argmin(axis=1)
        best = np.sort(scores, axis=None)[::-1][: len(given)]
        own = np.column_stack([xywh[query], scores[query, given[:, 5].astype(int)]])
        if len(best) == len(given) and same(given[:, :5], own) and same(given[:, 4], best):
            yield "top_pairs"


def _decode(raw: dict[str, Array], size_hw: Size) -> dict[str, Array]:
    centre, size = np.split(raw["raw_boxes"] * np.array(size_hw[::-1] * 2)[:, None], 2)
    return {"raw_boxes": np.vstack([centre - size / 2, centre + size / 2]), "raw_scores": sigmoid(raw["raw_scores"])}


def title(head: Head) -> str:
    return "RT-DETR, NMS-free"


def class_scores(ops: Ops, logits: Value) -> Value:
    return ops("Sigmoid", logits)


def anchor_scores(ops: Ops, logits: Logits, best_class: Value) -> Value:
    return best_class


def decode_boxes(ops: Ops, logits: Logits, anchor: Value, at: Places, head: Head) -> tuple[Value, Value | None]:
    centre, size = columns(logits.boxes, anchor).split(2, 2)
    return ops.concat([(centre - size / 2) * at.prior, (centre + size / 2) * at.prior]), None
