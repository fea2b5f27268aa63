"""An engine's optimization profiles. TensorRT chooses its kernels for one shape in each."""

from typing import NamedTuple

from trtyolo.core.types import Size
from trtyolo.model.canvas import Canvases
from trtyolo.model.description import Description
from trtyolo.model.options import Batch

MOST_STATIC = 6
"""Canvases that get a profile each. A profile costs a build's time, and its own copy of the weights."""


class Profile(NamedTuple):
    batch: Batch
    sizes: tuple[Size, Size, Size]
    """The smallest, the one that kernels are chosen for, and the largest."""


def is_ranged(description: Description) -> bool:
    return len(description.sizes) > MOST_STATIC


def tuned_sizes(description: Description) -> Canvases:
    """Those that kernels are chosen for. Of a range, the nearest to 3:2, which lies between 16:9 and 4:3."""
    if not is_ranged(description):
        return description.sizes
    return (min(description.sizes, key=lambda size: abs(size[0] / size[1] - 2 / 3)),)


def profiles_of(description: Description) -> list[Profile]:
    """None for a static graph. The first has the largest shape. A lone frame gets profiles of its own, last."""
    batch, sizes = description.batch, description.sizes
    if batch.is_fixed and len(sizes) == 1:
        return []
    ranges = [(size, size, size) for size in reversed(sizes)]
    if is_ranged(description):
        least = min(height for height, _ in sizes), min(width for _, width in sizes)
        ranges = [(least, tuned_sizes(description)[0], description.size_hw)]
    return [Profile(one, sizes) for one in dict.fromkeys([batch, Batch.fixed(batch.smallest)]) for sizes in ranges]
