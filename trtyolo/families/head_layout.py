"""Which tensors of an export are its head, and the export's own decoding of them."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from trtyolo.core.types import Array
from trtyolo.families.trace import Trace
from trtyolo.model.head import Head
from trtyolo.model.onnx_file import cpu_session
from trtyolo.surgery.graph import Graph, Tensor, producer, reroute, subgraph, to_model


@dataclass(frozen=True)
class DecodedLayout:
    """How to read the export's decoded tensor. Only the checks use it."""

    corners: bool
    """Boxes are x1, y1, x2, y2, and not centre and size."""
    unit_xy: Array
    """Pixels per unit: one, unless coordinates are normalised."""
    first_score: int

    def boxes(self, rows: Array) -> Array:
        first, second = rows[:, :2] * self.unit_xy, rows[:, 2:4] * self.unit_xy
        return np.hstack([first, second] if self.corners else [first - second / 2, first + second / 2])

    def scores(self, rows: Array, head: Head) -> Array:
        objectness = rows[:, 4:5] if self.first_score == 5 else 1
        return rows[:, self.first_score : self.first_score + head.classes] * objectness

    def extras(self, rows: Array, head: Head) -> Array:
        extras = rows[:, self.first_score + head.classes :]
        if head.keypoint_shape:
            points, values = head.keypoint_shape
            return extras * np.tile([*self.unit_xy, 1][:values], points)
        return extras


@dataclass(frozen=True)
class HeadLayout:
    head: Head
    branches: list[list[str]]
    """For each stride, the last convolutions' outputs: boxes, classes, and any extras; or one for all."""
    decoded: DecodedLayout | None
    """None if the export stops at its logits."""


class StockDecoder:
    """The export's own decoding, from the last convolutions on, as a function of their logits."""

    def __init__(self, graph: Graph, trace: Trace, label: str) -> None:
        self.shapes = {tensor.name: tuple(tensor.shape) for tensor in trace.convolutions}
        self._cells = trace.cells
        decoding = subgraph(graph, [tensor.name for tensor in trace.decoded], list(self.shapes))
        for node in decoding.nodes:  # Rounding would blur the constants that are read here.
            source = producer(node.inputs[0]) if node.op == "DequantizeLinear" else None
            if source is not None and source.op == "QuantizeLinear":
                reroute(node.outputs[0], source.inputs[0])
        self._session = cpu_session(to_model(decoding), label, optimize=False, threads=1)

    def __call__(self, logits: Mapping[str, Array | float]) -> Array:
        """The [A, channels] table for one image's logits, which are zero where not given."""
        feed = {name: np.full(shape, logits.get(name, 0), np.float32) for name, shape in self.shapes.items()}
        return _as_rows(self._session.run(None, feed), self._cells)


def _as_rows(decoded: list[Array], cells: int) -> Array:
    """The first image of the decoded tensors, as [A, channels]."""
    parts = [part[0].T if part.shape[1] % cells else part[0] for part in decoded]
    return np.hstack(parts).astype(np.float32)


@dataclass(frozen=True)
class Branches:
    """An export's last convolutions, in order: what a family recognises its head from."""

    trace: Trace
    levels: list[list[Tensor]]
    """By stride, then in the order of the channels that they feed."""
    strides: tuple[int, ...]
    widths: list[int]
    """The channels of each branch, which are the same at every stride."""
    decoder: StockDecoder | None = None
    decoded: DecodedLayout | None = None

    @property
    def names(self) -> list[list[str]]:
        return [[tensor.name for tensor in level] for level in self.levels]
