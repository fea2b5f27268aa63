"""Results that are on their way, as futures."""

import logging
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any

from trtyolo.runtime.executor import Found

_IDLE_SECONDS = 0.2
_PATIENCE_SECONDS = 2.0
"""How long closing waits for the thread, which a callback can hold up, or a signal handler above a future's lock."""


class ResultFuture(Future[Found]):
    """A `concurrent.futures.Future` that can also be awaited. It is already running, so it cannot be cancelled."""

    def __init__(self, wait: Callable[[], Found]) -> None:
        super().__init__()
        self._wait = wait
        self.set_running_or_notify_cancel()

    def result(self, timeout: float | None = None) -> Found:
        if timeout is None:  # Sooner than being woken by the result thread, and safe inside a callback.
            self.settle()
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if timeout is None:
            self.settle()
        return super().exception(timeout)

    def settle(self) -> None:
        if self.done():
            return
        with suppress(InvalidStateError):  # Another thread got there first.
            try:
                found = self._wait()
            except Exception as error:
                self.set_exception(error)
            else:
                self.set_result(found)

    def __await__(self) -> Generator[Any, None, Found]:
        import asyncio  # Whoever awaits has already paid for this import.

        return asyncio.wrap_future(self).__await__()


class ResultThread:
    """Settles futures in order, on a thread that exists only while there are some.

    Not a `ThreadPoolExecutor`, which refuses work from every thread once the main one has returned.
    """

    def __init__(self) -> None:
        self._futures: deque[ResultFuture[Any]] = deque()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._closed = False

    def deliver(self, future: ResultFuture[Found]) -> ResultFuture[Found]:
        with self._changed:
            self._futures.append(future)
            if self._thread is None:
                thread = threading.Thread(target=self._work, name="trtyolo-results", daemon=False)
                thread.start()
                self._thread = thread
            self._changed.notify()
        return future

    def close(self) -> None:
        with self._changed:
            self._closed, thread = True, self._thread
            self._changed.notify()
        if thread is not None and thread is not threading.current_thread():
            thread.join(_PATIENCE_SECONDS)

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._futures or self._closed, _IDLE_SECONDS)
                if not self._futures:
                    self._thread = None
                    return
            try:
                self._futures.popleft().settle()
            except BaseException:  # `Future` lets a callback's SystemExit through, which would strand the rest.
                logging.getLogger("trtyolo").exception("A callback of a result raised.")


def in_event_loop() -> bool:
    if (asyncio := sys.modules.get("asyncio")) is None:
        return False
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False
