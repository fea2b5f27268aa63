"""Writing H.264 video that plays in a browser, and that can be read up to its last second after a kill."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction

import av
from av.video.reformatter import VideoReformatter

from trtyolo.core.files import GrowingFile
from trtyolo.core.letterbox import Letterbox
from trtyolo.core.types import Array, PathLike
from trtyolo.errors import TrtyoloError
from trtyolo.media.annotated import MARK

_TICKS = 90_000
_LONGEST_STEP = 3600 * _TICKS
"""A camera may be away for longer than MP4 lets a frame last."""
_BT709, _LIMITED_RANGE = 1, 1


class Recording:
    """An MP4 in fragments of a second. Unless it is `endless`, closing makes an ordinary one of it.

    That needs an index of every frame, which would grow in memory for as long as a camera runs.
    """

    def __init__(self, path: PathLike, fps: float, endless: bool = False) -> None:
        if "libx264" not in av.codecs_available:
            raise TrtyoloError(f"Cannot write {path}: this PyAV has no x264. Run: pip install --force-reinstall av")
        self._path, self._fps, self._file = path, fps, GrowingFile(path)
        flags = "delay_moov+default_base_moof+" + ("skip_trailer" if endless else "hybrid_fragmented")
        options = {"movflags": flags, "frag_duration": "1000000", "flush_packets": "1"}
        self._container = av.open(self._file, "w", format="mp4", container_options=options)
        self._container.metadata["comment"] = MARK
        # With no frames held back to look ahead, a kill loses only the open fragment.
        tuning = {"preset": "veryfast", "tune": "zerolatency", "crf": "21"}
        rate = Fraction(fps).limit_denominator(1001)
        self._stream: av.VideoStream = self._container.add_stream("libx264", rate, tuning)
        self._reformatter, self._size_hw = VideoReformatter(), (0, 0)
        self._last, self._skipped, self._header, self._failed = -1, 0, 0, False

    def write(self, image: Array, seconds: float) -> None:
        """A BGR frame. The first is shown from the start, and one of another size is fitted into the first's."""
        height, width = image.shape[:2]
        if self._last < 0:
            self._start(height, width)
        if (height, width) != self._size_hw:  # An odd side gains a line, as 4:2:0 needs.
            fits = (height + height % 2, width + width % 2) == self._size_hw
            box = Letterbox((height, width), self._size_hw, (height, width), 0, 0, (1, 1), pad=0)
            image = (box if fits else Letterbox.fit((height, width), self._size_hw, pad=0)).apply(image)
        ticks = 0 if self._last < 0 else round(seconds * _TICKS) - self._skipped
        self._last = min(max(ticks, self._last + 1), self._last + _LONGEST_STEP)
        self._skipped += max(ticks - self._last, 0)
        with self._writing():
            frame = self._reformatter.reformat(
                av.VideoFrame.from_ndarray(image, "bgr24"),
                format="yuv420p",
                dst_colorspace=_BT709,
                dst_color_range=_LIMITED_RANGE,
                interpolation=av.video.reformatter.Interpolation.BILINEAR,
            )
            frame.pts, frame.time_base = self._last, Fraction(1, _TICKS)
            self._mux(frame)
            # The first frame brings only a header, which is not worth an earlier file.
            self._header = self._header or self._file.tell()
            if self._file.tell() > self._header:
                self._file.keep()

    def close(self) -> None:
        try:
            if not self._failed and self._last >= 0:
                with self._writing():
                    self._mux(None)
                    self._container.close()
                    self._file.keep()
        finally:
            with suppress(av.FFmpegError, TrtyoloError):
                self._container.close()
            self._file.close()

    def _start(self, height: int, width: int) -> None:
        encoder = self._stream.codec_context
        self._size_hw = encoder.height, encoder.width = height + height % 2, width + width % 2
        encoder.pix_fmt, encoder.gop_size = "yuv420p", max(round(2 * self._fps), 1)
        encoder.colorspace = encoder.color_primaries = encoder.color_trc = _BT709
        encoder.color_range = _LIMITED_RANGE
        self._stream.time_base = encoder.time_base = Fraction(1, _TICKS)

    def _mux(self, frame: av.VideoFrame | None) -> None:
        for packet in self._stream.encode(frame):
            packet.duration = round(_TICKS / self._fps)
            self._container.mux(packet)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        self._failed = True
        try:
            yield
        except av.FFmpegError as error:
            height, width = self._size_hw
            raise TrtyoloError(f"Cannot write {self._path} as H.264 of {width}x{height}: {error.strerror}.") from None
        self._failed = False
