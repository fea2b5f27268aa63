"""`submit` and `stream`, on the CPU."""

import _thread
import asyncio
import gc
import itertools
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import cache

import cv2
import numpy as np
import pytest

from tests.support import assert_same, run_stock
from tests.videos import Camera, picture, write_video
from trtyolo import Detector, TrtyoloError
from trtyolo.demo import MODEL
from trtyolo.golden import decode_yolo_output
from trtyolo.media.images import load_image


@pytest.fixture(scope="module", params=[1, "1:2:3"])
def detect(request):
    with Detector(MODEL, "cpu", batch=request.param) as detector:
        yield detector


@cache
def golden(index):
    return decode_yolo_output(run_stock(MODEL, picture(index)), picture(index).shape)


def assert_pictures(results, indices):
    for found, index in zip(results, indices, strict=True):
        assert len(found)
        assert_same(found, golden(index), px=0.1)


def ours(name="trtyolo-reader"):
    return [thread for thread in threading.enumerate() if thread.name.startswith(name)]


def test_futures_work_with_callbacks_as_completed_and_gather(detect):
    async def gathered():
        return await asyncio.gather(*(detect.submit(picture(index)) for index in range(6)))

    nested, called = [], threading.Event()
    futures = [detect.submit(picture(index)) for index in range(6)]
    futures[-1].add_done_callback(lambda _: (nested.append(detect.submit(picture(0)).result()), called.set()))
    assert set(as_completed(futures)) == set(futures) and called.wait()
    assert not futures[0].cancel()
    assert_pictures([future.result() for future in futures] + nested, [*range(6), 0])
    assert_pictures(asyncio.run(gathered()), range(6))


def test_many_threads_share_one_detector(detect):
    with ThreadPoolExecutor(6) as pool:
        assert_pictures(pool.map(detect, map(picture, range(12))), range(12))


def test_every_kind_of_source_comes_in_order_with_its_frame_and_origin(detect, tmp_path):
    cv2.imwrite(str(tmp_path / "a.png"), picture(7))
    clip = write_video(tmp_path / "b.avi", 5)
    pairs = list(detect.stream([picture(8), tmp_path, f"{tmp_path}/*.png"]).with_frames())
    order = [8, 7, *range(5), 7]
    assert_pictures([found for _, found in pairs], order)
    assert all(np.array_equal(frame.image, picture(index)) for (frame, _), index in zip(pairs, order, strict=True))
    origins = [(frame.source, frame.index, frame.fps) for frame, _ in pairs]
    assert origins[:7] == [(None, 0, None), (str(tmp_path / "a.png"), 1, None), *((str(clip), i, 25) for i in range(5))]
    assert_pictures(detect(clip), range(5))


@pytest.mark.parametrize("live", [False, True])
def test_an_iterable_may_reuse_one_buffer(detect, live):
    def reusing():
        buffer = np.empty_like(picture(0))
        for index in range(10):
            buffer[...] = picture(index)
            yield buffer
        buffer.fill(0)

    pairs = list(detect.stream(reusing(), live=live).with_frames())
    assert_pictures([found for _, found in pairs], [frame.index for frame, _ in pairs])
    assert all(np.array_equal(frame.image, picture(frame.index)) for frame, _ in pairs)
    assert_pictures(detect.stream(reusing()), range(10))
    assert_pictures(detect(reusing()), range(10))


def test_a_blocked_source_holds_back_no_result(detect):
    all_seen, results = threading.Event(), []

    def blocking():
        yield from map(picture, range(4))
        all_seen.wait()

    for found in detect.stream(blocking()):
        results.append(found)
        if len(results) == 4:
            all_seen.set()
    assert_pictures(results, range(4))


def test_a_slow_caller_loses_no_frame_and_the_reader_stays_close(detect):
    read, leads = [], []
    for seen, _ in enumerate(detect.stream(read.append(index) or picture(0) for index in range(25)), 1):
        time.sleep(0.02)
        leads.append(len(read) - seen)
    # Two slots, the next batch, and the frame in the reader's hand.
    assert len(leads) == 25 and 0 < max(leads) <= 3 * detect.description.batch.largest + 1


