"""Runs a new engine on a few generated images, so that a miscompiled one is never written or cached.

Two things are checked, at every batch size that the runtime will use and on every canvas; of a range of canvases, on
the smallest, the largest and the one that kernels were chosen for.

The raw head is compared with ONNX Runtime's for the same graph. Each output has two errors, both on its worst stride
and relative to the spread of its values: the root mean square of the difference, and that of the difference in each
channel's mean. INT8's rounding is loud in the first, and mostly cancels in the second. Honest rounding differs from
model to model, so it is measured, as the error of a simulation that rounds every layer.

Selection, decoding and NMS are compared with the golden decoder on the engine's own raw head, which leaves rounding
out of it.
"""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import numpy as np
import onnx

from trtyolo.core.reporting import Progress, silent
from trtyolo.core.types import Array, Size
from trtyolo.engine.files import Engine
from trtyolo.engine.profiles import tuned_sizes
from trtyolo.golden.boxes import Candidates
from trtyolo.golden.classifier import softmax
from trtyolo.golden.logits import decode_raw_head
from trtyolo.golden.nms import candidates_above, for_head, survivors
from trtyolo.media.generated import probe_images
from trtyolo.model.description import Description
from trtyolo.model.head import Decoded, Queries
from trtyolo.model.options import Precision
from trtyolo.model.thresholds import Thresholds
from trtyolo.precision.network import Simulation, Values
from trtyolo.runtime.cuda.executor import CudaExecutor
from trtyolo.runtime.cuda.slot import captured_sizes
from trtyolo.runtime.executor import Settings, graph_rows
from trtyolo.surgery.graph import to_model, widened
from trtyolo.surgery.network import cut_network

_LEAST_LIMIT: dict[Precision, float] = {"fp32": 0.02, "fp16": 0.05, "int8": 0.05}
_MARGIN: dict[Precision, float] = {"fp32": 0, "fp16": 8, "int8": 4}
"""The limit is this many times the simulation's error, if that is more."""
_CANDIDATES = 200
_SCORE_ERROR = 1e-3
"""Sigmoids differ between libraries, and small scores can change places."""
_MOST_WRONG_BOXES = 0.1
"""A share. An overlap right at the threshold may fall either way."""
_STEADY_QUERIES = 0.9
"""A share."""
_IMAGES, _TIMED_RUNS = 2, 20


@dataclass(frozen=True)
class Probe:
    """What the probe found."""

    ran_on: str
    error: float
    """Of the raw head: the one that came nearest to its limit, or went furthest past it."""
    limit: float
    boxes: int
    """How many the check of NMS compared. None may pass a threshold that is baked in."""
    milliseconds: float
    """The engine alone, at its smallest batch."""
    failure: str | None
    timed_hw: Size
    rows: str = "boxes"
    """What `boxes` counts: for a classifier, classes."""

    def __bool__(self) -> bool:
        return self.failure is None

    def __str__(self) -> str:
        if self.failure:
            return (
                f"On probe images, the engine run by {self.ran_on} is wrong: {self.failure}\n"
                "Try another --optimization-level, precision or TensorRT release. To keep the engine all the same, "
                "give --no-probe (in Python, probe=False), and judge it on your own images with `trtyolo verify`."
            )
        nms = (
            f"{self.boxes} {self.rows} equal the golden decoder's" if self.boxes else "no box was found to check NMS on"
        )
        return (
            f"Probed: the raw head is within {self.error:.2%} of ONNX Runtime's (limit {self.limit:.0%}), and {nms}.\n"
            f"Measured: {self.milliseconds:.3f} ms for the engine alone at its smallest batch and "
            f"{self.timed_hw[0]}x{self.timed_hw[1]}, run by {self.ran_on}."
        )


class Deviation(NamedTuple):
    share_of_limit: float
    error: float
    limit: float
    what: str


