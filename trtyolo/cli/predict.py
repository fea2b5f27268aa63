"""`trtyolo predict`."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import trtyolo
from trtyolo.cli.console import complain, progress_bars, say
from trtyolo.cli.flags import Many, split, with_flags
from trtyolo.core.files import atomic_write, refuse_overwrite
from trtyolo.core.types import Array
from trtyolo.detections import Detections
from trtyolo.engine.files import manifest_path
from trtyolo.errors import TrtyoloError
from trtyolo.media.records import json_line
from trtyolo.media.sources import MEDIA_SUFFIXES, Source, expand, is_video, name_of
from trtyolo.model.options import DetectorOptions

if TYPE_CHECKING:
    from trtyolo.media.frames import Frame


@with_flags(DetectorOptions, "fit", "size", "lighten", "probe")
def predict(
    model: Path,
    /,
    *source: str,
    conf: float | None = None,
    iou: float | None = None,
    classes: Many = None,
    agnostic: bool = False,
    max_det: int | None = None,
    json: Path | None = None,
    save: Path | None = None,
    device: str = "auto",
    **options: Any,
) -> int:
    """Detect objects in images and video.

    Args:
        model: An engine, or a stock or converted ONNX model.
        source: Images, videos, folders, globs, camera numbers or stream URLs. Ctrl-C ends a live one.
        conf: Keep scores above this: 0.25.
        iou: Suppress boxes that overlap a better one by more than this: 0.7.
        classes: Keep only these, by id or name.
        agnostic: Let boxes of different classes suppress each other.
        max_det: The most detections an image: 300.
        json: Write JSON Lines, a line an image or frame.
        save: Write annotated pictures and videos into this folder.
        device: auto, cpu or cuda:N.
    """
    if not source:
        raise TrtyoloError(
            "No SOURCE was given. Name an image, a video, a folder or a glob after the model, and before any flag."
        )
    if json and json.suffix.lower() in MEDIA_SUFFIXES:  # As `--json *.jpg` would, with the file name forgotten.
        raise TrtyoloError(f"--json would overwrite {json}, which is named as a picture or video. Give a .jsonl file.")
    sources = [each for one in source for each in expand(one)]
    targets = _targets(sources, save) if save else {}
    files = [one for one in sources if isinstance(one, Path)]
    refuse_overwrite([*filter(None, [json]), *targets.values()], [model, manifest_path(model), *files])
    failures = 0

    def report(error: TrtyoloError) -> None:
        nonlocal failures
        complain(str(error))
        failures += 1

    with ExitStack() as stack:
        progress = stack.enter_context(progress_bars())
        detector = stack.enter_context(trtyolo.Detector(model, device, progress=progress, **options))
        stream = detector.stream(
            sources, on_error=report, conf=conf, iou=iou, classes=split(classes), agnostic=agnostic, max_det=max_det
        )
        output = _Output(json, targets, stack)
        total = len(files) if len(files) == len(sources) and not any(map(is_video, files)) else 0
        live = False
        try:
            for done, (frame, found) in enumerate(stream.with_frames(), 1):
                live = frame.live
                output.write(frame, found)
                progress("Detecting", done + failures, total)
        except KeyboardInterrupt:
            if not live:  # A live source has no other end, so what it gave is kept.
                raise
        if stream.dropped:
            say(f"Dropped {stream.dropped} stale frames to keep up.")
    return 2 if failures else 0


def _targets(sources: Sequence[Source], folder: Path) -> dict[str | None, Path]:
    """Where each source's annotated copy goes, by the name that its frames carry."""
    from trtyolo.media.drawing import picture_paths

    files = [one for one in sources if isinstance(one, Path)]
    targets: dict[str | None, Path] = {}
    for file, picture in (picture_paths(files, folder) if files else {}).items():
        video = picture.with_name(file.name if file.suffix.lower() == ".mp4" else f"{file.name}.mp4")
        targets[str(file)] = video if is_video(file) else picture
    for number, feed in enumerate((one for one in sources if not isinstance(one, Path)), 1):
        targets[name_of(feed)] = folder / (f"camera-{feed}.mp4" if isinstance(feed, int) else f"stream-{number}.mp4")
    return targets


class _Output:
    """Files are opened at their first result, so that a run with none leaves earlier ones alone."""

    def __init__(self, json: Path | None, targets: dict[str | None, Path], stack: ExitStack) -> None:
        self._json, self._targets, self._stack = json, targets, stack
        self._lines: BinaryIO | None = None
        self._video = stack.enter_context(ExitStack())
        self._video_source: str | None = None
        self._add_frame: Callable[[Array], None]

    def write(self, frame: "Frame", found: Detections) -> None:
        source, in_video = str(frame.source), frame.fps is not None
        if self._json:
            self._lines = self._lines or self._stack.enter_context(atomic_write(self._json))
            line = json_line(source, found)
            self._lines.write(b'{"frame":%d,%s' % (frame.index, line[1:]) if in_video else line)
        if self._targets:
            self._save(frame, found, self._targets[source])
        say(f"{source} frame {frame.index}: {tally(found)}" if in_video else f"{source}: {tally(found)}")

    def _save(self, frame: "Frame", found: Detections, target: Path) -> None:
        from trtyolo.media.drawing import annotate, save_annotated
        from trtyolo.media.video import video_writer

        if frame.source != self._video_source or not frame.index:
            self._video.close()
            self._video_source = frame.source
            if frame.fps:
                self._add_frame = self._video.enter_context(video_writer(target, frame.fps))
        if frame.fps:
            self._add_frame(annotate(frame.image, found))
        else:
            save_annotated(frame.image, found, target)


def tally(found: Detections) -> str:
    names = (f"of class {name}" if name.isdecimal() else name for name in found.class_name)
    return ", ".join(f"{count} {name}" for name, count in Counter(names).most_common()) or "nothing"
