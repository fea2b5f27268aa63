"""The pass rule: what is measured over all images, and how far it may go at each precision.

A limit describes an honest model on very many images. A run has few, so a check fails only when the sample is
past its limit by more than chance allows. Every check is on a share, since a median is past a limit exactly when
more than half of the values are. One interval then serves them all, and narrows as images are added.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Real
from typing import Any, get_args

import numpy as np

from trtyolo.core.types import Array
from trtyolo.errors import TrtyoloError
from trtyolo.model.options import Precision, option
from trtyolo.parity.match import FIRST_FAULT, Comparison, Margins, Outcome

SURE = 3.0
"""Standard errors. A model right at a limit fails that check about one run in 750."""
OUTLIER = 5
"""One detection may drift this many times as far as the median may."""


def _limit(text: str, flag: type = float) -> Any:
    return field(metadata=option(text, flag).metadata)


@dataclass(frozen=True, kw_only=True)
class Limits:
    faults: float = _limit("The share of objects that may be lost, new, of another class or drifted, such as 0.05.")
    score_drift: float = _limit("The median change of a score, in logits.")
    score_bias: float = _limit("The same with its sign, either way.")
    box_drift: float = _limit("The median of 1 - IoU between paired boxes.")
    box_bias: float = _limit("The median growth or shift of a box, either way, as a share of its size.")
    mask_drift: float = _limit("The median of 1 - IoU between paired masks.")
    keypoint_drift: float = _limit("The median movement of keypoints, as a share of the box's longer side.")
    map_drop: float = _limit("With labels: the fall of mAP50-95, or of a classifier's top-1 accuracy, in points.")
    min_images: int = _limit("The fewest images with a compared box that make a verdict.", int)
    min_boxes: int = _limit("The fewest compared boxes that make a verdict.", int)

    @property
    def margins(self) -> Margins:
        medians = self.score_drift, self.box_drift, self.mask_drift, self.keypoint_drift
        return Margins(*(OUTLIER * median for median in medians))


_BY_PRECISION: dict[str, tuple[Any, Any, Any]] = {  # FP32, FP16, INT8
    "faults": (0.001, 0.01, 0.04),
    "score_drift": (0.002, 0.05, 0.15),
    "score_bias": (0.001, 0.03, 0.15),
    "box_drift": (0.001, 0.015, 0.03),
    "box_bias": (0.0005, 0.003, 0.008),
    "mask_drift": (0.01, 0.03, 0.05),
    "keypoint_drift": (0.001, 0.01, 0.02),
    "map_drop": (0.1, 0.3, 1.0),
    "min_images": (3, 3, 10),
    "min_boxes": (10, 10, 25),
}
LIMITS: dict[Precision, Limits] = {
    precision: Limits(**{name: row[column] for name, row in _BY_PRECISION.items()})
    for column, precision in enumerate(get_args(Precision))
}


def limits_for(precisions: Sequence[Precision], overrides: Mapping[str, float]) -> Limits:
    """Those of the coarsest precision, since a rounded stock export is as noisy as a rounded candidate."""
    known = [one.name for one in fields(Limits)]
    for name, value in overrides.items():
        if name not in known:
            raise TrtyoloError(f"There is no limit {name!r}. Choose from: {', '.join(known)}.")
        if not (isinstance(value, Real) and 0 <= value < math.inf) or (name == "faults" and value > 1):
            span = "a share from 0 to 1, such as 0.05" if name == "faults" else "a number of 0 or more"
            raise TrtyoloError(f"The limit {name} is {value!r}. Give {span}.")
    return replace(LIMITS[max(precisions, key=list(LIMITS).index)], **overrides)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Check:
    name: str
    of: str
    """What was measured. For the box bias, the worst of width, height, x and y."""
    value: float
    limit: float
    passed: bool


def least_share(hits: Array, image: Array) -> float:
    """Wilson's lower bound on the share of true `hits`. Those of one image count for less if they go together."""
    if not hits.any():
        return 0.0
    share, count = float(hits.mean()), float(len(hits))
    images = len(np.unique(image))
    if images > 1 and (scatter := float((np.bincount(image, hits - share) ** 2).sum())):
        count = min(count, share * (1 - share) * count**2 / (scatter * images / (images - 1)))
    spread = SURE * math.sqrt(share * (1 - share) / count + (SURE / (2 * count)) ** 2)
    return (share + SURE**2 / (2 * count) - spread) / (1 + SURE**2 / count)


