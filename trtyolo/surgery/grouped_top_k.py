"""TopK over a long axis, in two steps. TensorRT gives a row one block of threads, so a long row leaves the GPU idle.

    top(x, K) = top(concat(top(group, K) for each group of x), K)

because a value among the K largest of all is among the K largest of its group. G groups make rows of N / G and then
G * K values, whose sum is least at G = sqrt(N / K).
"""

from math import isqrt

import numpy as np

from trtyolo.surgery.ops import Value

_FEWEST_GROUPS = 4
"""With fewer, the two rows together are over half as long as the one, and a launch is added."""


def top_in_groups(scores: Value, k: int, longest: int | None = None) -> tuple[Value, Value]:
    """The k largest of [B, N] scores, none below 0, and their positions. That of a zero may be past the end.

    Where N is open, `longest` is the most that it can be.
    """
    length = longest or scores.shape[1]
    groups = count if (count := isqrt(length // k)) >= _FEWEST_GROUPS else 1
    each = -(-length // groups)
    if longest:
        scores = scores.pad(groups * each).slice(0, groups * each).reshape(groups * each)
    else:
        scores = scores.pad(groups * each - length)
    if groups == 1:
        return scores.top(k)
    found, within = scores.reshape(groups, each).top(k)
    best, place = found.reshape(-1).top(k)
    return best, (within + each * np.arange(groups)[None, :, None]).reshape(-1).take(place)
