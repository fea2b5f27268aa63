"""Results for a run of frames, while threads read ahead: one for what comes in order, and one for each camera.

A reader decodes each frame and starts it on the device, so a source that is slow or blocked never holds back a
finished result. All share one queue to the caller, in which each has bounded room. When that is full the reader waits.
A live frame is not started: it keeps its place in the queue while newer ones replace it, so every camera gets its
turn, and the caller starts those at the front together.
"""

import logging
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from trtyolo.errors import Disconnected, TrtyoloError
from trtyolo.media.cameras import Cameras
from trtyolo.media.frames import Frame, Read, read_frames
from trtyolo.media.yuv import Nvdec
from trtyolo.runtime.executor import Found, Settings
from trtyolo.runtime.scheduler import Request, Scheduler

_PATIENCE_SECONDS = 2.0
"""How long stopping waits for sources that are blocked. A thread then ends when its source returns."""


@dataclass(slots=True, eq=False)
class _Item:
    frame: Frame
    request: Request | None
    """None until it is started."""
    droppable: bool


class _Fatal(NamedTuple):
    """The source itself raised, so nothing follows."""

    error: BaseException


_Entry = _Item | TrtyoloError | _Fatal


class Reader:
    def __init__(
        self,
        scheduler: Scheduler[Any],
        source: Any,
        settings: Settings,
        live: bool | None,
        reuses_buffers: bool,
        reconnect: bool,
        nvdec: Nvdec | None,
    ) -> None:
        self.scheduler, self._settings, self._live, self._reuses_buffers = scheduler, settings, live, reuses_buffers
        self.keep_images, self.dropped = False, 0
        self._turns: deque[deque[_Entry]] = deque()
        """For each entry in order of arrival, the queue of the thread that holds it."""
        self._lock, self._stopped = threading.RLock(), threading.Event()
        self._arrived, self._left = threading.Condition(self._lock), threading.Condition(self._lock)
        self._threads: set[threading.Thread] = set()
        cameras = Cameras(self._spawn, self._stopped, reconnect, live is False, nvdec)
        self._unstarted = [read_frames(source, scheduler.pixels, videos=cameras)]

    @property
    def started(self) -> bool:
        return not self._unstarted

    def get(self) -> _Entry | None:
        """None at the end."""
        with self._lock:
            if self._unstarted:
                self._spawn(self._unstarted.pop())
            while not self._turns:
                if self._stopped.is_set() or not self._threads:
                    return None
                self._arrived.wait()
            queue = self._turns.popleft()
            entry = queue.popleft()
            if len(queue) + 1 >= self.scheduler.capacity:
                self._left.notify_all()
            due = self._due_with(entry) if isinstance(entry, _Item) and entry.request is None else ()
        for item in due:
            item.request = self.scheduler.add(item.frame.pixels, self._settings, borrowed=False, more_follow=True)
        return entry

    def stop(self) -> None:
        if self.scheduler.forked():
            return
        with self._lock:
            self._stopped.set()
            self._unstarted.clear()
            while self._turns:
                self._turns.pop().clear()
            self._arrived.notify_all()
            self._left.notify_all()
            threads = self._threads - {threading.current_thread()}
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _due_with(self, first: _Item) -> list[_Item]:
        """The live frames that are next in turn, as many as the slots hold. No newer frame may replace them now."""
        due = [first]
        for queue in self._turns:
            if len(due) == self.scheduler.in_flight:
                break
            if isinstance(item := queue[0], _Item) and item.request is None and item.droppable:
                item.droppable = False
                due.append(item)
        return due

    def _spawn(self, reads: Generator[Read, None, None]) -> None:
        with self._lock:
            thread = threading.Thread(target=self._work, args=[reads], name="trtyolo-reader", daemon=True)
            thread.start()
            self._threads.add(thread)

    def _work(self, reads: Generator[Read, None, None]) -> None:
        queue: deque[_Entry] = deque()
        try:
            with closing(reads):
                for read in reads:
                    if self._stopped.is_set():
                        break
                    if not self._put(queue, read if isinstance(read, TrtyoloError) else self._start(*read)):
                        break
        except BaseException as error:
            self._put(queue, _Fatal(error))
        finally:
            with self._lock:
                self._threads.discard(threading.current_thread())
                self._arrived.notify_all()

    def _start(self, frame: Frame, borrowed: bool) -> _Item:
        droppable = frame.live if self._live is None else self._live
        borrowed &= self._reuses_buffers
        if borrowed and isinstance(frame.pixels, np.ndarray) and (droppable or self.keep_images):
            frame, borrowed = frame.holding(frame.pixels.copy()), False
        if droppable and not borrowed:
            return _Item(frame, None, droppable)
        request = self.scheduler.add(frame.pixels, self._settings, borrowed=borrowed)
        return _Item(frame if self.keep_images else frame.holding(None), request, droppable)

    def _put(self, queue: deque[_Entry], entry: _Entry) -> bool:
        with self._lock:
            if queue and _supersedes(entry, queue[-1]):
                queue[-1] = entry
                self.dropped += 1
                return True
            while len(queue) >= self.scheduler.capacity and not self._stopped.is_set():
                self._left.wait()
            if self._stopped.is_set():
                return False
            queue.append(entry)
            self._turns.append(queue)
            self._arrived.notify()
            return True


