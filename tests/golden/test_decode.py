import subprocess
import sys

import numpy as np
import pytest
from onnxruntime import InferenceSession

from tests import exports
from tests.support import assert_same, corpus_model, oracle, run_stock
from trtyolo import TrtyoloError
from trtyolo.golden import decode_yolo_output


def output(*rows, classes=80, anchors=8400):
    """A [1, 4 + classes, anchors] output from rows of centre x, centre y, w, h, class and score."""
    array = np.zeros((1, 4 + classes, anchors), np.float32)
    for index, (*box, class_id, score) in enumerate(rows):
        array[0, :4, index], array[0, 4 + class_id, index] = box, score
    return array


PERSON, DOG = (320, 320, 100, 200, 0, 0.9), (322, 320, 100, 200, 16, 0.8)


@pytest.mark.parametrize("arrange", [lambda a: a, lambda a: a[0], lambda a: a.transpose(0, 2, 1), lambda a: [a]])
@pytest.mark.parametrize("anchors", [8400, 3])
def test_column_four_is_a_class_and_boxes_return_to_the_images_pixels(arrange, anchors):
    found = decode_yolo_output(arrange(output(PERSON, anchors=anchors)), (720, 1280, 3))
    assert found.xyxy.tolist() == [[540, 160, 740, 560]]
    assert found.class_id.tolist() == [0]


def test_classes_suppress_each_other_only_when_agnostic():
    both = output(PERSON, DOG)
    assert decode_yolo_output(both, (640, 640)).class_id.tolist() == [0, 16]
    assert decode_yolo_output(both, (640, 640), agnostic=True).class_id.tolist() == [0]
    assert decode_yolo_output(both, (640, 640), agnostic=True, classes=[16]).class_id.tolist() == [16]
    assert decode_yolo_output(both, (640, 640), max_det=1).class_id.tolist() == [0]
    assert decode_yolo_output(both, (640, 640), 0.8).class_id.tolist() == [0]


def test_the_class_filter_comes_after_the_best_class_is_chosen():
    array = output(PERSON)
    array[0, 4 + 16, 0] = 0.5
    assert len(decode_yolo_output(array, (640, 640), classes=[16])) == 0
    assert decode_yolo_output(array, (640, 640), multi_label=True).class_id.tolist() == [0, 16]


def test_boxes_are_clipped_after_nms():
    # Clipped first, these two would be the same box.
    found = decode_yolo_output(output((0, 50, 200, 100, 0, 0.9), (-100, 50, 400, 100, 0, 0.8)), (640, 640))
    assert found.xyxy.tolist() == [[0, 0, 100, 100]] * 2


def test_a_tie_goes_to_the_lower_anchor_and_nan_is_no_detection():
    rows = (50, 50, 40, 40, 1, np.nan), (np.nan, 9, 9, 9, 1, 0.9), (51, 50, 40, 40, 1, 0.5), (52, 50, 40, 40, 1, 0.5)
    assert decode_yolo_output(output(*rows), (640, 640)).xyxy.tolist() == [[31, 30, 71, 70]]


def test_a_batch_gives_a_list_with_a_shape_for_each_image():
    first, second = decode_yolo_output(np.vstack([output(PERSON), output(DOG)]), [(640, 640), (320, 320)])
    assert (first.xyxy.tolist(), second.xyxy.tolist()) == ([[270, 220, 370, 420]], [[136, 110, 186, 210]])
    assert len(decode_yolo_output(output(PERSON), [(640, 640)])[0]) == 1


def test_normalised_boxes_are_taken_when_told():
    array = output((0.5, 0.5, 0.25, 0.5, 0, 0.9), anchors=5040)
    found = decode_yolo_output(array, (384, 640), normalized=True, input_shape=(384, 640))
    assert found.xyxy.tolist() == [[240, 96, 400, 288]]


