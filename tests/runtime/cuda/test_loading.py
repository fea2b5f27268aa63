"""`Detector`, `doctor` and the installer on a machine with a (simulated) GPU."""

import contextlib
import io
from dataclasses import replace
from unittest import mock

import pytest

from tests.runtime.cuda.models import assert_same, frames
from trtyolo import Detector, TrtyoloError
from trtyolo.cli import run
from trtyolo.engine.builder import build_engine
from trtyolo.install import suitable_extras
from trtyolo.runtime.cuda.driver import bindings, install_hint


def test_an_onnx_model_is_built_once_and_then_served_from_the_cache(rig, model, tmp_path):
    with (
        mock.patch.dict("os.environ", TRTYOLO_CACHE=str(tmp_path)),
        mock.patch("trtyolo.conversion.build_engine", wraps=build_engine) as build,
    ):
        for _ in range(2):
            with Detector(model.path) as detect:
                assert detect.device == "cuda:0"
                assert_same(detect(frames(3)), model.on_cpu(frames(3)))
    assert build.call_count == 1


def test_a_stale_description_or_a_foreign_plan_is_refused_with_the_command_that_rebuilds(rig, model, tmp_path):
    engine, path = rig.engine(model.path), tmp_path / "my model.engine"
    for faulty in (
        replace(engine, plan=b"for another GPU"),
        replace(engine, manifest=replace(engine.manifest, targets=())),
    ):
        faulty.save(path)
        with pytest.raises(TrtyoloError, match=r'trtyolo build demo\.onnx -o ".*my model\.engine" --precision fp32'):
            Detector(path)


def test_doctor_and_the_installer_see_the_gpu(rig, model):
    rig.engine(model.path)
    with contextlib.redirect_stdout(io.StringIO()) as said:
        assert run(["doctor"]) == 0
    assert "cuda:0" in said.getvalue() and "It can build engines, and can run them" in said.getvalue()
    assert "$" not in said.getvalue()
    assert suitable_extras() in (["cu12"], ["cu13"])


def test_doctor_and_the_installer_give_volta_cu12_whatever_its_driver(rig, model):
    rig.engine(model.path)
    volta = mock.Mock(return_value=("Tesla V100", (7, 0)))
    with (
        mock.patch("trtyolo.core.gpu.describe_device", volta),
        mock.patch("trtyolo.install.describe_device", volta),
        mock.patch("trtyolo.core.extras.driver_major", return_value=13),
        contextlib.redirect_stdout(io.StringIO()) as said,
    ):
        assert run(["doctor"]) == 0 and suitable_extras() == ["cu12"]
        assert "cu12 extra" in install_hint()
    too_new = bindings("nvrtc").nvrtcVersion()[1] >= 13
    assert ("cannot run them" in said.getvalue()) == ("trtyolo.install cu12" in said.getvalue()) == too_new
