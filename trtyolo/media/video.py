"""Reading a video file or a network stream, through PyAV."""

import errno
import math
import os
import struct
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, nullcontext, suppress
from pathlib import Path
from typing import Any

import av
from av.codec.hwaccel import HWAccel
from av.sidedata.sidedata import SideDataContainer

from trtyolo.core.types import Array, PathLike
from trtyolo.errors import Disconnected, TrtyoloError
from trtyolo.media.damage import Damage, frames
from trtyolo.media.dlpack import bits_of
from trtyolo.media.sources import is_http, name_of
from trtyolo.media.yuv import Display, Nvdec, YuvFrame, pixels_of
from trtyolo.urls import is_url

TIMEOUT_SECONDS = 10.0
"""How long a network stream may take to answer, or to send its next frame."""
_USUAL_FPS = 30.0
_RTSP = {"rtsp_flags": "prefer_tcp", "allowed_media_types": "video", "analyzeduration": "500000"}
"""UDP loses packets. FFmpeg would study a camera for 5 s before it gave the first frame."""
_FILE = {"fflags": "+sortdts"}
"""Reads AVI by its index, so that the frames after a hole keep their times."""
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
"""Earlier releases refuse a file whose title is not UTF-8."""
_RESYNC_BYTES = 1 << 16
"""How far a demuxer searches for its place before it gives up for that call."""
_SEGMENTED = ("hls", "dash")
_MOST_STRETCH = 8