class Reference:
    """ONNX Runtime's raw head for each probe image, and how far from it each output may be."""

    def __init__(self, model: onnx.ModelProto, description: Description, label: str) -> None:
        self.description, self.images = description, probe_images(description.size_hw, _IMAGES)
        network, precision = to_model(cut_network(model, description.size_hw)), description.precision
        self._batch = network.graph.input[0].type.tensor_type.shape.dim[0].dim_value
        self.heads = self._run(Simulation(widened(network), label, round_fp16=False))
        noise = {name: np.zeros(2) for name in self.heads[0]}
        self.overflow = None
        if precision != "fp32":
            rounded = self._run(simulation := Simulation(network, label, round_fp16=True))
            self.overflow = simulation.overflow
            for index, head in enumerate(() if self.overflow else rounded):
                noise = {name: np.maximum(noise[name], errors) for name, errors in self._errors(index, head).items()}
        # Two images show little of how far rounding can move a mean, so its limit also follows the first error.
        self._limits = {
            name: np.maximum(_MARGIN[precision] * np.maximum(errors, errors[0] / 3), _LEAST_LIMIT[precision])
            for name, errors in noise.items()
        }

    def worst(self, index: int, outputs: Mapping[str, Array]) -> Deviation:
        """Of one image's outputs, the error that comes nearest to its limit, or goes furthest past it."""
        return max(
            Deviation(error / limit, error, limit, what)
            for name, errors in self._errors(index, outputs).items()
            for error, limit, what in zip(
                errors.tolist(), self._limits[name].tolist(), [name, f"the mean of {name}"], strict=True
            )
        )

    def _errors(self, index: int, outputs: Mapping[str, Array]) -> dict[str, Array]:
        head = self.description.head
        if self.description.is_classifier:  # Its classes are one channel, with a spread of at least one logit.
            found, wanted = (one["raw_scores"][None] for one in (outputs, self.heads[index]))
            return {"raw_scores": _errors(found, wanted, [], least_spread=1)}
        if isinstance(head.boxes, Queries):
            return _query_errors(outputs, self.heads[index])
        ends = np.cumsum([head.anchors_per_cell * h * w for h, w in head.grids(self.description.size_hw)])[:-1]
        whole = isinstance(head.boxes, Decoded)  # Its rows come in the export's own order.
        return {
            name: _errors(outputs[name], wanted, [] if whole or name == "protos" else ends.tolist())
            for name, wanted in self.heads[index].items()
        }

    def settings(self, index: int) -> Settings:
        """A threshold low enough that any model has boxes to suppress, and high enough that the graph holds all."""
        description = self.description
        if not description.takes_thresholds:
            return Settings.choose(description)
        scores = decode_raw_head(self.heads[index], description.head, description.size_hw, 0).scores
        scores = scores.ravel() if description.head.selection == "top_pairs" else scores.max(axis=1)
        best = np.sort(scores)[::-1][: min(_CANDIDATES, description.top_k // 2) + 1]
        return Settings.choose(description, conf=float(best[-1]) if len(best) else 0.0, iou=0.5)

    def _run(self, simulation: Simulation) -> list[Values]:
        results = (
            simulation.run({"images": self.description.images_input([image], self._batch)}) for image in self.images
        )
        return [{name: rows[0] for name, rows in outputs.items()} for outputs in results]


def probe_engine(engine: Engine, model: onnx.ModelProto, gpu: int, progress: Progress = silent) -> Probe:
    """`model` is the converted graph that the engine was built from."""
    description = engine.description
    sizes = captured_sizes(description.batch)
    canvases = dict.fromkeys([description.sizes[0], description.sizes[-1], *tuned_sizes(description)])
    compare, rows = (_compare_classes, "classes") if description.is_classifier else (_compare_boxes, "boxes")
    progress("Probing", 0, len(canvases) * len(sizes))
    deviations, boxes, overflow, steps = [], {}, None, count(1)
    with closing(CudaExecutor(engine, gpu, slots=1)) as executor, executor.context:
        (slot,) = executor.slots
        for canvas in canvases:
            reference = Reference(model, on_canvas := description.at(canvas), engine.label)
            settings, overflow = [reference.settings(index) for index in range(_IMAGES)], overflow or reference.overflow
            for size in sizes:
                where = f"batch {size}" + " on {}x{}".format(*canvas) * (len(canvases) > 1)
                for first in range(0, _IMAGES, size):
                    order = [(first + row) % _IMAGES for row in range(size)]
                    slot.start([reference.images[index] for index in order], [settings[index] for index in order])
                    for row in {0, 1 % size, size - 1}:
                        outputs, index = slot.outputs()[row], order[row]
                        deviations.append((reference.worst(index, outputs), where))
                        boxes[where, index, row] = compare(outputs, on_canvas, settings[index].thresholds)
                progress("Probing", next(steps), len(canvases) * len(sizes))
        lone = reference.images[:1] * sizes[0]
        taken = executor.time_stages(lone, settings[0], _TIMED_RUNS)["engine"]

    (_, error, limit, what), where = max(deviations)
    failure = None
    if error > limit and overflow:
        failure = f"FP16 overflows, first in {overflow}. Use --precision fp32."
    elif error > limit:
        amount = f"differs from ONNX Runtime's by {error:.0%}" if np.isfinite(error) else "is not all numbers"
        failure = f"at {where}, {what} {amount}, and rounding explains at most {limit:.0%}."
    for (where, _, _), (wrong, expected) in boxes.items():
        if not failure and wrong:
            failure = f"at {where}, of {expected} {rows}, {wrong} are not those that its own raw head gives."
    compared = sum(expected for _, expected in boxes.values())
    return Probe(f"{executor.name} {executor.version}", error, limit, compared, 1000 * taken, failure, canvas, rows)


def _errors(found: Array, wanted: Array, ends: list[int], least_spread: float = 1e-12) -> Array:
    """[channels, ...] arrays, cut into strides at `ends`."""
    found, wanted = (one.reshape(len(one), -1).astype(np.float64) for one in (found, wanted))
    if not np.isfinite(found).all():
        return np.full(2, np.inf)
    errors = []
    for ours, theirs in zip(np.split(found, ends, axis=1), np.split(wanted, ends, axis=1), strict=True):
        # A stride with one cell has no spread, and a type's own resolution goes with the size of its values.
        spread = theirs.var(axis=1).mean() + np.mean(theirs**2) / 1e4 + least_spread
        difference = ours - theirs
        errors.append([np.mean(difference**2) / spread, np.mean(difference.mean(axis=1) ** 2) / spread])
    return np.sqrt(np.max(errors, axis=0))


def _query_errors(outputs: Mapping[str, Array], head: Values) -> dict[str, Array]:
    """Rounding reorders queries and swaps the last few for others. So each meets its nearest, and the worst sit out."""
    found = {name: outputs[name].astype(np.float32) for name in head}
    if not all(np.isfinite(one).all() for one in found.values()):
        return {name: np.full(2, np.inf) for name in head}
    units = {name: one.std() * len(one) ** 0.5 + 1e-12 for name, one in head.items()}
    ours, theirs = (np.vstack([side[name] / units[name] for name in head]).T for side in (found, head))
    distance = np.array([np.square(ours - query).sum(axis=1) for query in theirs])
    kept = np.argsort(distance.min(axis=1))[: round(_STEADY_QUERIES * len(distance))]
    nearest = distance[kept].argmin(axis=1)
    return {name: _errors(found[name][:, nearest], wanted[:, kept], []) for name, wanted in head.items()}


def _compare_classes(outputs: Mapping[str, Array], description: Description, _: Thresholds) -> tuple[int, int]:
    """How many of the graph's classes are wrong, and how many it gives."""
    scores, classes = softmax(outputs["raw_scores"]), outputs["top_classes"]
    wanted = [np.sort(scores)[::-1][: description.top_k], scores[classes % len(scores)]]
    right = np.isclose(outputs["top_scores"], wanted, rtol=0.01, atol=1e-6).all(axis=0)
    return int((~right | (classes != classes % len(scores))).sum()), len(classes)


def _compare_boxes(outputs: Mapping[str, Array], description: Description, thresholds: Thresholds) -> tuple[int, int]:
    """How many of the graph's boxes are wrong or missing, and how many it should have."""
    head, thresholds = description.head, for_head(thresholds, description.head)
    anchors = decode_raw_head(outputs, head, description.size_hw, thresholds.conf - _SCORE_ERROR)
    found = graph_rows(outputs, head, max(outputs["num_dets"].item(), 0))
    found = found._replace(extras=found.extras.reshape(len(found.xyxy), anchors.extras.shape[1]))
    geometry, best, others = (
        np.hstack([anchors.xyxy, anchors.extras]),
        anchors.scores.max(axis=1),
        anchors.scores.copy(),
    )
    unexplained = 0
    for xyxy, score, class_id, extras in zip(*found, strict=True):
        scores = anchors.scores[:, class_id % head.classes]
        rows = np.flatnonzero(np.abs(scores - score) <= _SCORE_ERROR)
        rows = rows[thresholds.multi_label | (scores[rows] >= best[rows] - _SCORE_ERROR)]
        rows = rows[np.isclose(geometry[rows], np.hstack([xyxy, extras]), rtol=2e-3, atol=0.1).all(axis=1)]
        unexplained += not (len(rows) and 0 <= class_id < head.classes)
        others[rows, class_id % head.classes if thresholds.multi_label else slice(None)] = 0
    if unexplained or not outputs["det_exact"].item():  # At 0 the graph says that it may lack boxes.
        return unexplained, len(found.score) * bool(unexplained)

    # Scores that are as good as equal have no promised order, so the graph's own boxes go first among them.
    rest = candidates_above(anchors._replace(scores=others), thresholds.conf + _SCORE_ERROR, thresholds.multi_label)
    both = Candidates(
        *map(np.concatenate, zip(found._replace(score=found.score + 2 * _SCORE_ERROR), rest, strict=True))
    )
    numbered = both._replace(score=np.arange(len(both.score))).take(np.argsort(-both.score, kind="stable"))
    kept = survivors(numbered, head, thresholds).score
    wrong = len(np.setxor1d(kept, np.arange(len(found.score))))
    return wrong if wrong > _MOST_WRONG_BOXES * len(kept) else 0, max(len(kept), len(found.score))
