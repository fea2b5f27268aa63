"""A copy of each picture, page and video with its detections drawn on it."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from trtyolo.classification import Result
from trtyolo.core.outputs import Kind
from trtyolo.media.annotated import FORMATS, PICTURE, VIDEO, save_annotated
from trtyolo.media.frames import Frame
from trtyolo.writers.names import Place, distinct

if TYPE_CHECKING:
    from trtyolo.media.recording import Recording


class AnnotatedCopies:
    def __init__(self, folder: Path, places: Mapping[str, Place]) -> None:
        wanted = {
            (source, page): folder / _name(place, page)
            for source, place in places.items()
            for page in range(place.frames or 1)
        }
        # A file that can keep its very name has the first claim on it.
        self._paths = distinct(
            dict(sorted(wanted.items(), key=lambda item: item[1].name != places[item[0][0]].path.name))
        )
        self._recordings: dict[str | None, Recording] = {}
        """By camera. Other videos come one after another, and the one under way is under None."""
        self._failed: set[Path] = set()

    def outputs(self) -> list[tuple[Path, Kind]]:
        return [(path, VIDEO if path.suffix.lower() == ".mp4" else PICTURE) for path in self._paths.values()]

    def write(self, frame: Frame, found: Result) -> None:
        """A video that cannot be written raises once, and is then left as far as it got."""
        path, key = (
            self._paths[str(frame.source), frame.index if frame.paged else 0],
            frame.source if frame.live else None,
        )
        with ExitStack() as stack:  # An earlier video that cannot be ended must not cost this frame.
            if key is None and not (frame.fps and frame.index) and (last := self._recordings.pop(None, None)):
                stack.callback(last.close)
            if frame.fps is None:
                save_annotated(frame.image, found, path)
            elif path not in self._failed:
                from trtyolo.media.recording import Recording

                self._failed.add(path)
                if key not in self._recordings:
                    self._recordings[key] = Recording(path, frame.fps, endless=frame.live)
                self._recordings[key].write(found.draw(frame.image), frame.time or 0.0)
                self._failed.remove(path)

    def close(self) -> None:
        with ExitStack() as stack:  # One that fails must not cost the others their ends.
            for recording in self._recordings.values():
                stack.callback(recording.close)


def _name(place: Place, page: int) -> Path:
    path, suffix = place.path, place.path.suffix.lower()
    if place.frames is None:
        return path if suffix == ".mp4" else Path(f"{path}.mp4")
    if place.frames > 1:
        return Path(f"{path}.{page:0{len(str(place.frames - 1))}}.jpg")
    return path if suffix in FORMATS else Path(f"{path}.jpg")
