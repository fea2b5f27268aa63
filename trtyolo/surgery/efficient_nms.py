"""EfficientNMS in standard operators with fixed shapes: exact, or flagged as unproved.

With candidates in order of score, let M[i, j] = (i before j, same class, overlap > threshold). The round

    keep <- Relu(valid - keep . M)

has greedy NMS as its fixed point (Cluster-NMS, Zheng et al., 2020). Starting from `valid`, odd rounds keep too
few and even rounds too many, so a candidate on which two rounds in a row agree is decided. Two rounds on all K
decide nearly all. No box that is surely kept suppresses an undecided one, so those are a small problem of their
own, which gets the remaining rounds.

A candidate's key is K - position where it is kept and 0 where not, so TopK packs the kept ones in order.
"""

from typing import NamedTuple

import numpy as np

from trtyolo.model.description import TASK_OUTPUTS
from trtyolo.model.head import Head
from trtyolo.surgery.fold_dfl import decode_extras
from trtyolo.surgery.nms_plugin import plugin_nms
from trtyolo.surgery.ops import Ops, Value
from trtyolo.surgery.state import Candidates, GraphThresholds, Surgery

SECOND_STAGE = 256
ROUNDS = 8


class Kept(NamedTuple):
    row: Value
    """[B, max_det]: positions among the candidates."""
    real: Value
    """[B, max_det]: false in the padding."""
    exact: Value
    """[B, 1]"""


def append_nms(job: Surgery) -> None:
    """Needs `candidates`. Adds `num_dets` and the `det_*` outputs."""
    wanted = job.description
    if wanted.nms == "plugin" and wanted.baked:
        outputs = plugin_nms(job.ops, job.candidates, wanted.head, wanted.baked)
    else:
        outputs = _pack(job, efficient_nms(job.ops, job.candidates, wanted.head, job.thresholds, wanted.max_det))
    for name, value in outputs.items():
        job.ops.output(name, value)


def efficient_nms(ops: Ops, candidates: Candidates, head: Head, thresholds: GraphThresholds, max_det: int) -> Kept:
    top_k = candidates.score.shape[1]
    keys = np.arange(top_k, 0, -1)
    valid = candidates.valid
    if thresholds.classes:
        valid = valid & (thresholds.classes.take(candidates.class_id) > 0)
    group = ops.where(thresholds.agnostic, 0, candidates.class_id)

    undecided = None  # The key of the first candidate that is not decided, or 0.
    if head.nms_free:
        kept = valid.cast(np.float32) * keys
    elif candidates.angle:
        matrix = _suppresses(ops, probiou(ops, candidates.xyxy, candidates.angle), group, thresholds)
        kept = _rounds(ops, valid, matrix, 1)[0] * keys
    else:
        matrix = _suppresses(ops, iou(ops, candidates.xyxy), group, thresholds)
        surely, perhaps = _rounds(ops, valid, matrix, 2)
        open_keys, row = ((perhaps - surely) * keys).top(min(SECOND_STAGE, top_k))
        matrix = _suppresses(ops, iou(ops, candidates.xyxy.take(row)), group.take(row), thresholds)
        *_, too_few, too_many = _rounds(ops, open_keys > 0, matrix, ROUNDS)
        kept = ops.concat([surely * keys, too_few * open_keys])
        # If the last place is taken, others may have found none.
        is_last = np.arange(open_keys.shape[1]) == open_keys.shape[1] - 1
        undecided = (ops.mix("Max", too_many - too_few, is_last) * open_keys).max(keepdims=True)

    kept, _ = kept.pad(max_det - kept.shape[1]).top(max_det)
    real, last = kept > 0, kept.slice(max_det - 1, max_det)
    if undecided is None:
        exact = (last > 0) | candidates.complete
    else:
        exact = (last > undecided) | ((undecided <= 0) & candidates.complete)
    return Kept(ops.where(real, top_k - kept, 0).cast(np.int32), real, exact)


