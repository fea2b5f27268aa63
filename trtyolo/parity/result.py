"""What `verify` returns: a verdict a candidate, as data, as a table and as sentences."""

from collections.abc import Sequence
from dataclasses import dataclass

from trtyolo.core.reporting import as_text
from trtyolo.model.options import Precision
from trtyolo.parity.accuracy import Curve
from trtyolo.parity.match import FIRST_FAULT, Outcome
from trtyolo.parity.rules import Check, Limits
from trtyolo.parity.top1 import Top1


@dataclass(frozen=True)
class Accuracy:
    """Box mAP in points, from 0 to 100."""

    conf: float
    """0.001, with every class of an anchor. Higher where a model's own NMS hides what is below."""
    map: float
    map50: float
    stock_map: float
    stock_map50: float
    interval: tuple[float, float]
    """95% on `change`."""
    curve: Curve

    @property
    def change(self) -> float:
        return self.map - self.stock_map


@dataclass(frozen=True)
class ClassRow:
    name: str
    objects: dict[str, int]
    ap: float | None
    stock_ap: float | None

    @property
    def faults(self) -> int:
        return sum(count for name, count in self.objects.items() if Outcome[name.upper()] >= FIRST_FAULT)


@dataclass(frozen=True)
class Histogram:
    edges: list[float]
    stock: list[int]
    candidate: list[int]


@dataclass(frozen=True)
class Verdict:
    candidate: str
    precision: Precision
    ran_on: str
    """The library that ran an engine. For ONNX, simulated or (in FP32, which needs no simulation) ONNX Runtime."""
    passed: bool
    failures: list[str]
    conf: float
    iou: float
    images: int
    host_finished: int
    stock_boxes: int
    unmatched: int
    """Of those, how many have no match of their class at IoU 0.5, whether or not that is a fault."""
    objects: dict[str, int]
    """How many were the same, crossed, swapped, drifted, reclassed, lost and new."""
    checks: dict[str, Check]
    limits: Limits
    overflow: str | None
    classes: dict[int, ClassRow]
    histogram: Histogram
    accuracy: Accuracy | None
    stock_resized: bool = False
    """The stock export is static, and its network was resized to run at the candidate's sizes."""
    is_classifier: bool = False
    """Then each image has one object, its best class, and what speaks of boxes counts those."""
    top1: Top1 | None = None

    def __bool__(self) -> bool:
        return self.passed


@dataclass(frozen=True, repr=False)
class Parity:
    """True if every candidate passed. Its text says why not, so `assert trtyolo.verify(...)` explains itself."""

    stock: str
    verdicts: list[Verdict]

    def __bool__(self) -> bool:
        return all(self.verdicts)

    def __repr__(self) -> str:
        return self.failures() or f"Parity with {self.stock}: every candidate passed."

    def __str__(self) -> str:
        return "\n\n".join(filter(None, [self.table(), self.failures()]))

    def failures(self) -> str:
        return "\n".join(
            "\n  ".join([f"{verdict.candidate} ({verdict.precision}, {verdict.ran_on}) failed:", *verdict.failures])
            for verdict in self.verdicts
            if not verdict
        )

    def table(self, titles: Sequence[str] | None = None) -> str:
        """Plain text, a column a candidate. `titles` take the place of their paths."""
        titles = titles or [verdict.candidate for verdict in self.verdicts]
        return as_text([["", *titles], *([name, *cells] for name, cells in self.rows().items())])

    def rows(self) -> dict[str, list[str]]:
        columns = [_cells(verdict) for verdict in self.verdicts]
        names = dict.fromkeys(name for column in sorted(columns, key=len, reverse=True) for name in column)
        return {name: [column.get(name, "-") for column in columns] for name in names}


def figure(name: str, value: float, signed: bool = False) -> str:
    """A check's value or limit, in its unit."""
    sign = "+" if signed else ""
    # Adding zero turns a negative zero positive.
    return f"{round(value, 3) + 0.0:{sign}.3f}" if name.startswith("score") else f"{round(value, 4) + 0.0:{sign}.2%}"


def _points(change: float) -> str:
    return f"{round(change, 2) + 0.0:+.2f}"


_FOR_BOXES = {"finished on host", "stock boxes", "with no match", "crossed threshold", "lost", "new"}


def _cells(verdict: Verdict) -> dict[str, str]:
    objects = verdict.objects
    cells = {
        "precision": verdict.precision,
        "ran on": verdict.ran_on,
        **({"stock export": "resized"} if verdict.stock_resized else {}),
        "images": str(verdict.images),
        "finished on host": str(verdict.host_finished),
        "stock boxes": str(verdict.stock_boxes),
        "with no match": f"{verdict.unmatched} ({verdict.unmatched / max(verdict.stock_boxes, 1):.1%})",
        "same": str(objects["same"]),
        "crossed threshold": str(objects["crossed"]),
        "swapped a tie": str(objects["swapped"]),
        "lost": str(objects["lost"]),
        "new": str(objects["new"]),
        "changed class": str(objects["reclassed"]),
        "drifted": str(objects["drifted"]),
    }
    cells |= {name: figure(name, check.value, name.endswith("bias")) for name, check in verdict.checks.items()}
    if verdict.is_classifier:
        cells = {name: cell for name, cell in cells.items() if name not in _FOR_BOXES}
    if top1 := verdict.top1:
        cells |= {
            "stock top-1": f"{top1.stock_accuracy:.2f}",
            "top-1": f"{top1.accuracy:.2f}",
            "top-1 change": _points(top1.change),
            "95% interval": " to ".join(map(_points, top1.interval)),
        }
    if accuracy := verdict.accuracy:
        curve = accuracy.curve
        cells |= {
            "mAP above conf": f"{accuracy.conf:g}",
            "stock mAP50-95": f"{accuracy.stock_map:.2f}",
            "mAP50-95": f"{accuracy.map:.2f}",
            "mAP change": _points(accuracy.change),
            "95% interval": " to ".join(map(_points, accuracy.interval)),
            "best F1": f"{curve.f1[curve.best]:.3f} at {curve.conf[curve.best]:.2f}",
        }
    return cells | {"verdict": "PASS" if verdict else "FAIL"}
