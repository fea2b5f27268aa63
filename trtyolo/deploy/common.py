"""What the adapters share: checking a model before it is deployed, and running pictures of which some may be bad."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from trtyolo.core.types import Array, PathLike
from trtyolo.detections import Detections
from trtyolo.detector import Detector
from trtyolo.engine.files import Engine, is_engine, refuse_options
from trtyolo.errors import TrtyoloError
from trtyolo.model.description import Description
from trtyolo.model.options import DetectorOptions, Precision


def describe_model(path: PathLike, precision: Precision | None = None, **keywords: Any) -> Description:
    """What a `Detector` given these options would run, apart from what it fits to its device. Needs no GPU."""
    # Not at the top, since a server that runs an engine needs neither.
    from trtyolo.conversion import prepare
    from trtyolo.model.onnx_file import description_of, holds_classifier, load_model

    options = DetectorOptions.of(keywords)
    if is_engine(path):
        refuse_options(path, precision, options)
        refuse_classifier(path, (description := Engine.load(path).description).is_classifier)
        return description
    refuse_classifier(path, holds_classifier(model := load_model(path), path, options.outputs))
    return prepare(
        model, str(path), precision or (None if description_of(model, path) else "fp32"), options
    ).description


def refuse_classifier(path: PathLike, is_classifier: bool) -> None:
    if is_classifier:
        raise TrtyoloError(
            f"{path} is a classifier, and the adapters for Triton, Ray and DeepStream take only detectors. "
            "Run it with trtyolo.Classifier or `trtyolo predict`."
        )


def with_measured_fit(options: dict[str, Any], description: Description) -> dict[str, Any]:
    """A server or a worker gets the ratios, since the source that they were measured on may be out of its reach."""
    return options if options.get("fit") is None else options | {"fit": description.options().fit}


Outcome: TypeAlias = Detections | TrtyoloError


def detect_each(detector: Detector, loaders: Iterable[Callable[[], Array]], **thresholds: Any) -> list[Outcome]:
    """For each loader in order, what its picture holds or why it cannot be read. Pictures are loaded when needed."""
    failures: list[TrtyoloError | None] = []

    def readable() -> Iterator[Array]:
        for load in loaders:
            try:
                picture = load()
            except TrtyoloError as error:
                failures.append(error)
            else:
                failures.append(None)
                yield picture

    # A call waits to fill each batch, where `stream` would start the first pictures alone.
    found = iter(detector(readable(), **thresholds))  # type: ignore[call-overload]
    return [failure or next(found) for failure in failures]
