"""What `Detector` and `Classifier` share: a model on a device, and the ways to give it pictures."""

import logging
import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import closing
from functools import cache, lru_cache, partial
from typing import Any, ClassVar, Generic, Literal, TypeAlias, TypeVar

import numpy as np

from trtyolo.core.gpu import choose_device, describe_device
from trtyolo.core.reporting import Progress, silent
from trtyolo.core.types import PATH_TYPES, PathLike
from trtyolo.errors import TrtyoloError, check_choice, check_count
from trtyolo.media.dlpack import DeviceFrame
from trtyolo.media.frames import Frame, read_frames
from trtyolo.media.images import Picture, is_one_picture, page_count
from trtyolo.media.sources import is_collection, is_video
from trtyolo.media.yuv import Nvdec
from trtyolo.model.options import DetectorOptions, Precision
from trtyolo.opening import open_executor
from trtyolo.runtime.cuda.driver import on_device
from trtyolo.runtime.executor import Found, Settings
from trtyolo.runtime.futures import ResultFuture, ResultThread, in_event_loop
from trtyolo.runtime.scheduler import Scheduler
from trtyolo.runtime.streaming import Reader, Stream

Decoder: TypeAlias = Literal["cpu", "nvdec"]


Self = TypeVar("Self", bound="Predictor[Any]")


class Predictor(Generic[Found]):
    _CLASSIFIES: ClassVar[bool]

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
        self.executor = open_executor(model, gpu, precision, chosen, slots, progress, self._CLASSIFIES)
        self.description, self.device = self.executor.description, "cpu" if gpu is None else f"cuda:{gpu}"
        self._gpu = gpu
        self._scheduler, self._results = Scheduler[Found](self.executor), ResultThread()
        weakref.finalize(self, self._scheduler.close)
        self._readers: set[weakref.ref[Reader]] = set()
        self._cached_settings = lru_cache(maxsize=256)(partial(Settings.choose, self.description))
        self._usual_settings = self._cached_settings()
        if device == "auto":
            _announce(gpu)

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.description.class_names

    def settings(self) -> Settings:
        """What a call runs with."""
        return self._usual_settings

    def _run(self, images: Any, settings: Settings) -> Found | list[Found]:
        scheduler = self._scheduler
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

    def _submit(self, image: Picture, settings: Settings) -> ResultFuture[Found]:
        scheduler = self._scheduler
        if in_event_loop():
            request = scheduler.add_nowait(image, settings)
        else:
            pixels = scheduler.pixels(image)
            request = scheduler.add(pixels, settings, borrowed=not isinstance(pixels, DeviceFrame))
        return self._results.deliver(ResultFuture(partial(scheduler.result, request)))

    def _stream(
        self,
        source: Picture | int | Iterable[Picture | int],
        settings: Settings,
        live: bool | None,
        reuses_buffers: bool,
        on_error: Callable[[TrtyoloError], object] | None,
        reconnect: bool,
        decoder: Decoder,
        label: Callable[[Frame, Found], None] | None = None,
    ) -> Stream[Found]:
        self._scheduler.require_open()
        reader = Reader(self._scheduler, source, settings, live, reuses_buffers, reconnect, self._nvdec(decoder))
        self._readers.add(weakref.ref(reader, self._readers.discard))
        return Stream(reader, on_error, label, self)

    def _nvdec(self, decoder: Decoder) -> Nvdec | None:
        check_choice("decoder", decoder, Decoder)
        if decoder == "cpu":
            return None
        if self._gpu is None:
            raise TrtyoloError(
                f"The nvdec decoder needs a GPU, but this {type(self).__name__} runs on the CPU. Use the cpu decoder."
            )
        return Nvdec(self._gpu, on_device(self._gpu))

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

    def __enter__(self: Self) -> Self:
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
