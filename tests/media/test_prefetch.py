import threading
import time

import numpy as np
import pytest

from trtyolo.media import prefetch


@pytest.fixture(autouse=True)
def four_cores(monkeypatch):
    monkeypatch.setattr(prefetch.os, "sched_getaffinity", lambda _: range(4), raising=False)


def threads():
    return [thread for thread in threading.enumerate() if thread.name == "trtyolo-photos"]


def test_work_overlaps_and_results_come_in_order():
    together, delays = threading.Barrier(2, timeout=30), np.random.default_rng(0).uniform(0, 0.003, 50)

    def work(item):
        if item < 2:
            together.wait()
        time.sleep(delays[item])
        return item

    assert list(prefetch.prefetched(work, iter(range(50)), lambda _: 1)) == list(range(50)) and not threads()


@pytest.mark.parametrize(("size", "most"), [(1, 12), (1 << 30, 2)])
def test_it_stays_close_ahead_and_closer_with_large_photos(size, most):
    taken = []
    results = prefetch.prefetched(int, (taken.append(item) or item for item in range(99)), lambda _: size)
    assert max(len(taken) - next(results) for _ in range(30)) <= most
    results.close()
    assert not threads()


def test_a_bug_is_raised_in_its_place():
    results = []
    with pytest.raises(ZeroDivisionError):
        results.extend(prefetch.prefetched(lambda item: 6 // item, iter([1, 2, 0, 3]), int))
    assert results == [6, 3] and not threads()
