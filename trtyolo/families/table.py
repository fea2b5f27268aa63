"""Read the table in which an export decodes its boxes: a row an anchor, over one tensor or several.

Exporters order, split and scale its columns in many ways, and names say little. So the export's decoding is run on
chosen logits, and each column is known by how it answers. A coordinate moves with its cell, and a score stays between
0 and 1. A column that is not known is a refusal, so no step of the export is passed over.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain
from math import prod
from typing import Any, NamedTuple

import numpy as np

from trtyolo.core.types import Array
from trtyolo.errors import TrtyoloError
from trtyolo.families.trace import SELECTING, Trace
from trtyolo.model.head import Angle, Extras, Keypoints, MaskCoefficients, NoExtras
from trtyolo.model.onnx_file import cpu_session
from trtyolo.surgery.graph import UnknownGraph, constant, is_static, subgraph, to_model
from trtyolo.surgery.ops import Ops, Value
from trtyolo.surgery.state import Logits

_MOST_ANCHORS_PER_CELL = 16


class StockDecoder:
    """The export from its logits to the named tensors, as a function."""

    def __init__(self, trace: Trace, names: Sequence[str], label: str, without: str | None = None) -> None:
        """Nodes of the operator `without` are left out."""
        above = {source for name in names for source in trace.lineage[name].sources}
        self.shapes = {tensor.name: tuple(tensor.shape) for tensor in trace.sources if tensor.name in above}
        part, self._names = subgraph(trace.graph, list(names), list(self.shapes)), list(names)
        for node in part.nodes:  # Rounding would blur the constants that are read here.
            stored = node.op == "DequantizeLinear" and constant(node.inputs[0]) is not None
            if node.op in {"QuantizeLinear", "DequantizeLinear", without} and not stored:
                node.op, node.inputs, node.attrs = "Identity", node.inputs[:1], {}
        self._session = cpu_session(to_model(part), label, optimize=False, threads=1)

    def __call__(self, logits: Mapping[str, Array | float], rest: float = 0) -> dict[str, Array]:
        """Every image of the export's batch gets the same logits, which are `rest` where not given."""
        feed = {name: np.full(shape, logits.get(name, rest), np.float32) for name, shape in self.shapes.items()}
        return dict(zip(self._names, self._session.run(self._names, feed), strict=True))

    def noise(self, spread: float, seed: int = 0) -> dict[str, Array]:
        return {name: spread * values for name, values in (self._draw(seed) if seed else self._first_draw).items()}

    def _draw(self, seed: int) -> dict[str, Array]:
        random = np.random.default_rng(seed)
        return {name: random.standard_normal(shape[1:], np.float32) for name, shape in self.shapes.items()}

    @cached_property
    def _first_draw(self) -> dict[str, Array]:
        return self._draw(0)

    @cached_property
    def at_zero(self) -> dict[str, Array]:
        return self({})


