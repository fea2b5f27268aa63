"""Gives an executor's slots to frames from any number of threads, in batches.

No frame waits for company: while a slot is free it starts at once. Frames that arrive while every slot is busy
queue up, and the first slot to come free takes them all. There is no thread here. Whoever needs a frame started or
finished takes a turn at a slot and does the work, for the other frames of that batch too.
"""

import itertools
import os
import threading
from collections.abc import Callable
from threading import get_ident
from typing import Any, Generic

import numpy as np

from trtyolo.core.gpu import never_free
from trtyolo.core.types import PATH_TYPES, Size
from trtyolo.errors import TrtyoloError
from trtyolo.media.dlpack import DeviceFrame, Pixels, gpu_of
from trtyolo.media.images import load_image
from trtyolo.model.thresholds import Thresholds
from trtyolo.runtime.executor import Executor, Found, Outcome, Settings, Slot, front_door, unwrap
from trtyolo.urls import is_url

_CLOSED = "This {} is closed. Make a new one."

_process = os.getpid()
"""Kept here, since asking is a system call for every frame."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: globals().update(_process=os.getpid()))


class Request:
    """One frame, from the queue to its outcome."""

    __slots__ = ("alone", "outcome", "picture", "settings", "started")

    def __init__(self, picture: Any, settings: Settings) -> None:
        self.picture, self.settings = picture, settings
        self.started = self.alone = False
        self.outcome: Outcome | None = None


_FINISHED = Request(None, Settings(Thresholds(), {}))
"""Holds the lane of a plain call, whose result goes straight to its caller."""
_FINISHED.outcome = TrtyoloError("It is finished.")


class _Lane:
    """A slot, the batch in it, and the thread whose turn it is."""

    __slots__ = ("batch", "owner", "running", "slot")

    def __init__(self, slot: Slot) -> None:
        self.slot, self.owner, self.running = slot, 0, 0
        """`running` is 0, or the batch's place in the order of starts."""
        self.batch: list[Request] = []


