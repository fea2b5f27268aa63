import numpy as np
import pytest

from trtyolo import Detections
from trtyolo.golden import decode_yolo_output
from trtyolo.model.thresholds import Thresholds
from trtyolo.parity.match import FIRST_FAULT, Margins, Outcome, compare, pair

MARGINS = Margins(score=0.1, box=0.04, mask=0.1, keypoints=0.02)


def boxes(*rows, **fields):
    """Each row is x, score and class of a 100-pixel square."""
    x, score, class_id = np.array(rows, np.float32).reshape(-1, 3).T
    xyxy = np.column_stack([x, 0 * x, x + 100, 0 * x + 100])
    return Detections(xyxy, score, class_id.astype(np.int32), (640, 640), **fields)


A, B = (0, 0.8, 0), (10, 0.795, 0)  # They overlap by 90 / 110.
CASES = {
    "equal": ([A], [A], [A], "same"),
    "a confident box vanishes": ([A], [], [A], "lost"),
    "a box comes from nowhere": ([], [A], [], "new"),
    "a borderline box comes from nowhere": ([], [(0, 0.255, 0)], [], "new"),
    "a score falls below the threshold": ([(0, 0.255, 0)], [], [(0, 0.255, 0)], "crossed"),
    "a score rises above it": ([], [(0, 0.255, 0)], [(0, 0.245, 0)], "crossed"),
    "two anchors tie": ([A], [B], [A, B], "swapped"),
    "the same box with no tie behind it": ([A], [B], [A], "drifted"),
    "a clearly worse anchor wins": ([A], [(10, 0.6, 0)], [A, (10, 0.6, 0)], "drifted"),
    "a score jumps": ([A], [(0, 0.9, 0)], [A], "drifted"),
    "two classes tie": ([A], [(0, 0.795, 1)], [A, (0, 0.795, 1)], "swapped"),
    "a clearly worse class wins": ([A], [(0, 0.5, 1)], [A, (0, 0.5, 1)], "reclassed"),
    "another class takes the score": ([A], [(0, 0.8, 1)], [A], "reclassed"),
    "a second class is reported too": ([A], [A, (0, 0.5, 1)], [A, (0, 0.5, 1)], "same new"),
    "NMS does not run": ([A], [A, B], [A, B], "same new"),
    "an overlap of 0.695 is suppressed": ([A, (18, 0.6, 0)], [A], [A, (18, 0.6, 0)], "same swapped"),
    "an overlap of 0.54 is suppressed": ([A, (30, 0.6, 0)], [A], [A, (30, 0.6, 0)], "same lost"),
}


@pytest.mark.parametrize(("stock", "found", "proposed", "expected"), CASES.values(), ids=CASES)
def test_each_difference_gets_its_name(stock, found, proposed, expected):
    comparison = compare(boxes(*stock), boxes(*found), Thresholds(), MARGINS, lambda: boxes(*proposed))
    assert " ".join(Outcome(value).name.lower() for value in comparison.outcomes) == expected


def test_a_full_list_has_its_last_score_for_a_threshold():
    last, next_best = (200, 0.6, 0), (400, 0.595, 0)
    proposed = boxes(A, last, next_best)
    comparison = compare(boxes(A, last), boxes(A, next_best), Thresholds(max_det=2), MARGINS, lambda: proposed)
    assert comparison.outcomes.tolist() == [Outcome.SAME, Outcome.CROSSED, Outcome.CROSSED]


def test_keypoints_move_a_box_that_stays():
    points = np.float32([[[20, 20, 1], [50, 50, 0]]])
    stock, found = boxes(A, keypoints=points), boxes(A, keypoints=points + np.float32([[3, 4, 0], [90, 0, 0]]))
    comparison = compare(stock, found, Thresholds(), MARGINS, lambda: stock)
    assert comparison.drift["keypoints"] == pytest.approx([0.05], abs=1e-4)
    assert comparison.outcomes.tolist() == [Outcome.DRIFTED]


