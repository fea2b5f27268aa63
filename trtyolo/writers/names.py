"""What each source's outputs are called. Names are settled before any work, so that no two can meet."""

import os
from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from trtyolo.core.outputs import Kind
from trtyolo.media.frames import Frame
from trtyolo.media.images import page_count
from trtyolo.media.sources import FeedNames, Source, is_video


class Writer(Protocol):
    def outputs(self) -> Iterable[tuple[Path, Kind]]:
        """The files that it may write, or of those whose number is not known, the ones that exist."""

    def write(self, frame: Frame, found: Any) -> None:
        """Takes `Detections`. Those that need no boxes take a `Classification` too."""

    def close(self) -> None:
        """Whatever has been given is kept."""


class Place(NamedTuple):
    path: Path
    """Relative, and keeping the folders below the one that all the files share."""
    frames: int | None
    """1 for a picture, and None for a video or a camera."""


def common_folder(sources: Sequence[Source]) -> Path | None:
    folders = {os.path.dirname(os.path.abspath(one)) for one in sources if isinstance(one, Path)}
    return Path(os.path.commonpath(list(folders))) if folders else None


def places_of(sources: Sequence[Source]) -> dict[str, Place]:
    """By the name that each source's frames carry."""
    root, names, places = common_folder(sources), FeedNames(), {}
    for file in (one for one in sources if isinstance(one, Path)):
        places[str(file)] = Place(Path(os.path.relpath(file, root)), None if is_video(file) else page_count(file))
    for number, feed in enumerate((one for one in sources if not isinstance(one, Path)), 1):
        places[names.add(feed)] = Place(
            Path(f"camera-{feed}.mp4" if isinstance(feed, int) else f"stream-{number}.mp4"), None
        )
    return places


Key = TypeVar("Key")


def distinct(wanted: Mapping[Key, Path]) -> dict[Key, Path]:
    """Where two want one name, in any letter case, the later gets a number before its suffix."""
    asked, given, paths = {str(path).casefold() for path in wanted.values()}, set(), {}
    for key, path in wanted.items():
        if str(path).casefold() in given:
            numbered = (path.with_suffix(f".{number}{path.suffix}") for number in count(2))
            path = next(one for one in numbered if str(one).casefold() not in asked)
        asked.add(name := str(path).casefold())
        given.add(name)
        paths[key] = path
    return paths
