"""Reading video files, cameras and network streams, and writing video, through OpenCV."""

import ctypes
import math
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import cv2

from trtyolo.core.files import atomic_write, read_file
from trtyolo.core.types import Array, PathLike
from trtyolo.errors import TrtyoloError
from trtyolo.media.containers import is_cut_short
from trtyolo.media.sources import is_url, name_of

TIMEOUT_SECONDS = 10.0
"""How long a network stream may take to answer, or to send its next frame."""
_USUAL_FPS = 30.0
_READS_PAST_DAMAGE = 64
_FFMPEG_QUIET = -8


class Video:
    """A file, a URL, or a camera by index. Iterate once; that also releases it."""

    def __init__(self, source: PathLike | int) -> None:
        self._source, self.name = source, name_of(source)
        self._capture = _open(source, self.name)
        fps = self._capture.get(cv2.CAP_PROP_FPS)
        self.fps: float = fps if 0 < fps <= 1000 else _USUAL_FPS
        self._declared = max(int(self._capture.get(cv2.CAP_PROP_FRAME_COUNT)), 0)
        self.live = isinstance(source, int) or (is_url(source) and not self._declared)

    def __iter__(self) -> Iterator[Array]:
        try:
            count, longest_wait = 0, 0.0
            while True:
                asked = time.monotonic()
                read, image = self._capture.read()
                # The read that times out may still give a frame, which the decoder had held back.
                longest_wait = max(longest_wait, time.monotonic() - asked)
                if not read:
                    break
                yield image
                count += 1
            if fault := self._fault(count, longest_wait):
                raise TrtyoloError(f"{self.name} {fault}")
        finally:
            self._capture.release()

    def _fault(self, count: int, longest_wait: float) -> str | None:
        """Why reading stopped, unless that was the end. OpenCV does not tell them apart."""
        after = f"after {count} frame{'' if count == 1 else 's'}"
        if isinstance(self._source, int):
            return f"stopped {after}. Check its cable, and that no other program has taken it."
        if is_url(self._source):
            if not count or longest_wait >= TIMEOUT_SECONDS or count < self._declared - self.fps:
                return f"stopped sending {after}. Check the network and the sender, then open it again."
        elif is_cut_short(self._source):
            return f"is cut short {after}. Copy or record it again."
        elif any(self._capture.grab() for _ in range(_READS_PAST_DAMAGE)):
            return f"has a frame that cannot be decoded {after}. Copy it again, or re-encode it with ffmpeg."
        elif not count:
            return "has no frame that OpenCV can decode. Re-encode it as H.264 with ffmpeg."
        return None


def _open(source: PathLike | int, name: str) -> cv2.VideoCapture:
    if isinstance(source, int):
        capture = cv2.VideoCapture(source) if 0 <= source < 100 else cv2.VideoCapture()  # Hundreds name a backend.
        cure = "Check that it is connected, that no other program has it, and that you may read it."
    elif is_url(source):
        if name != source:
            _silence_ffmpeg()
        limit = math.ceil(1000 * TIMEOUT_SECONDS)
        timeouts = [cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, limit, cv2.CAP_PROP_READ_TIMEOUT_MSEC, limit]
        capture = cv2.VideoCapture(str(source), cv2.CAP_FFMPEG, timeouts)
        cure = "Check the address, the login and the network."
    else:
        read_file(source, "video", limit=0)
        capture = cv2.VideoCapture(_for_opencv(source), cv2.CAP_FFMPEG)
        cure = "It is cut short, or is not a video that OpenCV can decode. Copy it again, or re-encode it with ffmpeg."
    if not capture.isOpened():
        raise TrtyoloError(f"Cannot open {name}. {cure}")
    return capture


def _silence_ffmpeg() -> None:
    """Its complaints can quote a URL, password and all."""
    os.environ["OPENCV_FFMPEG_LOGLEVEL"] = str(_FFMPEG_QUIET)
    # OpenCV 4 reads that at every open, but OpenCV 5 only at the first. Its library leads to the FFmpeg that it uses.
    with suppress(KeyError, AttributeError, OSError):
        ctypes.CDLL(vars(cv2)["_native"].__file__).av_log_set_level(_FFMPEG_QUIET)


def _for_opencv(path: PathLike) -> str:
    """Absolute, or FFmpeg takes a name such as 12:30.mp4 for a protocol."""
    name = os.path.abspath(path)
    try:
        name.encode()
    except UnicodeError:
        raise TrtyoloError(f"OpenCV cannot take the path {path}, which is not valid Unicode. Rename it.") from None
    return name


@contextmanager
def video_writer(path: PathLike, fps: float) -> Iterator[Callable[[Array], None]]:
    """Gives a function that adds a frame to an MP4. It takes the place of `path` only if the block ends well."""
    with atomic_write(path) as file:
        draft = _for_opencv(f"{file.name}.mp4")  # OpenCV writes only by name, and picks the container by its suffix.
        writer, size, count = cv2.VideoWriter(), (0, 0), 0

        def write(image: Array) -> None:
            nonlocal size, count
            if not count:
                size = image.shape[1], image.shape[0]
                # The one MP4 codec that every OpenCV wheel can encode.
                if not writer.open(draft, cv2.CAP_FFMPEG, cv2.VideoWriter.fourcc(*"mp4v"), round(fps, 2), size):
                    raise TrtyoloError(f"Cannot write {path}: MPEG-4 cannot hold {size[0]}x{size[1]}. Resize it first.")
            writer.write(image if image.shape[1::-1] == size else cv2.resize(image, size))
            count += 1

        try:
            yield write
            writer.release()
            # OpenCV does not report a failed write. Ctrl-C can come between a write and its count.
            written = cv2.VideoCapture(draft, cv2.CAP_FFMPEG).get(cv2.CAP_PROP_FRAME_COUNT)
            if written < max(count, 1) or is_cut_short(draft):
                raise TrtyoloError(f"Cannot write {path}: frames are missing from it. Check that the disk has room.")
            with open(draft, "rb") as encoded:
                shutil.copyfileobj(encoded, file)
        finally:
            writer.release()
            Path(draft).unlink(missing_ok=True)
