"""Real exports against what Ultralytics finds with them."""

import copy

import numpy as np
import onnx
import pytest
from onnxruntime.transformers.float16 import convert_float_to_float16

import trtyolo
from tests.support import assert_same, corpus_model, oracle, run_stock
from trtyolo import Detector, TrtyoloError
from trtyolo.golden import decode_yolo_output

MODELS = (
    *("yolov8n", "yolo11n", "yolo26n", "yolo26n-seg", "yolov8n-pose", "yolov5n", "v10_end2end", "v26_obb"),
    *("v26_pose_end2end", "v8_64_classes", "v8_batch4_192x320", "v8_dynamic", "v8_embedded_nms", "v8_half"),
    *("v8_obb", "v8_opset12_unsimplified", "v8_p2", "v8_seg"),
)
DECODED_IN_FP16 = ("yolov5n", "v8_half")


@pytest.mark.parametrize("name", MODELS)
def test_the_converted_model_finds_what_ultralytics_does(corpus, tmp_path, name):
    trtyolo.convert(corpus_model(corpus, name), tmp_path / "out.onnx")
    detector, compared = Detector(tmp_path / "out.onnx", "cpu"), []
    px, score = (1, 0.002) if name in DECODED_IN_FP16 else (0.1, 0.001)
    for image, expected in oracle(corpus, name, limit=40 if name == "yolov8n" else 10):
        # Untrained networks give many scores of exactly one, and which of those NMS keeps is not defined.
        tied = expected["confidence"].count(1.0) > 1
        found = detector(image)
        # The oracle's own FP16 rounding decides which side of the threshold such a score falls.
        borderline = name in DECODED_IN_FP16 and (found.confidence < 0.25 + score).any()
        if tied or borderline:  # Then each of its boxes must at least be among those that NMS chooses from.
            assert_among(expected, detector(image, conf=0.24, iou=1, max_det=10**5), px, score)
        else:
            assert not found.host_finished
            assert_same(found, expected, px, score)
        compared.append(sum(confidence < 1 for confidence in expected["confidence"]))
    assert np.count_nonzero(compared) >= 2 and sum(compared) >= 20


def assert_among(expected, found, px, score):
    geometry = "xywhr" if "xywhr" in expected else "xyxy"
    for box, confidence, class_id in zip(expected[geometry], expected["confidence"], expected["class_id"], strict=True):
        alike = found[(found.class_id == class_id) & (np.abs(found.confidence - confidence) <= score)]
        if confidence < 1:  # At exactly one, several classes of an anchor tie too.
            assert np.abs(getattr(alike, geometry) - box).max(axis=1).min() <= px


@pytest.mark.parametrize("name", ["yolo26n-seg", "yolov8n-pose", "yolov5n", "v8_obb", "v26_obb", "v26_pose_end2end"])
def test_the_host_finishes_every_task_and_family(corpus, name):
    detector, finished = Detector(corpus_model(corpus, name), "cpu", top_k=2), 0
    for image, expected in oracle(corpus, name, limit=4):
        found = detector(image)
        assert_same(found, expected, *((1, 0.002) if name in DECODED_IN_FP16 else (0.1, 0.001)))
        finished += found.host_finished
    assert finished


@pytest.mark.parametrize("top_k", [320, 1024])
def test_nothing_is_dropped_at_conf_0_001_or_in_a_crowd(corpus, top_k):
    stock = corpus_model(corpus, "yolov8n")
    detector = Detector(stock, "cpu", top_k=top_k)
    photos = [image for image, _ in oracle(corpus, "yolov8n", limit=5)]
    flags = set()
    for image in *photos, np.tile(photos[0][140:320, 280:520], (6, 5, 1)):
        found = detector(image, conf=0.001)
        assert_same(found, decode_yolo_output(run_stock(stock, image), image.shape, 0.001), px=0.1)
        flags.add(found.host_finished)
    assert flags == {True, False}


@pytest.mark.parametrize("name", ["yolo11n", "yolo26n-seg", "v8_batch4_192x320", "v8_opset12_unsimplified"])
def test_a_static_export_takes_another_batch(corpus, name):
    images, expected = zip(*oracle(corpus, name, limit=3), strict=True)
    detector = Detector(corpus_model(corpus, name), "cpu", batch="1:2:2")
    for found, wanted in zip(detector(images), expected, strict=True):
        assert_same(found, wanted, 0.1, 0.001)


