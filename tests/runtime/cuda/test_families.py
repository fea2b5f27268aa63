"""Classifiers and RT-DETR on a GPU: the antialiased crop, the engines and their probes."""

from unittest import mock

import numpy as np
import pytest

import trtyolo
from tests import exports
from tests.families.test_rtdetr import IMAGES, by_hand
from tests.runtime.cuda.test_letterbox import by_kernel, noise
from tests.runtime.cuda.test_video import SHIFTS, random_frame
from tests.simulated import builder_double, faults
from tests.support import assert_same
from tests.test_classifier import assert_own_answers, by_pillow, crops
from trtyolo.media.yuv import Display, YuvFrame
from trtyolo.model.preprocess import Preprocess

CROP = Preprocess("crop")


@pytest.mark.parametrize("size_hw", [(64, 64), (33, 33), (48, 80)])
def test_the_kernel_is_byte_equal_to_pillow(rig, size_hw):
    sizes = [*np.random.default_rng(size_hw).integers(4, 300, (60, 2)).tolist(), size_hw, (1, 1), (1, 9), (540, 960)]
    frames = [noise(*size) for size in sizes]
    frames += [noise(384, 384), noise(90, 120)[10:-5, ::-2, ::-1]]
    for frame, image in zip(frames, by_kernel(frames, size_hw, preprocess=CROP), strict=True):
        np.testing.assert_array_equal(image, by_pillow(frame, size_hw), str(frame.shape))


def test_the_kernel_crops_a_videos_frames_however_they_are_turned(rig):
    random, frames, pictures = np.random.default_rng(0), [], []
    for size_hw in random.integers(8, 200, (32, 2)).tolist():
        turns = (random.random(3) < 0.5).tolist()
        frame, picture = random_frame(random, size_hw, str(random.choice(list(SHIFTS))), 1, False)
        pictures.append((picture.transpose(1, 0, 2) if turns[0] else picture)[:: 1 - 2 * turns[1], :: 1 - 2 * turns[2]])
        frames.append(YuvFrame(frame, Display(pictures[-1].shape[:2], *turns)))
    for picture, image in zip(pictures, by_kernel(frames, (64, 64), preprocess=CROP), strict=True):
        assert np.abs(image.astype(int) - by_pillow(picture, (64, 64))).max() <= 1


def test_a_classifiers_engine_is_probed_run_and_verified(rig, tmp_path):
    stock, images = exports.classifier(tmp_path / "m.onnx"), crops(25)
    options = {"precision": ["fp32", "fp16", "int8"], "calibrate": crops(40), "batch": "1:4:8"}
    built = trtyolo.build(stock, tmp_path, images=images, **options)
    assert all("classes equal the golden decoder's" in str(one.probe) and one.parity for one in built)
    with trtyolo.Classifier(built[0].path) as classify:
        assert_own_answers([*classify(images), *map(classify, images)], images * 2, (64, 64), tmp_path)


@pytest.mark.parametrize(("batch", "options"), [(1, {}), (2, {}), ("n", {"batch": "1:2:4"})])
def test_an_rtdetr_engine_is_probed_and_run(rig, tmp_path, batch, options):
    stock = exports.rtdetr(tmp_path / "m.onnx", batch=batch)
    built = trtyolo.build(stock, tmp_path, precision=["fp32", "fp16"], **options)
    assert all(one.probe.boxes for one in built)
    with trtyolo.Detector(built[0].path) as detect:
        for image, found in zip(IMAGES[:5], detect(IMAGES[:5]), strict=True):
            assert_same(found, by_hand(stock, image), px=0.1, score=1e-3)


def sample_the_nearest(model):
    sample = next(node for node in model.graph.node if node.op_type == "GridSample")
    next(attribute for attribute in sample.attribute if attribute.name == "mode").s = b"nearest"


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(
    ("export", "fault"),
    [
        (exports.rtdetr, sample_the_nearest),
        (exports.classifier, faults.mix_images),
        (exports.classifier, faults.wrong_expectation),
    ],
)
def test_the_probe_catches_a_miscompiled_engine(rig, tmp_path, export, fault, precision):
    with mock.patch.object(builder_double, "miscompile", fault), pytest.raises(trtyolo.ParityError, match="is wrong"):
        trtyolo.build(export(tmp_path / "m.onnx"), tmp_path, precision=precision)
