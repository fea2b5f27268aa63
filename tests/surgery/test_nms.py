"""In-graph NMS against greedy NMS, on logits made to break it."""

from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs
import pytest
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

import trtyolo
from tests import exports
from trtyolo.families import family_of
from trtyolo.golden.boxes import iou
from trtyolo.golden.logits import anchor_grid, decode_logits
from trtyolo.golden.nms import candidates_above, survivors
from trtyolo.model.description import Description
from trtyolo.model.head import Angle, Head
from trtyolo.model.onnx_file import cpu_session
from trtyolo.model.options import Batch
from trtyolo.model.thresholds import Thresholds
from trtyolo.runtime.executor import Settings
from trtyolo.surgery.graph import OPSET, to_model
from trtyolo.surgery.rewrites import run_rewrites
from trtyolo.surgery.select import select_top_k
from trtyolo.surgery.state import Logits, Surgery

SIZE = (192, 192)
ANCHORS = 756
HEAD = Head(classes=3, strides=(8, 16, 32))  # No DFL, so a test can put any box at any anchor.


def describe(top_k, max_det, head=HEAD, nms="standard", baked=None):
    return Description(head, ("a", "b", "c"), SIZE, Batch.fixed(1), "fp32", nms, top_k, max_det, False, baked)


def tail(description):
    job = Surgery(gs.Graph(opset=OPSET), description, family_of(description.head))
    boxes, scores, angles = (
        job.ops("Identity", job.ops.input(name, np.float32, [1, channels, ANCHORS]))
        for name, channels in {"boxes": 4, "scores": 3, "angles": 1}.items()
    )
    job.logits = Logits(boxes, scores, angles if description.head.task == "obb" else None)
    return to_model(run_rewrites(job, select_top_k).graph)


def logits_for(xyxy, class_id, logit, anchors=None):
    anchors = np.arange(len(xyxy)) if anchors is None else anchors
    x, y, stride = anchor_grid(HEAD, SIZE)[anchors, :3].T
    boxes, scores = np.zeros((4, ANCHORS), np.float32), np.full((3, ANCHORS), -9, np.float32)
    boxes[:, anchors] = (np.transpose(xyxy) / stride - np.array([x, y, x, y]) - 0.5) * [[-1], [-1], [1], [1]]
    scores[class_id, anchors] = logit
    return {"boxes": boxes, "scores": scores, "angles": np.zeros((1, ANCHORS), np.float32)}


def squares(left, top=0):
    left, top = np.broadcast_arrays(np.asarray(left, float), top)
    return np.column_stack([left, top, left + 10, top + 10])


def run(session, description, logits, thresholds):
    """Whether the graph claims to be exact, and whether it is."""
    feed = {name: row[None] for name, row in (logits | Settings.of(description, thresholds).inputs).items()}
    names = ["num_dets", "det_boxes", "det_scores", "det_classes", "det_exact"]
    (count,), boxes, scores, classes, (exact,) = (output[0] for output in session.run(names, feed))
    assert not (boxes[count:].any() or scores[count:].any() or classes[count:].any())

    head = description.head
    extras = logits["angles"][: int(head.task == "obb")]
    predictions = decode_logits(logits["boxes"], logits["scores"], extras, head, SIZE)
    candidates = candidates_above(
        predictions, thresholds.conf, head.selection == "top_pairs" and not thresholds.agnostic
    )
    wanted = survivors(candidates, head, thresholds)
    right = (
        count == len(wanted.score)
        and np.allclose(boxes[:count], wanted.xyxy, atol=1e-3)
        and np.allclose(scores[:count], wanted.score, atol=1e-6)
        and np.array_equal(classes[:count], wanted.class_id)
    )
    return bool(exact), right


