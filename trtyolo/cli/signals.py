"""Ending a run in good order on Ctrl-C, SIGTERM or SIGHUP."""

import signal
import threading
import time
from collections.abc import Iterator
from typing import Any, TypeVar

Item = TypeVar("Item")

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
_INSISTING_SECONDS = 2.0
"""A later signal interrupts whatever is stuck. Sooner ones are echoes: shells and `timeout` send each twice."""


class Stop:
    """While this is entered, a signal interrupts only the wait for the next item, so that no write is cut."""

    def __init__(self) -> None:
        self.signal, self._since, self._waiting = 0, 0.0, False
        self._usual: dict[int, Any] = {}

    def __enter__(self) -> "Stop":
        for number in _SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) not in (signal.SIG_IGN, None):  # As under nohup.
                self._usual[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._usual.items():
            signal.signal(number, handler)

    def until_signalled(self, items: Iterator[Item]) -> Iterator[Item]:
        while True:
            try:
                self._waiting = True
                item = None if self.signal else next(items, None)
            except KeyboardInterrupt:
                self.signal = self.signal or signal.SIGINT
                return
            finally:
                self._waiting = False
            if item is None:
                return
            yield item

    def _handle(self, number: int, frame: object) -> None:
        if not self.signal:
            self.signal, self._since = number, time.monotonic()
            if self._waiting:
                raise KeyboardInterrupt
        elif time.monotonic() - self._since > _INSISTING_SECONDS:
            raise KeyboardInterrupt
