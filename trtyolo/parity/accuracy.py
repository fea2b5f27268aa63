"""Box mAP by pycocotools, an interval on the difference between two models, and precision against recall.

The interval is a paired bootstrap: images are drawn with replacement, the same draws for both models. Which boxes
match within an image does not depend on the draw, so pycocotools matches once, and a draw only weights images.
"""

import io
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from trtyolo.core.extras import install_command
from trtyolo.core.types import Array
from trtyolo.detections import Detections
from trtyolo.errors import TrtyoloError
from trtyolo.parity.labels import Truth

MAP_CONF = 0.001
DRAWS = 200
_RECALLS = np.linspace(0, 1, 101)
_BLOCK = 25
"""Draws worked on at once, which bounds the memory."""


def require_evaluator() -> None:
    if find_spec("pycocotools") is None:
        raise TrtyoloError(f"mAP from labels needs pycocotools. Install it: {install_command('eval')}")


def as_rows(found: Detections) -> Array:
    """[N, 6]: four edges, class and score. All that is kept of an image until the end."""
    return np.column_stack([found.xyxy, found.class_id, found.confidence]).astype(np.float32)


class Matches(NamedTuple):
    """One class's detections, best first, as pycocotools matched them at each IoU threshold."""

    image: Array
    score: Array
    right: Array
    """[thresholds, N]"""
    wrong: Array
    """[thresholds, N]. A box inside a crowd is neither."""
    labelled: Array
    """[images]: how many objects each holds."""
    ap: Array
    """[thresholds]"""


@dataclass(frozen=True)
class MeanAp:
    """In points, from 0 to 100."""

    map: float
    map50: float
    by_class: dict[int, float]
    draws: Array
    """[DRAWS]: `map` for each draw of the images."""


@dataclass(frozen=True)
class Curve:
    """At IoU 0.5, for each threshold in `conf`."""

    conf: list[float]
    precision: list[float]
    recall: list[float]
    f1: list[float]

    @property
    def best(self) -> int:
        """The middle one of equally good thresholds, which is the safest."""
        top = np.flatnonzero(np.equal(self.f1, max(self.f1)))
        return int(top[len(top) // 2])


def resampled(count: int) -> Array:
    """[DRAWS, count]: how often each draw holds each image."""
    return np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), DRAWS).astype(np.float32)


def mean_ap(found: Sequence[Array], truths: Sequence[Truth]) -> MeanAp:
    """`found` holds each image's `as_rows`."""
    weights = resampled(len(truths))
    aps, drawn = {}, []
    for class_id, matches in _match(found, truths, np.linspace(0.5, 0.95, 10)):
        if matches.labelled.any():
            aps[class_id] = 100 * matches.ap
            drawn.append(np.concatenate([weighted_ap(matches, block) for block in np.split(weights, DRAWS // _BLOCK)]))
    # A class that a draw holds none of is left out of its mean, as pycocotools would leave it.
    draws = 100 * np.nansum(drawn, axis=0) / np.isfinite(drawn).sum(axis=0).clip(min=1)
    table = np.array(list(aps.values()))
    return MeanAp(float(table.mean()), float(table[:, 0].mean()), {c: float(ap.mean()) for c, ap in aps.items()}, draws)


def weighted_ap(matches: Matches, weights: Array) -> Array:
    """AP over the IoU thresholds, for each row of [draws, images] counts. NaN where there is nothing to find."""
    labelled = weights @ matches.labelled
    each, total = weights[:, matches.image], np.zeros(len(weights))
    for right, wrong in zip(matches.right, matches.wrong, strict=True):
        hits = each[:, right].cumsum(axis=1, dtype=float)
        misses = (each * wrong).cumsum(axis=1)[:, right]
        precision = np.maximum.accumulate((hits / (hits + misses).clip(min=1))[:, ::-1], axis=1)[:, ::-1]
        reached = np.searchsorted(_RECALLS, hits / labelled.clip(min=1)[:, None], side="right")
        total += (precision * np.diff(reached, prepend=0)).sum(axis=1) / len(_RECALLS)
    return np.where(labelled > 0, total / len(matches.right), np.nan)


def precision_and_recall(found: Sequence[Array], truths: Sequence[Truth], lowest: float) -> Curve:
    conf = np.unique(np.linspace(0, 0.99, 100).round(2).clip(min=lowest))
    right, wrong, labelled = np.zeros(len(conf)), np.zeros(len(conf)), 0
    for _, matches in _match(found, truths, np.array([0.5])):
        above = np.searchsorted(-matches.score, -conf)
        right += np.append(0, matches.right[0].cumsum())[above]
        wrong += np.append(0, matches.wrong[0].cumsum())[above]
        labelled += matches.labelled.sum()
    last = max(np.count_nonzero(right + wrong), 1)  # Precision means nothing above the best score.
    conf, right, wrong = conf[:last], right[:last], wrong[:last]
    precision, f1 = right / (right + wrong).clip(min=1), 2 * right / (right + wrong + labelled)
    return Curve(conf.tolist(), precision.tolist(), (right / labelled).tolist(), f1.tolist())


def _match(found: Sequence[Array], truths: Sequence[Truth], overlaps: Array) -> Iterator[tuple[int, Matches]]:
    """A class at a time, on the images that have any of it: pycocotools keeps a dictionary a box."""
    from pycocotools.cocoeval import COCOeval

    boxes = _with_image(found)
    labels = _with_image([np.column_stack([truth.xyxy, truth.class_id, truth.crowd]) for truth in truths])
    for class_id in np.union1d(boxes[:, 4], labels[:, 4]).astype(int).tolist():
        ours, theirs = boxes[boxes[:, 4] == class_id], labels[labels[:, 4] == class_id]
        images = np.union1d(ours[:, 6], theirs[:, 6]).astype(int).tolist()
        with redirect_stdout(io.StringIO()):
            judge = COCOeval(_as_coco(theirs, "iscrowd", images), _as_coco(ours, "score", images), "bbox")
            settings = judge.params
            settings.iouThrs, settings.maxDets, settings.areaRng = overlaps, [100], [[-np.inf, np.inf]]
            judge.evaluate()
            judge.accumulate()
        results = judge.evalImgs
        score, hit, ignored = (
            np.hstack([one[key] for one in results]) for key in ("dtScores", "dtMatches", "dtIgnore")
        )
        order = np.argsort(-score, kind="stable")
        image = np.repeat(images, [len(one["dtScores"]) for one in results])[order]
        hit, counts = hit[:, order] > 0, ignored[:, order] == 0
        labelled = np.bincount(theirs[theirs[:, 5] == 0, 6].astype(int), minlength=len(truths))
        ap = judge.eval["precision"].reshape(len(overlaps), -1).mean(axis=1)
        yield class_id, Matches(image, score[order], hit & counts, ~hit & counts, labelled, ap)


def _with_image(tables: Sequence[Array]) -> Array:
    return np.column_stack([np.vstack(tables), np.repeat(np.arange(len(tables)), list(map(len, tables)))])


def _as_coco(rows: Array, sixth: str, images: list[int]) -> Any:
    from pycocotools.coco import COCO

    coco = COCO()
    annotations = [
        {"id": index, "image_id": int(image), "category_id": 1, "bbox": [x1, y1, x2 - x1, y2 - y1], "area": 1}
        | {sixth: value}
        for index, (x1, y1, x2, y2, _, value, image) in enumerate(rows.tolist(), 1)
    ]
    coco.dataset = {"images": [{"id": i} for i in images], "categories": [{"id": 1}], "annotations": annotations}
    coco.createIndex()
    return coco
