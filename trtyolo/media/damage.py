"""Whether a video file lost frames. No one sign shows that in every container, so all of these are watched:

- the demuxer or the decoder fails, or the decoder says that it concealed damage;
- MPEG-TS breaks its count of packets, other than where two recordings were joined;
- fewer packets come than the index lists, or they end before the declared time;
- a raw stream holds a long run of zeros;
- the last packets give no frames;
- the file's own structure is cut or broken.
"""

import math
from typing import Any

import av

from trtyolo.core.types import PathLike
from trtyolo.media.containers import is_broken, is_cut_short

_INDEXED = {"avi", "mov"}
"""Their index lists every packet."""
_TIMED = {"matroska", "flv"}
"""They declare the time at which their last stream ends. Other durations are estimates."""
_RAW = {"h264", "hevc", "mjpeg"}
_HOLE = bytes(4096)
"""Their coding has no such run, but a JPEG may be padded with one."""
_UNKNOWN_AVI_LENGTH = 1 << 30
_PARSER_DELAY = 2
"""A break in MPEG-TS is flagged up to this many packets early."""


class Damage:
    """Is shown each packet as a file is read, and gives its verdict at the end."""

    def __init__(self, container: av.container.InputContainer, stream: av.VideoStream, fps: float) -> None:
        self._container, self._stream, self._kind = container, stream, container.format.name.split(",")[0]
        self._ticks_a_second = 1 / float(stream.time_base or 1)
        self._frame_ticks = self._ticks_a_second / fps
        self._packets = self._last_position = self._longest_step = self._since_break = 0
        self._last_dts: int | None = None
        self._reached = 0.0
        self._last_sent = self._last_shown = -math.inf
        self.first_at: int | None = None
        """How many frames had come when damage first showed."""
        self.frames = 0

    def found(self) -> None:
        if self.first_at is None:
            self.first_at = self.frames

    def read(self, packet: Any) -> None:
        """A packet of any stream."""
        if self._kind in _TIMED and packet.pts is not None:
            self._reached = max(self._reached, (packet.pts + (packet.duration or 0)) * float(packet.time_base))
        if packet.stream is not self._stream or (not packet.size and packet.dts is None):
            return
        dts = packet.dts
        step = 0 if dts is None or self._last_dts is None else dts - self._last_dts
        if self._since_break or packet.is_corrupt:
            if step > 1.5 * self._frame_ticks or self._since_break > _PARSER_DELAY:
                self.found()
            self._since_break = 0 if packet.is_keyframe else self._since_break + 1
        if packet.is_corrupt:
            self._since_break = self._since_break or 1
        if self._kind in _RAW and _HOLE in bytes(packet).rstrip(b"\0" * (self._kind == "mjpeg")):
            self.found()
        self._packets += 1
        self._last_dts, self._last_position = dts, packet.pos or self._last_position
        self._longest_step = max(self._longest_step, step)

    def sent(self, packet: Any) -> None:
        if packet.pts is not None and not packet.is_discard:
            self._last_sent = max(self._last_sent, packet.pts)

    def decoded(self, frame: av.VideoFrame) -> None:
        if frame.is_corrupt:
            self.found()
        if frame.pts is not None:
            second_field = self._frame_ticks * frame.interlaced_frame  # It may have a packet of its own.
            self._last_shown = max(self._last_shown, frame.pts + second_field)
        self.frames += 1

    def verdict(self, path: PathLike | None) -> str | None:
        """What is wrong, to follow the video's name. `path` is None for a file that is not on this machine."""
        if path and is_cut_short(path):
            return f"is cut short after {frames(self.frames)}. Copy or record it again."
        if not self.frames:
            return "has no frame that can be decoded. Copy it again, or re-encode it as H.264."
        tail_lost = self._since_break or self._last_sent - self._last_shown > self._frame_ticks / 2
        unread = self._kind in _INDEXED and self._packets < len(self._stream.index_entries)
        fragmented = self._kind == "mov" and self._stream.frames < self._packets
        broken = is_broken(path, self._last_position, fragmented) if path else self._ended_early()
        if self.first_at is None and not (tail_lost or unread or broken):
            return None
        where = "" if self.first_at is None else f" from frame {self.first_at}"
        return f"is damaged{where}: {frames(self.frames)} could be read, and others are lost or spoiled. Copy it again."

    def _ended_early(self) -> bool:
        """Only for a file whose structure cannot be checked, since a declared length can be wrong."""
        if self._kind == "avi":
            return (self._last_dts or 0) + max(self._longest_step, 1) < self._stream.frames < _UNKNOWN_AVI_LENGTH
        missing = (self._container.duration or 0) / av.time_base - self._reached
        return self._kind in _TIMED and missing > 1 + self._longest_step / self._ticks_a_second


def frames(count: int) -> str:
    return f"{count} frame{'' if count == 1 else 's'}"
