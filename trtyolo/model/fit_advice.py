"""What a model that is not fitted spends on padding, and which `--fit` would save it."""

from collections.abc import Callable, Mapping
from fractions import Fraction
from functools import partial
from math import prod

from trtyolo.core.types import Size
from trtyolo.model.canvas import ANY, as_ratio, own_canvas
from trtyolo.model.description import Description
from trtyolo.model.head import Decoded

_WORTH_SAYING = 0.25
_MOST_NAMED = 3


def fit_advice(description: Description, frames: Mapping[Size, int]) -> str | None:
    """`frames` counts the frames of each size. None unless fitting is possible, and saves a quarter or more."""
    head, preprocess, size_hw = description.head, description.preprocess, description.size_hw
    fixed = description.is_stock or isinstance(head.boxes, Decoded) or not preprocess.pads
    if fixed or description.canvases or not frames or max(size_hw) % head.step:
        return None
    canvas_of = partial(own_canvas, side=max(size_hw), step=head.step, preprocess=preprocess)
    used = sum(prod(canvas_of(frame_hw)) * count for frame_hw, count in frames.items())
    if (saved := 1 - used / (prod(size_hw) * sum(frames.values()))) < _WORTH_SAYING:
        return None
    ratios = {canvas_of(frame_hw): _short_ratio(frame_hw, canvas_of) for frame_hw in frames}
    words = " ".join(ratios.values()) if len(ratios) <= _MOST_NAMED else ANY
    return f"Give the stock export --fit {words}, and the network does {saved:.0%} less work on these frames."


def _short_ratio(frame_hw: Size, canvas_of: Callable[[Size], Size]) -> str:
    """1366x768 is 683:384, which people know as 16:9."""
    near = Fraction(*frame_hw).limit_denominator(16).as_integer_ratio()
    return as_ratio(near if near[0] and canvas_of(near) == canvas_of(frame_hw) else frame_hw)