class Scheduler(Generic[Found]):
    def __init__(self, executor: Executor) -> None:
        self._executor, self._max_batch = executor, executor.description.batch.largest
        self._letterbox = executor.description.letterbox if len(executor.description.sizes) > 1 else None
        self.in_flight = len(executor.slots) * self._max_batch
        self.capacity = self.in_flight + self._max_batch
        """The frames that keep every slot busy and the next batch full."""
        self._name = front_door(executor.description)
        self.closed, self._process = False, _process
        self._lanes = [_Lane(slot) for slot in executor.slots]
        self._starts = itertools.count(1)
        self._queue: list[Request] = []
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._waiters = 0
        self._inside: list[int] = []
        """The threads that may hold the lock or a lane. A signal handler on top of one of them must not wait."""

    def pixels(self, picture: Any) -> Pixels:
        """The one way in: any picture as an array on the host, or as a frame on the executor's GPU."""
        if type(picture) is np.ndarray or (gpu := gpu_of(picture)) is None:
            return picture if type(picture) is DeviceFrame else load_image(picture)
        self.require_open()
        thread = get_ident()
        try:
            self._inside.append(thread)
            with self._lock:  # Or the executor could be closed under the producer.
                self.require_open()
                return self._executor.borrow(picture, gpu)
        finally:
            self._inside.remove(thread)

    def run(self, picture: Any, settings: Settings) -> Found:
        """With a slot free and nothing queued, which is the usual case, the frame needs no request."""
        self.require_open()
        frame, thread, lane = self.pixels(picture), self._caller(), None
        try:
            self._inside.append(thread)
            with self._lock:
                if lane := self._claim_free(_FINISHED):
                    lane.owner = thread
            if lane:
                return lane.slot.run(frame, settings)  # type: ignore[return-value]
        finally:
            try:
                if lane:
                    self._release(lane)
            finally:
                self._inside.remove(thread)
        self._queue.append(request := Request(frame, settings))
        return self.result(request)

    def add(self, frame: Pixels, settings: Settings, *, borrowed: bool, more_follow: bool = False) -> Request:
        """Waits only if this frame fills a batch and no slot is free. Call `result` to be sure that it starts.

        A `borrowed` frame may be overwritten once this returns: one on the host is staged or copied by then, and
        one on the GPU, which is read where it lies, is waited for. `more_follow` leaves a free slot for a full batch.
        """
        self.require_open()
        request, read_late = Request(frame, settings), borrowed and isinstance(frame, DeviceFrame)
        if more_follow or not self._turn(self._claim_free, request):
            full = len(self._queue) + 1 >= self._max_batch
            if borrowed and not full and isinstance(frame, np.ndarray):
                request.picture = frame.copy()
            self._queue.append(request)
            while full and not request.started and request.outcome is None:
                self._turn(self._claim_next, request)
        if read_late:
            self._wait(request)
        return request

    def add_nowait(self, picture: Any, settings: Settings) -> Request:
        """Never waits, however long the queue grows. A file is read by the thread that starts its batch."""
        self.require_open()
        is_file = isinstance(picture, PATH_TYPES)
        request = Request(
            os.path.abspath(picture) if is_file and not is_url(picture) else self.pixels(picture), settings
        )
        if is_file or not self._turn(self._claim_free, request):
            if isinstance(request.picture, np.ndarray):
                request.picture = request.picture.copy()
            self._queue.append(request)
        return request

    def result(self, request: Request) -> Found:
        return unwrap(request.outcome if request.outcome is not None else self._wait(request))  # type: ignore[return-value]

    def close(self) -> None:
        """Finish every frame that was added, then free the executor."""
        self.closed = True
        if self.forked():
            never_free(self._executor)  # It is the parent's, and a child must not call the driver.
        elif self.interrupted:
            threading.Thread(target=self.close, name="trtyolo-closing").start()
        else:
            while self._lanes:
                self._turn(self._claim_or_free_executor, None)

    @property
    def interrupted(self) -> bool:
        """Whether the caller is a signal handler or a finalizer, running on top of a call that is under way."""
        return get_ident() in self._inside

    def forked(self) -> bool:
        return self._process != _process

    def require_open(self) -> None:
        if self.closed or self._process != _process:
            self._refuse_if_forked()
            raise TrtyoloError(_CLOSED.format(self._name))

    def _refuse_if_forked(self) -> None:
        if self.forked():
            raise TrtyoloError(
                f"This {self._name} was made before the process forked, and its threads and device did not come "
                "along.\n"
                f'Make each {self._name} in its worker, and start workers with multiprocessing\'s "spawn" method.'
            )

    def _wait(self, request: Request) -> Outcome:
        self._refuse_if_forked()
        while request.outcome is None:
            self._turn(self._claim_next, request)
        return request.outcome

    def _turn(self, claim: Callable[[Any], _Lane | None], request: Request | None) -> bool:
        """Claim a lane, then start its batch or finish it."""
        thread, lane = self._caller(), None
        try:
            self._inside.append(thread)
            with self._lock:
                if not (lane := claim(request)):
                    return False
                lane.owner = thread
            if lane.running:
                self._finish(lane)
            else:
                self._start(lane)
            return True
        finally:
            try:
                if lane:
                    self._release(lane)
            finally:
                self._inside.remove(thread)

    def _caller(self) -> int:
        if (thread := get_ident()) in self._inside:
            raise TrtyoloError(f"A signal handler interrupted a call of this {self._name}, so it may only close it.")
        return thread

    # The claims are made under the lock. Each gives a lane that has a batch and no owner.

    def _claim_free(self, request: Request) -> _Lane | None:
        """For a new request alone, if it need not queue. The first lane's buffers are the likeliest to be cached."""
        if not self._queue:
            for lane in self._lanes:
                if not lane.batch:
                    lane.batch = [request]
                    return lane
        return None

    def _claim_next(self, request: Request | None) -> _Lane | None:
        """Whatever brings the request nearer to its outcome. If others are doing all of that, waits for a change."""
        if request is not None and request.outcome is not None:
            return None
        if request is not None and not self._lanes:  # It was added as another thread closed.
            request.outcome = TrtyoloError(_CLOSED.format(self._name))
            return None
        oldest = None
        for lane in self._lanes:
            if self._queue and not lane.batch:
                lane.batch = self._queue[: 1 if self._queue[0].alone else self._max_batch]
                del self._queue[: len(lane.batch)]
                return lane
            mine = request is None or not request.started or request in lane.batch
            if lane.batch and mine and self._is_unowned(lane) and (oldest is None or lane.running < oldest.running):
                oldest = lane
        if oldest:
            return oldest
        self._waiters += 1
        try:
            self._changed.wait()
        finally:
            self._waiters -= 1
        return None

    def _is_unowned(self, lane: _Lane) -> bool:
        """Ctrl-C can land on the way into `_release`, and leave the name of a thread whose turn is over."""
        return lane.owner not in self._inside or lane.owner == get_ident()

    def _claim_or_free_executor(self, _: None) -> _Lane | None:
        if self._lanes and (self._queue or any(lane.batch for lane in self._lanes)):
            return self._claim_next(None)
        if self._lanes:
            self._lanes = []
            self._changed.notify_all()
            self._executor.close()
        return None

    def _start(self, lane: _Lane) -> None:
        batch = lane.batch
        try:
            for request in batch:
                if type(request.picture) is str:
                    request.picture = load_image(request.picture)
            if self._letterbox and len(batch) > 1:
                batch = self._keep_one_canvas(lane, [self._letterbox(one.picture.shape[:2]).input_hw for one in batch])
            lane.slot.start([request.picture for request in batch], [request.settings for request in batch])
        except Exception as error:
            for request in batch:  # The failure belongs only to the frames that also fail alone.
                request.alone, request.outcome = True, error if len(batch) == 1 else None
            return
        lane.running = next(self._starts)
        for request in batch:
            request.started, request.picture = True, None

    def _keep_one_canvas(self, lane: _Lane, canvases: list[Size]) -> list[Request]:
        """Frames on another canvas than the first go back to the head of the queue."""
        kept = [request for request, canvas in zip(lane.batch, canvases, strict=True) if canvas == canvases[0]]
        others = [request for request in lane.batch if request not in kept]
        with self._lock:
            self._queue[:0], lane.batch = others, kept
        return kept

    def _finish(self, lane: _Lane) -> None:
        """A failure belongs to the frames that it hit, not to the thread whose turn it was."""
        try:
            outcomes = lane.slot.finish()
        except Exception as error:
            outcomes = [error] * len(lane.batch)
        for request, outcome in zip(lane.batch, outcomes, strict=True):
            request.outcome = outcome

    def _release(self, lane: _Lane) -> None:
        """After Ctrl-C too, which must lose nobody else's frame."""
        with self._lock:
            if lane.batch[-1].outcome is not None:
                lane.batch, lane.running = [], 0
            elif not lane.running:
                self._queue[:0], lane.batch = lane.batch, []
            lane.owner = 0
            if self._waiters:
                self._changed.notify_all()
