import sys

import numpy as np
import pytest

from trtyolo import Detections, Detector, TrtyoloError
from trtyolo.demo import MODEL
from trtyolo.demo.scenes import CLASS_NAMES, scene

sv = pytest.importorskip("supervision", reason="needs the interop extra")


def one(**fields):
    return Detections(
        np.float32([[10, 20, 50, 80]]), np.float32([0.9]), np.int32([1]), (100, 100), ("a", "b"), **fields
    )


@pytest.fixture(scope="module")
def detect():
    with Detector(MODEL, "cpu") as detector:
        yield detector


def test_supervision_sees_the_objects_that_were_drawn(detect):
    drawn = scene(0)
    found = detect(drawn.image)
    converted = found.to_supervision()
    overlap = sv.box_iou_batch(np.float32(drawn.xyxy), converted.xyxy)
    matched = converted[overlap.argmax(axis=1)]
    assert len(converted) == len(drawn.class_id) and overlap.max(axis=1).min() > 0.8
    assert matched.class_id.tolist() == list(drawn.class_id)
    assert matched["class_name"].tolist() == [CLASS_NAMES[index] for index in drawn.class_id]
    assert converted.confidence.tolist() == found.confidence.tolist()


def test_annotators_draw_the_box_where_it_is():
    picture = sv.BoxAnnotator(thickness=1).annotate(np.zeros((100, 100, 3), np.uint8), one().to_supervision())
    rows, columns = picture.any(axis=2).nonzero()
    assert (columns.min(), rows.min(), columns.max(), rows.max()) == (10, 20, 50, 80)


def test_a_frame_with_nothing_in_it_converts_draws_and_merges(detect):
    blank = np.full((90, 120, 3), 114, np.uint8)
    nothing = detect(blank).to_supervision()
    assert len(nothing) == 0 and (sv.LabelAnnotator().annotate(blank.copy(), nothing) == blank).all()
    assert sv.Detections.merge([nothing, one().to_supervision()])["class_name"].tolist() == ["b"]


def test_the_mask_annotator_paints_exactly_the_masks(segmenter):
    with Detector(segmenter, "cpu") as detector:
        found = detector(scene(1, (150, 200)).image, max_det=5)
    painted = sv.MaskAnnotator().annotate(np.zeros((150, 200, 3), np.uint8), found.to_supervision())
    assert painted.any() and (painted.any(axis=2) == found.mask.any(axis=0)).all()


def test_a_rotated_box_keeps_its_corners():
    # Sides of 50 and 10, the long one along (4, 3): its half is (20, 15), and half the short one is (-3, 4).
    converted = one(xywhr=np.float32([[50, 40, 50, 10, np.arctan2(3, 4)]])).to_supervision()
    corners = [[33, 21], [73, 51], [67, 59], [27, 29]]
    np.testing.assert_allclose(converted[sv.config.ORIENTED_BOX_COORDINATES], [corners], atol=1e-4)
    picture = sv.OrientedBoxAnnotator().annotate(np.zeros((100, 100, 3), np.uint8), converted)
    assert all(picture[y, x].any() for x, y in corners) and not picture[21, 73].any()


def test_keypoints_become_supervisions():
    converted = one(keypoints=np.float32([[[12, 22, 0.5], [40, 70, 0.25]]])).to_supervision()
    points = sv.KeyPoints.from_detections(converted)
    assert points.xy.tolist() == [[[12, 22], [40, 70]]] and points.keypoint_confidence.tolist() == [[0.5, 0.25]]


def test_a_tracker_follows_each_object_through_a_pan(detect):
    trackers = pytest.importorskip("trackers", reason="needs the track extra")
    drawn, tracker, identities = scene(0), trackers.ByteTrackTracker(track_activation_threshold=0.5), []
    for shift in range(0, 12, 2):
        frame = np.pad(drawn.image, [(0, 0), (shift, 12 - shift), (0, 0)], "edge")
        tracked = tracker.update(detect(frame).to_supervision())
        nearest = sv.box_iou_batch(np.float32(drawn.xyxy) + [shift, 0] * 2, tracked.xyxy).argmax(axis=1)
        identities.append(tracked.tracker_id[nearest].tolist())
    assert identities[2:] == [identities[-1]] * 4
    assert min(identities[-1]) >= 0 and len(set(identities[-1])) == len(drawn.class_id)


def test_without_supervision_the_error_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "supervision", None)
    with pytest.raises(TrtyoloError, match="pip install supervision"):
        one().to_supervision()


def test_the_slicer_finds_what_was_drawn_across_a_picture_larger_than_the_input():
    tiles = [scene(seed, (320, 320), count=5) for seed in range(4)]
    with Detector(MODEL, "cpu", size=640) as detect:
        slicer = sv.InferenceSlicer(lambda tile: detect(tile).to_supervision(), slice_wh=640, overlap_wh=320)
        found = slicer(np.hstack([np.vstack([tile.image] * 2) for tile in tiles]))
    drawn = np.vstack([tile.xyxy + np.array([320 * index, 0] * 2) for index, tile in enumerate(tiles)])
    assert (sv.box_iou_batch(np.float32(drawn), found.xyxy).max(axis=1) > 0.8).mean() >= 0.9