@dataclass(frozen=True)
class Table:
    tensors: dict[str, tuple[tuple[int, ...], int]]
    """For each: its shape for one image, and the axis of that along which the rows run."""
    rows: int
    box: tuple[int, ...] = ()
    """Columns count through all the tensors. These four are x, y, and then the size or the far corner."""
    corners: bool = False
    top_left: bool = False
    """With a size: x and y are the near corner, not the centre."""
    unit_xy: tuple[float, float] = (1, 1)
    """Pixels per unit: one, unless coordinates are fractions."""
    objectness: int | None = None
    """The column that the classes are still to be multiplied by."""
    classes: tuple[int, ...] = ()
    extras: tuple[int, ...] = ()
    kind: Extras = field(default_factory=NoExtras)

    def matrix(self, values: Mapping[str, Array]) -> Array:
        """[columns, rows] for the first image."""
        parts = [
            np.moveaxis(values[name].reshape(-1, *shape)[0], axis, -1).reshape(-1, self.rows)
            for name, (shape, axis) in self.tensors.items()
        ]
        return np.vstack(parts).astype(np.float32, copy=False)

    def raw_head(self, values: Mapping[str, Array]) -> dict[str, Array]:
        matrix = self.matrix(values)
        return named_raw(self._decode(lambda columns: matrix[list(columns)], np.vstack))

    def join(self, ops: Ops) -> Logits:
        parts = []
        for name, (shape, axis) in self.tensors.items():
            order = [0, *(1 + other for other in range(len(shape)) if other != axis), 1 + axis]
            whole = ops("Reshape", ops[name], np.array([-1, *shape], np.int64))
            parts.append(whole.transpose(*order).reshape(-1, self.rows))
        matrix = ops.concat(parts, axis=1)

        def take(columns: Sequence[int]) -> Value:
            return ops("Gather", matrix, np.array(columns, np.int32), axis=1)

        boxes, scores, *extras = self._decode(take, partial(ops.concat, axis=1))
        return Logits(boxes, scores, extras[0] if extras else None)

    def _decode(self, take: Callable[[Sequence[int]], Any], stack: Callable[[list[Any]], Any]) -> list[Any]:
        """Corners in pixels, scores and any extras, of arrays or of graph values."""

        def in_pixels(columns: Sequence[int], values: int = 2) -> Any:
            taken, unit = take(columns), np.resize(np.array([*self.unit_xy, 1][:values], np.float32), len(columns))
            return taken if self.unit_xy == (1, 1) else taken * unit.reshape((1,) * (len(taken.shape) - 2) + (-1, 1))

        first, second = in_pixels(self.box[:2]), in_pixels(self.box[2:])
        if not self.corners:
            first, second = (first, first + second) if self.top_left else (first - second / 2, first + second / 2)
        boxes = stack([first, second])
        scores = take(self.classes) if self.objectness is None else take(self.classes) * take([self.objectness])
        if isinstance(self.kind, Keypoints):
            return [boxes, scores, in_pixels(self.extras, self.kind.shape[1])]
        return [boxes, scores, take(self.extras)] if self.extras else [boxes, scores]


def named_raw(parts: Sequence[Array]) -> dict[str, Array]:
    return {
        name: part for name, part in zip(("raw_boxes", "raw_scores", "raw_extras"), parts, strict=False) if len(part)
    }


class StockDecoding(NamedTuple):
    decoder: StockDecoder
    table: Table

    def __call__(self, logits: Mapping[str, Array | float]) -> dict[str, Array]:
        return self.table.raw_head(self.decoder(logits))

    def changed_by(self, logits: Mapping[str, Array | float]) -> Array:
        """[columns, rows]: what differs from the answer to zeros."""
        return self.table.matrix(self.decoder(logits)) != self.table.matrix(self.decoder.at_zero)


