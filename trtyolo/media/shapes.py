"""The shapes of a source's frames, which `fit` may be given in place of ratios."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from trtyolo.core.types import PATH_TYPES, Size
from trtyolo.errors import TrtyoloError
from trtyolo.media.datasets import gather_images
from trtyolo.media.frames import read_frames
from trtyolo.media.images import image_size, load_image
from trtyolo.media.sources import expand, is_collection, is_feed, is_video
from trtyolo.model.canvas import as_ratio, is_shape


def measure_shapes(fits: Sequence[Any]) -> list[str]:
    """Ratios and "any" as they are, and for each source the ratio of every picture and of each video's first frame."""
    shapes = (shape for one in fits for shape in ([one] if is_shape(one) else map(as_ratio, _sizes(one))))
    return list(dict.fromkeys(shapes))


def _sizes(source: Any) -> list[Size]:
    if not isinstance(source, PATH_TYPES):
        return [_size(source)]
    found = expand(os.fspath(source))
    if is_collection(source):
        if sizes := list(_readable(found)):
            return sizes
    elif isinstance(path := found[0], Path) and not is_video(path):
        if not os.path.lexists(path):
            raise TrtyoloError(f"fit is {os.fspath(source)!r}. Give width:height such as 16:9, a source, or any.")
        return [_size(picture) for picture in gather_images(path, "val")]
    return [_size(found[0])]


def _readable(files: Sequence[Any]) -> Iterator[Size]:
    """A file that cannot be read will never need a canvas."""
    for file in files:
        with suppress(TrtyoloError):
            yield _size(file)


def _size(source: Any) -> Size:
    if isinstance(source, PATH_TYPES) and not (is_feed(source) or is_video(source)):
        return image_size(source)
    with closing(read_frames([source], load_image)) as frames:
        if isinstance(first := next(frames), TrtyoloError):
            raise first
        return first[0].pixels.shape[:2]