@pytest.mark.parametrize("side", [64, 500, 3000])
def test_mask_drift_is_that_of_the_whole_masks(side):
    """Here even the largest image gives too few samples, so every pixel counts."""
    random = np.random.default_rng(0)
    output, protos = np.float32([[[30], [30], [40], [30], [0.9], [1], [-1]]]), random.normal(size=(1, 2, 16, 16))
    reading = {"input_shape": (64, 64), "layout": "decoded"}
    stock = decode_yolo_output(output.repeat(84, 2), (side, side), protos=protos, **reading)
    output[0, 0] += 3
    protos[0, 0] += 0.3
    found = decode_yolo_output(output.repeat(84, 2), (side, side), protos=protos, **reading)
    expected = 1 - (stock.mask & found.mask).sum() / (stock.mask | found.mask).sum()
    assert 0.1 < expected < 0.9
    assert compare(stock, found, Thresholds(), MARGINS, None).drift["mask"] == pytest.approx([expected])


@pytest.mark.parametrize("seed", range(4))
def test_large_masks_are_sampled_without_changing_their_drift(seed):
    random = np.random.default_rng(seed)
    box = [*random.uniform(140, 180, 2), *random.uniform(100, 200, 2)]
    output, protos = np.float32([*box, 0.9, 1])[None, :, None].repeat(2100, 2), random.normal(size=(1, 1, 80, 80))
    stock = decode_yolo_output(output, (2160, 3840), protos=protos, input_shape=(320, 320), layout="decoded")
    output[0, 0] += 1.3
    found = decode_yolo_output(output, (2160, 3840), protos=protos + 0.05, input_shape=(320, 320), layout="decoded")
    expected = 1 - (stock.mask & found.mask).sum() / (stock.mask | found.mask).sum()
    assert 0.03 < expected < 0.2
    assert compare(stock, found, Thresholds(), MARGINS, None).drift["mask"] == pytest.approx([expected], abs=0.01)


def crowd(random):
    """Centres and sizes, and logits, of 840 anchors that crowd around 12 objects."""
    which = random.integers(12, size=840)
    xywh = random.uniform([150, 150, 60, 60], [490, 490, 160, 160], (12, 4))[which] + random.normal(0, 7, (840, 4))
    return xywh, random.normal(-4, 1.5, (840, 3))


def decode(xywh, logits, conf=0.25, iou=0.7, **options):
    output = np.hstack([xywh, 1 / (1 + np.exp(-logits))]).T
    return decode_yolo_output(output, (640, 640), conf, iou, input_shape=(640, 640), layout="decoded", **options)


def against(xywh, logits, found):
    proposed = decode(xywh, logits, 0.2, 1, max_det=10_000, multi_label=True)
    return compare(decode(xywh, logits), found, Thresholds(), MARGINS, lambda: proposed)


def test_noise_within_the_margins_is_never_a_fault():
    seen = set()
    for seed in range(200):
        random = np.random.default_rng(seed)
        xywh, logits = crowd(random)
        found = decode(xywh + random.uniform(-0.2, 0.2, xywh.shape), logits + random.uniform(-0.04, 0.04, logits.shape))
        seen |= set(against(xywh, logits, found).outcomes.tolist())
    assert seen == {Outcome.SAME, Outcome.CROSSED, Outcome.SWAPPED}


@pytest.mark.parametrize("seed", range(20))
def test_dropping_the_best_box_is_the_only_fault(seed):
    xywh, logits = crowd(np.random.default_rng(seed))
    xywh[0], logits[0, 0] = (30, 30, 40, 40), 5
    comparison = against(xywh, logits, decode(xywh, logits)[1:])
    assert np.flatnonzero(comparison.outcomes >= FIRST_FAULT).tolist() == [0]


@pytest.mark.parametrize("seed", range(20))
def test_pairs_are_one_to_one_and_no_two_boxes_would_rather_have_each_other(seed):
    random = np.random.default_rng(seed)
    overlap = random.random(random.integers(0, 9, 2))
    rows, columns = pair(overlap)
    assert len(set(rows)) == len(set(columns)) == len(rows)
    assert (overlap[rows, columns] >= 0.5).all()
    row_has, column_has = np.zeros(overlap.shape[0]), np.zeros(overlap.shape[1])
    row_has[rows] = column_has[columns] = overlap[rows, columns]
    assert not ((overlap >= 0.5) & (overlap > row_has[:, None]) & (overlap > column_has)).any()
