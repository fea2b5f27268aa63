"""Decoding photos on several threads, in order.

Not a `ThreadPoolExecutor`, which refuses work from every thread once the main one has returned.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from itertools import chain, islice
from queue import SimpleQueue
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_THREADS = 8
_MOST_BYTES = 256 << 20
"""Of results that nobody has asked for yet, going by the size of the last."""


def prefetched(
    work: Callable[[Item], Result], items: Iterator[Item], bytes_of: Callable[[Result], int]
) -> Iterator[Result]:
    """`map`, working a few items ahead."""
    first = list(islice(items, 2))
    items = chain(first, items)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if len(first) < 2 or cores < 2:
        yield from map(work, items)
        return
    jobs: SimpleQueue[tuple[Item, Future[Result]] | None] = SimpleQueue()

    def serve() -> None:
        for item, future in iter(jobs.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work(item))
                except BaseException as error:
                    future.set_exception(error)

    threads: list[threading.Thread] = []
    pending: deque[Future[Result]] = deque()
    most, ahead = min(cores, _MOST_THREADS), 2
    try:
        while True:
            for item in islice(items, max(ahead - len(pending), 0)):
                pending.append(Future())
                jobs.put((item, pending[-1]))
                if len(threads) < most:
                    (thread := threading.Thread(target=serve, name="trtyolo-photos", daemon=True)).start()
                    threads.append(thread)
            if not pending:
                return
            result = pending.popleft().result()
            ahead = min(3 * most, 1 + _MOST_BYTES // max(bytes_of(result), 1))
            yield result
    finally:
        for future in pending:
            future.cancel()
        for _ in range(most):
            jobs.put(None)
        for thread in threads:
            thread.join()
