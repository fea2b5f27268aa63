"""Any source of pictures, as one run of frames."""

from collections.abc import Callable, Generator, Iterable, Iterator, MappingView, Sequence, Set
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from trtyolo.core.types import PATH_TYPES, PathLike
from trtyolo.errors import Disconnected, TrtyoloError
from trtyolo.media.dlpack import DeviceFrame, Pixels, gpu_of
from trtyolo.media.images import is_one_picture, load_pages, page_count
from trtyolo.media.prefetch import prefetched
from trtyolo.media.sources import MEDIA_SUFFIXES, find_files, is_feed, is_video, name_of
from trtyolo.media.webcam import Webcam
from trtyolo.media.yuv import Nvdec

if TYPE_CHECKING:
    from trtyolo.media.video import Video


@dataclass(frozen=True)
class Frame:
    """A picture in a stream, and where it came from."""

    pixels: Any
    """What an executor takes. Its `shape` is the picture's."""
    source: str | None
    """The file, the camera, or the URL without its password. None for a picture that was given in memory."""
    index: int
    """Its place in its video, where dropped frames leave gaps; otherwise its place among the sources given."""
    fps: float | None = None
    """Its video's frame rate. None for a still picture."""
    live: bool = False
    """It comes from a camera or a live stream."""
    time: float | None = None
    """Seconds from its video's first frame. None for a still picture."""
    paged: bool = False
    """It is one of a TIFF's pages or an animation's frames, and `index` is its place among them."""

    @property
    def image(self) -> Any:
        """HxWx3 uint8 BGR, which a video's frame becomes on first use. For an array on the GPU, that array."""
        return self.pixels.array if isinstance(self.pixels, DeviceFrame) else np.asanyarray(self.pixels)

    @property
    def is_numbered(self) -> bool:
        """Whether `index` is its place within its source, as for a video's frame or a page."""
        return self.fps is not None or self.paged

    def holding(self, pixels: Any) -> "Frame":
        """`dataclasses.replace`, in a third of its time."""
        return Frame(pixels, self.source, self.index, self.fps, self.live, self.time, self.paged)


Take: TypeAlias = Callable[[Any], Pixels]
"""Makes pixels of one picture."""
Read: TypeAlias = tuple[Frame, bool] | TrtyoloError
"""A frame, and whether reading on may overwrite its pixels; or why there is none."""
Feed: TypeAlias = str | int
Opened: TypeAlias = "Video | Webcam"


class Videos:
    """Reads each video to its end, when its turn comes."""

    def __init__(self, nvdec: Nvdec | None = None) -> None:
        self._nvdec = nvdec

    def expect(self, feeds: Sequence[Feed]) -> None:
        """Hears of the cameras and URLs that will be asked for, in order."""

    def read(self, source: PathLike | int) -> Iterator[Read]:
        return self.frames(self.open(source, name_of(source)))

    def open(self, source: PathLike | int, name: str) -> "Opened | TrtyoloError":
        try:
            if not isinstance(source, int):
                from trtyolo.media.video import Video  # PyAV takes a tenth of a second to load.

                return Video(source, self._nvdec, name)
            if self._nvdec:
                raise TrtyoloError(f"NVDEC has nothing to decode from {name}. Use the cpu decoder.")
            return Webcam(source, name)
        except TrtyoloError as error:
            return _detached(error)

    def frames(self, video: "Opened | TrtyoloError") -> Generator[Read, None, None]:
        if isinstance(video, TrtyoloError):
            yield video
            return
        try:
            with closing(video):
                for index, (pixels, seconds) in enumerate(video):
                    yield Frame(pixels, video.name, index, video.fps, video.live, seconds), False
        except TrtyoloError as error:
            yield _detached(error)


def _detached(error: TrtyoloError) -> TrtyoloError:
    """Without its traceback, which holds a decoder's buffers, or its context, which may hold a password."""
    return (Disconnected if isinstance(error, Disconnected) else TrtyoloError)(str(error))


def read_frames(
    source: Any, take: Take, feeds: bool = True, videos: Videos | None = None
) -> Generator[Read, None, None]:
    """Errors are yielded, so that one bad file does not end the rest. `feeds` allows cameras and URLs."""
    items = [source] if is_one_picture(source) else source
    lazy = not (isinstance(items, list | tuple | Set | MappingView) or hasattr(items, "__dlpack__"))
    if not lazy:  # Now, since what made a GPU array is known only to this thread, and another may do the reading.
        items = [item if gpu_of(item) is None else _attempt(take, item) for item in items]
    return _read(items, take, feeds, lazy, videos or Videos())


class _Photo(NamedTuple):
    file: Path
    place: int


def _read(items: Iterable[Any], take: Take, feeds: bool, lazy: bool, videos: Videos) -> Generator[Read, None, None]:
    if feeds and not lazy:
        videos.expect([item for item in items if is_feed(item)])
    # Only a list is looked ahead in. Any other iterable may block, or overwrite what it gave.
    for run in ([pair] for pair in enumerate(items)) if lazy else [enumerate(items)]:
        for are_photos, group in groupby(_expanded(run), lambda pair: isinstance(pair[1], _Photo)):
            if are_photos:
                yield from prefetched(partial(_photo, take), (photo for _, photo in group), _bytes_of)
                continue
            for index, item in group:
                if isinstance(item, Path) and not is_video(item):
                    yield from _pages(item)
                elif isinstance(item, Path) or (feeds and is_feed(item)):
                    yield from videos.read(item)
                else:
                    yield _still(item, None, index, take, lazy)


def _expanded(items: Iterable[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
    """With each path replaced by the photos, and the files of many frames, that it names."""
    for index, item in items:
        if not isinstance(item, PATH_TYPES) or is_feed(item):
            yield index, item
            continue
        try:
            files = find_files(item, MEDIA_SUFFIXES)
        except TrtyoloError as error:
            yield index, error
        else:
            yield from (
                (index, file if is_video(file) or page_count(file) > 1 else _Photo(file, index)) for file in files
            )


def _pages(file: Path) -> Iterator[Read]:
    try:
        for index, image in enumerate(load_pages(file)):
            yield Frame(image, str(file), index, paged=True), False
    except TrtyoloError as error:
        yield error


def _photo(take: Take, photo: _Photo) -> Read:
    return _still(photo.file, str(photo.file), photo.place, take, borrowed=False)


def _bytes_of(read: Read) -> int:
    return 0 if isinstance(read, TrtyoloError) else read[0].pixels.nbytes


def _still(picture: Any, source: str | None, index: int, take: Take, borrowed: bool) -> Read:
    pixels = picture if isinstance(picture, TrtyoloError) else _attempt(take, picture)
    return pixels if isinstance(pixels, TrtyoloError) else (Frame(pixels, source, index), borrowed)


def _attempt(take: Take, picture: Any) -> Pixels | TrtyoloError:
    try:
        return take(picture)
    except TrtyoloError as error:
        return error