def _pack(job: Surgery, kept: Kept) -> dict[str, Value]:
    ops, candidates, head = job.ops, job.candidates, job.description.head

    def padded(rows: Value) -> Value:
        """Zero past the count, by `Where` because NaN * 0 is NaN."""
        return ops.where(kept.real.reshape(-1, *[1] * (len(rows.shape) - 2)), rows, 0)

    outputs = {
        "num_dets": kept.real.cast(np.int32).sum(keepdims=True),
        "det_boxes": padded(candidates.xyxy.take(kept.row)),
        "det_scores": padded(candidates.score.take(kept.row)),
        "det_classes": padded(candidates.class_id.take(kept.row)),
        "det_exact": kept.exact.cast(np.int32),
    }
    if candidates.angle:
        outputs[TASK_OUTPUTS[head.task]] = padded(candidates.angle.take(kept.row))
    elif extras := decode_extras(job, candidates.anchor.take(kept.row)):
        outputs[TASK_OUTPUTS[head.task]] = padded(extras)
    return outputs


def _suppresses(ops: Ops, overlap: Value, group: Value, thresholds: GraphThresholds) -> Value:
    """M as 0 and 1. FP16 halves its bytes, is exact for 'is the sum zero?', and Turing has no FP32 product."""
    position = ops.constant(np.arange(group.shape[1], dtype=np.int32)[None])
    before = position.unsqueeze(2) < position.unsqueeze(1)
    same = group.unsqueeze(2).equals(group.unsqueeze(1))
    return (before & same & (overlap > thresholds.iou.unsqueeze(2))).cast(np.float16)


def _rounds(ops: Ops, valid: Value, matrix: Value, count: int) -> list[Value]:
    """`keep` after each round, as [B, n] in FP32."""
    keep = start = valid.cast(np.float16).unsqueeze(1)
    history = []
    for _ in range(count):
        keep = ops("Relu", start - ops("MatMul", keep, matrix))
        history.append(keep.reshape(-1).cast(np.float32))
    return history


def _pair(column: Value) -> tuple[Value, Value]:
    """[B, n, 1] as itself and as a row, which broadcast to every pair."""
    return column, column.reshape(1, -1)


def _pair_sum(column: Value) -> Value:
    down, across = _pair(column)
    return down + across


def iou(ops: Ops, xyxy: Value) -> Value:
    x1, y1, x2, y2 = xyxy.split(1, 1, 1, 1)
    width = ops("Relu", ops("Min", *_pair(x2)) - ops("Max", *_pair(x1)))
    height = ops("Relu", ops("Min", *_pair(y2)) - ops("Max", *_pair(y1)))
    both = width * height
    return both / (_pair_sum((x2 - x1) * (y2 - y1)) - both)


def probiou(ops: Ops, xyxy: Value, angle: Value) -> Value:
    """One minus the Hellinger distance between the Gaussians with the boxes' means and covariances."""
    x1, y1, x2, y2 = xyxy.split(1, 1, 1, 1)
    width, height, cos, sin = x2 - x1, y2 - y1, ops("Cos", angle), ops("Sin", angle)
    along, across = width * width / 24, height * height / 24  # Half of each variance, so that sums are means.
    xx = _pair_sum(along * cos * cos + across * sin * sin)
    yy = _pair_sum(along * sin * sin + across * cos * cos)
    xy = _pair_sum((along - across) * cos * sin)
    dx, dy = ops("Sub", *_pair((x1 + x2) / 2)), ops("Sub", *_pair((y1 + y2) / 2))
    determinant = xx * yy - xy * xy
    mahalanobis = (yy * dx * dx - xy * dx * dy * 2 + xx * dy * dy) / determinant
    shape = ops("Mul", *_pair(ops("Abs", width * height) / 12)) / determinant
    bhattacharyya = ops("Sqrt", shape) * ops("Exp", mahalanobis / -8)
    # Not Relu, which may turn NaN into zero and so make two empty boxes the same box.
    return 1 - ops("Sqrt", ops.where(bhattacharyya > 1, 0, 1 - bhattacharyya))
