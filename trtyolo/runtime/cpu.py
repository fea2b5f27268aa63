"""Runs a converted model in ONNX Runtime, where there is no GPU."""

import os
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from math import prod
from typing import Any, NoReturn

import numpy as np
import onnx
import onnxruntime

from trtyolo.classification import Result
from trtyolo.core.gpu import never_free
from trtyolo.core.reporting import median, seconds
from trtyolo.core.types import Array
from trtyolo.errors import TrtyoloError
from trtyolo.media.dlpack import Pixels
from trtyolo.model.description import Description
from trtyolo.model.onnx_file import cpu_session
from trtyolo.runtime.executor import Outcome, Settings, front_door, postprocessor, unwrap

_MOST_SIDE_BY_SIDE = 1280 * 1280
"""Pixels. A small run leaves cores idle between layers, which a second fills. A large one would only double memory."""

# A session's destructor joins its threads, and so would hang in a forked child, which has none of them.
_sessions: weakref.WeakSet[Any] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: never_free(list(_sessions)))


def graph_inputs(description: Description, frames: Sequence[Array], settings: Sequence[Settings]) -> dict[str, Array]:
    """What a converted graph takes for one batch of frames, filled up to its smallest batch."""
    images = description.images_input(frames, description.batch.smallest)
    rows = [one.inputs for one in settings]
    rows += rows[:1] * (len(images) - len(frames))
    return {"images": images, **{name: np.stack([row[name] for row in rows]) for name in rows[0]}}


class CpuSlot:
    """A batch that is started runs on a thread of its own, so the next frame is read and started meanwhile."""

    def __init__(self, description: Description, infer: Callable[[dict[str, Array]], dict[str, Array]]) -> None:
        self._description, self._infer = description, infer

    def prepare(self, frames: Sequence[Pixels], settings: Sequence[Settings]) -> dict[str, Array]:
        self._images = [(frame.shape[:2], one.thresholds) for frame, one in zip(frames, settings, strict=True)]
        return graph_inputs(self._description, [np.asarray(frame) for frame in frames], settings)

    def start(self, frames: Sequence[Pixels], settings: Sequence[Settings]) -> None:
        feed, self._results = self.prepare(frames, settings), Future[dict[str, Array]]()
        threading.Thread(target=self._work, args=(feed, self._results), name="trtyolo-network", daemon=False).start()

    def finish(self) -> list[Outcome]:
        return self.postprocess(self._results.result())

    def run(self, frame: Pixels, settings: Settings) -> Result:
        return unwrap(self.postprocess(self._infer(self.prepare([frame], [settings])))[0])

    def _work(self, feed: dict[str, Array], results: Future[dict[str, Array]]) -> None:
        try:
            results.set_result(self._infer(feed))
        except BaseException as error:
            results.set_exception(error)

    def postprocess(self, results: dict[str, Array]) -> list[Outcome]:
        description, postprocess = self._description, postprocessor(self._description)
        outcomes: list[Outcome] = []
        for index, (image_hw, thresholds) in enumerate(self._images):
            letterbox = description.letterbox(image_hw)
            rows = {name: result[index] for name, result in results.items()}
            try:
                outcomes.append(postprocess(description, thresholds, letterbox, rows))
            except Exception as error:
                outcomes.append(error)
        return outcomes


class CpuExecutor:
    name, version = "ONNX Runtime", onnxruntime.__version__

    def __init__(self, model: onnx.ModelProto, description: Description, label: str, slots: int = 2) -> None:
        if description.nms == "plugin":
            raise TrtyoloError(
                "This model holds EfficientNMS_TRT, which only TensorRT on a GPU can run. "
                "To run on a CPU, convert with --nms standard."
            )
        self.description = description
        self._outputs = [output.name for output in model.graph.output]
        self._session = cpu_session(model, label)
        _sessions.add(self._session)
        pixels = description.batch.largest * prod(description.sizes[-1])
        self._running = threading.Semaphore(2 if pixels <= _MOST_SIDE_BY_SIDE else 1)
        self.slots = [CpuSlot(description, self._infer) for _ in range(slots)]

    def borrow(self, array: Any, gpu: int) -> NoReturn:
        raise TrtyoloError(
            f"The image is on cuda:{gpu}, but this {front_door(self.description)} runs on the CPU. "
            f'Make it with device="cuda:{gpu}", or copy the image to the host first.'
        )

    def time_stages(self, frames: Sequence[Array], settings: Settings, repeats: int) -> dict[str, float]:
        slot = CpuSlot(self.description, self._infer)
        letterbox = partial(slot.prepare, frames, [settings] * len(frames))
        engine = partial(self._infer, letterbox())
        stages: dict[str, Callable[[], object]] = {"letterbox": letterbox, "engine": engine}
        stages["python"] = partial(slot.postprocess, engine())
        return {name: median(partial(seconds, stage), repeats) for name, stage in stages.items()}

    def close(self) -> None:
        self._session, self.slots = None, []

    def _infer(self, feed: dict[str, Array]) -> dict[str, Array]:
        with self._running:
            return dict(zip(self._outputs, self._session.run(self._outputs, feed), strict=True))
