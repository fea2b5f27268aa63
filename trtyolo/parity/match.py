"""One image's detections from two models, box by box.

Boxes of a class pair up by overlap. A box with no close partner is a fault unless noise within the `Margins`
explains it, and noise changes a detector's answer in two ways only. A score crosses the threshold. Or a near
tie falls the other way: between two anchors, between two classes, or between an overlap and the NMS threshold.
Either way, the candidate's box is one that the stock model proposed too.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from trtyolo.core.masks import Masks
from trtyolo.core.types import Array
from trtyolo.detections import Detections
from trtyolo.golden.boxes import iou, probiou
from trtyolo.model.thresholds import Thresholds

PAIRED = 0.5
"""The least overlap of two boxes around one object."""
_HAIR = 0.01
"""In pixels. Gives an area to a box that clipping has flattened."""
_SUREST = 0.999
"""Past this, a logit mostly magnifies the rounding of the score."""
_ENOUGH_SAMPLES = 2000
"""A mask with fewer is compared pixel by pixel."""


class Outcome(IntEnum):
    SAME = 0
    CROSSED = 1
    SWAPPED = 2
    DRIFTED = 3
    RECLASSED = 4
    LOST = 5
    NEW = 6


FIRST_FAULT = Outcome.DRIFTED


class Margins(NamedTuple):
    """How far one detection may drift, in the units of `Comparison.drift`."""

    score: float
    box: float
    mask: float
    keypoints: float


@dataclass(frozen=True)
class Comparison:
    stock: Detections
    found: Detections
    stock_outcome: Array
    found_outcome: Array
    unpaired: Array
    """Which of `found` have no partner of any class."""
    drift: dict[str, Array]
    """A row a pair. `score`: change of logit. `box`, `mask`: 1 - overlap. `width`, `height`: growth. `x`, `y`,
    `keypoints`: movement over the box's size."""

    @property
    def pairs(self) -> int:
        return len(self.drift["box"])

    @property
    def outcomes(self) -> Array:
        """Each object once: the stock model's, then those that only the candidate has."""
        return np.concatenate([self.stock_outcome, self.found_outcome[self.unpaired]])

    @property
    def classes(self) -> Array:
        """Of the rows of `outcomes`."""
        return np.concatenate([self.stock.class_id, self.found.class_id[self.unpaired]])


def logit(score: Array | float) -> Array:
    clipped = np.clip(np.asarray(score, float), 1e-12, _SUREST)
    return np.log(clipped / (1 - clipped))


def compare(
    stock: Detections,
    found: Detections,
    thresholds: Thresholds,
    margins: Margins,
    proposals: Callable[[], Detections] | None,
) -> Comparison:
    """`proposals` gives the stock model's boxes before NMS, for each class and down to a margin below `conf`.

    It is None for an export with NMS inside. The result keeps no masks, whose prototypes are large.
    """
    overlap = overlaps(stock, found)
    same_class = stock.class_id[:, None] == found.class_id
    change = logit(found.confidence) - logit(stock.confidence)[:, None]
    ours, theirs = pair(overlap * same_class)
    drift = _drift(stock[ours], found[theirs], overlap[ours, theirs])
    same_anchor = (np.abs(drift["score"]) <= margins.score) & (drift["box"] <= margins.box)
    same_shape = (drift.get("mask", 0) <= margins.mask) & (drift.get("keypoints", 0) <= margins.keypoints)

    stock_outcome, found_outcome = np.full(len(stock), Outcome.LOST), np.full(len(found), Outcome.NEW)
    if not same_anchor.sum() == len(stock) == len(found):
        proposed = stock if proposals is None else proposals()
        # Where a list is full, its last score is the threshold that counts.
        full = [float(side.confidence[-1]) for side in (stock, found) if len(side) >= thresholds.max_det]
        borderline = logit(max([thresholds.conf, *full])) + margins.score
        rivals = same_class | _tied_classes(stock, proposed, found.class_id, margins.score)
        suppressors = rivals & (overlap > thresholds.iou - margins.box) & (change >= -margins.score)
        stock_outcome[suppressors.any(axis=1)] = Outcome.SWAPPED
        stock_outcome[logit(stock.confidence) <= borderline] = Outcome.CROSSED

        near = logit(found.confidence) <= borderline
        if proposals is None:
            known = near | _has_twin(found, stock, thresholds.iou - margins.box, margins.score)
        else:
            known = _has_twin(found, proposed, 1 - margins.box, margins.score)
        found_outcome[known & ~_repeats(found, thresholds.iou + margins.box)] = Outcome.SWAPPED
        found_outcome[known & near] = Outcome.CROSSED

    explained = ~same_anchor & (stock_outcome[ours] < FIRST_FAULT) & (found_outcome[theirs] < FIRST_FAULT)
    outcome = np.select([same_anchor & same_shape, explained], [Outcome.SAME, Outcome.SWAPPED], Outcome.DRIFTED)
    stock_outcome[ours] = found_outcome[theirs] = outcome

    unpaired = np.ones(len(found), bool)
    overlap[ours] = overlap[:, theirs] = unpaired[theirs] = False
    ours, theirs = pair(overlap)
    tied = (np.abs(change[ours, theirs]) <= margins.score) | (stock_outcome[ours] < FIRST_FAULT)
    outcome = np.where(tied & (found_outcome[theirs] < FIRST_FAULT), Outcome.SWAPPED, Outcome.RECLASSED)
    stock_outcome[ours] = found_outcome[theirs] = outcome
    unpaired[theirs] = False
    stock, found = replace(stock, masks=None), replace(found, masks=None)
    return Comparison(stock, found, stock_outcome, found_outcome, unpaired, drift)


