"""One interface to the three kinds of candidate: converted ONNX, other tools' ONNX and engines."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import cache, partial

import numpy as np
import onnx

from trtyolo.classification import Classification
from trtyolo.classifier import Classifier, open_model
from trtyolo.core.gpu import choose_device
from trtyolo.core.letterbox import Letterbox
from trtyolo.core.types import Array, PathLike, Size
from trtyolo.detections import Detections
from trtyolo.detector import Detector
from trtyolo.engine.files import is_engine, load_engine
from trtyolo.errors import TrtyoloError
from trtyolo.golden.classifier import as_detections
from trtyolo.model.canvas import Canvases
from trtyolo.model.description import Description
from trtyolo.model.onnx_file import description_of, load_model, metadata, stated_thresholds
from trtyolo.model.options import Precision
from trtyolo.model.thresholds import Thresholds
from trtyolo.parity.stock_model import Decoder, StockModel
from trtyolo.precision.network import Simulation
from trtyolo.runtime.cpu import graph_inputs
from trtyolo.runtime.executor import Settings, postprocessor


@dataclass(frozen=True)
class Candidate:
    label: str
    precision: Precision
    size_hw: Size
    batch: int
    thresholds: Thresholds
    """Those at which it is compared."""
    run: Callable[[Sequence[Array]], list[Decoder]]
    """For up to `batch` frames."""
    ran_on: str
    session: Simulation | None = None
    nms_inside: bool = False
    """It gives nothing but its final boxes."""
    sweeps: bool = True
    """It can be asked at a lower `conf`, which an engine with its thresholds baked in cannot."""
    canvases: Canvases = ()

    @property
    def sizes(self) -> tuple[Size, Canvases]:
        """How the stock model is to be fed."""
        return self.size_hw, self.canvases

    @property
    def overflow(self) -> str | None:
        return self.session.overflow if self.session else None


def open_candidate(
    path: PathLike, stock: StockModel, given: Mapping[str, float | None], device: str, stack: ExitStack
) -> Candidate:
    """`given` holds the user's `conf` and `iou`. `stack` closes an engine."""
    if stock.is_classifier:
        if given["iou"] is not None:
            raise TrtyoloError(f"{stock.label} is a classifier, which has no boxes. Leave out --iou.")
        given = {"conf": given["conf"] or 0.0}
    if is_engine(path):
        if choose_device(device) is None:
            precision = load_engine(path).description.precision
            raise TrtyoloError(
                f"{path} is an engine, which needs an NVIDIA GPU. Verify it on one or, to simulate it here, "
                f"give what `trtyolo convert --precision {precision}` writes."
            )
        _require_same_kind(load_engine(path).description.is_classifier, stock, path)
        stack.callback((opened := open_model(path, device)).close)
        return _engine(opened, str(path), given)
    if description := description_of(model := load_model(path), path):
        _require_same_kind(description.is_classifier, stock, path)
        return _converted(model, description, str(path), given)
    return _foreign(model, str(path), stock, given)


def _require_same_kind(is_classifier: bool, stock: StockModel, path: PathLike) -> None:
    if is_classifier != stock.is_classifier:
        kinds = ["a detector", "a classifier"]
        raise TrtyoloError(
            f"{path} is {kinds[is_classifier]}, but {stock.label} is {kinds[stock.is_classifier]}. "
            "Give the stock export that it was made from."
        )


def _as_detections(found: Detections | Classification, thresholds: Thresholds) -> Detections:
    if isinstance(found, Detections):
        return found
    return as_detections(found.confidence, found.class_id, found.image_hw, thresholds)


def _settings(description: Description, label: str, given: Mapping[str, float | None]) -> Settings:
    try:
        return Settings.choose(description, **given)
    except TrtyoloError as error:
        raise TrtyoloError(f"{label}: {error}") from None


def _converted(
    model: onnx.ModelProto, description: Description, label: str, given: Mapping[str, float | None]
) -> Candidate:
    session = Simulation(model, label, round_fp16=description.precision != "fp32")
    settings = _settings(description, label, given)

    def decode(rows: dict[str, Array], letterbox: Letterbox, thresholds: Thresholds) -> Detections:
        if thresholds != settings.thresholds:  # The graph answered another question, but its raw head serves.
            rows = rows | {"det_exact": np.zeros(1)}
        return _as_detections(postprocessor(description)(description, thresholds, letterbox, rows), thresholds)

    def run(frames: Sequence[Array]) -> list[Decoder]:
        outputs = session.run(graph_inputs(description, frames, [settings] * len(frames)))
        letterboxes = [description.letterbox(frame.shape[:2]) for frame in frames]
        return [
            partial(decode, {name: output[index] for name, output in outputs.items()}, letterbox)
            for index, letterbox in enumerate(letterboxes)
        ]

    size_hw, canvases = description.size_hw, description.canvases
    batch = 1 if len(canvases) > 1 else description.batch.optimal  # Frames on different canvases cannot share one.
    return Candidate(
        label, description.precision, size_hw, batch, settings.thresholds, run, session.name, session, canvases=canvases
    )


def _engine(detector: Detector | Classifier, label: str, given: Mapping[str, float | None]) -> Candidate:
    description = detector.description
    compared = _settings(description, label, given).thresholds

    def run(frames: Sequence[Array]) -> list[Decoder]:
        @cache
        def detect(thresholds: Thresholds) -> list[Detections]:
            asked = asdict(thresholds) if isinstance(detector, Detector) else {}
            return [_as_detections(found, thresholds) for found in detector(list(frames), **asked)]

        def decode(index: int, thresholds: Thresholds) -> Detections:
            return detect(thresholds)[index]

        return [partial(decode, index) for index in range(len(frames))]

    size_hw, batch = description.size_hw, description.batch.optimal
    return Candidate(
        label,
        description.precision,
        size_hw,
        batch,
        compared,
        run,
        detector.executor.name,
        nms_inside=description.is_stock and description.baked is not None,
        sweeps=not description.baked,
        canvases=description.canvases,
    )


def _foreign(model: onnx.ModelProto, label: str, stock: StockModel, given: Mapping[str, float | None]) -> Candidate:
    # Tools drop metadata and rename outputs, so the stock model lends its task and nothing else.
    shared = {output.name for output in model.graph.output} >= set(stock.options.outputs or ())
    stated = stated_thresholds(metadata(model))
    other = StockModel(model, label, stock.options if shared else replace(stock.options, outputs=None), stock)
    _require_same_kind(other.is_classifier, stock, label)
    size_hw = other.size_hw
    thresholds = Thresholds(max_det=other.max_det).updated(**stated).updated(**given)
    run = partial(other.run, size_hw=size_hw)
    return Candidate(
        label,
        other.precision,
        size_hw,
        other.batch,
        thresholds,
        run,
        other.session.name,
        other.session,
        other.nms_inside,
    )
