"""RT-DETR, against its export run as it is and read by hand."""

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest

import trtyolo
from tests import exports
from tests.support import assert_same
from trtyolo import Detector, TrtyoloError
from trtyolo.demo.scenes import scene
from trtyolo.golden import decode_yolo_output
from trtyolo.media.generated import probe_images

IMAGES = [
    cv2.resize(image, size)
    for image, size in zip(probe_images((96, 128), 12), [(200, 150), (90, 333)] * 6, strict=True)
]


def stock_output(path, image):
    session = onnxruntime.InferenceSession(path)
    batch = count if isinstance(count := session.get_inputs()[0].shape[0], int) else 1
    blob = cv2.resize(image, exports.SIZE[::-1])[None, ..., ::-1].transpose(0, 3, 1, 2) / np.float32(255)
    return session.run(None, {"input": blob.repeat(batch, 0)})[0][0]


def by_hand(path, image, ending="pairs"):
    rows = stock_output(path, image)
    if ending == "scores":
        rows = np.column_stack([rows[:, :4], rows[:, 4:].max(axis=1), rows[:, 4:].argmax(axis=1)])
    rows = rows[rows[:, 4] > 0.25]
    corners = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2]).clip(0, 1)
    return {"xyxy": corners * (image.shape[1::-1] * 2), "confidence": rows[:, 4], "class_id": rows[:, 5]}


@pytest.mark.parametrize(
    ("export", "options"),
    [
        ({}, {}),
        ({"ending": "scores"}, {}),
        ({"classes": 4}, {}),
        ({"classes": 1}, {}),
        ({"classes": 2, "ending": "scores"}, {}),
        ({"opset": 16}, {"top_k": 4}),
        ({"opset": 20}, {"classic": True}),
        ({"batch": 3}, {}),
        ({"batch": "n"}, {"batch": 2}),
        ({"batch": "n", "opset": 16}, {"batch": "1:2:4"}),
    ],
    ids=str,
)
def test_the_detector_and_the_golden_decoder_give_the_exports_own_boxes(tmp_path, export, options):
    path, images = exports.rtdetr(tmp_path / "m.onnx", **export), IMAGES[:7]
    wanted = [by_hand(path, image, export.get("ending")) for image in images]
    assert sum(len(one["class_id"]) for one in wanted) > 10
    with Detector(path, "cpu", **options) as detect:
        for image, found, own in zip(images, detect(images), wanted, strict=True):
            assert_same(found, own)
            assert_same(decode_yolo_output(stock_output(path, image), image.shape, layout="rtdetr"), own)


def test_the_golden_decoder_does_not_take_centres_for_corners(tmp_path):
    with pytest.raises(TrtyoloError, match="layout='rtdetr'"):
        decode_yolo_output(stock_output(exports.rtdetr(tmp_path / "m.onnx"), IMAGES[0]).repeat(15, 0), (96, 128))


@pytest.mark.parametrize("opset", [16, 17])
def test_fp16_keeps_what_is_fragile_in_fp32_and_verifies(tmp_path, opset):
    stock, half = exports.rtdetr(tmp_path / "m.onnx", opset=opset), tmp_path / "half.onnx"
    trtyolo.convert(stock, half, precision="fp16")
    graph = onnx.shape_inference.infer_shapes(onnx.load(half), check_type=True, strict_mode=True).graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)}

    def kinds(*operators):
        return {types[node.output[0]] for node in graph.node if node.op_type in operators}

    assert kinds("Conv", "MatMul") == {onnx.TensorProto.FLOAT16}
    assert kinds("LayerNormalization", "Pow", "GridSample", "TopK", "Sigmoid", "Log") == {onnx.TensorProto.FLOAT}
    with Detector(half, "cpu") as detect:
        assert len(detect(IMAGES[0]))
    parity = trtyolo.verify(stock, half, IMAGES)
    assert parity and parity.verdicts[0].stock_boxes > 50, parity


def test_verify_fails_a_model_that_is_fed_in_another_way(tmp_path):
    stock = exports.rtdetr(tmp_path / "m.onnx")
    trtyolo.convert(stock, tmp_path / "other.onnx", resize="letterbox")
    assert not trtyolo.verify(stock, tmp_path / "other.onnx", IMAGES)


def test_sampling_is_not_named_by_a_word_that_old_parsers_misread(tmp_path):
    trtyolo.convert(exports.rtdetr(tmp_path / "m.onnx", opset=20), tmp_path / "out.onnx")
    (sample,) = (node for node in onnx.load(tmp_path / "out.onnx").graph.node if node.op_type == "GridSample")
    assert "mode" not in {attribute.name for attribute in sample.attribute}


@pytest.mark.parametrize(
    ("export", "options", "message"),
    [
        *(({"ending": ending}, {}, "is a DETR.*D-FINE") for ending in ("apart", "pixels", "swapped", "thresholded")),
        ({}, {"precision": "int8", "calibrate": [scene(0).image]}, "RT-DETR does not run in INT8"),
        ({}, {"fit": "16:9"}, "RT-DETR takes its pictures stretched"),
        ({}, {"batch": 2}, "--batch 1 --size 96x128, or export it with dynamic=True"),
        ({}, {"size": 64}, "dynamic=True"),
        ({}, {"nms": "plugin"}, "needs no NMS"),
        ({}, {"resize": "crop"}, "for classifiers"),
    ],
    ids=str,
)
def test_what_would_be_wrong_is_refused_with_its_reason(tmp_path, export, options, message):
    with pytest.raises(TrtyoloError, match=message):
        trtyolo.convert(exports.rtdetr(tmp_path / "m.onnx", **export), tmp_path / "out.onnx", **options)


def test_it_builds_at_both_precisions_with_a_range_of_batches(rtx, tmp_path):
    path = exports.rtdetr(tmp_path / "m.onnx", batch="n")
    built = trtyolo.build(path, tmp_path, precision=["fp32", "fp16"], batch="1:2:4", backend="rtx", target="sm89")
    assert [one.path.read_bytes()[:4] for one in built] == [b"vtrt"] * 2
