"""Ultralytics' own engine files, with the double for a plan."""

import ast
import contextlib
import io
import json
from dataclasses import replace
from itertools import islice

import onnx
import pytest

from scripts.benchmark_recipes import unconverted
from tests.runtime.cuda.models import frames
from tests.support import assert_same, corpus_model, oracle, run_stock
from trtyolo import Detector, TrtyoloError, verify
from trtyolo.cli import run
from trtyolo.demo import MODEL
from trtyolo.demo.scenes import CLASS_NAMES
from trtyolo.engine.files import Engine
from trtyolo.golden import decode_yolo_output
from trtyolo.model.onnx_file import class_names, describe, metadata
from trtyolo.model.options import Batch

HEADER = {"task": "detect", "batch": 1, "imgsz": [320, 320], "names": dict(enumerate(CLASS_NAMES)), "args": {}}


def write(path, plan=b"ftrt", **changes):
    header = json.dumps(HEADER | changes).encode()
    path.write_bytes(len(header).to_bytes(4, "little") + header + plan)
    return path


def plan_of(model, description, half=False, batch=(1, 1, 1)):
    """The double reads its batch range from a description."""
    describe(model, replace(description, batch=Batch(*batch)))
    if half:  # `unconverted` left a cast at each end.
        model.graph.node[-1].attribute[0].i = onnx.TensorProto.FLOAT16
        for value in (*model.graph.input, *model.graph.output):
            value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    return model.SerializeToString()


@pytest.mark.parametrize(("half", "px", "score"), [(False, 0.01, 1e-4), (True, 2, 0.01)], ids=["fp32", "fp16"])
def test_it_gives_the_stock_models_boxes_at_any_thresholds(rig, model, tmp_path, half, px, score):
    plan = plan_of(unconverted(MODEL, model.description), model.description, half)
    images = frames(3)
    with Detector(write(tmp_path / "m.engine", plan, args={"quantize": 16 if half else None})) as detect:
        assert (detect.class_names, detect.description.precision) == (CLASS_NAMES, "fp16" if half else "fp32")
        for options in {}, {"classes": [2, 4], "agnostic": True}:
            for found, image in zip(detect(images, conf=0.5, **options), images, strict=True):
                assert_same(found, decode_yolo_output(run_stock(MODEL, image), image.shape, 0.5, **options), px, score)
        assert len(detect(images[0])) > 4 and len(detect(images[0], max_det=2)) == 2


@pytest.mark.parametrize(
    ("name", "facts"),
    [
        ("yolo26n-seg", {"task": "segment"}),
        ("yolov8n-pose", {"task": "pose", "kpt_shape": [17, 3]}),
        ("v8_obb", {"task": "obb"}),
        ("yolo26n", {}),
    ],
)
def test_each_task_gives_what_ultralytics_found(rig, model, tmp_path, corpus, name, facts):
    stock = onnx.load(corpus_model(corpus, name))
    exported = metadata(stock)
    facts = facts | {"imgsz": json.loads(exported["imgsz"]), "end2end": exported.get("end2end") == "True"}
    path = write(
        tmp_path / "m.engine", plan_of(stock, model.description), names=dict(enumerate(class_names(exported))), **facts
    )
    image, expected = next((image, expected) for image, expected in oracle(corpus, name) if expected["class_id"])
    with Detector(path) as detect:
        assert_same(detect(image), expected)


