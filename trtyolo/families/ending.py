"""What an export does after it has decoded: the selection that conversion replaces, and nothing else.

Only the choice among rows may be dropped. So one object at a time is planted in the logits, and the export's final
outputs must give its box, score, class and extras just as the table does.
"""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from trtyolo.core.types import Array
from trtyolo.families.table import StockDecoder, Table
from trtyolo.families.trace import SELECTING, Trace, is_plugin
from trtyolo.model.head import Selection
from trtyolo.surgery.graph import Node, UnknownGraph, constant, producer, variable_inputs

_PLANTED = 12
_SUPPRESSING = {"NonMaxSuppression", "NonZero", "Greater", "plugin"}


def read_selection(
    trace: Trace, table: Table, metadata: Mapping[str, str], predict: Callable[[], dict[str, Array]], label: str
) -> tuple[Selection, str]:
    """The selection that the export's head needs, and what shows it. `predict` gives the table for a probe image."""
    operators, end_to_end = trace.operators, metadata.get("end2end") == "True"
    if not operators & SELECTING:
        if metadata.get("model_family", "").endswith("_e2e"):
            return "top_pairs", "no selection, and its metadata says that it needs no NMS"
        return "nms", "no selection"
    gives_every_class = _check_ending(trace, table, label)
    if operators & _SUPPRESSING:
        return "nms", "an NMS, which conversion replaces"
    if "TopK" not in operators or gives_every_class:
        return "nms", "a selection that leaves NMS to its user"
    if "ArgMax" not in operators and (len(table.classes) > 1 or end_to_end):
        return "top_pairs", "TopK and no NMS"
    if end_to_end or not _has_duplicates(predict()):
        return "top_anchors" if "ArgMax" in operators else "top_pairs", "TopK and no NMS"
    return "nms", "TopK, but its best boxes come in clusters and so need NMS"


