"""Which candidates become detections."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, TypeAlias

from trtyolo.errors import TrtyoloError, check_count

CONF = 0.25
IOU = 0.7
MAX_DET = 300

Classes: TypeAlias = int | str | Iterable[int | str]


@dataclass(frozen=True)
class Thresholds:
    conf: float = CONF
    iou: float = IOU
    max_det: int = MAX_DET
    agnostic: bool = False
    classes: tuple[int, ...] | None = None
    multi_label: bool = False
    """Report an anchor once for each class above `conf`, as mAP is measured. Only the host can."""

    def __post_init__(self) -> None:
        for name, value, usual in ("conf", self.conf, CONF), ("iou", self.iou, IOU):
            if not (isinstance(value, Real) and 0 <= value <= 1):
                raise TrtyoloError(f"{name} is {value!r}. Give a number from 0 to 1, such as {usual}.")
        check_count("max_det", self.max_det)

    def updated(self, **given: Any) -> "Thresholds":
        """With the fields that are given. None leaves one as it is."""
        return replace(self, **{name: value for name, value in given.items() if value is not None})


def class_ids(classes: Classes | None, names: Sequence[str]) -> tuple[int, ...] | None:
    """Classes given by id or by name, as sorted ids."""
    if classes is None:
        return None
    wanted = classes if isinstance(classes, Iterable) and not isinstance(classes, str) else [classes]
    return tuple(sorted({i for one in wanted for i in _ids_of(one, names)}))


def _ids_of(wanted: object, names: Sequence[str]) -> list[int]:
    if isinstance(wanted, str):
        if wanted in names:
            return [i for i, name in enumerate(names) if name == wanted]
        if wanted.isdecimal():
            wanted = int(wanted)
    if isinstance(wanted, Integral) and 0 <= int(wanted) < len(names):
        return [int(wanted)]
    raise TrtyoloError(
        f"The model has no class {wanted!r}. Give an id from 0 to {len(names) - 1}, or a name such as "
        f"{names[0]!r}; `trtyolo inspect` lists them."
    )
