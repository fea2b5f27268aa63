"""Results for a run of frames, in order, while a thread reads ahead.

The reader decodes each frame and starts it on the device, so a source that is slow or blocked never holds back a
finished result. The queue between it and the caller is bounded. When it is full the reader waits, except on a live
source, where only the newest frame is kept and the caller starts it.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from trtyolo.detections import Detections
from trtyolo.errors import TrtyoloError
from trtyolo.media.dlpack import DeviceFrame
from trtyolo.media.frames import Frame, Read
from trtyolo.runtime.executor import Settings
from trtyolo.runtime.scheduler import Scheduler

_PATIENCE_SECONDS = 2.0
"""How long stopping waits for a source that is blocked. Its thread then ends when the source returns."""


class _Item(NamedTuple):
    frame: Frame
    result: Callable[[], Detections]
    droppable: bool


class _Fatal(NamedTuple):
    """The source itself raised, so nothing follows."""

    error: BaseException


@dataclass(eq=False)
class Reader:
    scheduler: Scheduler
    frames: Generator[Read, None, None]
    settings: Settings
    live: bool | None
    reuses_buffers: bool
    keep_images: bool = False
    dropped: int = 0

    def __post_init__(self) -> None:
        self._queue: deque[_Item | TrtyoloError | _Fatal | None] = deque()
        self._changed = threading.Condition()
        self._stopped = False
        self.thread = threading.Thread(target=self._work, name="trtyolo-reader", daemon=True)

    def get(self) -> _Item | TrtyoloError | _Fatal | None:
        """None at the end."""
        with self._changed:
            if self.thread.ident is None and not self._stopped:
                self.thread.start()
            self._changed.wait_for(lambda: self._queue or self._stopped)
            self._changed.notify_all()
            return None if self._stopped else self._queue.popleft()

    def stop(self) -> None:
        if self.scheduler.forked():
            return
        with self._changed:
            self._stopped = True
            self._queue.clear()
            self._changed.notify_all()
        if self.thread.is_alive() and self.thread is not threading.current_thread():
            self.thread.join(_PATIENCE_SECONDS)

    def _work(self) -> None:
        try:
            with closing(self.frames):
                for read in self.frames:
                    if self._stopped or not self._put(read if isinstance(read, TrtyoloError) else self._start(*read)):
                        return
        except BaseException as error:
            self._put(_Fatal(error))
        else:
            self._put(None)

    def _start(self, frame: Frame, borrowed: bool) -> _Item:
        pixels, on_gpu = frame.image, isinstance(frame.image, DeviceFrame)
        droppable = frame.live if self.live is None else self.live
        borrowed &= self.reuses_buffers
        if borrowed and not on_gpu and (droppable or self.keep_images):
            pixels, borrowed = pixels.copy(), False
        if droppable and not borrowed:
            result = partial(self.scheduler.run, pixels, self.settings)
        else:
            result = partial(self.scheduler.result, self.scheduler.add(pixels, self.settings, borrowed=borrowed))
        image = (pixels.array if on_gpu else pixels) if self.keep_images else None
        return _Item(replace(frame, image=image), result, droppable)

    def _put(self, item: _Item | TrtyoloError | _Fatal | None) -> bool:
        with self._changed:
            if self._queue and _supersedes(item, self._queue[-1]):
                self._queue.pop()
                self.dropped += 1
            self._changed.wait_for(lambda: len(self._queue) < self.scheduler.capacity or self._stopped)
            if not self._stopped:
                self._queue.append(item)
                self._changed.notify_all()
            return not self._stopped


def _supersedes(new: object, old: object) -> bool:
    return (
        isinstance(new, _Item)
        and isinstance(old, _Item)
        and new.droppable
        and old.droppable
        and new.frame.source == old.frame.source
    )


class Stream(Iterator[Detections]):
    """An iterator of `Detections`. It stops reading when it ends, raises, is closed or is no longer referred to."""

    def __init__(self, reader: Reader, on_error: Callable[[TrtyoloError], object] | None, owner: object) -> None:
        """`owner` is kept alive, since it closes the scheduler when it is collected."""
        self._reader, self._on_error, self._owner = reader, on_error, owner
        self._finalizer = weakref.finalize(self, reader.stop)

    @property
    def dropped(self) -> int:
        """How many stale frames of live sources have been passed over so far."""
        return self._reader.dropped

    def __next__(self) -> Detections:
        if (pair := self._advance()) is None:
            raise StopIteration
        return pair[1]

    def with_frames(self) -> Iterator[tuple[Frame, Detections]]:
        """Each result with its frame. Iterate over this in place of the stream itself."""
        if not self._reader.keep_images and self._reader.thread.ident is not None:
            raise TrtyoloError("This stream has started without keeping its frames. Call with_frames() first.")
        self._reader.keep_images = True
        return iter(self._advance, None)

    def close(self) -> None:
        self._finalizer()

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _advance(self) -> tuple[Frame, Detections] | None:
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

    def _settle(self, item: _Item | TrtyoloError) -> tuple[Frame, Detections] | None:
        try:
            if isinstance(item, TrtyoloError):
                raise item
            return item.frame, item.result()
        except TrtyoloError as error:
            if self._on_error is None:
                raise
            self._on_error(error)
            return None