def _check_ending(trace: Trace, table: Table, label: str) -> bool:
    """Returns whether the outputs still hold a score for every class."""
    finals = _runnable_outputs(trace)
    decoder = StockDecoder(trace, list(dict.fromkeys([*finals, *table.tensors])), label)
    finest, every_class = max(shape[2:] for shape in decoder.shapes.values()), False
    for seed in range(_PLANTED):
        cell = np.zeros(finest, bool)
        cell.flat[np.random.default_rng(seed).integers(cell.size)] = True
        noise = decoder.noise(1, seed)
        if seed < 2:  # Random DFL logits give boxes of middling size, so these two are the least and the largest.
            for logits in (x for x in noise.values() if len(x) in (64, 68) and len(x) != len(table.classes)):
                logits += (np.arange(len(logits)) % (len(logits) // 4) * (4 * seed - 2))[:, None, None]
        values = decoder(
            {name: np.where(cell, 2 + x, -12) for name, x in noise.items() if x.shape[1:] == finest}, rest=-12
        )
        raw = table.raw_head(values)
        class_id, row = np.unravel_index(raw["raw_scores"].argmax(), raw["raw_scores"].shape)
        scores, extras = raw["raw_scores"][:, row], raw.get("raw_extras", np.empty((0, table.rows)))[:, row]
        for given in _rows_with_box([values[name] for name in finals], raw["raw_boxes"][:, row], table):
            every_class = len(scores) > 1 and _holds(given, scores)
            labelled = every_class or len(scores) == 1 or _holds(given, np.array([class_id]))
            if labelled and _holds(given, scores[[class_id]]) and (table.unit_xy != (1, 1) or _holds(given, extras)):
                break
        else:
            raise UnknownGraph(
                "after it has chosen among its boxes it changes or drops some, by a step that cannot be kept"
            )
    return every_class


def _runnable_outputs(trace: Trace) -> list[str]:
    """With a plugin's boxes and scores in place of its results, if nothing further is done to those."""
    names = []
    for output in trace.outputs:
        node = producer(output)
        while node and node.op in {"Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze"}:
            node = producer(node.inputs[0])
        if "plugin" not in trace.lineage[output.name].operators:
            names.append(output.name)
        elif (
            node
            and is_plugin(node)
            and max(np.max(node.attrs.get(key, -1)) for key in ("background_class", "backgroundLabelId")) < 0
        ):
            names += [tensor.name for tensor in variable_inputs(node)]
        else:
            raise UnknownGraph("it drops a class in its NMS plugin, or goes on after it, which cannot be kept")
    if any(_treats_classes_apart(node, trace) for node in trace.graph.nodes):
        raise UnknownGraph("after it has chosen among its boxes it filters or renumbers them, which cannot be kept")
    return list(dict.fromkeys(names))


def _treats_classes_apart(node: Node, trace: Trace) -> bool:
    """A rule for one class among many would slip past a few planted objects, so such rules are found by structure."""
    if not trace.lineage[node.outputs[0].name].operators & {"ArgMax", "Mod", "NonMaxSuppression"}:
        return False
    numbers = next((values for tensor in node.inputs if (values := constant(tensor)) is not None), None)
    if numbers is None:
        return False
    if node.op == "Gather":
        return constant(node.inputs[0]) is not None and numbers.dtype != np.bool_
    if node.op == "Equal":  # Exports pick each image's rows by its number in the batch.
        negated = any(reader.op == "Not" for reader in node.outputs[0].outputs)
        return negated or numbers.max() >= trace.graph.inputs[0].shape[0]
    is_threshold = numbers.size == 1 and 0 < numbers.item() < 1
    is_count = getattr(producer(node.inputs[0]), "op", "") == "ReduceSum"  # Of overlaps, in an NMS of rotated boxes
    return node.op.startswith(("Less", "Greater")) and not (is_threshold or is_count)


def _rows_with_box(outputs: list[Array], xyxy: Array, table: Table) -> Iterator[Array]:
    """For each row of an output that holds this box in any usual form, that row of all the outputs together."""
    forms = [xyxy, np.hstack([xyxy[:2] + xyxy[2:], 2 * (xyxy[2:] - xyxy[:2])]) / 2, xyxy[[1, 0, 3, 2]]]
    forms += [form / np.tile(table.unit_xy, 2) for form in forms[:2]]
    for output in outputs:
        sizes = output.shape[output.ndim > 2 :]  # Not the batch, whose one row would hold everything.
        for count in {size for size in sizes if 1 < size <= output.size // 4} or (
            {1} & set(sizes) if output.size >= 4 else ()
        ):
            rows = _as_rows(output, count)
            windows = np.lib.stride_tricks.sliding_window_view(rows, 4, axis=1)
            for form in forms:
                near = np.flatnonzero(np.isclose(rows, form[0], rtol=1e-4, atol=1e-4).any(axis=1))
                for row in near[np.isclose(windows[near], form, rtol=1e-4, atol=1e-4).all(axis=2).any(axis=1)]:
                    yield np.hstack([_as_rows(other, count)[row] for other in outputs if count in other.shape])


def _as_rows(output: Array, count: int) -> Array:
    return np.moveaxis(output, output.shape.index(count), 0).reshape(count, -1)


def _holds(row: Array, values: Array) -> bool:
    return bool(np.isclose(values[:, None], row, rtol=1e-5, atol=1e-6).any(axis=1).all())


def _has_duplicates(raw: dict[str, Array]) -> bool:
    """A head that was trained for NMS gives its best boxes from several anchors, with much the same score."""
    scores, boxes = raw["raw_scores"].max(axis=0), raw["raw_boxes"].T
    best = np.argsort(-scores)[:100]
    scores, boxes = scores[best], boxes[best]
    sides = np.maximum(boxes[:10, 2:] - boxes[:10, :2], 1)
    alike = (np.abs(boxes[:10, None] - boxes) < 0.1 * np.tile(sides, 2)[:, None]).all(axis=2)
    return bool(((alike & (scores > scores[:10, None] / 2)).sum(axis=1) > 1).mean() >= 0.5)
