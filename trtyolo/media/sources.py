"""What a source names: files, folders and globs, as lists of files; cameras and URLs."""

import glob
import logging
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

from trtyolo.core.types import PathLike
from trtyolo.errors import TrtyoloError
from trtyolo.urls import is_url, starred

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif", ".jp2"}
    | {".jpe", ".jif", ".apng", ".j2k", ".ppm", ".pgm", ".pbm", ".pnm"}
    | {".heic", ".heif", ".hif"}  # These cannot be read, but should be named and not passed over.
)
VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".3gp", ".avi", ".mkv", ".webm", ".ts", ".mts", ".m2ts", ".mpg", ".mpeg", ".flv"}
    | {".wmv", ".asf", ".ogv", ".mjpeg", ".mjpg", ".h264", ".h265", ".hevc", ".y4m"}
    | {".264", ".265", ".avc", ".m2v", ".ivf", ".vob", ".mxf", ".dav"}
)
MEDIA_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES
_EXPECTED_SUFFIXES = MEDIA_SUFFIXES | {".txt", ".json", ".jsonl", ".xml", ".yaml", ".yml", ".csv", ".md", ".db", ".ini"}

Source: TypeAlias = Path | int | str
"""A file, a camera or a URL."""


def is_http(source: object) -> bool:
    return isinstance(source, str) and source.lower().startswith(("http://", "https://"))


def is_feed(source: object) -> bool:
    """A camera's index or a URL, either of which may never end."""
    return type(source) is int or is_url(source)


def is_video(path: PathLike) -> bool:
    return Path(path).suffix.lower() in VIDEO_SUFFIXES


def name_of(source: PathLike | int) -> str:
    """How output and messages name a source. A URL's secrets are starred out."""
    if isinstance(source, int):
        return f"camera {source}"
    return starred(name) if is_url(name := os.fspath(source)) else name


class FeedNames:
    """Tells apart the feeds of one run whose names would be the same, as when they differ only in a secret."""

    def __init__(self) -> None:
        self._seen: Counter[str] = Counter()

    def add(self, feed: str | int) -> str:
        self._seen[name := name_of(feed)] += 1
        return name if self._seen[name] == 1 else f"{name} ({self._seen[name]})"


def is_collection(source: PathLike) -> bool:
    """A folder or a glob. A name that exists is never a glob, whatever brackets it has."""
    return os.path.isdir(source) or (not os.path.lexists(source) and glob.has_magic(os.fspath(source)))


def expand(argument: str) -> Sequence[Source]:
    """What a word on the command line names. A number is a camera, unless a file has that name."""
    if argument.isdecimal() and not os.path.lexists(argument):
        return [int(argument)]
    return [argument] if is_url(argument) else find_files(argument, MEDIA_SUFFIXES)


def refuse_url(source: PathLike) -> None:
    if is_url(source):
        raise TrtyoloError(
            f"{name_of(source)} is a URL, not a file. Download it or, for video, give it to `stream` or `predict`."
        )


def find_files(source: PathLike, suffixes: frozenset[str] = IMAGE_SUFFIXES) -> list[Path]:
    """A folder's or glob's files in order of name, without hidden ones. Any other path stands for itself."""
    refuse_url(source)
    path = Path(os.path.expanduser(source))
    if not is_collection(path):
        return [path]
    # The folders that exist are taken as they are written; only the rest is a pattern.
    root = next(folder for folder in (path, *path.parents) if os.path.isdir(folder))
    matches = sorted(file for file in _matches(root, path.relative_to(root).parts) if not file.is_dir())
    files = [file for file in matches if file.suffix.lower() in suffixes]
    if others := [file for file in matches if file.suffix.lower() not in _EXPECTED_SUFFIXES]:
        logging.getLogger("trtyolo").warning(
            "Passing over %d of the files in %s, such as %r: their suffixes are not those of known pictures or video.",
            *(len(others), source, others[0].name),
        )
    if not files:
        cure = f"To search its subfolders too, give '{path / '**'}'." if root == path else "Check the path."
        raise TrtyoloError(f"Found no images in {source}. {cure}")
    return files


def _matches(folder: Path, pattern: tuple[str, ...], above: frozenset[str] = frozenset()) -> Iterator[Path]:
    """`glob`, but its `**` would go round and round a link to a folder above."""
    first, rest = (pattern or ("*",))[0], pattern[1:]
    if first != "**":
        for name in glob.iglob(first, root_dir=folder):
            yield from _matches(folder / name, rest) if rest else [folder / name]
    elif (real := os.path.realpath(folder)) not in above:
        yield from _matches(folder, rest)
        for name in glob.iglob("*/", root_dir=folder):
            yield from _matches(folder / name, pattern, above | {real})
