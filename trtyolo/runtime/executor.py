"""What the scheduler needs from whatever runs the graph, and a call's thresholds as that graph's inputs."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeAlias

import numpy as np

from trtyolo.core.types import Array
from trtyolo.detections import Detections
from trtyolo.errors import TrtyoloError
from trtyolo.media.dlpack import Pixels
from trtyolo.model.description import Description
from trtyolo.model.thresholds import Thresholds

Outcome: TypeAlias = Detections | Exception


@dataclass(frozen=True)
class Settings:
    thresholds: Thresholds
    inputs: dict[str, Array] = field(compare=False)
    """One image's row of each input besides `images`."""

    @staticmethod
    def choose(description: Description, **given: Any) -> "Settings":
        """Fields of `Thresholds` that are left out, or None, are the model's own."""
        usual = description.baked or Thresholds(max_det=description.max_det)
        return Settings.of(description, usual.updated(**given))

    @staticmethod
    def of(description: Description, thresholds: Thresholds) -> "Settings":
        if baked := description.baked:
            if not thresholds.multi_label and replace(thresholds, max_det=baked.max_det) != baked:
                option = "--nms plugin" if description.nms == "plugin" else "--classic"
                raise TrtyoloError(
                    f"This model has conf {baked.conf}, iou {baked.iou}, per-class NMS and all classes baked "
                    f"in. Leave them as they are, or convert without {option} to set them at run time."
                )
            return Settings(thresholds, {})
        allowed = np.zeros(description.head.classes, np.float32)
        allowed[slice(None) if thresholds.classes is None else list(thresholds.classes)] = 1
        numbers = {"conf": thresholds.conf, "iou": thresholds.iou, "agnostic": thresholds.agnostic}
        rows = {name: np.array([value], np.float32) for name, value in numbers.items()}
        return Settings(thresholds, {**rows, "classes": allowed})


class Slot(Protocol):
    """Room for one batch in flight. The scheduler gives it to one thread at a time, so it needs no lock."""

    def start(self, frames: Sequence[Pixels], settings: Sequence[Settings]) -> None:
        """Takes HxWx3 BGR uint8 frames. Those on the host may be reused once this returns."""

    def finish(self) -> Sequence[Outcome]:
        """Wait for the batch that was started last. May be called again if it was interrupted."""

    def run(self, frame: Pixels, settings: Settings) -> Detections:
        """`start` and `finish` for one frame."""


class Executor(Protocol):
    description: Description
    name: str
    """What computes the network, for reports."""
    version: str

    @property
    def slots(self) -> Sequence[Slot]: ...

    def borrow(self, array: Any, gpu: int) -> Pixels:
        """Take an array that is on `gpu` as a frame, ordered after the work that this thread has queued on it."""

    def time_stages(self, frames: Sequence[Array], settings: Settings, repeats: int) -> dict[str, float]:
        """The median seconds that each stage of a batch takes on its own, in the order that they run."""

    def close(self) -> None:
        """Free everything. No other thread may be using it."""


def unwrap(outcome: Outcome) -> Detections:
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
