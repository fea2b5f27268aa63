"""`Detector` on a GPU: threads, futures, streams and frames on the device. `tests/gpu` runs these too."""

import asyncio
import signal
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from unittest import mock

import numpy as np
import pytest

from tests.runtime.cuda.models import assert_same, frames, with_models
from tests.runtime.cuda.producer import GpuArray, Producer
from trtyolo import TrtyoloError
from trtyolo.golden.restore import restore


def alike(count):
    """Pictures of one size whose boxes all differ."""
    return [np.roll(frames(1)[0], 40 * step, axis=1) for step in range(count)]


@with_models("single", "dynamic", "static")
def test_threads_with_their_own_thresholds_share_one_detector(rig, model):
    images = frames(6)
    choices = [{"iou": 1.0}, {}, {"classes": (0, 1, 2)}, {"max_det": 2}, {"conf": 0.9}, {}]

    def work(image, choice):
        return [detect(image, **choice), detect.submit(image, **choice).result(), *detect.stream([image], **choice)]

    with model.detector(rig) as detect, ThreadPoolExecutor(6) as pool:
        for image, choice, found in zip(images, choices, pool.map(work, images, choices), strict=True):
            assert_same(found, model.on_cpu([image], **choice) * 3)


@with_models("dynamic")
def test_futures_are_settled_with_nobody_asking_and_after_close(rig, model):
    async def gathered():
        return await asyncio.gather(*map(detect.submit, images))

    images = frames(6)
    with model.detector(rig) as detect:
        unasked = [detect.submit(image) for image in images]
        assert not wait(unasked).not_done
        awaited, late = asyncio.run(gathered()), [detect.submit(image) for image in images]
    found = [future.result(timeout=0) for future in unasked + late]
    assert_same(found + awaited, model.on_cpu(images) * 3)


@with_models("single", "dynamic")
def test_a_signal_handler_may_close_the_detector_in_the_middle_of_a_frame(rig, model):
    def interrupted(*arguments):
        signal.raise_signal(signal.SIGUSR1)
        return restore(*arguments)

    (image,) = frames(1)
    expected, detect = model.on_cpu([image]), model.detector(rig)
    usual = signal.signal(signal.SIGUSR1, lambda *_: detect.close())
    try:
        with mock.patch("trtyolo.runtime.executor.restore", interrupted):
            assert_same([detect(image)], expected)
    finally:
        signal.signal(signal.SIGUSR1, usual)
    with pytest.raises(TrtyoloError, match="closed"):
        detect(image)
    for thread in threading.enumerate():
        if thread.name == "trtyolo-closing":
            thread.join()


@with_models("single", "dynamic")
def test_a_source_may_reuse_one_buffer_on_the_host_or_the_gpu(rig, model):
    images = alike(6)
    expected, buffer = model.on_cpu(images), np.empty_like(images[0])
    with Producer() as producer, model.detector(rig) as detect:
        array = producer.array(buffer)
        for run in detect, detect.stream:
            assert_same(list(run(np.copyto(buffer, image) or buffer for image in images)), expected)
            assert_same(list(run(producer.overwrite(array, image) for image in images)), expected)


def test_a_gpu_frame_is_read_only_after_its_producer_has_written_it(rig, model):
    images = frames(3)
    with Producer() as producer, model.detector(rig) as detect:
        assert_same([detect(producer.array(image)) for image in images], model.on_cpu(images))


@with_models("dynamic")
def test_gpu_frames_may_be_views_or_batches_and_share_a_batch_with_host_frames(rig, model):
    image, stack = frames(1)[0], np.stack(alike(3))
    views = [lambda a: a[20:-30, 50:], lambda a: a[::-1, ::-2], lambda a: a[..., ::-1]]
    with Producer() as producer, model.detector(rig) as detect:
        whole, planar = producer.array(image), producer.array(image.transpose(2, 0, 1))
        given = [image, *map(whole.viewed, views), planar.viewed(lambda a: a.transpose(1, 2, 0)), image[::-1]]
        assert_same(detect(given), model.on_cpu([image, *(view(image) for view in views), image, image[::-1]]))
        assert_same(detect(producer.array(stack)), model.on_cpu(stack))
        assert [frame.image for frame, _ in detect.stream([whole]).with_frames()] == [whole]


@with_models("dynamic")
def test_a_producer_is_asked_on_the_thread_that_gave_the_frame(rig, model):
    askers, export = [], GpuArray.__dlpack__

    def noting(array, *, stream):
        askers.append(threading.current_thread())
        return export(array, stream=stream)

    with Producer() as producer, model.detector(rig) as detect, mock.patch.object(GpuArray, "__dlpack__", noting):
        arrays = [producer.array(image) for image in alike(4)]
        assert len([*detect.stream(arrays), *wait(map(detect.submit, arrays)).done]) == 8
    assert askers == [threading.current_thread()] * 8


def test_a_gpu_array_that_is_no_frame_is_refused_and_spoils_nothing(rig, model):
    images = frames(1)
    bad = {"permute": images[0].transpose(2, 0, 1), "float32 values": images[0] / np.float32(255)}
    with Producer() as producer, model.detector(rig) as detect:
        for message, values in bad.items():
            with pytest.raises(TrtyoloError, match=message):
                detect(producer.array(values))
        refusing = mock.patch.object(GpuArray, "__dlpack__", side_effect=BufferError("requires gradient"))
        with refusing, pytest.raises(TrtyoloError, match="requires gradient"):
            detect(producer.array(images[0]))
        assert_same([detect(producer.array(images[0]))], model.on_cpu(images))


def test_closing_waits_for_a_producer_that_is_handing_over_a_frame(rig, model):
    asked, go_on, export = threading.Event(), threading.Event(), GpuArray.__dlpack__

    def held_up(array, *, stream):
        asked.set()
        go_on.wait()
        return export(array, stream=stream)

    executor = model.on_gpu(rig)
    with Producer() as producer, mock.patch.object(GpuArray, "__dlpack__", held_up), ThreadPoolExecutor(2) as pool:
        array = producer.array(frames(1)[0])
        borrowing = pool.submit(executor.scheduler.pixels, array)
        asked.wait()
        # Right code passes however long this is; the pause only gives wrong code its chance.
        overtook = wait([closing := pool.submit(executor.close)], timeout=0.3).done
        go_on.set()
        assert not overtook and borrowing.exception() is None and closing.exception() is None
        with pytest.raises(TrtyoloError, match="closed"):
            executor.scheduler.pixels(array)
