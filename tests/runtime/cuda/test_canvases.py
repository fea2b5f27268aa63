"""Engines with several canvases."""

import logging
from unittest import mock

import pytest

import trtyolo
from tests.runtime.cuda.models import Batches, assert_same, frames, with_models
from tests.runtime.cuda.test_probe import planted
from tests.simulated import faults
from trtyolo.demo import MODEL
from trtyolo.deploy.triton_repository import plan_config
from trtyolo.errors import ParityError
from trtyolo.runtime.cuda.executor import CudaExecutor


@with_models("one canvas", "three canvases", "any canvas")
def test_frames_of_mixed_shapes_each_get_the_result_that_they_get_alone(rig, model):
    images = frames(9)
    with model.detector(rig) as detect:
        assert_same(detect(images), model.on_cpu(images))
        assert_same([detect(image) for image in images], model.on_cpu(images))
        # These are finished on the host, from a raw head whose size is the canvas's.
        assert_same(list(detect.stream(images, multi_label=True)), model.on_cpu(images, multi_label=True))


@with_models("three canvases")
def test_each_canvas_has_static_profiles_and_is_ready_before_the_first_frame(rig, model):
    executor, images, ran = Batches(CudaExecutor(rig.engine(model.path), slots=1)), frames(5), []
    (slot,) = executor.executor.slots
    with mock.patch.object(slot, "_prepare", pytest.fail):
        for batch in images[:1], images[2:3], images[4:], images[:1] * 3:
            executor.submit(batch, model.settings()).result()
            context = slot._launch.context
            ran.append(context._engine.get_tensor_profile_shape("images", context._profile))
    lone = [[(1, *canvas, 3)] * 3 for canvas in ((256, 320), (192, 320), (320, 256))]
    assert ran == [*lone, [(batch, 256, 320, 3) for batch in (1, 2, 4)]]
    assert 'instance_group { profile: ["0", "1", "2"] }' in plan_config("m", model.description)


@pytest.mark.parametrize("fit", [["16:9", "3:4"], "any"], ids=str)
def test_the_probe_and_images_judge_a_fitted_engine(rig, tmp_path, fit):
    (built,) = trtyolo.build(MODEL, tmp_path / "m.engine", fit=fit, images=frames(40))
    assert built.probe.boxes and built.parity and built.parity.verdicts[0].stock_resized
    with planted(faults.misread_skip), pytest.raises(ParityError, match=r"at batch 1 on \d+x\d+, .*raw_"):
        trtyolo.build(MODEL, tmp_path / "m.engine", fit=fit)


def only_when_lightened(model):
    if any("/light/" in node.name for node in model.graph.node):
        faults.misread_skip(model)


def test_a_lightened_engine_that_fails_the_probe_is_built_again_from_the_exports_own_layers(rig, tmp_path):
    warned = mock.patch.object(logging.getLogger("trtyolo"), "warning")
    with planted(only_when_lightened), warned as warning, mock.patch.dict("os.environ", TRTYOLO_CACHE=str(tmp_path)):
        built = trtyolo.build(MODEL, tmp_path, precision=["fp16", "int8"], calibrate=frames(3))
        assert [(bool(one.probe), one.manifest.model.lightened) for one in built] == [(True, ())] * 2
        assert sum("--no-lighten" in call.args[0] for call in warning.call_args_list) == 2
        with trtyolo.Detector(MODEL) as detect:
            assert not detect.description.lightened
        trtyolo.convert(MODEL, tmp_path / "m.onnx")
        with pytest.raises(ParityError, match="Convert its stock export again with --no-lighten"):
            trtyolo.build(tmp_path / "m.onnx", tmp_path)
