"""A line of JSON for each picture or frame, which can be read as soon as it is made."""

from pathlib import Path

from trtyolo.classification import Result
from trtyolo.core.files import GrowingFile
from trtyolo.core.outputs import Kind, marked
from trtyolo.media.frames import Frame
from trtyolo.media.records import as_json, as_record

JSON_LINES = marked(
    "a file of JSON Lines", rb'\A\{("frame":\d+,)?"source":"[^\n]*"(xyxy|confidence|class_id)":\[', within=2**16
)


def json_line(frame: Frame, found: Result) -> bytes:
    origin: dict[str, object] = {"source": frame.source}
    if frame.is_numbered:
        origin = {"frame": frame.index, **origin} | ({} if frame.paged else {"time": frame.time})
    return as_json(origin | as_record(found)) + b"\n"


class JsonLines:
    """The file is opened at the first result, so that a run with none leaves an earlier one alone."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: GrowingFile | None = None

    def outputs(self) -> list[tuple[Path, Kind]]:
        return [(self._path, JSON_LINES)]

    def write(self, frame: Frame, found: Result) -> None:
        self._file = self._file or GrowingFile(self._path)
        self._file.write(json_line(frame, found))
        self._file.keep()

    def close(self) -> None:
        if self._file:
            self._file.close()