def _supersedes(new: object, old: object) -> bool:
    return (
        isinstance(new, _Item)
        and isinstance(old, _Item)
        and new.droppable
        and old.droppable
        and new.frame.source == old.frame.source
    )


class Stream(Iterator[Found]):
    """An iterator of results. It stops reading when it ends, raises, is closed or is no longer referred to."""

    def __init__(
        self,
        reader: Reader,
        on_error: Callable[[TrtyoloError], object] | None,
        label: Callable[[Frame, Found], None] | None,
        owner: object,
    ) -> None:
        """`label` adds to each result. `owner` is kept alive, since it closes the scheduler when it is collected."""
        self._reader, self._on_error, self._label, self._owner = reader, on_error, label, owner
        self._finalizer = weakref.finalize(self, reader.stop)

    @property
    def dropped(self) -> int:
        """How many stale frames of live sources have been passed over so far."""
        return self._reader.dropped

    def __next__(self) -> Found:
        if (pair := self._advance()) is None:
            raise StopIteration
        return pair[1]

    def with_frames(self) -> Iterator[tuple[Frame, Found]]:
        """Each result with its frame. Iterate over this in place of the stream itself."""
        if not self._reader.keep_images and self._reader.started:
            raise TrtyoloError("This stream has started without keeping its frames. Call with_frames() first.")
        self._reader.keep_images = True
        return iter(self._advance, None)

    def close(self) -> None:
        self._finalizer()

    def __enter__(self) -> "Stream[Found]":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _advance(self) -> tuple[Frame, Found] | None:
        try:
            while self._finalizer.alive:
                self._reader.scheduler.require_open()
                item = self._reader.get()
                self._reader.scheduler.require_open()  # Or a Detector closed meanwhile would look like the end.
                if item is None:
                    self.close()
                elif isinstance(item, _Fatal):
                    raise item.error
                elif pair := self._settle(item):
                    return pair
            return None
        except BaseException:
            self.close()
            raise

    def _settle(self, item: _Item | TrtyoloError) -> tuple[Frame, Found] | None:
        if isinstance(item, TrtyoloError):  # Not raised to be caught: a traceback would hold on to frames.
            self._report(item)
            return None
        assert item.request is not None
        try:
            found = self._reader.scheduler.result(item.request)
        except TrtyoloError as error:
            self._report(error)
            return None
        if self._label:
            self._label(item.frame, found)
        return item.frame, found

    def _report(self, error: TrtyoloError) -> None:
        if self._on_error is not None:
            self._on_error(error)
        elif isinstance(error, Disconnected):
            logging.getLogger("trtyolo").warning("%s", error)
        else:
            raise error
