"""Progress, timings and tables, for whatever reports to people."""

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import TypeAlias

import numpy as np

Progress: TypeAlias = Callable[[str, int, int], None]
"""Called with a phase's name, the steps done and the steps in all."""


def silent(phase: str, done: int, total: int) -> None:
    """The listener that shows nothing."""


def as_text(rows: Sequence[Sequence[str]]) -> str:
    """The first column to the left, and the rest to the right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows)


def seconds(work: Callable[[], object]) -> float:
    start = perf_counter()
    work()
    return perf_counter() - start


def median(measure: Callable[[], float], repeats: int) -> float:
    return float(np.median([measure() for _ in range(repeats)]))
