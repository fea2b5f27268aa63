import json
import pickle
import subprocess
import sys

import cv2
import numpy as np
import onnx
import pytest

from tests.support import assert_same, corpus_model, oracle
from trtyolo import Detector
from trtyolo.cli import run
from trtyolo.demo import MODEL
from trtyolo.demo.scenes import CLASS_NAMES, scene


@pytest.fixture
def trtyolo(tmp_path, monkeypatch, capfd):
    """Runs a command in an empty folder, and returns its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    cv2.imwrite("scene.png", scene(0).image)

    def command(*arguments):
        status = run([str(argument) for argument in arguments])
        return status, *capfd.readouterr()

    return command


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_convert_then_predict_writes_json_lines_and_pictures(trtyolo, tmp_path):
    assert trtyolo("convert", MODEL, "-o", "new/m.onnx")[0] == 0
    status, said, _ = trtyolo("predict", "new/m.onnx", "scene.png", "--json", "o.jsonl", "--save", "seen")
    (line,) = lines(tmp_path / "o.jsonl")
    assert status == 0 and said.startswith("scene.png: ")
    assert list(line) == ["source", "width", "height", "xyxy", "confidence", "class_id", "class_name"]
    assert sorted(line["class_name"]) == sorted(CLASS_NAMES[index] for index in scene(0).class_id)
    changed = (cv2.imread("seen/scene.png") != scene(0).image).any(axis=2)
    assert changed.mean() < 0.2
    assert all(changed[round((y1 + y2) / 2), round(x1)] for x1, y1, _, y2 in line["xyxy"])


@pytest.mark.parametrize("spelling", [["2", "star"], ["2,4"], ["2", "--classes", "4"]])
def test_classes_may_be_listed_in_any_usual_way(trtyolo, tmp_path, spelling):
    assert trtyolo("predict", MODEL, "scene.png", "--classes", *spelling, "--json", "o.jsonl")[0] == 0
    assert set(lines(tmp_path / "o.jsonl")[0]["class_id"]) == {2, 4} & set(scene(0).class_id)


@pytest.mark.parametrize("name", ["yolo26n-seg", "yolov8n-pose", "v8_obb"])
def test_each_task_is_written_and_drawn(trtyolo, tmp_path, corpus, name):
    image, expected = next((image, expected) for image, expected in oracle(corpus, name) if expected["class_id"])
    cv2.imwrite("photo.png", image)
    model = corpus_model(corpus, name)
    assert trtyolo("predict", model, "photo.png", "--json", "o.jsonl", "--save", "seen", "--device", "cpu")[0] == 0
    (line,), found = lines(tmp_path / "o.jsonl"), Detector(model, "cpu")(image)
    assert set(expected) <= set(line)
    assert_same(found, line)
    changed = (cv2.imread("seen/photo.png") != image).any(axis=2)
    if found.mask is not None:
        assert changed[found.mask.any(axis=0)].mean() > 0.99
    if found.keypoints is not None:
        assert all(changed[round(y), round(x)] for x, y, seen in found.keypoints[0] if seen > 0.5)
    assert changed.any()


@pytest.mark.parametrize("folder", [".", "new/"])
def test_convert_writes_into_a_folder(trtyolo, tmp_path, folder):
    assert trtyolo("convert", MODEL, "-o", folder)[0] == 0
    assert (tmp_path / folder / "shapes.fp32.onnx").is_file()


def test_one_bad_file_is_named_and_the_rest_are_done(trtyolo, tmp_path):
    (tmp_path / "broken.jpg").write_text("not a picture")
    cv2.imwrite("a.png", scene(1).image)
    status, _, errors = trtyolo("predict", MODEL, ".", "--json", "o.jsonl")
    assert status == 2 and "broken.jpg is not an image" in errors
    assert [(line["source"], len(line["xyxy"])) for line in lines(tmp_path / "o.jsonl")] == [
        ("a.png", len(scene(1).xyxy)),
        ("scene.png", len(scene(0).xyxy)),
    ]


def test_pictures_with_one_name_do_not_replace_each_other(trtyolo, tmp_path):
    for folder in "x", "y":
        (tmp_path / folder).mkdir()
        cv2.imwrite(f"{folder}/1.png", np.zeros((9, 9), np.uint8))
    assert trtyolo("predict", MODEL, "x", "y", "--save", "seen")[0] == 0
    assert (tmp_path / "seen/x/1.png").exists() and (tmp_path / "seen/y/1.png").exists()


def test_inspect_shows_each_fact_and_how_it_was_determined(trtyolo, tmp_path):
    status, said, _ = trtyolo("inspect", MODEL, "--json", "facts.json")
    facts = json.loads((tmp_path / "facts.json").read_text())
    assert status == 0 and "YOLOv8" in said and "softmax over 16 bins" in said
    assert [facts[name] for name in ("task", "size", "strides", "classes")] == ["detect", [320, 320], [8, 16, 32], 6]
    assert set(facts["evidence"]) == {"family", "task", "input", "size", "strides", "classes"}


def test_class_names_stay_text_on_a_terminal(trtyolo):
    model = onnx.load(MODEL)
    onnx.helper.set_model_props(model, {"names": repr(["[bold]a[/]", "\x1b[2Jb", *"cdef"])})
    onnx.save(model, "m.onnx")
    assert "0: [bold]a[/], 1: \\x1b[2Jb" in trtyolo("inspect", "m.onnx")[1]


def test_a_closed_pipe_ends_a_command_quietly():
    command = [sys.executable, "-m", "trtyolo", "inspect", MODEL]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_output_to_a_full_disk_is_one_message():
    with open("/dev/full", "w") as full:
        ended = subprocess.run([sys.executable, "-m", "trtyolo", "inspect", MODEL], stdout=full, stderr=subprocess.PIPE)
    assert (ended.returncode, ended.stderr.count(b"\n")) == (2, 1) and b"No space left" in ended.stderr


def other_model(signature, body):
    text = f'<ir_version: 8, opset_import: ["": 17]> g {signature} {{ {body} }}'
    return onnx.parser.parse_model(text).SerializeToString()


class Trap:
    def __reduce__(self):
        return sys.exit, ("unpickled",)


IMAGE_IN = "(float[1,3,64,64] x)"
BAD_MODELS = {
    "truncated": MODEL.read_bytes()[:500_000],
    "not an ONNX model": b"",
    "PyTorch checkpoint": b"PK\x03\x04rest",
    "pickle": pickle.dumps(Trap()),
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
    "web page": b"\n\n<!DOCTYPE html>",
    "classifier": other_model(f"{IMAGE_IN} => (float[1,3] y)", "p = GlobalAveragePool(x) y = Flatten(p)"),
    "GridSample": other_model(f"{IMAGE_IN} => (float[1,3,3,64] y)", "y = GridSample(x, x)"),
    "no YOLO head": other_model(f"{IMAGE_IN} => (float[1,3,64,64] y)", "y = Sigmoid(x)"),
    "not one [batch, 3": other_model("(float[1,8,8] x) => (float[1,8,8] y)", "y = Relu(x)"),
}


def check_refusal(trtyolo, tmp_path, arguments, message):
    (tmp_path / "out").write_text("earlier")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    status, said, errors = trtyolo(*arguments)
    assert (status, said, errors.count("error: ")) == (2, "", 1)
    assert message in errors and "Traceback" not in errors
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("command", ["convert m -o out", "inspect m --json out", "predict m scene.png --json out"])
@pytest.mark.parametrize("message", BAD_MODELS)
def test_a_bad_model_is_one_message_and_damages_nothing(trtyolo, tmp_path, command, message):
    (tmp_path / "m").write_bytes(BAD_MODELS[message])
    check_refusal(trtyolo, tmp_path, [*command.split(), "--force"], message)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("convert gone.onnx -o out", "gone.onnx: No such file"),
        ("convert m.onnx -o m.onnx", "would overwrite an input"),
        ("predict m.onnx scene.png --json .", "it is a folder"),
        ("convert m.onnx -o out/m.onnx", "Cannot write"),
        ("convert m.onnx -o out --precision fp4", "fp4"),
        ("build m.onnx -o out", 'pip install "trtyolo[rtx]"'),
        ("predict m.onnx", "No SOURCE"),
        ("predict m.onnx gone.jpg --json out", "gone.jpg: No such file"),
        ("predict m.onnx out --json o.jsonl", "out is not an image"),
        ("predict m.onnx scene.png --json out --conf 25", "from 0 to 1"),
        ("predict m.onnx scene.png --json out --conf high", "--conf"),
        ("predict m.onnx scene.png --json out --iou nan", "from 0 to 1"),
        ("predict m.onnx scene.png --json out --device cuda:99", "no cuda:99"),
        ("predict m.onnx scene.png --save .", "would overwrite an input"),
        ("predict gone.engine scene.png", "gone.engine: No such file"),
    ],
)
def test_so_is_any_other_bad_input(trtyolo, tmp_path, monkeypatch, command, message):
    for absent in "tensorrt", "tensorrt_rtx":
        monkeypatch.setitem(sys.modules, absent, None)
    (tmp_path / "m.onnx").write_bytes(MODEL.read_bytes())
    check_refusal(trtyolo, tmp_path, [*command.split(), "--force"], message)


def test_missing_external_weights_are_named(trtyolo, tmp_path):
    onnx.save(onnx.load(MODEL), "m.onnx", save_as_external_data=True, location="weights.bin")
    (tmp_path / "weights.bin").unlink()
    check_refusal(trtyolo, tmp_path, ["convert", "m.onnx", "-o", "out", "--force"], "weights.bin")


def test_a_forgotten_file_name_after_json_costs_no_picture(trtyolo, tmp_path):
    check_refusal(trtyolo, tmp_path, ["predict", MODEL, "--json", "scene.png", "other.png"], "scene.png exists")