def resized_by_hand(source, target, height, width):
    """A 640x640 attention model's body at another size, by replacing the numbers that stand for its grids."""
    model = onnx.load(source)
    cells = {side: (height * side // 640, width * side // 640) for side in (80, 40, 20)}
    shapes = {node.input[1] for node in model.graph.node if node.op_type == "Reshape"}
    anchors = np.vstack([
        np.column_stack([*np.indices(grid).reshape(2, -1)[::-1] + 0.5, np.full(np.prod(grid), 640 / side)])
        for side, grid in cells.items()
    ]).T[None].astype(np.float32)  # fmt: skip
    for tensor in model.graph.initializer:
        values = onnx.numpy_helper.to_array(tensor)
        if tensor.name in shapes:
            counts = {side**2: np.prod(grid) for side, grid in cells.items()} | {8400: anchors.shape[2]}
            sizes = [counts.get(size, size) for size in values.tolist()]
            values = np.array([*sizes[:2], *cells[20]] if sizes[2:] == [20, 20] else sizes)
        elif values.shape[-1:] == (8400,):
            values = anchors[:, :2] if values.size > 8400 else anchors[:, 2]
        tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
    del model.graph.value_info[:]
    model.graph.output[0].type.tensor_type.ClearField("shape")
    for dim, size in zip(model.graph.input[0].type.tensor_type.shape.dim[2:], (height, width), strict=True):
        dim.dim_value = size
    onnx.save(model, target)
    return target


@pytest.mark.parametrize("size_hw", [(384, 640), (320, 1280)])  # The second has as many cells as 640x640.
def test_a_static_attention_model_takes_another_size(corpus, tmp_path, size_hw):
    stock = corpus_model(corpus, "yolo11n")
    reference, detector = resized_by_hand(stock, tmp_path / "m.onnx", *size_hw), Detector(stock, "cpu", size=size_hw)
    for image, _ in oracle(corpus, "yolo11n", limit=2):
        wanted = decode_yolo_output(run_stock(reference, image), image.shape, input_shape=size_hw)
        assert len(wanted)
        assert_same(detector(image), wanted, px=0.1)


def test_a_dynamic_export_takes_any_size(corpus):
    stock = corpus_model(corpus, "v8_dynamic")
    image, _ = list(oracle(corpus, "v8_dynamic", limit=3))[2]
    wanted = decode_yolo_output(run_stock(stock, image, (192, 448)), image.shape, input_shape=(192, 448))
    assert len(wanted)
    assert_same(Detector(stock, "cpu", size="192x448")(image), wanted, px=0.1)


@pytest.mark.parametrize(("name", "fp32_ends"), [("v26_obb", False), ("v8_embedded_nms", True)])
def test_an_fp16_export_gives_the_answers_of_its_rounded_weights(corpus, tmp_path, name, fp32_ends):
    model = onnx.load(corpus_model(corpus, name))
    onnx.save(convert_float_to_float16(copy.deepcopy(model), keep_io_types=fp32_ends), tmp_path / "half.onnx")
    halves = {tensor.name: tensor for tensor in onnx.load(tmp_path / "half.onnx").graph.initializer}
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT:
            rounded = onnx.numpy_helper.to_array(halves[tensor.name]).astype(np.float32)
            tensor.CopyFrom(onnx.numpy_helper.from_array(rounded, tensor.name))
    onnx.save(model, tmp_path / "rounded.onnx")
    trtyolo.convert(tmp_path / "half.onnx", tmp_path / "out.onnx")
    image, _ = list(oracle(corpus, name, limit=4))[3]
    outputs = run_stock(tmp_path / "rounded.onnx", image)
    wanted = decode_yolo_output(outputs, image.shape, input_shape=(320, 320), rotated=name == "v26_obb")
    assert len(wanted)
    assert_same(Detector(tmp_path / "out.onnx", "cpu")(image), wanted, 0.1, 0.001)


def test_a_model_quantized_for_onnx_runtime_is_refused(corpus):
    with pytest.raises(TrtyoloError, match=r"ConvInteger.*Start from the float export"):
        Detector(corpus_model(corpus, "yolo11n-convinteger"), "cpu")
