"""One candidate against the stock model: gathered image by image, then judged."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np

from trtyolo.core.types import Array
from trtyolo.golden.boxes import sigmoid
from trtyolo.model.thresholds import Thresholds
from trtyolo.parity import rules
from trtyolo.parity.accuracy import MAP_CONF, MeanAp, as_rows, mean_ap, precision_and_recall
from trtyolo.parity.candidates import Candidate
from trtyolo.parity.labels import Truth
from trtyolo.parity.match import FIRST_FAULT, Comparison, Outcome, compare, logit
from trtyolo.parity.result import Accuracy, ClassRow, Histogram, Verdict, figure
from trtyolo.parity.stock_model import Decoder, StockModel
from trtyolo.parity.top1 import Top1, top1

WORST_IMAGES = 4
_THUMBNAIL_SIDE = 640
_EDGES = np.linspace(0.05, 1, 20).round(2)
_MOST_PROPOSALS = 30_000
_HINTS = {
    "score drift": "Check the preprocessing (channel order, scaling, letterbox) and, for INT8, the calibration images.",
    "score bias": "Any threshold chosen for the stock model now means something else.",
    "box bias": "Check the strides, the anchors and the letterbox.",
}


class WorstImage(NamedTuple):
    """An image on which the two models differ. The worse sorts later."""

    faults: int
    differences: int
    drift: float
    place: int
    source: str
    jpeg: bytes
    comparison: Comparison


class Evaluation:
    def __init__(self, stock: StockModel, candidate: Candidate, limits: rules.Limits, labelled: bool) -> None:
        self.stock, self.candidate, self.limits = stock, candidate, limits
        self.worst: list[WorstImage] = []
        self._comparisons: list[Comparison] = []
        self._counts = np.zeros((2, len(_EDGES) - 1), int)
        self._swept: list[Array] = []
        self._ranked: list[Array] = []
        self.stock_ranked: list[Array] = []

        compared = candidate.thresholds
        opaque = stock.nms_inside or candidate.nms_inside
        self._sweep = compared if opaque or not candidate.sweeps else replace(compared, conf=min(0.05, compared.conf))
        ranking = compared if opaque else Thresholds(MAP_CONF, compared.iou, stock.max_det, multi_label=True)
        self.ranking = ranking if labelled else None
        floor = sigmoid(logit(compared.conf) - 2 * limits.margins.score)
        self._proposing = Thresholds(float(floor), 1, _MOST_PROPOSALS, multi_label=True)

    def add(self, source: str, frame: Array, stock: Decoder, found: Decoder) -> None:
        thresholds = self.candidate.thresholds
        proposals = None if self.stock.nms_inside else lambda: stock(self._proposing)
        comparison = compare(stock(thresholds), found(thresholds), thresholds, self.limits.margins, proposals)
        self._comparisons.append(comparison)
        self._worst_image(source, frame, comparison)
        swept = stock(self._sweep), found(self._sweep)
        self._counts += [np.histogram(side.confidence, _EDGES)[0] for side in swept]
        if self.ranking:
            self._swept.append(as_rows(swept[1]))
            self._ranked.append(as_rows(found(self.ranking)))
            self.stock_ranked.append(as_rows(stock(self.ranking)))

    def _worst_image(self, source: str, frame: Array, comparison: Comparison) -> None:
        outcomes = comparison.outcomes
        faults, differences = int((outcomes >= FIRST_FAULT).sum()), int((outcomes != Outcome.SAME).sum())
        rank = faults, differences, float(comparison.drift["box"].max(initial=0)), -len(self._comparisons)
        if len(outcomes) and (len(self.worst) < WORST_IMAGES or rank > self.worst[0][:4]):
            keep = heapq.heappush if len(self.worst) < WORST_IMAGES else heapq.heapreplace
            keep(self.worst, WorstImage(*rank, source, _thumbnail(frame), comparison))

    def verdict(
        self, truths: Sequence[Truth], stock_ap: MeanAp | None, stock_failures: list[str], labels: Array | None = None
    ) -> Verdict:
        """`labels` holds each image's class, for a classifier."""
        candidate, comparisons = self.candidate, self._comparisons
        outcomes = np.concatenate([one.outcomes for one in comparisons])
        classes = np.concatenate([one.classes for one in comparisons])
        accuracy, ours, theirs = None, {}, {}
        if stock_ap and self.ranking:
            ap = mean_ap(self._ranked, truths)
            low, high = np.percentile(ap.draws - stock_ap.draws, [2.5, 97.5]).tolist()
            curve = precision_and_recall(self._swept, truths, self._sweep.conf)
            accuracy = Accuracy(self.ranking.conf, ap.map, ap.map50, stock_ap.map, stock_ap.map50, (low, high), curve)
            ours, theirs = ap.by_class, stock_ap.by_class
        right = None if labels is None else top1(comparisons, labels)
        failures = [*stock_failures, *self._failures(accuracy, right)]
        return Verdict(
            candidate=candidate.label,
            precision=candidate.precision,
            ran_on=candidate.ran_on,
            passed=not failures,
            failures=failures,
            conf=float(candidate.thresholds.conf),
            iou=float(candidate.thresholds.iou),
            images=len(comparisons),
            host_finished=sum(one.found.host_finished for one in comparisons),
            stock_boxes=sum(len(one.stock) for one in comparisons),
            unmatched=sum(len(one.stock) - one.pairs for one in comparisons),
            objects=rules.tally(outcomes),
            checks={check.name: check for check in self._checks(comparisons)},
            limits=self.limits,
            overflow=candidate.overflow,
            classes={
                key: ClassRow(
                    self.stock.name(key), rules.tally(outcomes[classes == key]), ours.get(key), theirs.get(key)
                )
                for key in sorted({*classes.tolist(), *ours})
            },
            histogram=Histogram(_EDGES.tolist(), *self._counts.tolist()),
            accuracy=accuracy,
            stock_resized=self.stock.is_resized(*candidate.sizes),
            is_classifier=self.stock.is_classifier,
            top1=right,
        )

    def _checks(self, comparisons: Sequence[Comparison]) -> list[rules.Check]:
        checks = rules.checks(comparisons, self.limits)
        return [check for check in checks if not (self.stock.is_classifier and check.name.startswith("box"))]

    def _failures(self, accuracy: Accuracy | None, right: Top1 | None) -> Iterator[str]:
        if layer := self.candidate.overflow:
            yield f"FP16 overflows, first in {layer}. Use --precision fp32, or scale that layer's weights down."
        if reason := rules.too_little(self._comparisons, self.limits, self.stock.is_classifier):
            yield reason
        # Frames finished on the host must not water down a fault in the graph's own decoding.
        on_graph = [one for one in self._comparisons if not one.found.host_finished]
        yield from list(self._breaches(self._comparisons)) or (self._breaches(on_graph) if on_graph else ())
        if accuracy and accuracy.interval[1] < -self.limits.map_drop:
            yield f"mAP50-95 fell by {-accuracy.change:.2f} points, and the limit is {self.limits.map_drop:g}."
        if right and right.interval[1] < -self.limits.map_drop:
            yield f"Top-1 accuracy fell by {-right.change:.2f} points, and the limit is {self.limits.map_drop:g}."

    def _breaches(self, comparisons: Sequence[Comparison]) -> Iterator[str]:
        objects = "answers" if self.stock.is_classifier else "objects"
        for check in self._checks(comparisons):
            name, limit = check.name, figure(check.name, check.limit)
            if name == "faults" and not check.passed:
                counts = rules.tally(np.concatenate([one.outcomes for one in comparisons]))
                kinds = "{lost} lost, {new} new, {reclassed} changed class, {drifted} drifted".format(**counts)
                yield f"{check.value:.1%} of {objects} differ ({kinds}), and the limit is {limit}."
            elif not check.passed:
                value = figure(name, check.value, signed=name.endswith("bias"))
                unit = " logits" if check.of == "score" else f" in {check.of}" if name == "box bias" else ""
                yield f"The {name} is {value}{unit}, and the limit is {limit}. {_HINTS.get(name, '')}".strip()
        if broken := [repr(self.stock.name(key)) for key in rules.broken_classes(comparisons, self.limits)]:
            more = f" and {len(broken) - 5} more" if len(broken) > 5 else ""
            yield f"Most {objects} differ in class {', '.join(broken[:5])}{more}."


def _thumbnail(frame: Array) -> bytes:
    scale = min(_THUMBNAIL_SIDE / max(frame.shape[:2]), 1)
    height, width = (max(round(side * scale), 1) for side in frame.shape[:2])
    small = cv2.resize(frame, (width, height), interpolation=cv2.INTER_AREA)
    return cv2.imencode(".jpg", small, [cv2.IMWRITE_JPEG_QUALITY, 80])[1].tobytes()