def pooled(columns: Sequence[Array]) -> tuple[Array, Array]:
    """Every image's rows in one array, and the image that each came from."""
    return np.concatenate(columns), np.repeat(np.arange(len(columns)), list(map(len, columns)))


def checks(comparisons: Sequence[Comparison], limits: Limits) -> Iterator[Check]:
    """A check with nothing to measure is left out."""
    outcomes, image = pooled([one.outcomes for one in comparisons])
    if (faulty := outcomes >= FIRST_FAULT).size:
        passed = least_share(faulty, image) <= limits.faults
        yield Check("faults", "objects", float(faulty.mean()), limits.faults, passed)
    for name, columns, limit in (
        ("score drift", ["score"], limits.score_drift),
        ("score bias", ["score"], limits.score_bias),
        ("box drift", ["box"], limits.box_drift),
        ("box bias", ["width", "height", "x", "y"], limits.box_bias),
        ("mask drift", ["mask"], limits.mask_drift),
        ("keypoint drift", ["keypoints"], limits.keypoint_drift),
    ):
        if medians := [check for column in columns if (check := _median(comparisons, name, column, limit))]:
            yield max(medians, key=lambda check: (not check.passed, abs(check.value)))


def _median(comparisons: Sequence[Comparison], name: str, column: str, limit: float) -> Check | None:
    values, image = pooled([one.drift.get(column, np.empty(0)) for one in comparisons])
    if not values.size:
        return None
    values = values if name.endswith("bias") else np.abs(values)
    past = max(least_share(values > limit, image), least_share(values < -limit, image))
    return Check(name, column, float(np.median(values)), limit, past <= 0.5)


def broken_classes(comparisons: Sequence[Comparison], limits: Limits) -> list[int]:
    """Those whose objects are mostly faults. A rare class can be, and hardly move the overall share."""
    outcomes, image = pooled([one.outcomes for one in comparisons])
    classes, faulty = np.concatenate([one.classes for one in comparisons]), outcomes >= FIRST_FAULT
    return [
        class_id
        for class_id in np.unique(classes[faulty]).tolist()
        if least_share(faulty[classes == class_id], image[classes == class_id]) > max(0.5, limits.faults)
    ]


def too_little(comparisons: Sequence[Comparison], limits: Limits, is_classifier: bool = False) -> str | None:
    """Why the run proves nothing, if so. A frame finished on the host says nothing about the graph."""
    on_graph = [one for one in comparisons if not one.found.host_finished]
    if 2 * len(on_graph) < len(comparisons):
        return (
            f"{len(comparisons) - len(on_graph)} of {len(comparisons)} images were finished on the host, which "
            "leaves the graph's own decoding untested. Convert with a larger --top-k, or raise --conf."
        )
    pairs = [one.pairs for one in on_graph]
    stock, found = sum(len(one.stock) for one in on_graph), sum(len(one.found) for one in on_graph)
    if is_classifier:
        least = max(limits.min_boxes, limits.min_images, 1)
        return (
            None
            if stock >= least
            else f"Only {stock} answers were compared, and a verdict needs {least}. Give more images."
        )
    if stock and 2 * sum(pairs) < stock:
        return f"Only {sum(pairs)} of the stock model's {stock} boxes have a match among the candidate's {found}."
    if sum(pairs) < max(limits.min_boxes, 1) or np.count_nonzero(pairs) < limits.min_images:
        return (
            f"Only {sum(pairs)} boxes in {np.count_nonzero(pairs)} images were compared (the stock model found "
            f"{stock}), and a verdict needs {limits.min_boxes} in {limits.min_images}. Give more images of what "
            "the model detects, or lower --conf."
        )
    return None


def tally(outcomes: Array) -> dict[str, int]:
    return {outcome.name.lower(): int((outcomes == outcome).sum()) for outcome in Outcome}