@pytest.mark.parametrize(
    ("array", "options", "message"),
    [
        (output(PERSON, anchors=5040), {}, "input_shape"),
        (output(PERSON, anchors=8500), {}, "320x320 .* or 640x640"),
        (output(PERSON, anchors=25200), {}, "layout='objectness', or input_shape"),
        (output(PERSON, (9, 9, 9, 9, 79, -3)), {}, "protos="),
        (output(PERSON), {"conf_threshold": 25}, "from 0 to 1"),
        (output(PERSON), {"iou_threshold": float("nan")}, "from 0 to 1"),
        (output(PERSON), {"classes": [80]}, "no class 80"),
        (output(PERSON), {"class_names": ["a"]}, "80 classes"),
        (np.zeros((1, 255, 80, 80)), {}, "anchors="),
        (None, {}, "whole"),
    ],
)
def test_what_cannot_be_told_is_refused_with_the_option_that_decides(array, options, message):
    with pytest.raises(TrtyoloError, match=message):
        decode_yolo_output(array, (640, 640), **options)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("yolov8n", {}),
        ("yolov5n", {}),
        ("yolo26n-seg", {}),
        ("yolov8n-pose", {"keypoint_shape": (17, 3)}),
        ("v8_obb", {"rotated": True}),
        ("v8_seg", {}),
        ("v8_p2", {"input_shape": (320, 320)}),
        ("v8_batch4_192x320", {"input_shape": (192, 320)}),
        ("v8_embedded_nms", {"input_shape": (320, 320)}),
        ("v10_end2end", {"input_shape": (320, 320)}),
        ("v26_pose_end2end", {"input_shape": (320, 320), "keypoint_shape": (17, 3)}),
    ],
)
def test_the_stock_output_decodes_to_what_ultralytics_finds(corpus, name, options):
    px, score = (1, 0.002) if name == "yolov5n" else (0.1, 0.001)  # It decodes in FP16.
    for image, expected in oracle(corpus, name, limit=6):
        found = decode_yolo_output(run_stock(corpus_model(corpus, name), image), image.shape, **options)
        assert_same(found, expected, px, score)


def test_the_decoder_needs_numpy_alone():
    code = "import sys, trtyolo.golden; print({'cv2', 'onnx', 'onnxruntime', 'PIL', 'pycuda'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_boxes_in_fractions_are_told_from_their_values():
    fractions = output((0.5, 0.5, 100 / 640, 200 / 640, 0, 0.9))
    np.testing.assert_allclose(decode_yolo_output(fractions, (720, 1280)).xyxy, [[540, 160, 740, 560]])
    assert decode_yolo_output(fractions, (640, 640), normalized=False).xyxy.max() < 1


@pytest.mark.parametrize("joined", [False, True], ids=["a grid a branch", "a grid a stride"])
def test_logits_by_stride_give_the_boxes_of_the_decoded_export(tmp_path, joined):
    feed = {"input": np.random.default_rng(0).random((1, 3, *exports.SIZE), np.float32)}
    decoded, grids = (
        InferenceSession(exports.anchor_free(tmp_path / "m.onnx", ending=ending)).run(None, feed)
        for ending in ("decoded", "branches")
    )
    if joined:
        grids = [np.concatenate([boxes, scores], axis=1) for scores, boxes in zip(grids[::2], grids[1::2], strict=True)]
        with pytest.raises(TrtyoloError, match=r"anchors=.*layout='logits'"):
            decode_yolo_output(grids, exports.SIZE)
    wanted = decode_yolo_output(decoded, exports.SIZE, input_shape=exports.SIZE)
    assert len(wanted) > 10
    assert_same(decode_yolo_output(grids, exports.SIZE, layout="logits" if joined else None), wanted)


@pytest.mark.parametrize("box", [[0, 0, 4, 3], [-30, -20, 1, 1]])
def test_a_lone_small_box_in_final_rows_is_not_taken_for_fractions(box):
    rows = np.zeros((1, 300, 6), np.float32)
    rows[0, 0] = *box, 0.9, 1
    assert decode_yolo_output(rows, (640, 640)).xyxy.tolist() == [[0, 0, *box[2:]]]


@pytest.mark.parametrize("widths", [(4, 80), (64, 80, 1)], ids=["no DFL", "a third branch"])
def test_branches_that_do_not_fit_are_refused(widths):
    grids = [np.zeros((1, width, side, side), np.float32) for side in (8, 4, 2) for width in widths]
    with pytest.raises(TrtyoloError, match=r"not 64 box channels.*reg_max=1"):
        decode_yolo_output(grids, (64, 64))


def test_a_score_that_rounding_has_taken_past_one_is_a_score():
    output = np.zeros((1, 7, 8400), np.float32)
    output[0, :, 5] = 100, 100, 20, 20, 0, np.nextafter(np.float32(1), np.float32(2)), 0
    found = decode_yolo_output(output, (640, 640))
    assert (found.class_id.tolist(), found.xyxy.tolist()) == ([1], [[90, 90, 110, 110]])