@pytest.mark.parametrize("name", ["v10_end2end", "v8_embedded_nms", "v8_half", "v8_batch4_192x320", "v8_dynamic"])
def test_each_kind_of_export_gives_what_ultralytics_found(rig, model, tmp_path, corpus, name):
    stock = onnx.load(corpus_model(corpus, name))
    exported = metadata(stock)
    facts = {key: ast.literal_eval(exported[key]) for key in ("imgsz", "end2end", "args", "names", "batch")}
    batch = (facts["batch"],) * 3
    if facts["args"]["dynamic"]:  # The double needs every size but the batch's written out.
        facts["batch"], batch = 2, (1, 2, 2)
        (image,), (output,) = (
            [value.type.tensor_type.shape.dim for value in end] for end in (stock.graph.input, stock.graph.output)
        )
        image[2].dim_value, image[3].dim_value, output[2].dim_value = 320, 320, 2100
    # Untrained networks give many scores of exactly one, and which of those NMS keeps is not defined.
    untied = (pair for pair in oracle(corpus, name) if pair[1]["class_id"] and pair[1]["confidence"].count(1.0) < 2)
    images, expected = zip(*islice(untied, 3), strict=True)
    with Detector(write(tmp_path / "m.engine", plan_of(stock, model.description, batch=batch), **facts)) as detect:
        results = detect(images)
    for found, record in zip(results, expected, strict=True):
        assert_same(found, record, *((1, 0.002) if name == "v8_half" else ()))


def test_one_with_nms_inside_refuses_thresholds_that_it_cannot_apply(rig, model, tmp_path, corpus):
    stock = onnx.load(corpus_model(corpus, "v8_embedded_nms"))
    facts = {key: ast.literal_eval(metadata(stock)[key]) for key in ("imgsz", "args", "names")}
    image, record = max(oracle(corpus, "v8_embedded_nms", 4), key=lambda pair: len(pair[1]["class_id"]))
    with Detector(write(tmp_path / "m.engine", plan_of(stock, model.description), **facts)) as detect:
        for options in {"conf": 0.1}, {"iou": 0.5}, {"agnostic": True}:
            with pytest.raises(TrtyoloError, match="baked in"):
                detect(image, **options)
        assert len(detect(image, conf=0.4)) == sum(score > 0.4 for score in record["confidence"])


def test_verify_judges_it(rig, model, tmp_path):
    path = write(tmp_path / "m.engine", plan_of(onnx.load(MODEL), model.description))
    (verdict,) = verify(MODEL, path, frames(6)).verdicts
    assert verdict.passed and verdict.objects["same"] == verdict.stock_boxes > 0


def test_a_plan_that_does_not_load_or_fit_its_metadata_is_refused(rig, model, tmp_path):
    plan = plan_of(onnx.load(MODEL), model.description)
    for changes, message in [
        ({"plan": b"for another GPU"}, "could not load it"),
        ({"plan": plan, "imgsz": [640, 640]}, "does not satisfy any profile"),
        ({"plan": model.path.read_bytes()}, "not images and output0"),
    ]:
        with pytest.raises(TrtyoloError, match=rf"(?s){message}.*trtyolo build"):
            Detector(write(tmp_path / "m.engine", **changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "needs an NVIDIA GPU"),
        ({"task": "classify"}, "is a classifier that Ultralytics built"),
        ({"head": "RTDETRDecoder"}, "is an RT-DETR"),
        ({"channels": 1}, "1 input channels"),
        ({"dla": "0"}, "DLA"),
        ({"names": {}}, "lacks some class names"),
        ({"task": "pose"}, "keypoints' shape"),
        ({"imgsz": "large"}, "is damaged"),
    ],
)
def test_what_cannot_run_says_why(tmp_path, changes, message):
    with pytest.raises(TrtyoloError, match=message):
        Detector(write(tmp_path / "m.engine", **changes), "cpu")


def test_inspect_reads_the_metadata_and_what_needs_a_converted_plan_refuses_it(tmp_path):
    path = write(tmp_path / "m.engine", args={"half": True, "dynamic": True}, batch=8)
    with contextlib.redirect_stdout(io.StringIO()) as said:
        assert run(["inspect", str(path), "--json", str(tmp_path / "facts.json")]) == 0
    assert "Ultralytics' (fp16)" in said.getvalue() and "0: red ball" in said.getvalue()
    assert json.loads((tmp_path / "facts.json").read_text())["description"]["batch"] == [1, 8, 8]
    with pytest.raises(TrtyoloError, match="engine of Ultralytics'"):
        Engine.load(path)