def test_a_live_source_gives_its_newest_frame_and_counts_the_rest(detect, monkeypatch):
    busy, sent = threading.Event(), threading.Event()

    def filming():
        yield picture(0)
        busy.wait()
        yield from map(picture, range(1, 9))
        sent.set()

    monkeypatch.setattr(cv2, "VideoCapture", camera := Camera(filming()))
    stream = detect.stream(0, reconnect=False)
    pairs = stream.with_frames()
    first = next(pairs)
    busy.set()
    sent.wait()
    last = next(pairs)
    assert (last[0].source, last[0].index, last[0].live, stream.dropped) == ("camera 0", 8, True, 7)
    assert_pictures([first[1], last[1]], [0, 8])
    with pytest.raises(TrtyoloError, match="camera 0 stopped after 9 frames"):
        next(pairs)
    assert camera.released


def test_a_camera_can_be_told_to_drop_nothing_and_is_released_on_leaving(detect, monkeypatch):
    monkeypatch.setattr(cv2, "VideoCapture", camera := Camera(itertools.cycle(map(picture, range(5)))))
    assert_pictures(itertools.islice(detect.stream(0, live=False), 10), [*range(5)] * 2)
    assert camera.released and not ours()
    with pytest.raises(TrtyoloError, match="Cannot open camera 3"):
        next(detect.stream(3))


def test_a_bad_frame_is_raised_in_its_place_or_handed_over_and_passed(detect, tmp_path):
    source = [picture(0), picture(1), None, tmp_path / "gone.mp4", tmp_path / "*.png", picture(2)]
    stream, errors = detect.stream(source), []
    assert_pictures([next(stream), next(stream)], [0, 1])
    with pytest.raises(TrtyoloError, match="is None"):
        next(stream)
    assert not ours() and list(stream) == []
    assert_pictures(detect.stream(source, on_error=errors.append), range(3))
    assert [str(error)[:15] for error in errors] == ["The image is No", "Cannot read the", "Found no images"]


def test_the_sources_own_exception_follows_the_frames_before_it(detect):
    def failing():
        yield from map(picture, range(3))
        raise ZeroDivisionError

    results = []
    with pytest.raises(ZeroDivisionError):
        results.extend(detect.stream(failing(), on_error=print))
    assert_pictures(results, range(3))


def test_break_close_and_ctrl_c_leave_no_thread(detect):
    for _ in detect.stream(itertools.repeat(picture(0))):
        assert ours()
        break
    assert not ours()
    with detect.stream(itertools.repeat(picture(0))) as named:
        next(named)
    assert not ours()

    def interrupting():
        yield picture(0)
        _thread.interrupt_main()
        yield from itertools.repeat(picture(0))

    with pytest.raises(KeyboardInterrupt):
        for _ in detect.stream(interrupting()):
            pass
    assert not ours()
    assert_pictures([detect(picture(1))], [1])


def test_frames_cannot_be_asked_for_once_they_have_been_let_go(detect):
    with detect.stream([picture(0)] * 2) as stream, pytest.raises(TrtyoloError, match="with_frames"):
        next(stream)
        stream.with_frames()


def test_closing_stops_every_thread_and_a_stream_says_so():
    before = set(ours("trtyolo"))
    with Detector(MODEL, "cpu") as detector:
        stream, future = detector.stream(itertools.repeat(picture(0))), detector.submit(picture(1))
        next(stream)
    assert set(ours("trtyolo")) <= before
    assert_pictures([future.result(timeout=0)], [1])
    for use in stream.__next__, lambda: detector.submit(picture(0)), lambda: detector.stream([]), lambda: detector([]):
        with pytest.raises(TrtyoloError, match="closed"):
            use()


class Tensor:
    def __init__(self, array, device=(1, 0)):
        self._array, self._device, self.shape = array, device, array.shape

    def __iter__(self):
        return map(Tensor, self._array)

    def __dlpack_device__(self):
        return self._device

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)


