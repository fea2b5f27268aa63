"""Select the K best anchors before decoding any.

Sigmoid rises with its logit, so the best class is found on logits, and only that one needs a score. Scores are
FP32 at every precision: an FP16 sigmoid is one from 8.32 on, which would tie confident boxes. They are ranked as
scores, so the threshold and any ties fall exactly where the export's do.
"""

import numpy as np

from trtyolo.model.description import Description
from trtyolo.surgery.grouped_top_k import top_in_groups
from trtyolo.surgery.ops import Ops, Value
from trtyolo.surgery.state import GraphThresholds, Selected, Surgery


def columns(logits: Value, anchor: Value) -> Value:
    """[B, channels, A] to [B, K, channels] in FP32."""
    return logits.take(anchor, axis=2).cast(np.float32).transpose(0, 2, 1)


def first_maximum(values: Value) -> Value:
    """ArgMax over the last axis, as two reductions that fuse with their neighbours. ArgMax is a sort of its own."""
    ops, count = values.ops, values.shape[-1]
    from_the_end = ops.constant(np.arange(count, 0, -1, dtype=np.float32)[None, None])
    return (count - ops.where(values < values.max(keepdims=True), 0, from_the_end).max()).cast(np.int32)


def flatten_head(job: Surgery) -> None:
    """Join what the cut graph gives into `logits`. Takes the graph's outputs away."""
    assert job.join
    ops, job.graph.outputs = job.ops, []
    job.logits = job.join(ops)


def select_top_k(job: Surgery) -> None:
    """Needs `logits`. Adds `thresholds`, as inputs or baked in, and leaves `selected`."""
    ops, logits, head, top_k = job.ops, job.logits, job.description.head, job.description.top_k
    conf, _, agnostic, _ = job.thresholds = _thresholds(ops, job.description, logits.scores.shape[0])

    def best(scores: Value, longest: int | None = None) -> tuple[Value, Value, Value]:
        above = scores > conf
        score, position = top_in_groups(ops.where(above, scores, 0), top_k, longest)  # NaN would sort anywhere.
        complete = above.cast(np.float32).sum(keepdims=True) <= top_k
        return score, ops.where(score > conf, position, 0), complete

    most_anchors = head.anchor_count(job.description.sizes[-1]) if job.open_hw else None
    best_class = job.decoding.class_scores(ops, logits.scores.cast(np.float32).max(axis=1))  # [B, A]
    score, anchor, complete = best(job.decoding.anchor_scores(ops, logits, best_class), most_anchors)

    gathered = columns(logits.scores, anchor)  # [B, K, nc]
    classes = job.decoding.class_scores(ops, gathered)
    class_id = first_maximum(classes)
    # Whether a maximum sees a NaN differs between libraries, so such an anchor is dropped here.
    valid = (score > conf) & (gathered <= np.inf).all()

    if head.selection == "top_pairs" and head.classes > 1:
        # The K best (anchor, class) pairs all belong to the K best anchors.
        is_best = class_id.unsqueeze(2).equals(np.arange(head.classes))
        wanted = valid.unsqueeze(2) & (is_best | ~agnostic.unsqueeze(2))
        score, pair, all_pairs = best(ops.where(wanted, classes, 0).reshape(-1))  # Of [B, K * nc]
        row = pair / head.classes
        anchor, class_id = anchor.take(row), pair - row * head.classes
        valid, complete = score > conf, complete & all_pairs
    job.selected = Selected(anchor, score, class_id, valid, complete)


def _thresholds(ops: Ops, description: Description, batch: int) -> GraphThresholds:
    if baked := description.baked:
        values = baked.conf, baked.iou, baked.agnostic
        conf, iou, agnostic = (ops.constant(np.full((1, 1), value, np.float32)) for value in values)
        return GraphThresholds(conf, iou, agnostic > 0, None)  # Before 10.8, a boolean constant can crash TensorRT.
    conf, iou, agnostic = (ops.input(name, np.float32, [batch, 1]) for name in ("conf", "iou", "agnostic"))
    return GraphThresholds(conf, iou, agnostic > 0, ops.input("classes", np.float32, [batch, description.head.classes]))
