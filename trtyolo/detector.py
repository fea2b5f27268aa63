"""The front door: a model and pictures in, `Detections` out."""

import logging
import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import closing
from functools import cache, lru_cache, partial
from typing import Any, Literal, TypeAlias, overload

import numpy as np

from trtyolo.core.gpu import choose_device, describe_device
from trtyolo.core.reporting import Progress, silent
from trtyolo.core.types import PATH_TYPES, PathLike
from trtyolo.detections import Detections
from trtyolo.errors import TrtyoloError, check_choice, check_count
from trtyolo.media.dlpack import DeviceFrame
from trtyolo.media.frames import read_frames
from trtyolo.media.images import Picture, is_one_picture, page_count
from trtyolo.media.sources import is_collection, is_video
from trtyolo.media.yuv import Nvdec
from trtyolo.model.options import DetectorOptions, Precision
from trtyolo.model.thresholds import Classes, class_ids
from trtyolo.opening import open_executor
from trtyolo.runtime.cuda.driver import on_device
from trtyolo.runtime.executor import Settings
from trtyolo.runtime.futures import DetectionFuture, ResultThread, in_event_loop
from trtyolo.runtime.scheduler import Scheduler
from trtyolo.runtime.streaming import Reader, Stream
from trtyolo.runtime.tracking import Tracking

Decoder: TypeAlias = Literal["cpu", "nvdec"]


class Detector:
    """Runs an engine, or an ONNX model that is stock or converted. Safe from any number of threads.

    `device` is "auto", "cpu" or "cuda:N". `slots` is how many batches may be in flight. `precision` and `options`
    are those of `trtyolo.convert` and of the builder, for a model that is not an engine yet.
    """

    def __init__(
        self,
        model: PathLike,
        device: str = "auto",
        *,
        precision: Precision | None = None,
        slots: int = 2,
        progress: Progress = silent,
        **options: Any,
    ) -> None:
        check_count("slots", slots)
        gpu, chosen = choose_device(device), DetectorOptions.of(options)
        self.executor = open_executor(model, gpu, precision, chosen, slots, progress)
        self.description, self.device = self.executor.description, "cpu" if gpu is None else f"cuda:{gpu}"
        self._gpu = gpu
        self._scheduler, self._results = Scheduler(self.executor), ResultThread()
        weakref.finalize(self, self._scheduler.close)
        self._readers: set[weakref.ref[Reader]] = set()
        self._cached_settings = lru_cache(maxsize=256)(partial(Settings.choose, self.description))
        self._usual_settings = self.settings()
        if device == "auto":
            _announce(gpu)

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.description.class_names

    @overload
    def __call__(self, images: Picture, **thresholds: Any) -> Detections: ...
    @overload
    def __call__(self, images: list[Any] | tuple[Any, ...], **thresholds: Any) -> list[Detections]: ...

    def __call__(self, images: Any, **thresholds: Any) -> Detections | list[Detections]:
        """Detect in one picture, or in each of a list, a folder, a glob or a video. For `thresholds` see `settings`."""
        scheduler, settings = self._scheduler, self.settings(**thresholds) if thresholds else self._usual_settings
        if _is_single(images):
            return scheduler.run(images, settings)
        scheduler.require_open()
        requests = []
        with closing(read_frames(images, scheduler.pixels, feeds=False)) as frames:
            for read in frames:
                if isinstance(read, TrtyoloError):
                    raise read
                frame, borrowed = read
                requests.append(scheduler.add(frame.pixels, settings, borrowed=borrowed, more_follow=True))
        return [scheduler.result(request) for request in requests]

    def submit(self, image: Picture, **thresholds: Any) -> DetectionFuture:
        """Start on one picture, waiting only for a free slot. Inside an event loop it does not wait at all.

        An array on the host may be reused once this returns, and one on the GPU once the result is there.
        """
        scheduler, settings = self._scheduler, self.settings(**thresholds)
        if in_event_loop():
            request = scheduler.add_nowait(image, settings)
        else:
            pixels = scheduler.pixels(image)
            request = scheduler.add(pixels, settings, borrowed=not isinstance(pixels, DeviceFrame))
        return self._results.deliver(DetectionFuture(partial(scheduler.result, request)))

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
    ) -> Stream:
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
        settings = self.settings(**thresholds)
        self._scheduler.require_open()
        tracking = Tracking() if track else None
        reader = Reader(self._scheduler, source, settings, live, reuses_buffers, reconnect, self._nvdec(decoder))
        self._readers.add(weakref.ref(reader, self._readers.discard))
        return Stream(reader, on_error, tracking, self)

    def _nvdec(self, decoder: Decoder) -> Nvdec | None:
        check_choice("decoder", decoder, Decoder)
        if decoder == "cpu":
            return None
        if self._gpu is None:
            raise TrtyoloError("The nvdec decoder needs a GPU, but this Detector runs on the CPU. Use the cpu decoder.")
        return Nvdec(self._gpu, on_device(self._gpu))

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

    def close(self) -> None:
        """Stop the streams, finish what is in flight and free the device. Submitted results stay readable."""
        if self._scheduler.interrupted:  # Waiting here for the call underneath would never end.
            self._scheduler.closed = True
            threading.Thread(target=self.close, name="trtyolo-closing").start()
            return
        self._scheduler.close()
        for reference in self._readers.copy():
            if reader := reference():
                reader.stop()
        if not self._scheduler.forked():
            self._results.close()

    def __enter__(self) -> "Detector":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _is_single(images: object) -> bool:
    if type(images) is np.ndarray:
        return images.ndim != 4
    if isinstance(images, PATH_TYPES):
        return not (is_collection(images) or is_video(images) or page_count(images) > 1)
    return is_one_picture(images)


@cache
def _announce(gpu: int | None) -> None:
    if gpu is None:
        logging.getLogger("trtyolo").warning("No NVIDIA GPU found: running on the CPU with ONNX Runtime.")
    else:
        logging.getLogger("trtyolo").warning("Running on cuda:%d (%s).", gpu, describe_device(gpu)[0])
