"""What a caller can see. `tests/gpu` runs these on a real GPU too."""

import ctypes
import gc
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import cv2
import numpy as np
import pytest

from tests.runtime.cuda.models import Model, assert_same, frames, with_models
from trtyolo import TrtyoloError
from trtyolo.core.gpu import gpu_count
from trtyolo.runtime.cuda.driver import PrimaryContext
from trtyolo.runtime.cuda.executor import CudaExecutor


def results(jobs):
    """Read last first, and returned in order."""
    return [found for batch in reversed([job.result() for job in reversed(jobs)]) for found in batch]


@with_models("single", "classic")
def test_results_equal_the_cpu_executors(rig, model):
    images, executor = frames(6), model.on_gpu(rig)
    found = [executor.submit([image], model.settings()).result()[0] for image in images]
    assert_same(found, model.on_cpu(images))


@with_models("fp16")
def test_an_fp16_engine_finds_what_the_cpu_finds(rig, model):
    images = frames(2)
    executor = model.on_gpu(rig)
    found = results([executor.submit([image], model.settings(conf=0.5)) for image in images])
    assert_same(found, model.on_cpu(images, conf=0.5), pixels=2, score=0.02)


@pytest.mark.parametrize("slots", [1, 3])
def test_three_rings_of_jobs_from_each_of_two_threads_read_in_reverse_get_their_own_boxes(rig, model, slots):
    images, executor = frames(6 * slots), model.on_gpu(rig, slots=slots)
    together = threading.Barrier(2)

    def work(mine):
        together.wait()
        return results([executor.submit([image], model.settings()) for image in mine])

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(work, [images[: 3 * slots], images[3 * slots :]])
    assert_same(first + second, model.on_cpu(images))


@with_models("static", "dynamic", "dynamic from two")
def test_an_images_boxes_depend_on_neither_its_slot_nor_its_neighbours(rig, model):
    images, executor = frames(6), model.on_gpu(rig)
    expected, rng = model.on_cpu(images), np.random.default_rng(0)
    counts = np.minimum([1, 4, 2, 3, 3, 1, 1, 2, 4], model.description.batch.largest)
    batches = [rng.choice(len(images), count) for count in counts]
    jobs = [executor.submit([images[index] for index in batch], model.settings()) for batch in batches]
    assert_same(results(jobs), [expected[index] for index in np.concatenate(batches)])


@with_models("dynamic")
def test_each_job_has_its_own_thresholds(rig, model):
    images, executor = [scene := frames(1)[0], scene[::-1]], model.on_gpu(rig, slots=1)
    some_class = int(model.on_cpu(images)[0].class_id[0])
    choices = [{}, {"classes": (some_class,)}, {"iou": 1.0}, {"max_det": 1}, {}]
    expected = [model.on_cpu(images, **choice) for choice in choices]
    assert len({len(batch[0]) for batch in expected}) >= 3
    jobs = [executor.submit(images, model.settings(**choice)) for choice in choices]
    for job, batch in zip(jobs, expected, strict=True):
        assert_same(job.result(), batch)


def test_a_frame_may_be_overwritten_as_soon_as_it_is_submitted(rig, model):
    (image,), executor = frames(1), model.on_gpu(rig)
    expected = model.on_cpu([image])
    job = executor.submit([image], model.settings())
    image.fill(0)
    assert_same(job.result(), expected)


@with_models("small top-k")
def test_flagged_frames_are_finished_on_the_host(rig, model):
    images = [np.zeros((90, 160, 3), np.uint8), *frames(3)]
    executor = model.on_gpu(rig, slots=1)
    found = results([executor.submit(batch, model.settings()) for batch in (images, images[::-1])])
    assert not found[0].host_finished and any(one.host_finished for one in found)
    assert_same(found, model.on_cpu(images + images[::-1]))


@pytest.fixture(params=["yolo26n-seg", "yolov8n-pose"])
def task_model(request, corpus, tmp_path):
    return Model(corpus / f"trained/{request.param}.onnx", tmp_path / "task.onnx", size=256, batch="1:2:2")


