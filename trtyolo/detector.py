"""The front door: a model and pictures in, `Detections` out."""

from collections.abc import Callable, Iterable
from typing import Any, overload

from trtyolo.detections import Detections
from trtyolo.errors import TrtyoloError
from trtyolo.media.images import Picture
from trtyolo.model.thresholds import Classes, class_ids
from trtyolo.predictor import Decoder, Predictor
from trtyolo.runtime.executor import Settings
from trtyolo.runtime.futures import ResultFuture
from trtyolo.runtime.streaming import Stream
from trtyolo.runtime.tracking import Tracking


class Detector(Predictor[Detections]):
    """Runs an engine, or an ONNX model that is stock or converted. Safe from any number of threads.

    `device` is "auto", "cpu" or "cuda:N". `slots` is how many batches may be in flight. `precision` and `options`
    are those of `trtyolo.convert` and of the builder, for a model that is not an engine yet.
    """

    _CLASSIFIES = False

    @overload
    def __call__(self, images: Picture, **thresholds: Any) -> Detections: ...
    @overload
    def __call__(self, images: list[Any] | tuple[Any, ...], **thresholds: Any) -> list[Detections]: ...

    def __call__(self, images: Any, **thresholds: Any) -> Detections | list[Detections]:
        """Detect in one picture, or in each of a list, a folder, a glob or a video. For `thresholds` see `settings`."""
        return self._run(images, self.settings(**thresholds) if thresholds else self._usual_settings)

    def submit(self, image: Picture, **thresholds: Any) -> ResultFuture[Detections]:
        """Start on one picture, waiting only for a free slot. Inside an event loop it does not wait at all.

        An array on the host may be reused once this returns, and one on the GPU once the result is there.
        """
        return self._submit(image, self.settings(**thresholds))

    def stream(
        self,
        source: Picture | int | Iterable[Picture | int],
        *,
        live: bool | None = None,
        reuses_buffers: bool = True,
        on_error: Callable[[TrtyoloError], object] | None = None,
        reconnect: bool = True,
        track: bool = False,
        decoder: Decoder = "cpu",
        **thresholds: Any,
    ) -> Stream[Detections]:
        """The result for each frame, in order. `.with_frames()` gives each with its picture and its origin.

        Args:
            source: A picture, a folder, a glob, a video file, a camera's index, a stream's URL, or any iterable
                of those. It is read ahead, on a thread of its own. Files come in order, and cameras side by side.
            live: Whether to drop frames that go stale while the caller is busy. By default only cameras and
                streams with no known length do. The stream's `dropped` counts them.
            reuses_buffers: False promises that the iterable never overwrites an array that it has yielded, which
                saves copies of host frames and lets GPU frames overlap.
            on_error: Is given the error for each file or frame that fails, and the stream goes on. Without it,
                the first is raised in its place in the order. A camera that drops is a `Disconnected`, which is
                logged if there is no `on_error`.
            reconnect: False makes a camera that drops an error like any other, and leaves it closed.
            track: Gives each result a `track_id`, by a tracker for each source.
            decoder: "nvdec" decodes video on the Detector's GPU, and keeps its frames there.
        """
        settings, label = self.settings(**thresholds), Tracking().label if track else None
        return self._stream(source, settings, live, reuses_buffers, on_error, reconnect, decoder, label)

    def settings(
        self,
        conf: float | None = None,
        iou: float | None = None,
        max_det: int | None = None,
        classes: Classes | None = None,
        agnostic: bool = False,
        multi_label: bool = False,
    ) -> Settings:
        """Check a call's thresholds. By default conf is 0.25, iou 0.7 and max_det that of the conversion."""
        given = {"conf": conf, "iou": iou, "max_det": max_det, "classes": class_ids(classes, self.class_names)}
        given |= {"agnostic": bool(agnostic), "multi_label": bool(multi_label)}
        try:
            return self._cached_settings(**given)
        except TypeError:  # Unhashable, and so not a number: let the check say so.
            return Settings.choose(self.description, **given)