def hostile_case(random):
    count = int(random.choice([0, 1, 5, 30, 64, 65, 200, ANCHORS]))
    kind = random.integers(3)
    if kind == 0:  # Chains, in which each box decides the next.
        length = random.integers(2, 30)
        xyxy = squares(np.arange(count) % length, np.arange(count) // length * 20)
        logit, class_id = np.linspace(5, -1, count), np.zeros(count, int)
    else:  # Clusters on whole pixels, with empty and inside-out boxes, and with tied scores or without.
        corner = random.integers(0, random.choice([4, 20, 150]), (count, 2))
        xyxy = np.hstack([corner, corner + random.integers(-1, 16, (count, 2))])
        logit = random.integers(-2, 3, count) if kind == 1 else random.permutation(count) / 128 - 1.5
        class_id = random.integers(0, 3, count)
    logits = logits_for(xyxy, class_id, logit, random.permutation(ANCHORS)[:count])
    logits["scores"][:, random.integers(0, ANCHORS, 9)] = random.integers(-8, 8, (3, 9)) / 4
    logits["angles"][:] = random.normal(size=ANCHORS)
    if random.random() < 0.4:
        for name in "boxes", "scores":
            poisoned = random.integers(0, logits[name].size, 40)
            logits[name].flat[poisoned] = random.choice([np.nan, np.inf, -np.inf], 40)
    classes = None if random.random() < 0.7 else tuple(random.permutation(3)[: random.integers(3)].tolist())
    conf, overlap = random.choice([0.0, 0.001, 0.25, 0.25, 0.6, 1.0]), random.choice([0.0, 0.31, 0.7, 0.7, 1.0])
    return logits, {"conf": conf, "iou": overlap, "agnostic": bool(random.integers(2)), "classes": classes}


@pytest.mark.parametrize(
    ("top_k", "max_det", "head"),
    [
        (64, 300, HEAD),
        (64, 5, HEAD),
        (1, 1, HEAD),
        (700, 100, HEAD),
        (64, 20, Head(3, HEAD.strides, selection="top_pairs")),
        (64, 20, Head(3, HEAD.strides, extras=Angle())),
    ],
)
def test_a_result_that_claims_to_be_exact_is_the_golden_one(top_k, max_det, head):
    description = describe(top_k, max_det, head)
    session, random, claims = cpu_session(tail(description), threads=1), np.random.default_rng(top_k + max_det), []
    for case in range(200):
        logits, thresholds = hostile_case(random)
        if head.selection == "top_pairs":  # Tied pairs have no promised order.
            logits["scores"] += random.permutation(3 * ANCHORS).reshape(3, -1) / np.float32(2311)
        exact, right = run(session, description, logits, Thresholds(max_det=max_det, **thresholds))
        assert right or not exact, f"case {case}"
        claims.append(exact)
    assert 60 < sum(claims) < 200  # The flag is worth nothing if it always says the same.


@pytest.mark.parametrize(
    ("xyxy", "top_k", "max_det", "exact"),
    [
        (squares([0, 1, 2, 50]), 64, 2, True),
        (squares(np.arange(9)), 64, 300, True),
        (squares(np.arange(40)), 64, 300, False),  # Longer than the rounds.
        (squares(np.arange(40)), 64, 3, True),  # But its first three are decided.
        (squares(np.arange(64) * 20), 64, 300, True),
        (squares(np.arange(65) * 20), 64, 300, False),  # One more than K.
        (squares(np.arange(65) * 20), 64, 64, True),
        (squares(np.arange(600) % 3, np.arange(600) // 3 * 20), 756, 300, True),
        (squares(np.arange(700) % 7, np.arange(700) // 7 * 20), 756, 500, False),  # Overflows the second stage.
    ],
)
def test_the_flag_is_raised_just_when_the_proof_fails(xyxy, top_k, max_det, exact):
    description = describe(top_k, max_det)
    logits = logits_for(xyxy, 0, np.linspace(4, 0, len(xyxy)))
    assert run(cpu_session(tail(description)), description, logits, Thresholds(max_det=max_det)) == (exact, exact)


class GatherElements(OpRun):
    """ONNX's own reference takes at most 64 entries in the releases for Python 3.10."""

    def _run(self, data, indices, axis):
        return (np.take_along_axis(data, indices, axis),)


class EfficientNMS_TRT(OpRun):
    """As NVIDIA documents it: every (anchor, class) is a candidate, and both thresholds are inclusive."""

    op_domain = "TRT"

    def _run(self, boxes, scores, score_threshold, iou_threshold, max_output_boxes, **fixed):
        usual = {"background_class": -1, "score_activation": 0, "box_coding": 0, "class_agnostic": 0}
        assert fixed == usual | {"plugin_version": "1"}
        kept = []
        for row, label in sorted(
            np.argwhere(scores[0] >= score_threshold).tolist(), key=lambda p: -scores[0][tuple(p)]
        ):
            if not any(label == other and iou(boxes[0, row], boxes[0, i]) >= iou_threshold for i, other in kept):
                kept.append((row, label))
        rows, labels = np.array(kept[:max_output_boxes], np.int32).reshape(-1, 2).T
        gap = (0, max_output_boxes - len(rows))
        padded = np.pad(boxes[0, rows], (gap, (0, 0))), np.pad(scores[0, rows, labels], gap), np.pad(labels, gap)
        return np.array([[len(rows)]], np.int32), *(part[None] for part in padded)


@pytest.mark.parametrize("seed", range(6))
def test_the_plugin_lowering_is_best_class_greedy_nms(seed):
    random, thresholds = np.random.default_rng(seed), Thresholds(conf=0.3, iou=0.45, max_det=50)
    description = describe(64, 50, nms="plugin", baked=thresholds)
    count = 60 if seed else 80
    corner = random.uniform(0, 30, (count, 2))
    logits = logits_for(np.hstack([corner, corner + 20]), random.integers(0, 3, count), random.uniform(1, 4, count))
    logits["scores"][:, :count] = np.maximum(logits["scores"][:, :count], 0.5)  # Other classes pass, too.
    exact, right = run(
        ReferenceEvaluator(tail(description), new_ops=[EfficientNMS_TRT, GatherElements]),
        description,
        logits,
        thresholds,
    )
    assert (exact and right) if seed else not exact


def test_a_baked_graph_holds_a_crowd_as_large_as_its_max_det(tmp_path):
    """At ten candidates an object. No runtime of ours is there to finish it."""
    description = trtyolo.convert(exports.anchor_free(tmp_path / "m.onnx"), tmp_path / "o.onnx", size=640, classic=True)
    head, random, anchors = replace(HEAD, classes=1), np.random.default_rng(0), 8400
    job = Surgery(gs.Graph(opset=OPSET), replace(description, head=head), family_of(head))
    job.logits = Logits(
        *(job.ops("Identity", job.ops.input(name, np.float32, [1, n, anchors])) for name, n in (("b", 4), ("s", 1))),
        None,
    )
    session = cpu_session(to_model(run_rewrites(job, select_top_k).graph))
    left, top = np.mgrid[0:600:30, 0:560:40].reshape(2, -1).repeat(10, axis=1)
    xyxy = np.column_stack([left, top, left + 25, top + 35]) + random.normal(0, 0.5, (2800, 4))
    x, y, stride = anchor_grid(head, (640, 640))[:2800, :3].T
    boxes, scores = np.zeros((1, 4, anchors), np.float32), np.full((1, 1, anchors), -9, np.float32)
    boxes[0, :, :2800] = (xyxy.T / stride - np.array([x, y, x, y]) - 0.5) * [[-1], [-1], [1], [1]]
    scores[0, 0, :2800] = random.uniform(-0.5, 2, 280).repeat(10) - random.uniform(0, 0.5, 2800)
    assert [one.item() for one in session.run(["num_dets", "det_exact"], {"b": boxes, "s": scores})] == [280, 1]
