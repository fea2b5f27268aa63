"""One image's outputs to `Detections`, finishing on the host what the graph could not prove."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from trtyolo.core.letterbox import Letterbox
from trtyolo.core.types import Array
from trtyolo.detections import Detections
from trtyolo.golden.boxes import Candidates
from trtyolo.golden.decode import decode_yolo_output
from trtyolo.golden.logits import decode_raw_head
from trtyolo.golden.nms import select
from trtyolo.golden.restore import restore
from trtyolo.model.description import TASK_OUTPUTS, Description
from trtyolo.model.head import Head
from trtyolo.model.thresholds import Thresholds

_NO_EXTRAS = np.empty((0, 0), np.float32)


def postprocess(
    description: Description, thresholds: Thresholds, letterbox: Letterbox, outputs: Mapping[str, Array]
) -> Detections:
    """`outputs` holds the image's row of each. On a GPU, reading a `raw_*` output or `protos` downloads it."""
    head, count = description.head, outputs["num_dets"].item()
    on_host = not outputs["det_exact"].item() or count == description.max_det < thresholds.max_det
    on_host |= thresholds.multi_label
    if on_host:
        predictions = decode_raw_head(outputs, head, description.size_hw, thresholds.conf)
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
    name = TASK_OUTPUTS.get(head.extras.task)
    extras = outputs[name][:count] if name else _NO_EXTRAS
    return Candidates(
        outputs["det_boxes"][:count], outputs["det_scores"][:count], outputs["det_classes"][:count], extras
    )


def for_head(thresholds: Thresholds, head: Head) -> Thresholds:
    """Some NMS-free heads report an anchor once for each class."""
    return (
        replace(thresholds, multi_label=True)
        if head.selection == "top_pairs" and not thresholds.agnostic
        else thresholds
    )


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
