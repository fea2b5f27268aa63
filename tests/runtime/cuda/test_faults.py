"""Faults while loading and running: each gives a clear error and leaks nothing, which `rig` checks at the end."""

import gc
import itertools
import logging
import resource
import signal
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import TestCase, mock

import numpy as np
import pytest

from tests.runtime.cuda.models import assert_same, frames, with_models
from tests.simulated import tensorrt_double
from tests.simulated.driver import DRIVER_MISMATCH, LAUNCH_FAILED, OUT_OF_MEMORY
from trtyolo import Detector, TrtyoloError
from trtyolo.demo.scenes import scene
from trtyolo.engine.backend import logger_of
from trtyolo.runtime.cuda.driver import CudaGraph, bindings, new_stream, on_device
from trtyolo.runtime.cuda.kernel import LetterboxKernel
from trtyolo.runtime.cuda.network import Network


def test_a_tensorrt_that_cannot_start_cuda_says_why(rig, model):
    on_device(0)
    with rig.failing("cuInit", DRIVER_MISMATCH), pytest.raises(TrtyoloError, match=r"TensorRT .* did not start .*803"):
        model.on_gpu(rig)


@pytest.mark.parametrize("moment", ["Deserializing", "Updating the context"])
def test_ctrl_c_that_lands_in_tensorrts_logger_ends_the_load(rig, model, moment):
    def log(severity, message):
        if message == moment:
            signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with mock.patch.object(logger_of(tensorrt_double), "log", log), pytest.raises(KeyboardInterrupt):
        model.on_gpu(rig)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@with_models("dynamic")
@pytest.mark.parametrize("room_for", range(4))
def test_no_memory_for_an_execution_context_says_so(rig, model, room_for):
    calls, create = itertools.count(), tensorrt_double.ICudaEngine.create_execution_context

    def until_full(plan, strategy):
        if next(calls) < room_for:
            return create(plan, strategy)
        return tensorrt_double._log(plan._logger, "ERROR", "Error Code 2: OutOfMemory (no further information)")

    full = mock.patch.object(tensorrt_double.ICudaEngine, "create_execution_context", until_full)
    with full, pytest.raises(TrtyoloError) as kept:
        model.on_gpu(rig)
    rig.assert_clean()
    kept.match("Out of GPU memory")


def test_no_memory_for_a_graph_only_warns(rig, model):
    with rig.failing("cuGraphInstantiateWithFlags", OUT_OF_MEMORY), TestCase().assertLogs("trtyolo") as logged:
        model.on_gpu(rig, slots=1).close()
    assert "without a CUDA graph: Out of GPU or pinned memory" in logged.output[0]


@with_models("dynamic")
@pytest.mark.parametrize("function", ["cuMemAlloc_v2", "cuMemHostAlloc"])
def test_a_buffer_that_cannot_grow_fails_one_frame_whose_kept_error_holds_no_memory(rig, model, function):
    small, large = frames(1)[0], np.zeros((3000, 3100, 3), np.uint8)
    with model.detector(rig) as detect, rig.failing(function, OUT_OF_MEMORY):
        before, failed, after = [detect.submit(image) for image in (small, large, small)]
    rig.assert_clean()
    assert "Out of GPU or pinned memory" in str(failed.exception())
    assert_same([before.result(), after.result()], model.on_cpu([small] * 2))


@with_models("dynamic")
@pytest.mark.parametrize(
    ("function", "count"),
    [("cuLaunchKernel", 2), ("cuLaunchHostFunc", 2), ("cuGraphLaunch", 1), ("cuStreamSynchronize", 1)],
)
def test_a_failed_launch_captured_or_not_is_an_error_and_the_slot_serves_again(rig, model, function, count):
    uncaptured = count == 2
    with mock.patch.object(Network, "is_capturable", return_value=not uncaptured):
        images, executor = frames(count), model.on_gpu(rig, slots=1)
    with rig.failing(function, LAUNCH_FAILED), pytest.raises(TrtyoloError, match=r"CUDA failed|could not run it"):
        executor.submit(images, model.settings()).result()
    assert_same(executor.submit(images, model.settings()).result(), model.on_cpu(images))


def test_a_capture_that_is_spoiled_outside_the_engine_only_warns(rig, model):
    def allocating_first(kernel, *arguments):
        status, address = bindings("driver").cuMemAlloc(1)
        if not status:
            bindings("driver").cuMemFree(address)
        enqueue(kernel, *arguments)

    enqueue, images = LetterboxKernel.enqueue, frames(1)
    spoiling = mock.patch.object(LetterboxKernel, "enqueue", allocating_first)
    with spoiling, TestCase().assertLogs("trtyolo", logging.WARNING) as logged:
        executor = model.on_gpu(rig, slots=1)
    assert "without a CUDA graph" in logged.output[0]
    assert_same(executor.submit(images, model.settings()).result(), model.on_cpu(images))


def test_the_end_of_one_threads_capture_lets_no_collection_into_anothers(rig):
    first_began, second_began, collecting = threading.Event(), threading.Event(), []

    def capture(enqueue):
        with on_device(0):
            stream = new_stream()
            CudaGraph(enqueue, stream).close()
            del stream

    def first():
        first_began.set()
        second_began.wait(0.3)  # Right code passes however long this is; the pause only gives wrong code its chance.

    def second():
        second_began.set()
        earlier.result()
        collecting.append(gc.isenabled())

    with ThreadPoolExecutor(1) as pool:
        earlier = pool.submit(capture, first)
        first_began.wait()
        capture(second)
    assert collecting == [False] and gc.isenabled()


@pytest.mark.parametrize("kept", [0, 0.5], ids=["empty", "cut short"])
def test_a_plan_that_is_not_whole_says_how_to_rebuild_it(rig, model, tmp_path, kept):
    engine, path = rig.engine(model.path), tmp_path / "m.engine"
    engine.save(path)
    path.write_bytes(engine.plan[: int(kept * len(engine.plan))])
    with pytest.raises(TrtyoloError, match=r"(?s)it is damaged.*trtyolo build"):
        Detector(path)


def run_long(rig, model):
    """How many frames had each count of boxes, and the growth of Python's blocks, resident bytes and CUDA's objects."""

    def run(count):
        found = itertools.chain(
            (detect(image) for _ in range(count * 8 // 10)),
            (detect.submit(image).result() for _ in range(count // 10)),
            detect.stream(itertools.repeat(image, count // 10)),
        )
        return Counter(map(len, found))

    def held():
        gc.collect()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return sys.getallocatedblocks(), pages * resource.getpagesize(), rig.driver.sim_resources()

    image = scene(0, (96, 96), count=1).image
    with model.detector(rig) as detect:
        detect([image] * 2)  # From here on each slot gives its last result again.
        rig.driver.sim_discard_work(1)
        run(2000)
        before, counts, after = held(), run(100_000), held()
    rig.assert_clean()
    return counts, [late - early for early, late in zip(before, after, strict=True)]


def test_a_hundred_thousand_frames_hold_memory_flat(worker, model):
    with worker.another() as fresh:
        counts, (blocks, resident, resources) = fresh.call(run_long, model=model)
    assert counts == {1: 100_000}
    assert blocks < 2000 and resident < 2_000_000 and resources == 0