def overlaps(a: Detections, b: Detections) -> Array:
    """[len(a), len(b)]: IoU, or ProbIoU for rotated boxes."""
    if a.xywhr is not None and b.xywhr is not None:
        grow = np.array([0, 0, _HAIR, _HAIR, 0])
        return np.nan_to_num(probiou((a.xywhr + grow)[:, None], b.xywhr + grow))
    grow = np.array([0, 0, _HAIR, _HAIR])
    return np.nan_to_num(iou((_upright(a) + grow)[:, None], _upright(b) + grow))


def _upright(found: Detections) -> Array:
    """Heads without DFL can put a box's right edge left of its left one."""
    return np.sort(found.xyxy.reshape(-1, 2, 2), axis=1).reshape(-1, 4)


def pair(overlap: Array) -> tuple[Array, Array]:
    """Rows and their columns, each used once, the largest overlap first."""
    rows, columns = np.nonzero(overlap >= PAIRED)
    order = np.argsort(-overlap[rows, columns], kind="stable")
    partner: dict[int, int] = {}
    taken = set()
    for row, column in zip(rows[order].tolist(), columns[order].tolist(), strict=True):
        if row not in partner and column not in taken:
            partner[row] = column
            taken.add(column)
    return np.fromiter(partner, np.intp), np.fromiter(partner.values(), np.intp)


def _has_twin(found: Detections, among: Detections, least_overlap: float, score_margin: float) -> Array:
    alike = np.abs(logit(found.confidence)[:, None] - logit(among.confidence)) <= score_margin
    alike &= found.class_id[:, None] == among.class_id
    columns = alike.any(axis=0)
    return (alike[:, columns] & (overlaps(found, among[columns]) >= least_overlap)).any(axis=1)


def _tied_classes(stock: Detections, proposed: Detections, class_id: Array, score_margin: float) -> Array:
    """[len(stock), len(class_id)]: whether the box's anchor scores nearly as high for that class."""
    proposed = proposed[np.flatnonzero(np.isin(proposed.xyxy, stock.xyxy).all(axis=1))]
    tied = logit(stock.confidence)[:, None] - logit(proposed.confidence) <= score_margin
    return (tied & _same_box(stock, proposed)) @ (proposed.class_id[:, None] == class_id)


def _repeats(found: Detections, most_overlap: float) -> Array:
    """Which boxes the candidate's own NMS, or its choice of one class an anchor, should not have left together."""
    crowded = (found.class_id[:, None] == found.class_id) & (overlaps(found, found) > most_overlap)
    return ((crowded | _same_box(found, found)) & ~np.eye(len(found), dtype=bool)).any(axis=1)


def _same_box(a: Detections, b: Detections) -> Array:
    return (a.xyxy[:, None] == b.xyxy).all(axis=2)


def _drift(stock: Detections, found: Detections, overlap: Array) -> dict[str, Array]:
    (centre, size), (new_centre, new_size) = _centre_and_size(stock), _centre_and_size(found)
    (x, y), (width, height) = ((new_centre - centre) / size).T, (new_size / size - 1).T
    score = logit(found.confidence) - logit(stock.confidence)
    drift = {"score": score, "box": 1 - overlap, "x": x, "y": y, "width": width, "height": height}
    if stock.masks is not None:
        drift["mask"] = np.ones(len(stock))
        if found.masks is not None:
            drift["mask"] -= [_mask_overlap(stock.masks, found.masks, index) for index in range(len(stock))]
    if stock.keypoints is not None:
        drift["keypoints"] = np.ones(len(stock))
        if found.keypoints is not None and found.keypoints.shape == stock.keypoints.shape:
            drift["keypoints"] = _keypoint_drift(stock.keypoints, found.keypoints, size.max(axis=1))
    return drift


def _centre_and_size(found: Detections) -> tuple[Array, Array]:
    first, second = np.hsplit(_upright(found).astype(float), 2)
    return (first + second) / 2, second - first + _HAIR


def _mask_overlap(a: Masks, b: Masks, index: int) -> float:
    """An image has no more detail in its masks than the network's input has pixels, so large ones are sampled."""
    for step in dict.fromkeys([max(max(a.letterbox.image_hw) // max(a.letterbox.input_hw), 1), 1]):
        both, either = _shared_pixels(a, b, index, step)
        if either >= _ENOUGH_SAMPLES:
            break
    return both / max(either, 1)


def _shared_pixels(a: Masks, b: Masks, index: int, step: int) -> tuple[int, int]:
    """How many are in both masks, and how many in either."""
    windows = np.stack([a.spans(index, step), b.spans(index, step)]).reshape(2, 2, 2)  # Mask, corner, axis.
    start, end = windows[:, 0].max(axis=0), windows[:, 1].min(axis=0)
    pixels = a.window(index, step), b.window(index, step)
    shared = []
    for mask, origin in zip(pixels, windows[:, 0], strict=True):
        (x1, y1), (x2, y2) = start - origin, np.maximum(start, end) - origin
        shared.append(mask[y1:y2, x1:x2])
    both, first, second = (int(np.count_nonzero(mask)) for mask in (shared[0] & shared[1], *pixels))
    return both, first + second - both


def _keypoint_drift(stock: Array, found: Array, side: Array) -> Array:
    """The mean movement, weighted by visibility. A change of visibility counts a tenth as much."""
    movement = np.linalg.norm(found[..., :2] - stock[..., :2], axis=2) / side[:, None]
    weight = stock[..., 2] + 1e-6
    visibility = np.abs(found[..., 2] - stock[..., 2]).mean(axis=1)
    return np.nan_to_num((movement * weight).sum(axis=1) / weight.sum(axis=1) + visibility / 10, nan=1)
