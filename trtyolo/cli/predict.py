"""`trtyolo predict`."""

import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, closing, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

import trtyolo
from trtyolo.cli.console import complain, emit, progress_bars, say
from trtyolo.cli.flags import Many, split, with_flags
from trtyolo.cli.signals import Stop
from trtyolo.core.files import GrowingFile, refuse_overwrite
from trtyolo.core.types import Size
from trtyolo.detections import Detections
from trtyolo.engine.files import manifest_path
from trtyolo.errors import Disconnected, TrtyoloError
from trtyolo.media.records import json_line
from trtyolo.media.sources import MEDIA_SUFFIXES, FeedNames, Source, expand, is_video
from trtyolo.model.fit_advice import fit_advice
from trtyolo.model.options import DetectorOptions

if TYPE_CHECKING:
    from trtyolo.media.frames import Frame
    from trtyolo.media.recording import Recording

_STANDARD_OUTPUT = Path("-")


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
    json: Annotated[Path | None, Parameter(allow_leading_hyphen=True)] = None,
    save: Path | None = None,
    track: bool = False,
    reconnect: Annotated[bool, Parameter(negative="--no-reconnect")] = True,
    decoder: Literal["cpu", "nvdec"] = "cpu",
    device: str = "auto",
    **options: Any,
) -> int:
    """Detect objects in images and video.

    Args:
        model: An engine, or a stock or converted ONNX model.
        source: Images, videos, folders, globs, camera numbers or stream URLs. Cameras run side by side, until Ctrl-C.
        conf: Keep scores above this: 0.25.
        iou: Suppress boxes that overlap a better one by more than this: 0.7.
        classes: Keep only these, by id or name.
        agnostic: Let boxes of different classes suppress each other.
        max_det: The most detections an image: 300.
        json: Write JSON Lines, a line an image or frame, as they come. - is standard output.
        save: Write annotated pictures and videos into this folder.
        track: Give each object a track_id that follows it through its source.
        reconnect: Open a camera again when it drops. Otherwise that is an error.
        decoder: What decodes video. nvdec keeps frames on the GPU, and has not run on one yet.
        device: auto, cpu or cuda:N.
    """
    if not source:
        raise TrtyoloError(
            "No SOURCE was given. Name an image, a video, a folder or a glob after the model, and before any flag."
        )
    if json and json.suffix.lower() in MEDIA_SUFFIXES:  # As `--json *.jpg` would, with the file name forgotten.
        raise TrtyoloError(f"--json would overwrite {json}, which is named as a picture or video. Give a .jsonl file.")
    if json and str(json).startswith("--"):
        raise TrtyoloError(f"--json is followed by {json}. Give it a file name, or - for standard output.")
    sources = [each for one in source for each in expand(one)]
    targets = _targets(sources, save) if save else {}
    files = [one for one in sources if isinstance(one, Path)]
    refuse_overwrite([*filter(None, [json]), *targets.values()], [model, manifest_path(model), *files])
    failures = 0

    def report(error: TrtyoloError) -> None:
        nonlocal failures
        recovers = isinstance(error, Disconnected)
        complain(str(error), "warning" if recovers else "error")
        failures += not recovers

    with ExitStack() as stack:
        output = _Output(json, targets)
        if json == _STANDARD_OUTPUT:
            stack.enter_context(redirect_stdout(sys.stderr))
        progress = stack.enter_context(progress_bars())
        detector = stack.enter_context(trtyolo.Detector(model, device, progress=progress, **options))
        thresholds: dict[str, Any] = {
            "conf": conf,
            "iou": iou,
            "classes": split(classes),
            "agnostic": agnostic,
            "max_det": max_det,
        }
        stream = detector.stream(
            sources, on_error=report, track=track, reconnect=reconnect, decoder=decoder, **thresholds
        )
        total = len(files) if len(files) == len(sources) and not any(map(is_video, files)) else 0
        sizes, only_video = Counter[Size](), all(map(is_video, files))
        stop, live = stack.enter_context(Stop()), False
        with closing(output):
            for done, (frame, found) in enumerate(stop.until_signalled(stream.with_frames()), 1):
                live |= frame.live
                output.write(frame, found)
                progress("Detecting", done + failures, total)
                sizes[found.image_hw] += 1
                if done == 1 and only_video:  # A camera's run has no end to wait for.
                    _advise(detector, sizes)
        stream.close()
        if not only_video:
            _advise(detector, sizes)
        if stream.dropped:
            say(f"Dropped {stream.dropped} stale frames to keep up.")
    if stop.signal and not live:  # A live source has no other end, but a file was left unfinished.
        raise SystemExit(128 + stop.signal)
    return 2 if failures else 0


