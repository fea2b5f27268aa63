"""Frames spread evenly through videos and files of many pages, to stand for them in a calibration or a comparison."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from trtyolo.core.types import Array
from trtyolo.errors import TrtyoloError
from trtyolo.media.images import load_pages, page_count
from trtyolo.media.sources import is_video
from trtyolo.media.video import Video

SAMPLES = 100


def sample_videos(paths: Sequence[Path]) -> list[Array]:
    """An equal share from each, and at least one. They are mapped from a nameless file, since 4K would take 2.5 GB."""
    places = []
    try:
        with tempfile.TemporaryFile() as file:
            for path in paths:
                for image in _sample(path, -(-SAMPLES // len(paths))):
                    places.append((file.tell(), image.shape))
                    file.write(image.data)
            file.flush()
            stored = np.memmap(file, mode="r")
    except OSError as error:
        raise TrtyoloError(f"Cannot keep the video's frames: {error.strerror}. Set TMPDIR to another place.") from None
    return [np.ndarray(shape, np.uint8, stored, offset) for offset, shape in places]


def _spread(count: int, total: int) -> set[int]:
    return {(2 * step + 1) * total // (2 * count) for step in range(count)}


def _sample(path: Path, count: int) -> Iterator[Array]:
    """Where there are enough key frames, only those are decoded."""
    if not is_video(path):
        yield from load_pages(path, _spread(count, page_count(path)))
        return
    flags = Video(path).key_flags()
    keys_only = sum(flags) >= count > 1
    total = sum(flags) if keys_only else len(flags)
    wanted, given = _spread(count, total), False
    for index, (pixels, _) in enumerate(Video(path).frames(keys_only)):
        if index in wanted:
            given = True
            yield np.asarray(pixels)
    if not given:  # It has far fewer frames than packets.
        yield np.asarray(pixels)
