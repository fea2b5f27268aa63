"""Which predictions become detections: threshold, rank, then suppress."""

from dataclasses import replace

import numpy as np

from trtyolo.core.types import Array
from trtyolo.golden.boxes import Candidates, Predictions, iou, probiou, to_xywhr
from trtyolo.model.head import Head
from trtyolo.model.thresholds import Thresholds


def select(predictions: Predictions, head: Head, thresholds: Thresholds) -> Candidates:
    """The detections among the predictions.

    Every class of every anchor can be millions of candidates. But only better ones decide whether a box is kept,
    so the worse are left unranked as long as the best fill `max_det`.
    """
    scores = predictions.scores[predictions.scores > thresholds.conf] if thresholds.multi_label else np.empty(0)
    best = 16 * thresholds.max_det
    while best < len(scores):
        kept = survivors(candidates_above(predictions, np.partition(scores, -best)[-best], True), head, thresholds)
        if len(kept.score) == thresholds.max_det:
            return kept
        best *= 8
    return survivors(candidates_above(predictions, thresholds.conf, thresholds.multi_label), head, thresholds)


def candidates_above(predictions: Predictions, conf: float, multi_label: bool = False) -> Candidates:
    """Each anchor's best class (or every class) that scores above `conf`. Ties go to the lower anchor."""
    xyxy, scores, extras = predictions
    # A NaN score makes the maximum NaN, which is above nothing.
    anchor = np.flatnonzero((scores.max(axis=1) > conf) & np.isfinite(xyxy).all(axis=1))
    if multi_label:
        row, class_id = np.nonzero(scores[anchor] > conf)
        anchor = anchor[row]
    else:
        class_id = scores[anchor].argmax(axis=1)
    score = scores[anchor, class_id]
    return Candidates(xyxy[anchor], score, class_id, extras[anchor]).take(np.argsort(-score, kind="stable"))


def survivors(candidates: Candidates, head: Head, thresholds: Thresholds) -> Candidates:
    if thresholds.classes is not None:
        candidates = candidates.take(np.isin(candidates.class_id, thresholds.classes))
    group = np.zeros_like(candidates.class_id) if thresholds.agnostic else candidates.class_id
    if head.nms_free or thresholds.iou == 1:  # No overlap is above 1.
        kept = np.arange(min(len(group), thresholds.max_det))
    elif head.task == "obb":
        xywhr = to_xywhr(candidates.xyxy, candidates.extras)
        kept = one_pass_nms(xywhr, group, thresholds.iou, thresholds.max_det)
    else:
        kept = greedy_nms(candidates.xyxy, group, thresholds.iou, thresholds.max_det)
    return candidates.take(kept)


def greedy_nms(xyxy: Array, group: Array, threshold: float, max_det: int) -> Array:
    """Keep the best box, drop those of its group that overlap it, and repeat. Boxes come best first."""
    kept: list[int] = []
    alive = np.ones(len(xyxy), bool)
    while len(kept) < max_det and alive.any():
        best = int(alive.argmax())
        kept.append(best)
        alive[best] = False
        rivals = np.flatnonzero(alive & (group == group[best]))
        alive[rivals[iou(xyxy[best], xyxy[rivals]) > threshold]] = False
    return np.array(kept, np.intp)


def one_pass_nms(xywhr: Array, group: Array, threshold: float, max_det: int) -> Array:
    """Keep a rotated box unless any better one of its group overlaps it, kept or not."""
    kept: list[int] = []
    alive, rank = np.ones(len(xywhr), bool), np.arange(len(xywhr))
    while len(kept) < max_det and alive.any():
        best = int(alive.argmax())
        alive[best] = False
        rivals = np.flatnonzero((alive | (rank < best)) & (group == group[best]))
        overlapping = rivals[probiou(xywhr[best], xywhr[rivals]) > threshold]
        alive[overlapping] = False  # The worse among them need no turn of their own.
        if not (overlapping < best).any():
            kept.append(best)
    return np.array(kept, np.intp)


def for_head(thresholds: Thresholds, head: Head) -> Thresholds:
    """Some NMS-free heads report an anchor once for each class."""
    return (
        replace(thresholds, multi_label=True)
        if head.selection == "top_pairs" and not thresholds.agnostic
        else thresholds
    )
