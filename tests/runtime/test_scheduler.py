"""Which frames share a batch, on an executor whose batches end when the test says."""

import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from trtyolo import TrtyoloError
from trtyolo.model.options import Batch
from trtyolo.runtime.scheduler import Scheduler

POISON = 255


class HeldSlot:
    """A frame is an image of one number, and its result is that number with its settings."""

    def __init__(self, executor):
        self._executor, self._in_use = executor, threading.Lock()

    def start(self, frames, settings):
        numbers = [int(frame[0, 0, 0]) for frame in frames]
        if POISON in numbers:
            raise TrtyoloError("poison")
        assert self._in_use.acquire(blocking=False), "a slot was started while it held a batch"
        self._executor.batches.append(numbers)
        self._answers = list(zip(numbers, settings, strict=True))

    def finish(self):
        self._executor.released.wait()
        time.sleep(0)
        self._in_use.release()
        return self._answers

    def run(self, frame, settings):
        self.start([frame], [settings])
        return self.finish()[0]


class HeldExecutor:
    def __init__(self):
        self.batches, self.released, self.closed = [], threading.Event(), 0
        self.slots, self.description = (
            [HeldSlot(self), HeldSlot(self)],
            SimpleNamespace(is_classifier=False, batch=Batch(1, 1, 4), sizes=[(32, 32)]),
        )

    def close(self):
        assert not any(slot._in_use.locked() for slot in self.slots)
        self.closed += 1


def frame(number):
    return np.full((1, 1, 3), number, np.uint8)


@pytest.fixture
def executor():
    return HeldExecutor()


@pytest.fixture
def scheduler(executor):
    return Scheduler(executor)


def add(scheduler, numbers, **options):
    return [scheduler.add(frame(number), None, borrowed=False, **options) for number in numbers]


def until(condition):
    while not condition():
        time.sleep(0.001)


def test_a_frame_starts_at_once_while_a_slot_is_free_and_later_ones_share_a_batch(scheduler, executor):
    requests = add(scheduler, range(5))
    assert executor.batches == [[0], [1]]
    executor.released.set()
    assert scheduler.result(requests[0]) == (0, None)
    assert scheduler.result(requests[1]) == (1, None)
    assert executor.batches == [[0], [1], [2, 3, 4]]


def test_a_list_goes_in_full_batches(scheduler, executor):
    executor.released.set()
    requests = add(scheduler, range(10), more_follow=True)
    assert [scheduler.result(request)[0] for request in requests] == list(range(10))
    assert executor.batches == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]


def test_callers_that_find_every_slot_busy_fill_batches_and_keep_their_own_settings(scheduler, executor):
    add(scheduler, [100, 101])
    with ThreadPoolExecutor(7) as pool:
        results = pool.map(lambda number: scheduler.run(frame(number), f"settings {number}"), range(7))
        until(lambda: len(scheduler._queue) == 7)
        executor.released.set()
        assert list(results) == [(number, f"settings {number}") for number in range(7)]
    assert list(map(len, executor.batches)) == [1, 1, 4, 3]


def test_the_queue_is_bounded_by_one_batch(scheduler, executor):
    add(scheduler, range(5))
    with ThreadPoolExecutor(1) as pool:
        filling = pool.submit(add, scheduler, [5])
        until(lambda: len(scheduler._queue) == 4)
        assert not filling.done()
        executor.released.set()
    assert executor.batches[2:] == [[2, 3, 4, 5]]


def test_a_borrowed_frame_that_must_queue_is_copied(scheduler, executor):
    buffer = frame(0)
    for number in range(4):
        buffer[...] = number
        scheduler.add(buffer, None, borrowed=True)
    buffer[...] = 99
    executor.released.set()
    scheduler.close()
    assert executor.batches == [[0], [1], [2, 3]]


def test_a_frame_that_cannot_start_fails_alone(scheduler, executor):
    executor.released.set()
    before, bad, after = add(scheduler, [1, POISON, 3], more_follow=True)
    with pytest.raises(TrtyoloError, match="poison"):
        scheduler.result(bad)
    assert (scheduler.result(before)[0], scheduler.result(after)[0]) == (1, 3)


def test_ctrl_c_in_one_caller_loses_nobody_elses_frame(scheduler, executor, monkeypatch):
    def interrupted(slot, frames, settings):
        raise KeyboardInterrupt

    executor.released.set()
    (other,) = add(scheduler, [1], more_follow=True)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(HeldSlot, "start", interrupted)
        scheduler.run(frame(2), None)
    assert scheduler.result(other) == (1, None)


def test_ctrl_c_while_waiting_leaves_the_batch_for_the_next_caller(scheduler, executor, monkeypatch):
    (request,) = add(scheduler, [1])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(HeldSlot, "finish", mock.Mock(side_effect=KeyboardInterrupt))
        scheduler.result(request)
    executor.released.set()
    assert scheduler.result(request) == (1, None) and executor.batches == [[1]]


def test_ctrl_c_on_the_way_to_giving_a_slot_back_does_not_lose_it(scheduler, executor):
    executor.released.set()
    for number in 1, 2:
        with mock.patch.object(scheduler, "_release", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
            add(scheduler, [number])
    assert scheduler.run(frame(3), None) == (3, None)
    scheduler.close()
    assert executor.closed == 1


def test_adding_without_waiting_queues_copies_however_busy_the_slots_are(scheduler, executor):
    buffer, requests = frame(0), []
    for number in range(11):
        buffer[...] = number
        requests.append(scheduler.add_nowait(buffer, None))
    assert executor.batches == [[0], [1]]
    executor.released.set()
    assert [scheduler.result(request)[0] for request in requests] == list(range(11))
    assert executor.batches[2:] == [[2, 3, 4, 5], [6, 7, 8, 9], [10]]


@pytest.mark.parametrize("seed", range(8))
def test_any_mix_of_calls_and_a_close_gives_each_frame_its_own_result_or_a_refusal(scheduler, executor, seed):
    def work(thread):
        choose, later, done = random.Random(f"{seed} {thread}"), [], 0
        with suppress(TrtyoloError):
            for turn in range(300):
                number, way = choose.randrange(POISON), choose.randrange(4)
                if way == 0:
                    assert scheduler.run(frame(number), thread) == (number, thread)
                elif way == 1:
                    later.append((scheduler.add_nowait(frame(number), thread), number))
                else:
                    later.append((scheduler.add(frame(number), thread, borrowed=True, more_follow=way == 3), number))
                if (thread, turn) == (0, 200):
                    scheduler.close()
        for request, number in later:
            with suppress(TrtyoloError):
                assert scheduler.result(request) == (number, thread)
                done += 1
        return len(later) - done

    executor.released.set()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(6) as pool:
            refused = list(pool.map(work, range(6), timeout=120))
    finally:
        sys.setswitchinterval(interval)
    # Only a frame that was being added as the scheduler closed may be refused.
    assert max(refused) <= 1 and executor.closed == 1 and len(executor.batches) > 50
