import math

import cv2
import numpy as np
import pytest

from trtyolo.core.letterbox import Letterbox
from trtyolo.golden import decode_yolo_output
from trtyolo.golden.boxes import iou, probiou
from trtyolo.golden.nms import greedy_nms, one_pass_nms


def test_the_worked_dfl_case_gives_a_left_edge_of_15_2():
    logits = np.full((1, 64 + 80, 8400), -40, np.float32)
    anchor = 5 * 80 + 5
    logits[0, [3, 4], anchor] = np.log([0.4, 0.6])
    logits[0, [16 + 2, 32 + 1, 48 + 6], anchor] = 0
    logits[0, 64 + 7, anchor] = math.log(0.9 / 0.1)

    found = decode_yolo_output(logits, (640, 640))

    assert found.xyxy.tolist() == [pytest.approx([15.2, 3.5 * 8, 6.5 * 8, 11.5 * 8], abs=1e-4)]
    assert (found.class_id.tolist(), found.confidence.tolist()) == ([7], [pytest.approx(0.9)])


@pytest.mark.parametrize("seed", range(30))
def test_greedy_nms_agrees_with_opencv(seed):
    random = np.random.default_rng(seed)
    count, threshold = int(random.integers(1, 200)), random.uniform(0.1, 0.9)
    corner, size = random.uniform(0, 60, (count, 2)), random.uniform(10, 60, (count, 2))
    group = random.integers(0, 3, count)
    scores = np.linspace(1, 0.1, count).tolist()
    wanted = cv2.dnn.NMSBoxesBatched(np.hstack([corner, size]).tolist(), scores, group.tolist(), 0, threshold)

    kept = greedy_nms(np.hstack([corner, corner + size]), group, threshold, max_det=count)

    assert kept.tolist() == sorted(wanted)


@pytest.mark.parametrize("seed", range(30))
def test_multi_label_decoding_agrees_with_opencv_however_far_down_the_last_box_lies(seed):
    random = np.random.default_rng(seed)
    anchors, classes, max_det = 525, int(random.integers(1, 7)), int(random.integers(1, 12))
    centre, size = random.uniform(70, 71 + 3 * seed, (anchors, 2)), random.uniform(40, 44, (anchors, 2))
    # Few enough values that there are ties at any bar, which go to the lower anchor and then the lower class.
    scores = (random.integers(1, 200, (anchors, classes)) / 200).astype(np.float32)
    anchor, class_id = np.divmod(np.argsort(-scores.ravel(), kind="stable"), classes)
    boxes, ranks = np.hstack([centre - size / 2, size])[anchor].tolist(), np.linspace(1, 0.1, scores.size).tolist()
    wanted = sorted(cv2.dnn.NMSBoxesBatched(boxes, ranks, class_id.tolist(), 0, 0.4))[:max_det]

    output = np.hstack([centre, size, scores]).T
    found = decode_yolo_output(output, (320, 320), 0, 0.4, max_det=max_det, multi_label=True, layout="decoded")

    assert found.class_id.tolist() == class_id[wanted].tolist()
    np.testing.assert_allclose(found.xyxy[:, :2] / 2, (centre - size / 2)[anchor[wanted]], atol=1e-3)


@pytest.mark.parametrize("seed", range(20))
def test_rotated_nms_keeps_just_the_boxes_that_no_better_one_overlaps(seed):
    random = np.random.default_rng(seed)
    xywhr = random.uniform([0, 0, 10, 10, 0], [20 + 10 * seed, 100, 40, 40, 3], (200, 5))
    group, threshold, max_det = random.integers(0, 3, 200), random.uniform(0.1, 0.9), int(random.integers(1, 200))
    suppresses = np.triu((probiou(xywhr[:, None], xywhr) > threshold) & (group[:, None] == group), 1)
    wanted = np.flatnonzero(~suppresses.any(axis=0))[:max_det]
    assert one_pass_nms(xywhr, group, threshold, max_det).tolist() == wanted.tolist()


def test_a_suppressed_box_suppresses_nothing_unless_it_is_rotated():
    left = np.array([0.0, 1, 2, 50])
    squares = np.column_stack([left, 0 * left, left + 10, 0 * left + 10])
    rotated = np.column_stack([left, 0 * left, 0 * left + 10, 0 * left + 10, 0 * left])
    assert greedy_nms(squares, np.zeros(4), 0.7, 300).tolist() == [0, 2, 3]
    assert one_pass_nms(rotated, np.zeros(4), 0.85, 300).tolist() == [0, 3]


def test_iou_of_half_overlapping_squares_is_a_third():
    assert iou(np.array([0, 0, 2, 2.0]), np.array([1, 0, 3, 2.0])) == pytest.approx(1 / 3)


@pytest.mark.parametrize("seed", range(5))
def test_probiou_is_one_minus_the_hellinger_distance_by_integration(seed):
    random = np.random.default_rng(seed)
    boxes = np.column_stack([random.uniform(-2, 2, (2, 2)), random.uniform(4, 12, (2, 2)), random.uniform(0, 3, 2)])
    points = np.stack(np.meshgrid(*[np.arange(-25, 25, 0.1)] * 2), axis=-1)
    densities = []
    for x, y, width, height, angle in boxes:
        local = (points - [x, y]) @ [[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]
        density = np.exp(-6 * ((local / [width, height]) ** 2).sum(axis=-1))
        densities.append(density / density.sum())
    assert probiou(*boxes) == pytest.approx(1 - np.sqrt(1 - np.sqrt(densities[0] * densities[1]).sum()), abs=1e-5)


@pytest.mark.parametrize(
    ("image_hw", "resized_hw", "top", "left"),
    [
        ((1080, 1920), (360, 640), 140, 0),
        ((425, 640), (425, 640), 107, 0),  # The odd pixel goes to the bottom.
        ((1280, 5), (640, 2), 0, 319),  # 2.5 rounds to even.
        ((1, 8000), (1, 640), 319, 0),
    ],
)
def test_letterbox_geometry(image_hw, resized_hw, top, left):
    box = Letterbox.fit(image_hw, (640, 640))
    assert (box.resized_hw, box.top, box.left) == (resized_hw, top, left)


@pytest.mark.parametrize("seed", range(40))
def test_the_inverse_maps_the_pasted_picture_onto_the_whole_image(seed):
    random = np.random.default_rng(seed)
    height, width = np.exp(random.uniform(0, 7, 2)).astype(int).tolist()
    box = Letterbox.fit((height, width), tuple((random.integers(1, 12, 2) * 32).tolist()))
    rows, columns = np.nonzero(box.apply(np.zeros((height, width, 3), np.uint8))[..., 0] != 114)
    pasted = np.array([[columns.min(), rows.min()], [columns.max() + 1, rows.max() + 1]], np.float32)
    np.testing.assert_allclose(box.to_image(pasted), [[0, 0], [width, height]], rtol=1e-6)
