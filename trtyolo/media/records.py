"""Results as plain data, for JSON Lines."""

import json
from typing import Any

import numpy as np

from trtyolo.classification import Result
from trtyolo.core.masks import Masks
from trtyolo.core.types import Array
from trtyolo.detections import Detections


def as_record(found: Result) -> dict[str, Any]:
    size = {"width": found.image_hw[1], "height": found.image_hw[0]}
    record: dict[str, Any] = {
        "confidence": _rounded(found.confidence, 6),
        "class_id": found.class_id.tolist(),
        "class_name": found.class_name,
    }
    if not isinstance(found, Detections):
        return size | record
    record = {**size, "xyxy": _rounded(found.xyxy, 3), **record}
    if found.track_id is not None:
        record["track_id"] = found.track_id.tolist()
    if found.keypoints is not None:
        record["keypoints"] = _rounded(found.keypoints, 4)
    if found.xywhr is not None:
        record["xywhr"] = _rounded(found.xywhr, 5)
    if found.masks is not None:
        record["mask_rle"] = [coco_rle(found.masks, index) for index in range(len(found))]
    return record


def as_json(value: object) -> bytes:
    """By the standard library's encoder, since it escapes file names that are not valid Unicode."""
    return json.dumps(value, separators=(",", ":")).encode()


def _rounded(values: Array, digits: int) -> Any:
    return values.astype(np.float64).round(digits).tolist()


def coco_rle(masks: Masks, index: int) -> dict[str, Any]:
    """One mask in COCO's compressed run-length form, made from its window alone."""
    (height, width), (x1, y1) = masks.letterbox.image_hw, masks.windows[index, :2]
    window = masks.window(index)
    padded = np.zeros((window.shape[0] + 2, window.shape[1]), bool)  # np.diff pads too, in thrice the time.
    padded[1:-1] = window
    rows, columns = np.divmod(np.flatnonzero(padded[1:] != padded[:-1]), max(window.shape[1], 1))
    # A run that ends at the foot of one column and starts at the top of the next is one run.
    edges, times = np.unique((x1 + columns) * height + y1 + rows, return_counts=True)
    edges = edges[(times == 1) & (edges < height * width)]
    runs = np.diff(edges, prepend=0, append=height * width)
    runs[3:] -= runs[1:-2].copy()  # From the fourth on, each is stored as a change from the last of its kind.
    return {"size": [height, width], "counts": _as_text(runs)}


def _as_text(numbers: Array) -> str:
    """Five bits a character, low bits first, and a sixth for "more follow"."""
    rest = numbers[:, None] >> np.arange(0, int(np.abs(numbers).max()).bit_length() + 1, 5)
    more = (rest < -16) | (rest >= 16)
    used = np.column_stack([np.ones(len(numbers), bool), more[:, :-1]])
    return bytes((48 + (rest & 31) + 32 * more)[used].astype(np.uint8)).decode()
