"""Reading a stock export. A family's file recognises its head, and gives its preprocessing and decoding."""

from typing import Any, Protocol

import numpy as np

from trtyolo.core.types import Array
from trtyolo.families import classifier, decoded, rtdetr, yolov5, yolov8, yolox
from trtyolo.families.head_layout import Branches, HeadLayout
from trtyolo.families.trace import Trace
from trtyolo.model.head import Head
from trtyolo.model.options import ExportOptions
from trtyolo.model.preprocess import Preprocess
from trtyolo.surgery.state import Decoding


class Family(Decoding, Protocol):
    CODING: type[Any]
    """Its kind of `Head.boxes`."""

    def title(self, head: Head) -> str:
        """The models that share this head."""


class GridFamily(Family, Protocol):
    """One whose logits lie on grids, which convolutions give."""

    def recognise(self, found: Branches, options: ExportOptions) -> HeadLayout | None:
        """None if the branches are not this family's."""

    def custom(self, layout: HeadLayout, trace: Trace) -> tuple[Preprocess, str] | None:
        """How the project of such a network feeds it, and that project's name. It may decode in a way of its own."""

    def objectness(self, boxes: Array) -> Array:
        """For INT8: what each anchor's class scores are multiplied by, from the [channels, A] raw boxes."""

    def box_seeds(self, boxes: Array, head: Head, edge_weight: float, random: np.random.Generator) -> Array:
        """For INT8: random gradients at the raw boxes, each in proportion to how far it moves the detection."""


FAMILIES: list[GridFamily] = [yolov5, yolox, yolov8, decoded]


def grid_family_of(head: Head) -> GridFamily:
    return next(family for family in FAMILIES if isinstance(head.boxes, family.CODING))


def family_of(head: Head) -> Family | None:
    """None for a classifier, which has no boxes to decode."""
    if head.task == "classify":
        return None
    return rtdetr if isinstance(head.boxes, rtdetr.CODING) else grid_family_of(head)


def title_of(head: Head) -> str:
    return family.title(head) if (family := family_of(head)) else classifier.TITLE
