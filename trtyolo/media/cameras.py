"""Cameras side by side, each on a thread of its own, and opened again when they drop.

Only opening a URL tells a camera from a file. So each is opened ahead of its turn: a camera stays on the thread that
opened it, and a file goes back to wait for its place in the order.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, field, replace

from trtyolo.core.types import PathLike
from trtyolo.errors import Disconnected, TrtyoloError
from trtyolo.media.frames import Feed, Opened, Read, Videos
from trtyolo.media.sources import FeedNames, is_feed, is_http
from trtyolo.media.yuv import Nvdec

FIRST_WAIT_SECONDS, LONGEST_WAIT_SECONDS = 0.5, 15.0
"""Before a camera is tried again. The wait doubles with each try that gives no frame."""
_HTTP_AHEAD = 32
"""These are often files, of which there may be thousands."""


@dataclass(eq=False)
class _Feed:
    source: Feed
    name: str
    due: bool = False
    """Its turn has come."""
    in_turn: Future[Iterator[Read]] = field(default_factory=Future)
    """What is to be read in its place in the order. For a camera, nothing."""


class Cameras(Videos):
    """`spawn` reads a run of frames on a new thread. `ends` lets an HTTP stream of no known length end as a file."""

    def __init__(
        self,
        spawn: Callable[[Generator[Read, None, None]], None],
        stopped: threading.Event,
        reconnect: bool,
        ends: bool,
        nvdec: Nvdec | None,
    ) -> None:
        super().__init__(nvdec)
        self._spawn, self._stopped, self._reconnect, self._ends = spawn, stopped, reconnect, ends
        self._names, self._expected = FeedNames(), deque[_Feed]()
        self._unopened_http: deque[_Feed] = deque()
        self._changed, self._opening, self._any_camera = threading.Condition(), 0, False

    def expect(self, feeds: Sequence[Feed]) -> None:
        new = [_Feed(source, self._names.add(source)) for source in feeds]
        self._expected += new
        self._unopened_http += (feed for feed in new if is_http(feed.source))
        self._start([feed for feed in new if not is_http(feed.source)], http=_HTTP_AHEAD)

    def read(self, source: PathLike | int) -> Iterator[Read]:
        if not is_feed(source):
            return super().read(source)
        if not self._expected:
            self.expect([source])  # type: ignore[list-item]
        feed = self._expected.popleft()
        feed.due = True
        self._start([], http=is_http(source))
        return feed.in_turn.result()

    def _start(self, feeds: list[_Feed], http: int) -> None:
        feeds += (self._unopened_http.popleft() for _ in range(min(http, len(self._unopened_http))))
        with self._changed:
            self._opening += len(feeds)
        for feed in feeds:
            self._spawn(self._run(feed))

    def _run(self, feed: _Feed) -> Generator[Read, None, None]:
        try:
            video, is_camera = self._first_try(feed)
            if is_camera:
                in_turn: Iterator[Read] = iter(())
            elif isinstance(video, TrtyoloError):
                # A server of files may have been busy with those before it.
                early = is_http(feed.source) and not feed.due
                in_turn = self._reopened(feed) if early else iter([TrtyoloError(str(video))])
            elif feed.due:
                in_turn = self._file(video)
            else:  # The server would not keep it open until then.
                video.close()
                in_turn = self._reopened(feed)
        except BaseException as error:
            feed.in_turn.set_exception(error)
            return
        feed.in_turn.set_result(in_turn)
        if is_camera:
            yield from self._watch(feed, video)

    def _first_try(self, feed: _Feed) -> tuple["Opened | TrtyoloError", bool]:
        """One that does not answer is taken for a camera that is down if any other is up, and else for a mistake."""
        is_camera = False
        try:
            video = self.open(feed.source, feed.name)
            is_camera = not isinstance(video, TrtyoloError) and video.live
        finally:
            with self._changed:
                self._opening -= 1
                self._any_camera |= is_camera
                self._changed.notify_all()
        if not (self._reconnect and isinstance(video, Disconnected)):
            return video, is_camera
        with self._changed:
            self._changed.wait_for(lambda: self._any_camera or not self._opening)
            return video, self._any_camera

    def _reopened(self, feed: _Feed) -> Iterator[Read]:
        video = self.open(feed.source, feed.name)
        if isinstance(video, TrtyoloError) or not video.live:
            yield from self._file(video)
        else:
            self._spawn(self._watch(feed, video))

    def _file(self, video: "Opened | TrtyoloError") -> Iterator[Read]:
        return iter([TrtyoloError(str(video))]) if isinstance(video, TrtyoloError) else self.frames(video)

    def _watch(self, feed: _Feed, video: "Opened | TrtyoloError") -> Generator[Read, None, None]:
        """A camera's frames for as long as it can be had, with one count and one clock across its connections."""
        count, last_time, last_seen, wait = 0, 0.0, 0.0, FIRST_WAIT_SECONDS
        while True:
            error, start, warned = None, None, False
            with closing(self.frames(video)) as reads:
                for read in reads:
                    if isinstance(read, TrtyoloError):
                        error = read
                        break
                    frame, now = read[0], time.monotonic()
                    if start is None:
                        start, wait = (last_time + now - last_seen if count else 0.0), FIRST_WAIT_SECONDS
                    if getattr(video, "damaged", False) and not warned:
                        warned = True
                        logging.getLogger("trtyolo").warning("%s sent damaged frames. Check its network.", feed.name)
                    count, last_time, last_seen = count + 1, round(start + (frame.time or 0), 6), now
                    yield replace(frame, index=count - 1, time=last_time), False
            if error is None and self._ends and is_http(feed.source):
                return
            after = f"after {count} frame{'s' * (count != 1)}"
            error = error or Disconnected(f"{feed.name} stopped {after}. Check the camera and its link.")
            if not (self._reconnect and isinstance(error, Disconnected)):
                yield TrtyoloError(str(error))
                return
            yield Disconnected(f"{error} Trying again in {wait:g} s.")
            if self._stopped.wait(wait):
                return
            video, wait = self.open(feed.source, feed.name), min(2 * wait, LONGEST_WAIT_SECONDS)
            if not (isinstance(video, TrtyoloError) or video.live):
                video.close()
                yield TrtyoloError(f"{feed.name} is now a recording, and no live stream. Give it again to read that.")
                return
