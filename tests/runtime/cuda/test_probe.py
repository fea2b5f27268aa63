"""Whole builds on the simulated GPU, whose builder can be made to miscompile."""

import contextlib
import io
import re
from functools import partial
from unittest import mock

import cv2
import onnx
import pytest

import trtyolo
from tests.runtime.cuda.models import assert_same, frames
from tests.simulated import builder_double, faults
from tests.support import corpus_model, oracle
from tests.surgery.test_corpus import MODELS
from trtyolo.cli import run
from trtyolo.demo import MODEL
from trtyolo.demo.scenes import scene
from trtyolo.detector import Detector
from trtyolo.errors import ParityError, TrtyoloError


def planted(fault):
    return mock.patch.object(builder_double, "miscompile", fault)


def command(*words):
    with contextlib.redirect_stdout(io.StringIO()) as said:
        return run(list(map(str, words))), said.getvalue()


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for seed in range(12):
        cv2.imwrite(str(folder / f"{seed}.png"), scene(seed).image)
    return folder


def test_each_precision_is_probed_and_timed_and_the_double_is_named_as_one(rig, tmp_path, photos):
    status, said = command("build", MODEL, "-o", tmp_path, "--precision", "fp32,fp16,int8", "--calibrate", photos)
    assert status == 0 and len(list(tmp_path.glob("*.engine"))) == 3, said
    assert len(re.findall(r"Probed: .* and [1-9]\d* boxes equal the golden decoder's", said)) == 3
    assert len(re.findall(r"Measured: \d+\.\d+ ms .* run by a simulated engine", said)) == 3


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_a_misread_skip_in_any_residual_block_keeps_the_engine_from_being_written(rig, tmp_path, photos, precision):
    trtyolo.convert(MODEL, tmp_path / "m.onnx", precision=precision, calibrate=photos if precision == "int8" else None)
    (tmp_path / "m.engine").write_text("earlier")
    blocks = len(faults.residual_adds(onnx.load(tmp_path / "m.onnx")))
    assert blocks >= 3
    for index in range(blocks):
        with planted(partial(faults.misread_skip, index=index)):
            status, said = command("build", tmp_path / "m.onnx", "-o", tmp_path / "m.engine", "--force")
        assert status == 1 and re.search(r"(?s)is wrong: .*raw_.*differs from ONNX Runtime's.*--no-probe", said), said
    assert (tmp_path / "m.engine").read_text() == "earlier" and not (tmp_path / "m.engine.json").exists()


@pytest.mark.parametrize("options", [{}, {"classic": True}], ids=["thresholds as inputs", "baked"])
@pytest.mark.parametrize("fault", [faults.suppress_nothing, faults.wrong_expectation, faults.wrong_class])
def test_a_fault_after_the_raw_head_is_caught_too(rig, tmp_path, fault, options):
    with planted(fault), pytest.raises(ParityError, match="are not those that its own raw head gives"):
        trtyolo.build(MODEL, tmp_path / "m.engine", **options)


def test_a_fault_that_only_a_batch_shows_is_caught(rig, tmp_path):
    with planted(faults.mix_images), pytest.raises(ParityError, match=r"at batch [24],"):
        trtyolo.build(MODEL, tmp_path / "m.engine", batch="1:2:4")


def test_an_engine_for_several_gpus_is_probed_if_this_is_one_of_them(rig, tmp_path):
    with planted(faults.misread_skip):
        (built,) = trtyolo.build(MODEL, tmp_path / "m.engine", target="sm86,sm120")
        assert built.probe is None
        with pytest.raises(ParityError):
            trtyolo.build(MODEL, tmp_path / "m.engine", target="sm86,sm89")


def test_a_detector_caches_no_wrong_engine_and_never_serves_an_unprobed_one_unasked(rig, model, tmp_path):
    with mock.patch.dict("os.environ", TRTYOLO_CACHE=str(tmp_path)):
        with planted(faults.misread_skip):
            with pytest.raises(ParityError, match="probe=False"):
                Detector(model.path)
            assert not list(tmp_path.glob("engines/*.v*"))
            Detector(model.path, probe=False).close()
        with Detector(model.path) as detect:
            assert_same(detect(frames(3)), model.on_cpu(frames(3)))


def test_the_way_past_the_probe_works(rig, tmp_path):
    with planted(faults.misread_skip):
        status, said = command("build", MODEL, "-o", tmp_path, "--no-probe")
    assert status == 0 and "Probed" not in said and (tmp_path / "shapes.engine").exists()


def test_a_missing_runtime_is_named_before_the_build(rig, tmp_path):
    missing = mock.patch("trtyolo.runtime.cuda.executor.compile_kernel", side_effect=TrtyoloError("needs NVRTC"))
    with missing, planted(pytest.fail), pytest.raises(TrtyoloError, match=r"(?s)needs NVRTC.*--no-probe"):
        trtyolo.build(MODEL, tmp_path)


@pytest.mark.parametrize("name", MODELS)
def test_every_corpus_model_passes_at_each_precision(rig, corpus, tmp_path, name):
    """The double's own rounding is ONNX Runtime's. `tests.gpu.probe_margins` measures another library's."""
    stock, photos = (
        corpus_model(corpus, name),
        [image for image, found in oracle(corpus, name, 10) if found["class_id"]][:3],
    )
    # Calibration's own check is not under test here, and most untrained networks would fail it.
    with mock.patch("trtyolo.precision.int8._MOST_LOST", 1):
        built = trtyolo.build(stock, tmp_path, precision=["fp32", "fp16", "int8"], size=256, batch=1, calibrate=photos)
    assert [one.manifest.model.precision for one in built] == ["fp32", "fp16", "int8"]
    assert all(one.probe.error < one.probe.limit / 2 for one in built)
    assert all(one.probe.boxes > 20 for one in built if "untrained" not in str(stock))