def read_table(trace: Trace, names_given: int | None, label: str) -> StockDecoding | None:
    """None if no column of the export's moves with its cell: then it does not decode."""
    table = _find_tensors(trace)
    if table is None:
        return None
    found = StockDecoding(StockDecoder(trace, list(table.tensors), label), table)
    (across, down), stride = _movement(found), trace.strides(trace.levels)[0]
    moving = np.flatnonzero((across != 0) | (down != 0)).tolist()
    if not moving:
        return None
    sample = np.hstack(
        [table.matrix(found.decoder(found.decoder.noise(3, seed))) for seed in range(1 + 1000 // table.rows)]
    )
    is_score = (np.abs(sample - 0.5) <= 0.5 + 1e-6).all(axis=1) & (across == 0) & (down == 0)
    widths = [prod(shape) // table.rows for shape, _ in table.tensors.values()]
    owner = np.repeat(list(table.tensors), widths)
    _refuse_two_heads(owner, moving, is_score)
    # On the way into a selection, the same column is often read from two tensors.
    repeats = trace.operators & SELECTING and _repeats(sample, owner)
    left = [column for column in range(len(owner)) if not (repeats and column in repeats)]

    alone = [column for column in moving if widths[list(table.tensors).index(owner[column])] == 4]
    table = _with_box(table, (alone or moving)[0], across, down, stride, trace.size_hw)
    table = replace(table, top_left=not table.corners and _moves_with_its_size(found, table, sample))
    left = [column for column in left if column not in table.box]
    table = _with_extras(table, trace, left, across, down, is_score, owner)
    if isinstance(table.kind, Angle) and sample[list(table.extras)].std() > 10:
        raise UnknownGraph("its angles are not in radians")
    scores = [column for column in left if column not in table.extras]
    if not scores or not is_score[scores].all():
        raise UnknownGraph(
            "beside its boxes it gives columns that are neither scores from 0 to 1, keypoints, "
            "mask coefficients nor an angle"
        )
    return found._replace(table=_with_scores(found, table, trace, scores, sample, names_given))


def _find_tensors(trace: Trace) -> Table | None:
    """The outputs with a row an anchor or, where the export goes on to select, those that it selects from."""
    read = [tensor for node in trace.graph.nodes if trace.is_selected(node.outputs[0]) for tensor in node.inputs]
    reached = subgraph(trace.graph, [tensor.name for tensor in trace.outputs]).tensors()
    cells, batch = trace.cells, trace.graph.inputs[0].shape[0]
    found: dict[str, tuple[tuple[int, ...], int]] = {}
    for tensor in [*trace.outputs, *read]:
        usable = tensor.name in reached and trace.lineage[tensor.name].sources and not trace.is_selected(tensor)
        if usable and is_static(tensor) and tensor.dtype == np.float32:
            shape = tuple(tensor.shape[1:] if tensor.shape[:1] == [batch] else tensor.shape)
            fitting = [size for size in shape if size % cells == 0 and 0 < size <= _MOST_ANCHORS_PER_CELL * cells]
            if fitting and prod(shape):
                found[tensor.name] = shape, shape.index(min(fitting))
    if not found:
        return None
    rows = max(shape[axis] for shape, axis in found.values())
    return Table({name: (shape, axis) for name, (shape, axis) in found.items() if shape[axis] == rows}, rows)


def _movement(found: StockDecoding) -> tuple[Array, Array]:
    """For each column, how it changes at equal logits from the finest grid's middle cell to the next, and down."""
    shapes, base = found.decoder.shapes, found.table.matrix(found.decoder.at_zero)
    finest, columns = max(shape[2:] for shape in shapes.values()), []
    for y, x in np.subtract(finest, 1) // 2 + [(0, 0), (0, 1), (1, 0)]:  # At an edge, boxes may be clipped.
        cell = np.zeros(finest, np.float32)
        cell[y : y + 1, x : x + 1] = 1
        logits = {name: values * cell for name, values in found.decoder.noise(1).items() if values.shape[1:] == finest}
        rows = np.flatnonzero(found.changed_by(logits).any(axis=0))
        if not 0 < len(rows) <= _MOST_ANCHORS_PER_CELL:
            raise UnknownGraph("the rows that it gives are not each made from one cell")
        columns.append(base[:, rows[0]].astype(float))
    across, down = (
        np.where(np.isclose(other, columns[0], rtol=1e-4, atol=1e-5), 0, other - columns[0]) for other in columns[1:]
    )
    return across, down


def _refuse_two_heads(owner: Array, moving: list[int], is_score: Array) -> None:
    """A whole head's tensor has a box, which is not followed at once by a score as a keypoint is, and scores."""
    heads = []
    for name in dict.fromkeys(owner[moving].tolist()):
        own = np.flatnonzero(owner == name)
        if len(own) > 4 and not is_score[own[2]] and is_score[own[4:]].any():
            heads.append(name)
    if len(heads) > 1:
        raise TrtyoloError(
            "The export has more than one head, as YOLOv9 with its auxiliary branch does. Choose one with "
            f"--outputs: {', '.join(heads)}"
        )


def _repeats(sample: Array, owner: Array) -> set[int]:
    """The columns that equal one of another tensor, the widest tensor being the original."""
    first: dict[bytes, str] = {}
    order = sorted(range(len(owner)), key=lambda column: -np.sum(owner == owner[column]))
    return {column for column in order if first.setdefault(sample[column].tobytes(), owner[column]) != owner[column]}


def _with_box(table: Table, first: int, across: Array, down: Array, stride: int, size_hw: Sequence[int]) -> Table:
    box = list(range(first, first + 4))
    if box[-1] < len(across) and across[first] == 0:  # y comes first.
        box = [first + 1, first, first + 3, first + 2]
    for unit in (1, 1), (size_hw[1], size_hw[0]):
        for corners in (False, True) if box[-1] < len(across) > box[-2] else ():
            moved = np.array([across[box], down[box]]) * [*unit, *unit] / stride
            if np.allclose(moved, [[1, 0, corners, 0], [0, 1, 0, corners]], atol=0.02):
                return replace(table, box=tuple(box), corners=corners, unit_xy=unit)
    raise UnknownGraph("its boxes are neither in pixels of its input nor in fractions of it")


def _moves_with_its_size(found: StockDecoding, table: Table, sample: Array) -> bool:
    """On average a centre stays put as its box grows, and a top left corner goes back by half the growth."""
    base = found.table.matrix(found.decoder.at_zero)[list(table.box), None]
    moves, growths = np.split((sample[list(table.box)].reshape(4, -1, table.rows) - base).astype(float), 2)
    slope = np.sum(moves * growths) / (np.sum(growths**2) + 1e-30)
    if not -0.75 < slope < 0.25:
        raise UnknownGraph("it gives a size with a point that is neither the box's centre nor its top left corner")
    return bool(slope < -0.25)


def _with_extras(
    table: Table, trace: Trace, left: list[int], across: Array, down: Array, is_score: Array, owner: Array
) -> Table:
    others = [column for column in left if not is_score[column]]
    if xs := [column for column in left if across[column]]:
        steps = np.array([across[xs], down[np.minimum(np.add(xs, 1), len(down) - 1)]]).T
        if not np.allclose(steps, [across[table.box[0]], down[table.box[1]]], rtol=0.02):
            raise UnknownGraph("it gives coordinates beside its boxes that are not pairs of x and y in the same unit")
        scores = [column for column in left if is_score[column]]
        visibility = [x + 2 for x in xs]
        # In YOLOv5-face's layout, what follows the last keypoint is a class.
        if not set(visibility) < set(scores):
            apart = [[c for c in scores if owner[c] == name] for name in dict.fromkeys(owner[scores].tolist())]
            visibility = next((columns for columns in apart[1:] if len(columns) == len(xs)), [])
        points = [(x, x + 1, *visibility[index : index + 1]) for index, x in enumerate(xs)]
        return replace(table, extras=tuple(chain(*points)), kind=Keypoints((len(xs), len(points[0]))))
    if trace.protos is not None:
        if len(others) != trace.protos.shape[1]:
            raise UnknownGraph(
                f"it gives {trace.protos.shape[1]} maps like mask prototypes, and {len(others)} coefficients. "
                "If the maps are something else, leave them out with --outputs"
            )
        return replace(table, extras=tuple(others), kind=MaskCoefficients())
    if others == left[-1:] and not table.corners and len(trace.levels[0]) == 3 and _narrow_sources(trace):
        return replace(table, extras=tuple(others), kind=Angle())
    return table


def _narrow_sources(trace: Trace) -> list[str]:
    return [tensor.name for tensor in trace.levels[0] if tensor.shape[1] == 1]


def _with_scores(
    found: StockDecoding, table: Table, trace: Trace, scores: list[int], sample: Array, names_given: int | None
) -> Table:
    """Tells objectness, if there is any, from the classes."""
    plain = replace(table, classes=tuple(scores))
    if len(scores) == 1:
        return plain

    def without(column: int) -> Table:
        return replace(table, classes=tuple(other for other in scores if other != column))

    varying = [column for column in scores if sample[column].std() > 0]
    for end in () if names_given == len(scores) else (scores[0], scores[-1]):
        # YOLOv6 keeps a column of ones. Others keep objectness, or the best score, beside finished scores.
        above_all = (sample[scores] <= sample[end]).all()
        if above_all and (len(varying) > 1 or (sample[end] == 1).all()):
            return without(end)

    finest = trace.levels[0]
    if table.rows > trace.cells:  # An anchor box's fifth channel
        probes = [{tensor.name: np.eye(tensor.shape[1])[4, :, None, None]} for tensor in finest if tensor.shape[1] > 4]
    elif len(finest) > 1:
        probes = [{name: np.ones(1)} for name in _narrow_sources(trace) if len(finest) > 2]
    elif names_given in (len(scores), len(scores) - 1):
        return plain if names_given == len(scores) else replace(without(scores[0]), objectness=scores[0])
    else:
        raise UnknownGraph("its first score could be objectness or a class, and it has no class names that would say")
    for probe in probes:
        moved = np.array(scores)[found.changed_by(probe)[scores].any(axis=1)].tolist()
        if len(moved) == 1 and moved != varying:  # Objectness that has been multiplied in moves every class.
            return replace(without(moved[0]), objectness=moved[0])
    return plain
