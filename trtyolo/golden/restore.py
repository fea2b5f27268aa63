"""From the network's input pixels back to the image's: undo the letterbox, then clip."""

from collections.abc import Sequence

import numpy as np

from trtyolo.core.letterbox import Letterbox
from trtyolo.core.masks import Masks
from trtyolo.core.types import Array
from trtyolo.detections import Detections, corners
from trtyolo.golden.boxes import Candidates, to_xywhr
from trtyolo.model.head import Angle, Head, Keypoints


def restore(
    kept: Candidates, head: Head, letterbox: Letterbox, class_names: Sequence[str], protos: Array | None
) -> Detections:
    """The result shares no memory with `kept`."""
    rotated = type(head.extras) is Angle
    xyxy, xywhr = letterbox.to_image(kept.xyxy, not rotated), None
    if rotated:
        xywhr = to_xywhr(xyxy, kept.extras)
        outline = corners(xywhr)
        xyxy = letterbox.clip(np.hstack([outline.min(axis=1), outline.max(axis=1)]))
    found = Detections(
        xyxy,
        kept.score.astype(np.float32),
        kept.class_id.astype(np.int32),
        letterbox.image_hw,
        class_names,
        xywhr=xywhr,
    )
    if type(head.extras) is Keypoints:
        given = kept.extras.reshape(-1, *head.extras.shape)
        found.keypoints = np.ones((*given.shape[:2], 3), np.float32)  # Visible, unless the model says.
        found.keypoints[..., : given.shape[2]] = given
        found.keypoints[..., :2] = letterbox.to_image(given[..., :2], clip=True)
    if protos is not None:
        windows = np.ceil(found.xyxy).astype(np.intp)
        found.masks = Masks(protos, kept.extras.astype(np.float32), windows, letterbox)
        return found[found.masks.occupied()]  # An instance with no pixel is no instance.
    return found