def test_a_cpu_tensor_is_an_array_and_a_gpu_one_is_refused(detect):
    stack = np.stack([picture(0), picture(1)])
    assert_pictures([detect(Tensor(picture(2))), *detect(Tensor(stack))], [2, 0, 1])
    with pytest.raises(TrtyoloError, match="is on cuda:1, but this Detector runs on the CPU"):
        detect(Tensor(picture(0), device=(2, 1)))


PROGRAM = """
import gc, itertools, os, threading, time, numpy, trtyolo, trtyolo.demo
detect, image = trtyolo.Detector(trtyolo.demo.MODEL, "cpu"), numpy.zeros((9, 9, 3), "u1")
stream = detect.stream(itertools.repeat(image))
next(stream)
if not (child := os.fork()):
    for use in lambda: detect(image), lambda: detect.submit(image), lambda: next(stream):
        try:
            use()
        except trtyolo.TrtyoloError as error:
            print("spawn" in str(error), flush=True)
    detect.close()
    del detect, stream
    gc.collect()
    os._exit(0)
os.waitpid(child, 0)
next(stream)

def after_the_main_thread():
    threading.main_thread().join()
    detect.submit(image).add_done_callback(lambda future: print(len(future.result())))

threading.Thread(target=after_the_main_thread).start()
"""


def test_a_forked_child_gets_errors_and_the_parent_exits_in_silence_with_work_under_way():
    ended = subprocess.run([sys.executable, "-Wignore", "-c", PROGRAM], capture_output=True, text=True, timeout=300)
    assert (ended.returncode, ended.stdout.split(), ended.stderr) == (0, ["True"] * 3 + ["0"], "")


CLOSED_BY_A_SIGNAL = """
import signal, threading, numpy, trtyolo, trtyolo.demo
detect = trtyolo.Detector(trtyolo.demo.MODEL, "cpu")
signal.signal(signal.SIGUSR1, lambda *_: detect.close())

class Interrupting(list):
    def append(self, callback):  # Called with the future's lock held.
        detect.executor._running.release()
        signal.raise_signal(signal.SIGUSR1)

detect.executor._running = threading.Semaphore(0)  # So that the future is still pending below.
later = detect.submit(numpy.zeros((9, 9, 3), "u1"))
later._done_callbacks = Interrupting()
later.add_done_callback(print)
print(len(later.result()))
"""


def test_a_signal_handler_may_close_the_detector_while_a_future_is_locked():
    ended = subprocess.run([sys.executable, "-c", CLOSED_BY_A_SIGNAL], capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stdout.split(), ended.stderr) == (0, ["0"], "")


def test_submitting_inside_an_event_loop_never_waits_for_the_network_or_a_file(detect, tmp_path, monkeypatch):
    cv2.imwrite(str(path := tmp_path / "a.png"), picture(7))
    readers = []

    def noting(source):
        readers.extend([threading.current_thread()] * isinstance(source, str))
        return load_image(source)

    async def crowded():
        buffer, futures = np.empty_like(picture(0)), []
        detect.executor._running = threading.Lock()
        with detect.executor._running:  # No batch can end, so a submit that waited for one would never return.
            for index in range(15):
                buffer[...] = picture(index % 5)
                futures.append(detect.submit(buffer))
            futures += [detect.submit(path), detect.submit(tmp_path / "gone.png")]
            await asyncio.sleep(0.01)
            assert not any(future.done() for future in futures)
        return await asyncio.gather(*futures, return_exceptions=True)

    monkeypatch.setattr("trtyolo.runtime.scheduler.load_image", noting)
    *found, missing = asyncio.run(crowded())
    assert_pictures(found, [*range(5)] * 3 + [7])
    assert "Cannot read the image" in str(missing)
    assert readers and threading.current_thread() not in readers


def test_a_stream_or_a_future_outlives_the_last_reference_to_its_detector():
    stream, future = Detector(MODEL, "cpu").stream(map(picture, range(3))), Detector(MODEL, "cpu").submit(picture(3))
    gc.collect()
    assert_pictures([*stream, future.result()], range(4))
