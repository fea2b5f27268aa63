"""Against the real TensorRT-RTX parser and builder. They need no GPU, and a plan that builds has not run."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from unittest import mock

import onnx
import pytest

import trtyolo
from tests.conftest import ROOT
from tests.support import corpus_model
from tests.surgery.test_corpus import MODELS
from trtyolo import TrtyoloError
from trtyolo.cli import run
from trtyolo.demo import MODEL
from trtyolo.engine.backend import logger_of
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
        build(tmp_path, force=True, progress=interrupt)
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


def test_a_lone_frame_gets_a_profile_of_its_own_after_the_one_that_other_hosts_take(rtx, tmp_path):
    added, add = [], rtx.IBuilderConfig.add_optimization_profile

    def noting(config, profile):
        added.append({tuple(shape[0] for shape in profile.get_shape(name)) for name in ("images", "conf", "classes")})
        return add(config, profile)

    with mock.patch.object(rtx.IBuilderConfig, "add_optimization_profile", noting):
        build(tmp_path, batch="1:8:16", size=96)
        build(tmp_path, batch=4, size=96)
    assert added == [{(1, 8, 16)}, {(1, 1, 1)}]


@pytest.mark.parametrize(
    ("options", "jetson_gib", "level", "workspace"),
    [
        ({"workspace": 0.5, "optimization_level": 0}, None, 0, 2**29),
        ({}, 4, 3, 2**30),
        ({}, 64, 3, 2**31),
        ({"workspace": 3}, 4, 3, 3 * 2**30),
    ],
)
def test_the_workspace_and_the_level_reach_the_builder(
    rtx, tmp_path, monkeypatch, options, jetson_gib, level, workspace
):
    seen, serialize = [], rtx.Builder.build_serialized_network

    def noting(builder, network, config):
        seen.append((config.builder_optimization_level, config.get_memory_pool_limit(rtx.MemoryPoolType.WORKSPACE)))
        return serialize(builder, network, config)

    monkeypatch.setattr(rtx.Builder, "build_serialized_network", noting)
    if jetson_gib:
        monkeypatch.setattr("trtyolo.engine.builder.jetson_release", lambda: "R36")
        memory, sysconf = {"SC_PAGE_SIZE": 4096, "SC_PHYS_PAGES": jetson_gib * 2**18}, os.sysconf
        monkeypatch.setattr(os, "sysconf", lambda name: memory.get(name) or sysconf(name))
    build(tmp_path, size=96, **options)
    assert seen == [(level, workspace)]


@pytest.mark.parametrize("bad", [{"workspace": 0}, {"workspace": 4096}, {"workspace": "2"}, {"optimization_level": 6}])
def test_a_bad_builder_option_is_refused(tmp_path, bad):
    with pytest.raises(TrtyoloError, match="Give"):
        build(tmp_path, **bad)


def test_the_full_log_is_kept_even_when_the_build_fails_and_replaces_nothing_else(rtx, tmp_path, monkeypatch):
    build(tmp_path, size=96, log=tmp_path / "good.log")
    assert "[VERBOSE]" in (tmp_path / "good.log").read_text()
    with pytest.raises(TrtyoloError, match="its own name"):
        build(tmp_path, log=tmp_path / "m.engine.json")
    with pytest.raises(TrtyoloError, match="overwrite an input"):
        build(tmp_path, shutil.copy(MODEL, tmp_path), log=tmp_path / MODEL.name)
    monkeypatch.setattr(rtx.Builder, "build_serialized_network", lambda *_: None)
    with pytest.raises(TrtyoloError, match="--log"):
        build(tmp_path, size=96, log=tmp_path / "bad.log")
    assert "Conv" in (tmp_path / "bad.log").read_text()


def test_each_warning_is_shown_once(rtx, caplog):
    logger, severity = logger_of(rtx), rtx.ILogger.Severity
    for level, message in [(severity.WARNING, "low on 100%"), (severity.INFO, "fine"), (severity.WARNING, "other")] * 2:
        logger.log(level, message)
    assert caplog.messages == ["TensorRT: low on 100%", "TensorRT: other"]


@pytest.mark.parametrize("options", [{"fit": ["16:9", "3:4"], "batch": "1:2:2"}, {"fit": "any"}], ids=str)
@pytest.mark.parametrize("name", ["yolo26n-seg", "v26_pose_end2end", "yolov5n"])
def test_several_canvases_build_into_one_plan(corpus, tmp_path, name, options):
    assert len(build(tmp_path, corpus_model(corpus, name), size=256, **options).model.canvases) in (2, 15)
