"""Files that released versions wrote must open whole for good. Add a folder for a new format; never edit one.

Each JSON file of boxes is what the golden decoder read from the stock export that its model was made of.
"""

import json
import runpy
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

from tests.support import assert_same
from trtyolo import Detector, convert
from trtyolo.cli import run
from trtyolo.engine.files import Engine
from trtyolo.engine.recipes import load_recipe
from trtyolo.model.format1 import head_from_format_1, head_in_format_1
from trtyolo.model.head import Angle, Keypoints, NoExtras

V1 = Path(__file__).with_name("v1")
V2 = V1.with_name("v2")
SINCE_FORMAT_2 = {"canvases": [], "lightened": [], "format": 3}
SERVED = V1 / "triton" / "served"
IMAGE = (np.indices((150, 220, 3)).transpose(1, 2, 3, 0) // [9, 13, 1] @ [37, 91, 70] % 256).astype(np.uint8)


def test_a_converted_model_of_format_1_runs_in_the_graph_and_on_the_host():
    detector, wanted = Detector(V1 / "converted.onnx", "cpu"), json.loads((V1 / "found.json").read_text())
    in_graph, on_host = detector(IMAGE, max_det=10), detector(IMAGE, max_det=300)
    assert (in_graph.host_finished, on_host.host_finished) == (False, True)
    assert_same(in_graph, {name: column[:10] for name, column in wanted.items()})
    assert_same(on_host, wanted)


def test_an_engine_description_of_format_1_loses_nothing_and_keeps_its_hash(tmp_path):
    stored = (V1 / "description.json").read_bytes()
    (tmp_path / "m.engine").write_bytes(b"plan")
    (tmp_path / "m.engine.json").write_bytes(stored)
    engine = Engine.load(tmp_path / "m.engine")
    assert engine.network_name == (V1 / "network-name.txt").read_text().strip()
    again, original = json.loads(engine.manifest.to_json()), json.loads(stored)
    head = {"classes": 6, "strides": [8, 16, 32], "extras": {"task": "detect"}, "selection": "nms"}
    head["boxes"] = {"family": "yolov8", "bins": list(range(16))}
    preprocess = {"resize": "letterbox", "pad": 114, "channels": "rgb", "mean": [0, 0, 0], "scale": [255] * 3}
    preprocess["margin"] = 0
    model = original["model"] | {"head": head, "preprocess": preprocess} | SINCE_FORMAT_2
    assert again == original | {"model": model, "format": 3}


def test_a_converted_model_and_an_engine_description_of_format_2_lose_nothing(tmp_path):
    assert_same(Detector(V2 / "converted.onnx", "cpu")(IMAGE), json.loads((V2 / "found.json").read_text()))
    (tmp_path / "m.engine").write_bytes(b"plan")
    shutil.copy(V2 / "description.json", tmp_path / "m.engine.json")
    engine, original = Engine.load(tmp_path / "m.engine"), json.loads((V2 / "description.json").read_text())
    assert engine.network_name == (V2 / "network-name.txt").read_text().strip()
    assert json.loads(engine.manifest.to_json()) == original | {
        "model": original["model"] | SINCE_FORMAT_2,
        "format": 3,
    }


@pytest.mark.parametrize(
    ("name", "extras", "selection"),
    [
        ("v8_obb", Angle(sigmoid=True), "nms"),
        ("v26_obb", Angle(sigmoid=False), "nms"),
        ("v26_pose_end2end", Keypoints((17, 3), gain=1.0, offset=0.5), "top_pairs"),
        ("v10_end2end", NoExtras(), "top_pairs"),
    ],
)
def test_a_head_of_format_1_keeps_its_meaning_and_the_name_of_its_calibrations(name, extras, selection):
    stored = json.loads((V1 / "heads.json").read_text())[name]
    head = head_from_format_1(stored)
    assert (head.extras, head.selection, list(head.boxes.bins)) == (extras, selection, stored["bins"])
    assert json.loads(msgspec.json.encode(head_in_format_1(head))) == stored


def test_a_recipe_of_format_1_keeps_its_options():
    wanted = {"about": "a T4", "target": "sm75", "backend": "auto", "precision": ["fp16", "int8"], "batch": "1:4:8"}
    assert load_recipe(V1 / "recipe.toml") == wanted


def test_a_calibration_of_format_1_is_found_and_used(tmp_path, monkeypatch):
    shutil.copytree(V1 / "calibration", tmp_path / "calibration")
    monkeypatch.setenv("TRTYOLO_CACHE", str(tmp_path))
    image, phases = IMAGE[:96, :128], set()  # The model's own size, so that no resize takes part.
    options = {"precision": "int8", "calibrate": [image], "progress": lambda phase, *_: phases.add(phase)}
    convert(V1 / "converted.onnx", tmp_path / "int8.onnx", **options)
    assert phases == {"Reading images"}
    found, wanted = (Detector(model, "cpu")(image) for model in (tmp_path / "int8.onnx", V1 / "converted.onnx"))
    np.testing.assert_allclose(found.confidence[:10], wanted.confidence[:10], atol=0.02)


@pytest.mark.parametrize(
    ("name", "px", "score"), [("anchors-masks", 0.01, 1e-4), ("pose-classic", 0.01, 1e-4), ("direct-fp16", 0.2, 2e-3)]
)
def test_each_kind_of_head_of_format_1_runs_in_the_graph_and_on_the_host(name, px, score):
    detector = Detector(V1 / "models" / f"{name}.onnx", "cpu")
    wanted = json.loads((V1 / "models" / f"{name}.json").read_text())
    in_graph, on_host = detector(IMAGE), detector(IMAGE, max_det=11)
    assert (in_graph.host_finished, on_host.host_finished) == (False, True)
    assert_same(in_graph, wanted, px, score)
    assert_same(on_host[: len(in_graph)], wanted, px, score)


def test_a_calibration_of_format_1_is_found_from_the_stock_export_too(tmp_path, monkeypatch):
    shutil.copytree(V1 / "calibration", tmp_path / "calibration")
    monkeypatch.setenv("TRTYOLO_CACHE", str(tmp_path))
    phases = set()
    options = {"precision": "int8", "calibrate": [IMAGE[:96, :128]], "progress": lambda phase, *_: phases.add(phase)}
    convert(SERVED / "1" / "model.onnx", tmp_path / "int8.onnx", **options)
    assert phases == {"Converting", "Reading images"}


def test_a_triton_repository_of_format_1_is_served(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", SimpleNamespace())
    model = runpy.run_path(str(SERVED / "1" / "model.py"))["TritonPythonModel"]()
    del sys.modules[type(model).__module__]  # It holds the stand-in for Triton's own module.
    model.initialize({"model_repository": SERVED, "model_version": "1", "model_instance_kind": "CPU"})
    assert model._detector.description.batch == (1, 4, 8)
    assert_same(model._detector(IMAGE, max_det=10), json.loads((V1 / "models" / "direct-fp16.json").read_text()))
    model.finalize()


def test_a_triton_repository_of_format_1_gains_a_version(tmp_path):
    shutil.copytree(SERVED.parent, tmp_path / "models")
    assert run(["triton", str(SERVED / "1" / "model.onnx"), "-o", str(tmp_path / "models"), "--name", "served"]) == 0
    assert sorted(path.name for path in (tmp_path / "models" / "served").iterdir()) == ["1", "2", "config.pbtxt"]
