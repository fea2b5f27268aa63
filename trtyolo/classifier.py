"""The front door for classifiers: a model and pictures in, each one's `Classification` out."""

from collections.abc import Callable, Iterable
from typing import Any, overload

from trtyolo.classification import Classification
from trtyolo.core.types import PathLike
from trtyolo.detector import Detector
from trtyolo.errors import TrtyoloError
from trtyolo.media.images import Picture
from trtyolo.opening import OtherKind
from trtyolo.predictor import Decoder, Predictor
from trtyolo.runtime.futures import ResultFuture
from trtyolo.runtime.streaming import Stream


class Classifier(Predictor[Classification]):
    """Runs a classifier: an engine, or an ONNX model that is stock or converted. Safe from any number of threads.

    It takes the arguments of `Detector`. `top_k` is how many classes a result holds: five by default.
    """

    _CLASSIFIES = True

    @overload
    def __call__(self, images: Picture) -> Classification: ...
    @overload
    def __call__(self, images: list[Any] | tuple[Any, ...]) -> list[Classification]: ...

    def __call__(self, images: Any) -> Classification | list[Classification]:
        """Classify one picture, or each of a list, a folder, a glob or a video. Any sizes share a batch."""
        return self._run(images, self._usual_settings)

    def submit(self, image: Picture) -> ResultFuture[Classification]:
        """Start on one picture, as `Detector.submit` does."""
        return self._submit(image, self._usual_settings)

    def stream(
        self,
        source: Picture | int | Iterable[Picture | int],
        *,
        live: bool | None = None,
        reuses_buffers: bool = True,
        on_error: Callable[[TrtyoloError], object] | None = None,
        reconnect: bool = True,
        decoder: Decoder = "cpu",
    ) -> Stream[Classification]:
        """The result for each frame, in order. The arguments are those of `Detector.stream`."""
        return self._stream(source, self._usual_settings, live, reuses_buffers, on_error, reconnect, decoder)


def open_model(model: PathLike, device: str = "auto", **options: Any) -> Detector | Classifier:
    """Whichever of the two the model needs."""
    try:
        return Detector(model, device, **options)
    except OtherKind:
        pass
    return Classifier(model, device, **options)