class Video:
    """Each frame's pixels, and its time in seconds from the first. Iterate once; that also closes it."""

    def __init__(self, source: PathLike, nvdec: Nvdec | None = None, name: str | None = None) -> None:
        self.name, self._source, self._nvdec = name or name_of(source), source, nvdec
        self._path = None if is_url(source) else source
        self._container = container = _open(source, self.name, nvdec)
        stream = container.streams.best("video")
        if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
            container.close()
            raise TrtyoloError(f"{self.name} has no video that FFmpeg can decode. Give H.264, or another usual codec.")
        self._stream, self._decoder = stream, stream.codec_context
        rates = (float(rate) for rate in (stream.guessed_rate, stream.average_rate) if rate)
        self.fps = next((rate for rate in rates if 0 < rate <= 1000), _USUAL_FPS)
        self.live = self._path is None and not _has_length(container)
        # A thread for each of several frames is fastest, but holds that many back.
        self._decoder.thread_type = "SLICE" if self.live or nvdec else "AUTO"
        self._decoder.options = {"flags": "+unaligned"}  # Or a picture's left edge may be left uncropped.
        if self._decoder.name == "hevc" and not self.live:  # It would leave out spoiled frames, and say nothing.
            self._decoder.options = {"flags": "+unaligned+output_corrupt", "err_detect": "explode"}
        # The container's shape of a pixel overrules the codec's, which may change on the way.
        overruled = stream.sample_aspect_ratio != self._decoder.sample_aspect_ratio
        self._pixel_aspect = stream.sample_aspect_ratio if overruled else None
        self._damage, self._waited, self._fault = Damage(container, stream, self.fps), 0.0, ""

    def close(self) -> None:
        """Also lets go of the decoder, whose threads and buffers outlive a closed container."""
        if hasattr(self, "_container"):
            self._container.close()
            del self._container, self._stream, self._decoder, self._damage

    def __iter__(self) -> Iterator[tuple[YuvFrame | Array, float]]:
        return self.frames()

    def frames(self, keys_only: bool = False) -> Iterator[tuple[YuvFrame | Array, float]]:
        """Damage is raised after the last frame, so that all that can be read is."""
        try:
            clock, stored = _Clock(self._container, self._stream, self.fps, self.live), None
            for decoded in self._decode(keys_only):
                if decoded.key_frame or stored != (decoded.height, decoded.width):
                    stored, display = (decoded.height, decoded.width), self._display(decoded)
                yield pixels_of(decoded, display), clock.time_of(decoded)
            is_download = is_http(self._source) and not self.live
            if is_download and not self._damage.frames and "mp4" in self._container.format.name:
                yield from self._downloaded()
                return
            after = f"after {frames(self._damage.frames)}"
            if self._fault:
                kind = Disconnected if self.live else TrtyoloError
                raise kind(f"{self.name} {self._fault} {after}. Check the network and the sender.")
            if not self.live and (verdict := self._damage.verdict(self._path)):
                raise TrtyoloError(f"{self.name} {verdict}")
        except av.FFmpegError as error:
            raise TrtyoloError(f"{self.name} cannot be read ({error.strerror}). Re-encode it as H.264.") from None
        finally:
            self.close()

    @property
    def damaged(self) -> bool:
        """Whether a frame has been lost or spoiled so far."""
        return self._damage.first_at is not None

    def key_flags(self) -> list[bool]:
        """Whether each frame is a key frame, found without decoding any. In place of iterating."""
        with closing(self):
            return [packet.is_keyframe for packet in self._packets() if not packet.is_discard]

    def _downloaded(self) -> Iterator[tuple[YuvFrame | Array, float]]:
        """For an MP4 whose index is at its end, on a server that cannot go back from there."""
        try:
            with tempfile.TemporaryDirectory() as folder:
                copy = Path(folder, "video.mp4")
                with copy.open("wb") as file, av.open(str(self._source), "r", "data", timeout=TIMEOUT_SECONDS) as data:
                    file.writelines(map(bytes, data.demux()))
                yield from Video(copy, self._nvdec, self.name)
        except (av.FFmpegError, OSError) as error:
            raise TrtyoloError(f"Cannot download {self.name} ({error.strerror}). Copy it to this machine.") from None

    def _decode(self, keys_only: bool) -> Iterator[av.VideoFrame]:
        damage, seen_key, starts_clean = self._damage, False, None
        packets = (packet for packet in self._packets() if packet.is_keyframe or not keys_only)
        while True:
            if (packet := next(packets, None)) is not None:
                seen_key |= packet.is_keyframe
                starts_clean = seen_key if starts_clean is None else starts_clean
                damage.sent(packet)
            try:
                decoded = self._decoder.decode(packet)
            except av.FFmpegError as error:
                if self._nvdec and seen_key and not damage.frames:
                    raise _no_nvdec(self.name, f"its size or format is refused: {error.strerror}") from None
                if starts_clean or damage.frames:  # Whoever joins a stream midway must wait for a key frame.
                    damage.found()
                decoded = []
            if decoded or not seen_key:
                self._waited = 0.0
            for frame in decoded:
                if starts_clean or damage.frames or not frame.is_corrupt:
                    damage.decoded(frame)
                    yield frame
            if packet is None:
                return

    def _packets(self) -> Iterator[Any]:
        """The video's, going on past what the demuxer cannot read. A network's failure ends them, and sets `_fault`."""
        packets, failures = self._container.demux(), 0
        while True:
            asked, packet, reason = time.monotonic(), None, None
            try:
                packet = next(packets, None)
            except av.FFmpegError as error:
                reason = error.with_traceback(None)  # Or it and the decoder would wait for the garbage collector.
            self._waited = self._waited * self.live + time.monotonic() - asked
            # A read that timed out may still give what had come before.
            if self._path is None and self._waited >= TIMEOUT_SECONDS:
                self._fault = f"stopped sending for {TIMEOUT_SECONDS:g} s"
                return
            if packet is not None:
                failures = 0
                self._damage.read(packet)
                if packet.size and packet.stream is self._stream:
                    yield packet
            elif reason is None or (self.live and reason.errno == errno.EIO):  # As HTTP of no length ends.
                return
            elif self._path is None and not isinstance(reason, av.InvalidDataError | BlockingIOError):
                self._fault = f"stopped sending ({reason.strerror})"
                return
            else:
                self._damage.found()
                if (failures := failures + 1) > 16 + (self._container.size or 0) // _RESYNC_BYTES:
                    return
                packets = self._container.demux()

    def _display(self, decoded: av.VideoFrame) -> Display:
        if self._nvdec:
            _require_nv12(decoded, self.name)
        aspect = float(self._pixel_aspect or self._decoder.sample_aspect_ratio or 1)
        aspect = aspect if 1 / _MOST_STRETCH <= aspect <= _MOST_STRETCH else 1
        height, width = decoded.height, max(round(decoded.width * aspect), 1)
        a, b, c, d = _display_matrix(decoded)
        if abs(b) > abs(a):
            return Display((width, height), True, b < 0, c < 0)
        return Display((height, width), False, d < 0, a < 0)


def _display_matrix(decoded: av.VideoFrame) -> tuple[float, ...]:
    """A pixel at (x, y) is shown at (a x + c y, b x + d y)."""
    try:
        # Not `decoded.side_data`, which ties the frame into a cycle that only the garbage collector frees.
        matrix = SideDataContainer(decoded).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    except ValueError:  # PyAV 17 cannot list side data of a kind that is new to it, such as EXIF.
        cos, sin = math.cos(math.radians(decoded.rotation)), math.sin(math.radians(decoded.rotation))
        return cos, -sin, sin, cos
    return (1, 0, 0, 1) if matrix is None else struct.unpack_from("=2i4x2i", bytes(matrix))


