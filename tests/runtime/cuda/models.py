"""Models, frames and the CPU executor's answers, for the tests on a simulated GPU and on a real one."""

import functools
import weakref
from typing import NamedTuple

import numpy as np
import onnx
import pytest

import trtyolo
from trtyolo.demo import MODEL
from trtyolo.demo.scenes import scene
from trtyolo.model.thresholds import Thresholds
from trtyolo.runtime.cpu import CpuExecutor
from trtyolo.runtime.cuda.executor import CudaExecutor
from trtyolo.runtime.executor import Settings
from trtyolo.runtime.scheduler import Request, Scheduler

SIZES = [(480, 640), (200, 150), (1080, 1920), (333, 777), (640, 480), (96, 96)]
VARIANTS = {
    "single": {},
    "static": {"batch": 4},
    "dynamic": {"batch": "1:2:4"},
    "wide": {"batch": "1:6:8", "size": 96},
    "dynamic from two": {"batch": "2:2:3"},
    "classic": {"classic": True},
    "fp16": {"precision": "fp16"},
    "one canvas": {"fit": "16:9", "batch": 2},
    "three canvases": {"fit": ["16:9", "4:3", "3:4"], "batch": "1:2:4"},
    "any canvas": {"fit": "any", "batch": "1:2:2", "classic": True},
    "small top-k": {"top_k": 16, "batch": "1:2:4"},
}


@functools.cache
def _frame(seed):
    return scene(seed, SIZES[seed % len(SIZES)]).image


def frames(count):
    """Scenes that all differ, in a mix of sizes."""
    return [_frame(seed).copy() for seed in range(count)]


class Batches:
    """An executor under its scheduler, for tests that say just which frames share a batch."""

    def __init__(self, executor):
        self.executor, self.scheduler = executor, Scheduler(executor)
        self.run, self.close = self.scheduler.run, self.scheduler.close
        weakref.finalize(self, self.scheduler.close)

    def submit(self, frames, settings):
        """Starts the frames together, once a slot is free."""
        scheduler, requests = self.scheduler, [Request(frame, settings) for frame in frames]
        scheduler.require_open()
        scheduler._queue += requests
        while not all(request.started or request.outcome is not None for request in requests):
            scheduler._turn(scheduler._claim_next, requests[-1])
        return Job(self, requests)


class Job(NamedTuple):
    batches: Batches
    requests: list

    def result(self):
        return [self.batches.scheduler.result(request) for request in self.requests]

    def done(self):
        return self.requests[-1].outcome is not None


class Model:
    def __init__(self, stock, path, **options):
        self.description = trtyolo.convert(stock, path, **{"top_k": 256, **options})
        self.path = path

    def settings(self, **thresholds):
        return Settings.of(self.description, Thresholds(**thresholds))

    def on_gpu(self, rig, **options):
        return Batches(CudaExecutor(rig.engine(self.path), **options))

    def detector(self, rig, device="cuda:0", **options):
        plan = self.path.with_suffix(".engine")
        rig.engine(self.path).save(plan)
        return trtyolo.Detector(plan, device, **options)

    def on_cpu(self, images, **thresholds):
        """What each image gives when it runs alone."""
        scheduler = Scheduler(CpuExecutor(onnx.load(self.path), self.description, self.path.name))
        return [scheduler.run(image, self.settings(**thresholds)) for image in images]


@pytest.fixture(scope="session")
def variants(tmp_path_factory):
    """Converts the demo model, once for each variant that a test names."""
    return functools.cache(lambda name: Model(MODEL, tmp_path_factory.mktemp("model") / "demo.onnx", **VARIANTS[name]))


@pytest.fixture
def model(request, variants):
    return variants(getattr(request, "param", "single"))


def with_models(*names):
    return pytest.mark.parametrize("model", names, indirect=True)


def assert_same(found, expected, pixels=0.1, score=1e-3):
    """The margins are for a real GPU, which sums in another order and so may swap near-equal scores."""
    assert sum(map(len, expected)), "nothing to compare"
    for ours, theirs in zip(found, expected, strict=True):
        assert (len(ours), ours.image_hw) == (len(theirs), theirs.image_hw)
        if not len(ours):
            continue
        nearest = np.abs(theirs.xyxy[:, None] - ours.xyxy).max(axis=2).argmin(axis=1)
        ours = ours[nearest]
        np.testing.assert_allclose(ours.xyxy, theirs.xyxy, atol=pixels)
        np.testing.assert_allclose(ours.confidence, theirs.confidence, atol=score)
        np.testing.assert_array_equal(ours.class_id, theirs.class_id)
        if theirs.keypoints is not None:
            np.testing.assert_allclose(ours.keypoints, theirs.keypoints, atol=pixels)
        if theirs.masks is not None:
            assert (ours.mask & theirs.mask).sum() > 0.99 * (ours.mask | theirs.mask).sum()
