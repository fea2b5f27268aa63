"""What the rewrites hand to each other, and what they ask of a model's family."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol

from trtyolo.model.description import Description
from trtyolo.model.head import Head
from trtyolo.surgery.graph import Graph, Tensor
from trtyolo.surgery.ops import Ops, Value


class Logits(NamedTuple):
    """The raw head: [B, channels, A], in the body's precision. Anchors run by stride, anchor box, row, then column.

    Where the export's own decoding is kept, these are its FP32 results, in its own order.
    """

    boxes: Value
    scores: Value
    extras: Value | None


class Selected(NamedTuple):
    """[B, K], best first."""

    anchor: Value
    score: Value
    class_id: Value
    valid: Value
    """Above the threshold. The other rows hold anything, NaN included."""
    complete: Value
    """[B, 1]: nothing above the threshold was left out."""


class Candidates(NamedTuple):
    """K rows an image, best first. The fields are those of `Selected`, and the boxes."""

    xyxy: Value
    """[B, K, 4] in input pixels. A rotated box is given before its rotation."""
    angle: Value | None
    """[B, K, 1]"""
    anchor: Value
    score: Value
    class_id: Value
    valid: Value
    complete: Value


class GraphThresholds(NamedTuple):
    """[B, 1] each, or constants that broadcast."""

    conf: Value
    iou: Value
    agnostic: Value
    classes: Value | None
    """[B, nc]: nonzero where allowed."""


class Places(NamedTuple):
    """Where each of n anchors is."""

    cell: Value
    """[B, n, 2]"""
    stride: Value
    """[B, n, 1]"""
    prior: Value
    """[B, n, 2]: the size of its anchor box. A query's is the whole input."""


class Decoding(Protocol):
    """A family's arithmetic, as graph nodes. The modules in `families` provide it."""

    def class_scores(self, ops: Ops, logits: Value) -> Value:
        """FP32 class logits as probabilities."""

    def anchor_scores(self, ops: Ops, logits: Logits, best_class: Value) -> Value:
        """[B, A] scores, from the probability of each anchor's best class."""

    def decode_boxes(
        self, ops: Ops, logits: Logits, anchor: Value, at: Places, head: Head
    ) -> tuple[Value, Value | None]:
        """The [B, K, 4] corners of the given anchors in input pixels, and any [B, K, 1] angles."""


@dataclass
class Surgery:
    """A conversion under way."""

    graph: Graph
    description: Description
    """Of the model that is wanted."""
    family: Decoding | None
    """None for a classifier, which has no boxes to decode."""
    ends: list[str] = field(default_factory=list)
    """The tensors at which the export is cut."""
    join: Callable[[Ops], Logits] | None = None
    """Makes the raw head of those tensors."""
    protos: str | None = None
    label: str = "the export"
    smaller: Graph | None = None
    """The same export read at a smaller batch, for `open_batch`."""
    open_hw: list[Tensor] | None = None
    """The input's height and width, in a graph that leaves them open."""

    # Each of these is left by one rewrite for those after it.
    logits: Logits = field(init=False)
    thresholds: GraphThresholds = field(init=False)
    selected: Selected = field(init=False)
    candidates: Candidates = field(init=False)

    @property
    def decoding(self) -> Decoding:
        assert self.family
        return self.family

    @cached_property
    def ops(self) -> Ops:
        """Once this is used, `graph` may be added to but not replaced."""
        return Ops(self.graph)