class _Clock:
    """Times that start at 0 and always rise, whatever timestamps a stream has or lacks."""

    def __init__(self, container: av.container.InputContainer, stream: av.VideoStream, fps: float, live: bool) -> None:
        self._tick, self._usual_step = float(stream.time_base or 0), 1 / fps
        self._by_arrival = live and bool(container.format.flags & av.format.Flags.no_timestamps.value)
        self._by_dts = container.format.name == "avi"  # It stores no other, and FFmpeg's guess is out of order.
        self._longest_step = 2 * TIMEOUT_SECONDS if live else math.inf
        self._origin: float | None = None
        self._paced, self._started = live and container.format.name in _SEGMENTED, time.monotonic()
        self._last, self._next = -math.inf, 0.0

    def time_of(self, frame: av.VideoFrame) -> float:
        ticks, seconds = frame.dts if self._by_dts else frame.pts, self._next
        if self._by_arrival or ticks is not None:
            stamp = time.monotonic() if self._by_arrival else (ticks or 0) * self._tick
            if self._origin is None or not 1e-6 < stamp - self._origin - self._last < self._longest_step:
                self._origin = stamp - self._next
            seconds = stamp - self._origin
        step = 1e-5 if self._by_arrival else 0 if self._by_dts else (frame.duration or 0) * self._tick
        self._last, self._next = seconds, seconds + (step if step > 0 else self._usual_step)
        if self._paced:  # A segment's frames come all at once, and all but the last would be dropped as stale.
            time.sleep(min(max(self._started + seconds - time.monotonic(), 0), 1))
        return round(seconds, 6)


def _open(source: PathLike, name: str, nvdec: Nvdec | None) -> av.container.InputContainer:
    if is_url(source):
        where, timeout = str(source), TIMEOUT_SECONDS
        where = where[: where.index(":")].lower() + where[where.index(":") :]
        options = _RTSP if where.startswith("rtsp") else {}
        if name_of(source) != source:  # FFmpeg's complaints can quote a URL, password and all.
            av.logging.set_level(None)
    else:  # Absolute, or FFmpeg takes a name such as 12:30.mp4 for a protocol.
        where, timeout, options = os.path.abspath(source), None, _FILE
    # PyAV would ask for the primary context, which FFmpeg refuses to share unless it set that one's flags itself.
    shared: dict[str, object] = {"primary_ctx": "0", "current_ctx": "1"}
    hwaccel = nvdec and HWAccel("cuda", str(nvdec.gpu), allow_software_fallback=False, options=shared, is_hw_owned=True)
    asked, silent = time.monotonic(), f"no answer in {TIMEOUT_SECONDS:g} s"
    try:
        with nvdec.context if nvdec else nullcontext():
            container = av.open(where, "r", container_options=options, timeout=timeout, hwaccel=hwaccel, **_ANY_TAGS)
    except av.FFmpegError as error:
        if nvdec and not error.filename:  # The input did open.
            raise _no_nvdec(name, error.strerror) from None
        if timeout:
            raise _no_answer(name, silent if isinstance(error, av.ExitError) else error.strerror) from None
        if isinstance(error, FileNotFoundError | PermissionError | IsADirectoryError):
            raise TrtyoloError(f"Cannot read the video {name}: {error.strerror}. Check the path.") from None
        raise TrtyoloError(
            f"Cannot open {name}. It is cut short, or is not a video. Copy it again, or re-encode it with ffmpeg."
        ) from None
    except RuntimeError:
        raise _no_nvdec(name, "it has no decoder for that codec") from None
    if timeout and time.monotonic() - asked >= timeout and not _has_length(container):  # It answered, and fell silent.
        container.close()
        raise _no_answer(name, silent)
    return container


def _has_length(container: av.container.InputContainer) -> bool:
    """A playlist's size is not its video's, and some cameras claim a vast one."""
    sized = (container.size or 0) > 0 and container.format.name not in (*_SEGMENTED, "mpjpeg", "sdp")
    return sized or (container.duration or 0) > 0


def _no_answer(name: str, reason: str | None) -> Disconnected:
    return Disconnected(f"Cannot open {name} ({reason}). Check the address, the login and the network.")


def _require_nv12(decoded: av.VideoFrame, name: str) -> None:
    """PyAV 17 does not name the format of a frame on the GPU, so its planes must tell."""
    if decoded.format.name != "cuda":
        raise _no_nvdec(name, "it has no decoder for that codec")
    luma, *chroma = decoded.planes
    with suppress(NotImplementedError):
        if [plane.height for plane in chroma] == [-(-luma.height // 2)] and bits_of(luma.__dlpack__()) == 8:
            return
    raise _no_nvdec(name, "only 8-bit 4:2:0 is read on the GPU")


def _no_nvdec(name: str, reason: str | None) -> TrtyoloError:
    return TrtyoloError(
        f"NVDEC cannot decode {name} ({reason}). Use the cpu decoder; or, in Docker, add video to "
        "NVIDIA_DRIVER_CAPABILITIES."
    )
