"""Classifiers and RT-DETR through the commands."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest

from tests import exports
from tests.cli.test_commands import check_refusal, lines, trtyolo  # noqa: F401
from tests.families.test_rtdetr import IMAGES, by_hand
from trtyolo import Classifier, verify

# ruff: noqa: F811


def test_predict_classifies_and_may_replace_its_own_outputs(trtyolo):
    exports.classifier(Path("m.onnx"))
    for _ in range(2):
        status, said, _ = trtyolo("predict", "m.onnx", "scene.png", "--json", "out.jsonl", "--save", "seen")
        assert status == 0
    with Classifier("m.onnx", "cpu") as classify:
        best = classify("scene.png")
    (line,) = lines(Path("out.jsonl"))
    assert list(line) == ["source", "width", "height", "confidence", "class_id", "class_name"]
    assert line["class_name"] == best.class_name and np.allclose(line["confidence"], best.confidence, atol=1e-6)
    assert f"scene.png: {best.class_name[0]} {best.confidence[0]:.2f}, " in said
    drawn = (cv2.imread("seen/scene.png") != cv2.imread("scene.png")).any(axis=2)
    assert drawn[5:12, 5:40].all() and not drawn[100:-20, 20:-20].any()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("predict m.onnx scene.png --conf 0 --track --json new", "no boxes. Leave out --conf, --track"),
        ("predict m.onnx scene.png --coco new.json --yolo new", "no boxes. Leave out --coco, --yolo"),
        ("triton m.onnx -o new", "is a classifier, and the adapters"),
        ("deepstream m.onnx -o new", "is a classifier, and the adapters"),
    ],
)
def test_what_needs_boxes_refuses_a_classifier(trtyolo, tmp_path, command, message):
    exports.classifier(Path("m.onnx"))
    check_refusal(trtyolo, tmp_path, command.split(), message)


@pytest.mark.parametrize(("export", "family"), [(exports.classifier, "a classifier"), (exports.rtdetr, "RT-DETR")])
def test_inspect_names_the_family_before_and_after_conversion(trtyolo, export, family):
    export(Path("m.onnx"))
    assert trtyolo("convert", "m.onnx", "-o", "converted.onnx")[0] == 0
    for model in "m.onnx", "converted.onnx":
        status, said, _ = trtyolo("inspect", model, "--json", "facts.json")
        assert status == 0 and "strides  none" in said
        assert json.loads(Path("facts.json").read_text())["family"].startswith(family)


@pytest.mark.parametrize(("batch", "flags"), [(1, []), ("n", ["--batch", 2])])
def test_rtdetr_goes_through_predict_and_deepstream(trtyolo, batch, flags):
    stock = exports.rtdetr(Path("m.onnx"), batch=batch)
    cv2.imwrite("a.png", IMAGES[0])
    assert trtyolo("predict", stock, "a.png", "--json", "out.jsonl")[0] == 0
    np.testing.assert_allclose(lines(Path("out.jsonl"))[0]["xyxy"], by_hand(stock, IMAGES[0])["xyxy"], atol=0.01)
    assert trtyolo("deepstream", stock, "-o", "out", "--precision", "fp32", *flags)[0] == 0
    assert "maintain-aspect-ratio=0" in Path("out/config_infer.txt").read_text()
    parity = verify(stock, next(Path("out").glob("*.onnx")), IMAGES)
    assert parity, str(parity)
