"""End a classifier in its likeliest classes, so that a few numbers come back however many classes it has.

The softmax is FP32 at every precision: in FP16, a confident class is exactly one, and those after it tie.
"""

import numpy as np

from trtyolo.surgery.state import Surgery


def append_top_classes(job: Surgery) -> None:
    """Needs a graph that is cut at its logits. Gives `top_scores`, `top_classes` and [B, nc] `raw_scores`."""
    ops, job.graph.outputs = job.ops, []
    logits = ops[job.ends[0]].reshape(job.description.head.classes)
    scores, classes = ops("Softmax", logits.cast(np.float32), axis=1).top(job.description.top_k)
    for name, value in ("top_scores", scores), ("top_classes", classes), ("raw_scores", logits):
        ops.output(name, value)
