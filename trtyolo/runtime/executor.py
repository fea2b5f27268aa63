"""What the executors share: their interface, a call's thresholds as the graph's inputs, and its outputs as
`Detections`, with what the graph could not prove finished on the host.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np

from trtyolo.classification import Classification, Result
from trtyolo.core.letterbox import Letterbox
from trtyolo.core.types import Array
from trtyolo.detections import Detections
from trtyolo.errors import TrtyoloError
from trtyolo.golden.boxes import Candidates
from trtyolo.golden.decode import decode_yolo_output
from trtyolo.golden.logits import decode_raw_head
from trtyolo.golden.nms import for_head, select
from trtyolo.golden.restore import restore
from trtyolo.media.dlpack import Pixels
from trtyolo.model.description import TASK_OUTPUTS, Description
from trtyolo.model.head import Head
from trtyolo.model.thresholds import Thresholds

Found = TypeVar("Found", bound=Result)
Outcome: TypeAlias = Result | Exception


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
        if (baked := description.baked) and description.is_stock:
            # Its final rows can still be thinned, but what its NMS has dropped is gone.
            if thresholds.conf < baked.conf or (thresholds.iou, thresholds.agnostic) != (baked.iou, baked.agnostic):
                raise TrtyoloError(
                    "This engine has NMS inside, with conf, iou and agnostic baked in. Leave out iou and agnostic, and "
                    f"keep conf at {baked.conf} or more. To set them freely, export to ONNX and use `trtyolo build`."
                )
            return Settings(thresholds, {})
        if description.is_classifier:
            return Settings(thresholds, {})
        if baked:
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
        """Takes BGR or YUV frames that share a canvas. Arrays on the host may be reused once this returns."""

    def finish(self) -> Sequence[Outcome]:
        """Wait for the batch that was started last. May be called again if it was interrupted."""

    def run(self, frame: Pixels, settings: Settings) -> Result:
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


def front_door(description: Description) -> str:
    """What messages call the object that runs this model."""
    return "Classifier" if description.is_classifier else "Detector"


def unwrap(outcome: Outcome) -> Result:
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


_NO_EXTRAS = np.empty((0, 0), np.float32)


def postprocessor(
    description: Description,
) -> Callable[[Description, Thresholds, Letterbox, Mapping[str, Array]], Result]:
    """What turns one image's outputs into its result."""
    if description.is_stock:
        return postprocess_stock
    return postprocess_classes if description.is_classifier else postprocess


def postprocess_classes(
    description: Description, thresholds: Thresholds, letterbox: Letterbox, outputs: Mapping[str, Array]
) -> Classification:
    scores = outputs["top_scores"].copy()
    if not scores[0] > 0:  # One logit that is no number makes every score none.
        raise TrtyoloError("The classifier's scores for this picture are not numbers. If it runs in FP16, use fp32.")
    return Classification(scores, outputs["top_classes"].copy(), letterbox.image_hw, description.class_names)


def postprocess(
    description: Description, thresholds: Thresholds, letterbox: Letterbox, outputs: Mapping[str, Array]
) -> Detections:
    """`outputs` holds the image's row of each. On a GPU, reading a `raw_*` output or `protos` downloads it."""
    head, count = description.head, outputs["num_dets"].item()
    on_host = not outputs["det_exact"].item() or count == description.max_det < thresholds.max_det
    on_host |= thresholds.multi_label
    if on_host:
        predictions = decode_raw_head(outputs, head, letterbox.input_hw, thresholds.conf)
        kept = select(predictions, head, for_head(thresholds, head))
    else:
        kept = graph_rows(outputs, head, min(count, thresholds.max_det))
    protos = None
    if head.extras.task == "segment":
        protos = outputs["protos"] if len(kept.score) else np.zeros((kept.extras.shape[1], 2, 2), np.float32)
    found = restore(kept, head, letterbox, description.class_names, protos)
    found.host_finished = on_host
    return found


def graph_rows(outputs: Mapping[str, Array], head: Head, count: int) -> Candidates:
    """The first rows of the `det_*` outputs, as views."""
    name, rows = TASK_OUTPUTS.get(head.extras.task), slice(count)
    columns = outputs["det_boxes"][rows], outputs["det_scores"][rows], outputs["det_classes"][rows]
    return tuple.__new__(Candidates, (*columns, outputs[name][rows] if name else _NO_EXTRAS))  # Half the usual time.


def postprocess_stock(
    description: Description, thresholds: Thresholds, letterbox: Letterbox, outputs: Mapping[str, Array]
) -> Detections:
    """For an engine that stops at the stock outputs."""
    head = description.head
    found = decode_yolo_output(
        outputs["output0"],
        letterbox.image_hw,
        thresholds.conf,
        thresholds.iou,
        max_det=thresholds.max_det,
        classes=thresholds.classes,
        agnostic=thresholds.agnostic,
        multi_label=thresholds.multi_label,
        class_names=description.class_names,
        input_shape=description.size_hw,
        layout="final" if head.nms_free else "decoded",
        normalized=False,
        protos=outputs["output1"] if head.task == "segment" else None,
        keypoint_shape=head.keypoint_shape,
        rotated=head.task == "obb",
    )
    assert isinstance(found, Detections)
    return found
