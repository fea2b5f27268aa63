"""Against the real TensorRT-RTX parser and builder. They need no GPU, and a plan that builds has not run."""

import json
import shlex
import shutil
import subprocess
import sys

import onnx
import pytest

import trtyolo
from tests.conftest import ROOT
from tests.support import corpus_model
from tests.surgery.test_corpus import MODELS
from trtyolo import TrtyoloError
from trtyolo.cli import run
from trtyolo.demo import MODEL
from trtyolo.engine.files import Engine

pytestmark = pytest.mark.usefixtures("rtx")
RTX = {"backend": "rtx", "target": "sm89"}


def build(tmp_path, model=MODEL, **options):
    ((_, manifest, *_),) = trtyolo.build(model, tmp_path / "m.engine", **RTX | options)
    engine = Engine.load(tmp_path / "m.engine")
    assert engine.manifest == manifest
    assert engine.plan.startswith(b"vtrt") and engine.network_name.encode() in engine.plan
    return manifest


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", MODELS)
def test_every_corpus_model_builds(corpus, tmp_path, name, precision):
    assert build(tmp_path, corpus_model(corpus, name), precision=precision).model.precision == precision


@pytest.mark.parametrize(
    "options",
    [
        {"precision": "fp32", "target": "7.5"},
        {"batch": "1:2:4", "size": "160x256", "top_k": 100},
        {"batch": 3, "classic": True},
        {"size": 1280, "top_k": 3840, "max_det": 3840},
    ],
)
def test_every_kind_of_graph_builds(tmp_path, options):
    assert build(tmp_path, **options).model.classic == ("classic" in options)


def test_a_stock_model_is_built_in_fp16_and_a_converted_one_as_it_is(tmp_path):
    assert build(tmp_path).model.precision == "fp16"
    trtyolo.convert(MODEL, tmp_path / "fp32.onnx")
    assert build(tmp_path, tmp_path / "fp32.onnx").model.precision == "fp32"
    assert build(tmp_path, tmp_path / "fp32.onnx", precision="fp16").model.precision == "fp16"
    with pytest.raises(TrtyoloError, match=r"already converted.*batch"):
        build(tmp_path, tmp_path / "fp32.onnx", batch=2)


def test_with_no_gpu_and_no_option_the_script_builds_and_says_for_which_gpus(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [sys.executable, ROOT / "scripts" / "build_engine.py", MODEL, "-o", "."]
    said = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout
    assert "TensorRT-RTX" in said and "sm86 (RTX 30)" in said and "sm120 (RTX 50)" in said
    assert sorted(path.name for path in tmp_path.iterdir()) == ["shapes.engine", "shapes.engine.json"]


def test_an_interrupted_build_leaves_the_earlier_engine_alone(tmp_path):
    def interrupt(phase, done, total):
        if phase != "Converting":
            raise KeyboardInterrupt

    (tmp_path / "m.engine").write_bytes(b"earlier")
    with pytest.raises(KeyboardInterrupt):
        build(tmp_path, progress=interrupt)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"earlier"]


def test_an_operator_that_the_parser_lacks_is_named(tmp_path):
    trtyolo.convert(MODEL, tmp_path / "m.onnx")
    model = onnx.load(tmp_path / "m.onnx")
    node = next(node for node in model.graph.node if node.op_type == "Sigmoid")
    node.op_type, node.name = "Wobble", "layer 3"
    onnx.save(model, tmp_path / "m.onnx")
    with pytest.raises(TrtyoloError, match="does not have the operator of its Wobble node 'layer 3'"):
        build(tmp_path, tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "sm87"}, r"cannot build for sm87 \(Jetson Orin\).*build on that GPU"),
        ({"target": "orin"}, "Give a compute capability"),
        ({"nms": "plugin"}, "no EfficientNMS_TRT plugin"),
        ({"backend": "cuda"}, "auto, tensorrt, rtx"),
    ],
)
def test_what_cannot_be_built_is_refused(tmp_path, options, message):
    with pytest.raises(TrtyoloError, match=message):
        build(tmp_path, **options)


def test_a_plan_with_one_bit_changed_is_refused(tmp_path):
    build(tmp_path)
    plan = bytearray((tmp_path / "m.engine").read_bytes())
    plan[len(plan) // 2] ^= 1
    (tmp_path / "m.engine").write_bytes(plan)
    with pytest.raises(TrtyoloError, match=r"it is damaged.*\nRebuild it here: trtyolo build shapes\.onnx"):
        Engine.load(tmp_path / "m.engine")


def test_the_description_is_tied_to_its_plan_by_content(tmp_path):
    build(tmp_path)
    beside = tmp_path / "m.engine.json"
    stored = json.loads(beside.read_text())

    def reloaded(text):
        beside.write_text(text, encoding="utf-8-sig", newline="\r\n")
        engine = Engine.load(tmp_path / "m.engine")
        return engine.network_name.encode() in engine.plan

    assert reloaded(json.dumps(stored, indent=8, sort_keys=True))
    assert not reloaded(json.dumps(stored | {"source": "other.onnx"}))
    with pytest.raises(TrtyoloError, match=r"format 99.*Upgrade"):
        reloaded(json.dumps({"format": 99}))
    with pytest.raises(TrtyoloError, match="damaged"):
        reloaded(json.dumps(stored)[:200])


@pytest.mark.parametrize("converted", [False, True], ids=["stock", "converted"])
@pytest.mark.parametrize(
    "options",
    [{"batch": "1:2:4", "size": "160x256", "max_det": 7}, {"classic": True, "conf": 0.4, "batch": 2}],
    ids=str,
)
def test_the_command_in_a_refusal_builds_the_same_engine_again(tmp_path, monkeypatch, options, converted):
    monkeypatch.chdir(tmp_path)
    if converted:
        trtyolo.convert(MODEL, "model.onnx", **options)
    else:
        shutil.copy(MODEL, "model.onnx")
    before = build(tmp_path, "model.onnx", **({} if converted else options))
    (tmp_path / "m.engine").write_bytes(b"damaged")
    with pytest.raises(TrtyoloError) as refusal:
        Engine.load("m.engine")
    _, *command = shlex.split(str(refusal.value).partition("Rebuild it here: ")[2])
    assert run([*command, "--backend", "rtx", "--target", "sm89"]) == 0
    assert Engine.load("m.engine").manifest == before