def _advise(detector: "trtyolo.Detector", sizes: Counter[Size]) -> None:
    if advice := fit_advice(detector.description, sizes):
        complain(advice, "note")


def _targets(sources: Sequence[Source], folder: Path) -> dict[str | None, Path]:
    """Where each source's annotated copy goes, by the name that its frames carry."""
    from trtyolo.media.drawing import picture_paths

    files = [one for one in sources if isinstance(one, Path)]
    targets: dict[str | None, Path] = {}
    for file, picture in (picture_paths(files, folder) if files else {}).items():
        video = picture.with_name(file.name if file.suffix.lower() == ".mp4" else f"{file.name}.mp4")
        targets[str(file)] = video if is_video(file) else picture
    names = FeedNames()
    for number, feed in enumerate((one for one in sources if not isinstance(one, Path)), 1):
        is_camera = isinstance(feed, int) and folder / f"camera-{feed}.mp4" not in targets.values()
        targets[names.add(feed)] = folder / (f"camera-{feed}.mp4" if is_camera else f"stream-{number}.mp4")
    return targets


class _Output:
    """Files are opened at their first result, so that a run with none leaves earlier ones alone."""

    def __init__(self, json: Path | None, targets: dict[str | None, Path]) -> None:
        self._json, self._targets, self._standard_output = json, targets, sys.stdout
        self._lines: GrowingFile | None = None
        self._recordings: dict[str | None, Recording] = {}
        """By camera. Other videos come one after another, and the one under way is under None."""

    def write(self, frame: "Frame", found: Detections) -> None:
        source, in_video = str(frame.source), frame.fps is not None
        if self._json:
            origin = {"frame": frame.index, "source": source, "time": frame.time} if in_video else {"source": source}
            self._write_line(json_line(origin, found), self._json)
        if self._targets:
            self._save(frame, found, self._targets[source])
        say(f"{source} frame {frame.index}: {tally(found)}" if in_video else f"{source}: {tally(found)}")

    def close(self) -> None:
        with ExitStack() as stack:  # One that fails must not cost the others their ends.
            for file in filter(None, [self._lines, *self._recordings.values()]):
                stack.callback(file.close)

    def _write_line(self, line: bytes, path: Path) -> None:
        if path == _STANDARD_OUTPUT:
            return emit(line, self._standard_output)
        self._lines = self._lines or GrowingFile(path)
        self._lines.write(line)
        self._lines.keep()

    def _save(self, frame: "Frame", found: Detections, target: Path) -> None:
        from trtyolo.media.drawing import annotate, save_annotated

        key = frame.source if frame.live else None
        if key is None and not (frame.fps and frame.index) and (last := self._recordings.pop(None, None)):
            last.close()
        if frame.fps is None:
            return save_annotated(frame.image, found, target)
        if key not in self._recordings:
            from trtyolo.media.recording import Recording

            self._recordings[key] = Recording(target, frame.fps, endless=frame.live)
        self._recordings[key].write(annotate(frame.image, found), frame.time or 0.0)


def tally(found: Detections) -> str:
    names = (f"of class {name}" if name.isdecimal() else name for name in found.class_name)
    return ", ".join(f"{count} {name}" for name, count in Counter(names).most_common()) or "nothing"
