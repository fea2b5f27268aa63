"""Which tensors of an export make its raw head, and how: as arrays for the checks, and as nodes for surgery."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, TypeAlias

import numpy as np

from trtyolo.core.types import Array
from trtyolo.families.table import StockDecoding, Table, named_raw
from trtyolo.families.trace import Trace
from trtyolo.model.head import AnchorFree, Decoded, Head, LogSize
from trtyolo.surgery.ops import Ops, Value
from trtyolo.surgery.state import Logits

Values: TypeAlias = Mapping[str, Array]


def sigmoid(logits: Array) -> Array:
    """By way of tanh, which cannot overflow. The golden decoder has its own, so that it checks this one."""
    return (1 + np.tanh(logits.astype(np.float64) / 2)) / 2


@dataclass(frozen=True)
class Branch:
    """Some channels of one grid of logits, each perhaps scaled and shifted."""

    name: str
    width: int
    channels: tuple[int, ...] | None = None
    """None for all of them, in order."""
    gain: tuple[float, ...] | None = None
    offset: tuple[float, ...] | None = None

    def picked(self, channels: Sequence[int]) -> "Branch":
        """With just these of its own channels, in this order."""
        own = self.channels or range(self.width)
        gain, offset = (values and tuple(values[i] for i in channels) for values in (self.gain, self.offset))
        return Branch(self.name, len(channels), tuple(own[i] for i in channels), gain, offset)

    def array(self, values: Values) -> Array:
        grid = values[self.name][0].astype(np.float32)
        return self._adjusted(grid if self.channels is None else grid[list(self.channels)])

    def node(self, ops: Ops) -> Value:
        grid = ops[self.name]
        return self._adjusted(
            grid if self.channels is None else ops("Gather", grid, np.array(self.channels, np.int32), axis=1)
        )

    def _adjusted(self, grid: Any) -> Any:
        shape = (1,) * (len(grid.shape) - 3) + (-1, 1, 1)
        if self.gain:
            grid = grid * np.array(self.gain, np.float32).reshape(shape)
        return grid + np.array(self.offset, np.float32).reshape(shape) if self.offset else grid


@dataclass(frozen=True)
class Branches:
    """An export's logits, in order: what a family recognises its head from."""

    trace: Trace
    levels: list[list[Branch]]
    """By stride; then boxes, objectness, classes and extras where the export decodes, or else as it gives them."""
    strides: tuple[int, ...]
    metadata: Mapping[str, str]
    decoding: StockDecoding | None = None
    sigmoid: Mapping[str, Array] = field(default_factory=dict)
    """Where it does not decode: which of each branch's channels it gives after a sigmoid."""
    respond: Callable[[Array], Values] | None = None
    """Where it does not decode: the logits for a BGR image of the input's size."""

    @property
    def widths(self) -> list[int]:
        return [branch.width for branch in self.levels[0]]


@dataclass(frozen=True)
class HeadLayout:
    head: Head
    levels: list[list[Branch]]
    """For each stride: one branch for an anchor-based head; or boxes, any objectness, classes and any extras."""
    table: Table | None = None
    """None if the export stops at its logits."""
    evidence: str = ""

    @property
    def keeps_decoding(self) -> bool:
        return isinstance(self.head.boxes, Decoded)

    @property
    def ends(self) -> list[str]:
        """The tensors that the raw head is made of."""
        if self.table and self.keeps_decoding:
            return list(self.table.tensors)
        return [branch.name for level in self.levels for branch in level]

    def join(self, ops: Ops) -> Logits:
        if self.table and self.keeps_decoding:
            for branch in chain.from_iterable(self.levels):
                _end_reduced_precision(ops[branch.name])
            return self.table.join(ops)
        levels = [self._split([branch.node(ops) for branch in level]) for level in self.levels]
        joined = [
            ops.concat([part.reshape(part.shape[1], -1) for part in parts]) for parts in zip(*levels, strict=True)
        ]
        return Logits(joined[0], joined[1], joined[2] if joined[2:] else None)

    def raw_head(self, values: Values) -> dict[str, Array]:
        """The `raw_*` outputs for the first image, from the export's own values of `ends`."""
        if self.table and self.keeps_decoding:
            return self.table.raw_head(values)
        head, levels = self.head, []
        for level in self.levels:
            grid = np.concatenate([branch.array(values) for branch in level])
            by_anchor = grid.reshape(head.anchors_per_cell, len(grid) // head.anchors_per_cell, -1)
            levels.append(np.hstack(list(by_anchor)))
        boxes = self.levels[0][0].width if isinstance(head.boxes, AnchorFree) else 5
        return named_raw(np.split(np.hstack(levels), [boxes, boxes + head.classes]))

    def _split(self, level: list[Value]) -> list[Value]:
        """One stride as boxes, classes and any extras, each [B, channels, ...]."""
        head = self.head
        if isinstance(head.boxes, LogSize):
            return [level[0].ops.concat(level[:2], axis=1), *level[2:]]
        if not head.anchors:
            return level
        channels = level[0].shape[1] // head.anchors_per_cell
        grid = level[0].reshape(head.anchors_per_cell, channels, -1).transpose(0, 2, 1, 3)  # [B, channels, na, h * w]
        return grid.split(*filter(None, [5, head.classes, channels - 5 - head.classes]), axis=1)


@dataclass(frozen=True, kw_only=True)
class RowLayout(HeadLayout):
    """A head with no grids: each of its tensors has a row for each query, or one row for the image."""

    tensors: dict[str, str]
    """The export's name for each `raw_*` output."""
    decode: Callable[[dict[str, Array]], dict[str, Array]]
    """From one image's raw head to scores and any corners in pixels, under the same names."""

    @property
    def ends(self) -> list[str]:
        return list(self.tensors.values())

    def join(self, ops: Ops) -> Logits:
        boxes, scores = (ops[name].transpose(0, 2, 1) for name in self.ends)
        return Logits(boxes, scores, None)

    def raw_head(self, values: Values) -> dict[str, Array]:
        return {raw: values[name][0].T for raw, name in self.tensors.items()}


def _end_reduced_precision(logits: Value) -> None:
    """A cast marks where FP16 stops, so that the decoding after it stays in FP32."""
    readers = list(logits.tensor.outputs)
    wide = logits.cast(np.float32).tensor
    for reader in readers:
        reader.inputs = [wide if tensor is logits.tensor else tensor for tensor in reader.inputs]
