"""`trtyolo predict`."""

import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stdout
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

from trtyolo.classification import Classification, Result
from trtyolo.cli.console import complain, emit, one_line, progress_bars, say
from trtyolo.cli.flags import Force, Many, split, with_flags
from trtyolo.cli.signals import Stop
from trtyolo.core.outputs import Kind, claim_outputs
from trtyolo.core.types import Size
from trtyolo.engine.files import model_files
from trtyolo.errors import Disconnected, TrtyoloError
from trtyolo.media.sources import Source, expand, is_video
from trtyolo.model.fit_advice import fit_advice
from trtyolo.model.options import DetectorOptions, flag_of
from trtyolo.writers.json_lines import json_line

if TYPE_CHECKING:
    from trtyolo.media.frames import Frame
    from trtyolo.predictor import Predictor
    from trtyolo.runtime.streaming import Stream
    from trtyolo.writers.names import Writer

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
    coco: Path | None = None,
    yolo: Path | None = None,
    save: Path | None = None,
    track: bool = False,
    reconnect: Annotated[bool, Parameter(negative="--no-reconnect")] = True,
    decoder: Literal["cpu", "nvdec"] = "cpu",
    device: str = "auto",
    force: Force = False,
    **options: Any,
) -> int:
    """Detect objects in images and video, or classify them.

    Args:
        model: An engine, or a stock or converted ONNX model.
        source: Images, videos, folders, globs, camera numbers or stream URLs. Cameras run side by side, until Ctrl-C.
        conf: Keep scores above this: 0.25.
        iou: Suppress boxes that overlap a better one by more than this: 0.7.
        classes: Keep only these, by id or name.
        agnostic: Let boxes of different classes suppress each other.
        max_det: The most detections an image: 300, or more for a large --size.
        json: Write JSON Lines, a line an image or frame, as they come. - is standard output.
        coco: Write a COCO dataset, with the detections as its annotations.
        yolo: Write YOLO text labels, and their data.yaml, into this folder.
        save: Write annotated pictures and videos into this folder.
        track: Give each object a track_id that follows it through its source.
        reconnect: Open a camera again when it drops. Otherwise that is an error.
        decoder: What decodes video. nvdec keeps frames on the GPU, and has not run on one yet.
        device: auto, cpu or cuda:N.
    """
    from trtyolo.classifier import Classifier, open_model

    if not source:
        raise TrtyoloError(
            "No SOURCE was given. Name an image, a video, a folder or a glob after the model, and before any flag."
        )
    if json and str(json).startswith("--"):
        raise TrtyoloError(f"--json is followed by {json}. Give it a file name, or - for standard output.")
    sources = [each for one in source for each in expand(one)]
    files = [one for one in sources if isinstance(one, Path)]
    whole, each = _writers(sources, json, coco, yolo, save)
    claim_outputs(
        (one for writer in (*whole, *each) for one in writer.outputs()), chain(model_files(model), files), force
    )
    failures = 0

    def report(error: TrtyoloError) -> None:
        nonlocal failures
        recovers = isinstance(error, Disconnected)
        complain(str(error), "warning" if recovers else "error")
        failures += not recovers

    with ExitStack() as stack:
        if json == _STANDARD_OUTPUT:
            stack.enter_context(redirect_stdout(sys.stderr))
        progress = stack.enter_context(progress_bars())
        detector = open_model(model, device, progress=progress, **options)
        stack.callback(detector.close)
        for_boxes: dict[str, Any] = {
            "conf": conf,
            "iou": iou,
            "classes": split(classes),
            "agnostic": agnostic,
            "max_det": max_det,
            "track": track,
        }
        if isinstance(detector, Classifier):
            _refuse_for_classifier(model, for_boxes | {"coco": coco, "yolo": yolo})
            for_boxes = {}
        stream: Stream[Any] = detector.stream(
            sources, on_error=report, reconnect=reconnect, decoder=decoder, **for_boxes
        )
        total = len(files) if len(files) == len(sources) and not any(map(is_video, files)) else 0
        sizes, only_video = Counter[Size](), all(map(is_video, files))
        stop, live = stack.enter_context(Stop()), False
        with ExitStack() as closing_writers:  # One that fails must not cost the others their ends.
            for writer in *whole, *each:
                closing_writers.callback(writer.close)
            for done, (frame, found) in enumerate(stop.until_signalled(stream.with_frames()), 1):
                live |= frame.live
                for writer in whole:
                    writer.write(frame, found)
                for writer in each:
                    try:
                        writer.write(frame, found)
                    except TrtyoloError as error:
                        report(error)
                place = f" frame {frame.index}" * frame.is_numbered
                say(one_line(f"{frame.source}{place}: {tally(found)}"))
                progress("Detecting" if for_boxes else "Classifying", done + failures, total)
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


def _refuse_for_classifier(model: Path, options: dict[str, Any]) -> None:
    if given := [flag_of(name) for name, value in options.items() if value is not None and value is not False]:
        raise TrtyoloError(f"{model} is a classifier, which gives no boxes. Leave out {', '.join(given)}.")


def _advise(detector: "Predictor[Any]", sizes: Counter[Size]) -> None:
    if advice := fit_advice(detector.description, sizes):
        complain(advice, "note")


class _StandardOutput:
    def __init__(self) -> None:
        self._stream = sys.stdout

    def outputs(self) -> list[tuple[Path, Kind]]:
        return []

    def write(self, frame: "Frame", found: Result) -> None:
        emit(json_line(frame, found), self._stream)

    def close(self) -> None:
        """It is not ours to close."""


def _writers(
    sources: Sequence[Source], json: Path | None, coco: Path | None, yolo: Path | None, save: Path | None
) -> tuple[list["Writer"], list["Writer"]]:
    """Those with one file for the run, and those with one for each source. Each is loaded only if it is asked for."""
    from trtyolo.writers.json_lines import JsonLines
    from trtyolo.writers.names import common_folder, places_of

    places = places_of(sources) if coco or yolo or save else {}
    whole: list[Writer] = [_StandardOutput() if json == _STANDARD_OUTPUT else JsonLines(json)] if json else []
    each: list[Writer] = []
    if coco:
        from trtyolo.writers.coco import CocoFile

        whole.append(CocoFile(coco, places))
    if yolo:
        from trtyolo.writers.yolo import YoloFolder

        each.append(YoloFolder(yolo, places, common_folder(sources)))
    if save:
        from trtyolo.writers.annotated_copies import AnnotatedCopies

        each.append(AnnotatedCopies(save, places))
    return whole, each


def tally(found: Result) -> str:
    if isinstance(found, Classification):
        return ", ".join(f"{name} {score:.2f}" for name, score in zip(found.class_name, found.confidence, strict=True))
    names = (f"of class {name}" if name.isdecimal() else name for name in found.class_name)
    return ", ".join(f"{count} {name}" for name, count in Counter(names).most_common()) or "nothing"
