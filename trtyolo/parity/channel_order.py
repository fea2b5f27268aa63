"""Whether the stock model is fed its colours in the wrong order, which no comparison of two models fed alike can show.

A trained detector finds much the same objects in either order, and is surer of them in its own. A model that finds
other objects, as an untrained one does or one that is shown a strange scene, is not judged.
"""

from collections.abc import Callable, Sequence

import numpy as np

from trtyolo.core.types import Array
from trtyolo.detections import Detections
from trtyolo.golden.boxes import iou
from trtyolo.model.thresholds import Thresholds
from trtyolo.parity.stock_model import Decoder, StockModel

_FEWEST, _MOST = 16, 128
_SEEN = Thresholds(conf=0.1)
_SURE, _SAME_OBJECTS = 0.5, 0.9
_RIGHT, _WRONG = 2, -3
"""Standard errors by which the order in use leads the other."""


class ChannelOrder:
    def __init__(self, stock: StockModel) -> None:
        self._stock = stock
        self._leads: list[float] = []
        self._found_again: list[bool] = []

    @property
    def _lead(self) -> float:
        leads = np.array(self._leads)
        return 0 if len(leads) < _FEWEST else float(leads.mean() * len(leads) ** 0.5 / (leads.std(ddof=1) + 1e-9))

    def add(
        self, frames: Sequence[Array], decoders: Sequence[Decoder], run: Callable[[list[Array]], list[Decoder]]
    ) -> None:
        """`decoders` hold the stock model's answers, and `run` gives them for other frames."""
        if self._stock.options.channels or len(self._leads) >= _MOST or self._lead > _RIGHT:
            return
        swapped = run([np.ascontiguousarray(frame[..., ::-1]) for frame in frames])
        for own, other in zip(decoders, swapped, strict=True):
            self._compare(own(_SEEN), other(_SEEN))

    def _compare(self, own: Detections, other: Detections) -> None:
        ours, theirs = (float(np.square(found.confidence).sum()) for found in (own, other))
        self._leads.append((ours - theirs) / (ours + theirs + 0.5))
        sure = own[own.confidence > _SURE]
        alike = (iou(sure.xyxy[:, None], other.xyxy) > 0.7) & (sure.class_id[:, None] == other.class_id)
        self._found_again += alike.any(axis=1).tolist()

    def failures(self) -> list[str]:
        if self._lead >= _WRONG or not self._found_again or np.mean(self._found_again) < _SAME_OBJECTS:
            return []
        used = self._stock.preprocess.channels
        return [
            f"{self._stock.label} is fed {used.upper()}, but is surer of the same objects in {used[::-1].upper()}. "
            f"Convert and verify it with --channels {used[::-1]}; or, if {used.upper()} is right, "
            f"verify with --channels {used}."
        ]