def test_masks_and_keypoints_survive_the_reuse_of_their_slot(rig, task_model, corpus):
    images = [cv2.imread(str(path)) for path in sorted((corpus / "coco/val").glob("*.jpg"))[:6]]
    executor = task_model.on_gpu(rig, slots=1)
    found = results([executor.submit(images[start : start + 2], task_model.settings()) for start in (0, 2, 4)])
    executor.close()
    assert all(one.masks is not None or one.keypoints is not None for one in found)
    assert_same(found, task_model.on_cpu(images))


def test_a_result_can_be_read_twice(rig, model):
    images = frames(1)
    job = model.on_gpu(rig).submit(images, model.settings())
    assert_same(job.result() + job.result(), model.on_cpu(images) * 2)
    assert job.done()


def test_closing_keeps_the_results_in_flight_and_refuses_new_frames(rig, model):
    images, executor = frames(2), model.on_gpu(rig)
    jobs = [executor.submit([image], model.settings()) for image in images]
    executor.close()
    executor.close()
    assert_same(results(jobs), model.on_cpu(images))
    with pytest.raises(TrtyoloError, match="closed"):
        executor.submit(images[:1], model.settings())


def test_two_executors_work_side_by_side_on_any_device(rig, model):
    images = frames(4)
    executors = [model.on_gpu(rig), model.on_gpu(rig, gpu=gpu_count() - 1)]
    jobs = [executors[index % 2].submit([image], model.settings()) for index, image in enumerate(images)]
    closer = threading.Thread(target=executors[0].close)
    closer.start()
    closer.join()
    assert_same(results(jobs), model.on_cpu(images))


def test_a_missing_device_is_named(rig, model):
    with pytest.raises(TrtyoloError, match="no cuda:99"):
        model.on_gpu(rig, gpu=99)


def test_a_damaged_plan_says_how_to_rebuild_it(rig, model):
    with pytest.raises(TrtyoloError, match=r"(?s)could not load it.*trtyolo build"):
        CudaExecutor(replace(rig.engine(model.path), plan=b"not a plan" * 20))


def test_a_plan_with_another_engines_description_is_refused(rig, model):
    with pytest.raises(TrtyoloError, match="belongs to another engine"):
        CudaExecutor(replace(rig.engine(model.path), network_name="trtyolo:0"))


_left_open = []


def abandon(rig, model):
    executor = model.on_gpu(rig)
    _left_open.extend([executor, executor.submit(frames(1), model.settings())])
    executor.submit(frames(1), model.settings())


def interrupt_before_a_pop(rig, model):
    executor = model.on_gpu(rig)
    with mock.patch.object(PrimaryContext, "__exit__", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        executor.submit(frames(1), model.settings())


def abandon_in_a_daemon_thread(rig, model):
    executor, running = model.on_gpu(rig), threading.Event()

    def work():
        while True:
            try:
                executor.submit(frames(1), model.settings()).result()
            except TrtyoloError:
                return
            running.set()

    threading.Thread(target=work, daemon=True).start()
    running.wait()


def use_in_a_forked_child(rig, model):
    images, executor = frames(1), model.on_gpu(rig)
    job = executor.submit(images, model.settings())
    if not (child := os.fork()):
        for use in job.result, lambda: executor.submit(images, model.settings()), gpu_count:
            with pytest.raises(TrtyoloError, match="spawn"):
                use()
        executor.close()
        del executor, job, use
        gc.collect()
        # Python's own clean-up runs in full; ONNX Runtime's C exit handlers, which hang in a fork, do not.
        libc = ctypes.CDLL(None)
        libc.on_exit(libc._exit, None)
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
    assert_same(job.result(), model.on_cpu(images))


@pytest.mark.parametrize(
    "program", [abandon, interrupt_before_a_pop, abandon_in_a_daemon_thread, use_in_a_forked_child]
)
def test_the_process_exits_in_silence_without_a_close(worker, model, program):
    with worker.another() as fresh:
        fresh.call(program, model=model)
        assert fresh.exit() == (0, "")
