"""Any source of pictures, as one run of frames."""

from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from trtyolo.core.types import PATH_TYPES, PathLike
from trtyolo.errors import TrtyoloError
from trtyolo.media.dlpack import Pixels, gpu_of
from trtyolo.media.images import is_one_picture
from trtyolo.media.sources import MEDIA_SUFFIXES, find_files, is_feed, is_video
from trtyolo.media.video import Video


@dataclass(frozen=True)
class Frame:
    """A picture in a stream, and where it came from."""

    image: Any
    """HxWx3 uint8 BGR. For a frame on the GPU, the array that was given."""
    source: str | None
    """The file, the camera, or the URL without its password. None for a picture that was given in memory."""
    index: int
    """Its place in its video, where dropped frames leave gaps; otherwise its place among the sources given."""
    fps: float | None = None
    """Its video's frame rate. None for a still picture."""
    live: bool = False
    """It comes from a camera or a live stream."""


Take: TypeAlias = Callable[[Any], Pixels]
"""Makes pixels of one picture."""
Read: TypeAlias = tuple[Frame, bool] | TrtyoloError
"""A frame whose `image` is `Pixels`, and whether reading on may overwrite them; or why there is none."""


def read_frames(source: Any, take: Take, feeds: bool = True) -> Generator[Read, None, None]:
    """Errors are yielded, so that one bad file does not end the rest. `feeds` allows cameras and URLs."""
    items = [source] if is_one_picture(source) else source
    lazy = not (isinstance(items, list | tuple) or hasattr(items, "__dlpack__"))
    if not lazy:  # Now, since what made a GPU array is known only to this thread, and another may do the reading.
        items = [item if gpu_of(item) is None else _attempt(take, item) for item in items]
    return _read(items, take, feeds, lazy)


def _read(items: Iterable[Any], take: Take, feeds: bool, lazy: bool) -> Generator[Read, None, None]:
    for index, item in enumerate(items):
        if is_feed(item) and feeds:
            yield from _video(item)
        elif isinstance(item, PATH_TYPES) and not is_feed(item):
            yield from _files(item, index, take)
        else:
            yield _still(item, None, index, take, lazy)


def _files(source: PathLike, index: int, take: Take) -> Iterator[Read]:
    try:
        files = find_files(source, MEDIA_SUFFIXES)
    except TrtyoloError as error:
        yield error
        return
    for file in files:
        yield from _video(file) if is_video(file) else [_still(file, str(file), index, take, borrowed=False)]


def _video(source: PathLike | int) -> Iterator[Read]:
    try:
        video = Video(source)
        for index, image in enumerate(video):
            yield Frame(image, video.name, index, video.fps, video.live), False
    except TrtyoloError as error:
        yield error


def _still(picture: Any, source: str | None, index: int, take: Take, borrowed: bool) -> Read:
    pixels = picture if isinstance(picture, TrtyoloError) else _attempt(take, picture)
    return pixels if isinstance(pixels, TrtyoloError) else (Frame(pixels, source, index), borrowed)


def _attempt(take: Take, picture: Any) -> Pixels | TrtyoloError:
    try:
        return take(picture)
    except TrtyoloError as error:
        return error
