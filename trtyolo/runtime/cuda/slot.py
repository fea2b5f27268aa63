"""One batch's place on the device: a stream, its buffers, and a CUDA graph for each canvas and a few batch sizes.

A graph runs the letterbox kernel, the network with its NMS, and the download of the boxes. It fixes shapes and
addresses, and its execution context must stay as it was captured. So each shape has a graph and a context, and a
batch is filled up to the next size with blank images. One stream runs them all, so they share all memory.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from trtyolo.classification import Result
from trtyolo.core.reporting import median, seconds
from trtyolo.core.types import Array, Size
from trtyolo.engine.backend import held_interruptions
from trtyolo.errors import TrtyoloError
from trtyolo.media.dlpack import Pixels
from trtyolo.model.canvas import Canvases
from trtyolo.model.description import Description
from trtyolo.model.options import Batch
from trtyolo.runtime.cuda.driver import CudaGraph, PrimaryContext, as_ours, device_seconds, new_stream, pycuda
from trtyolo.runtime.cuda.kernel import LetterboxKernel
from trtyolo.runtime.cuda.memory import BufferLayout, HostDeviceBuffer, TensorSpec, aligned
from trtyolo.runtime.cuda.network import Network
from trtyolo.runtime.cuda.staging import DeviceInput, Staging
from trtyolo.runtime.executor import Outcome, Settings


def captured_sizes(batch: Batch) -> list[int]:
    """The three that were asked for, and the powers of two between. Under half of a padded batch is blank."""
    powers = (2**exponent for exponent in range(batch.largest.bit_length()))
    return sorted({*batch, *(size for size in powers if batch.smallest < size < batch.largest)})


class _Outputs(dict[str, Array]):
    """One image's row of each output. The small ones lie in pinned memory, and the rest are downloaded when read."""

    def __init__(self, small: Mapping[str, Array], fetch: Callable[[str], Array]) -> None:
        super().__init__(small)
        self._fetch = fetch

    def __missing__(self, name: str) -> Array:
        return self._fetch(name)


@dataclass
class _Launch:
    """All that belongs to one batch size and canvas. Small outputs are packed: a lone frame downloads only its own."""

    size: int
    context: Any
    steps: dict[str, Callable[[], None]]
    outputs: list[_Outputs]
    graph: CudaGraph | None = None

    def enqueue(self) -> None:
        for step in self.steps.values():
            step()


class Device(NamedTuple):
    """What the slots of one executor share."""

    description: Description
    context: PrimaryContext
    network: Network
    kernel: LetterboxKernel
    input: DeviceInput


class CudaSlot:
    """Made, and freed by closing `cleanup`, with the device's context current."""

    def __init__(self, device: Device, sizes: Sequence[int], canvases: Canvases, cleanup: ExitStack) -> None:
        """`canvases` are made ready now, and any other when a frame first needs it."""
        network, description = device.network, device.description
        self._device, self._context, self._network = device, device.context, network
        self._postprocess = partial(network.postprocess, description)
        self._busy = False
        self._launches: list[_Launch] = []
        cleanup.callback(vars(self).clear)  # Last, since the stream must outlive what was queued on it.
        self._stream = new_stream()
        self._staging = Staging(description.size_hw, description.letterbox, network.thresholds, sizes[-1])
        cleanup.callback(self._staging.free)

        large = {name: spec for name, spec in network.outputs.items() if name not in network.downloads}
        resident = BufferLayout({"images": network.inputs["images"], **large}, sizes[-1])
        # Activations come first, because they need the alignment of an allocation, which is often 512.
        activation_bytes = aligned(network.activation_bytes)
        memory = pycuda().mem_alloc(activation_bytes + resident.nbytes)
        cleanup.callback(memory.free)
        self._activations = int(memory)
        self._addresses = self._staging.input_addresses | resident.addresses(self._activations + activation_bytes)
        self._results = HostDeviceBuffer(BufferLayout(network.downloads, sizes[-1]).nbytes)
        cleanup.callback(self._results.free)
        self._fetched: Array = pycuda().pagelocked_empty(max([1, *(spec.nbytes for spec in large.values())]), np.uint8)

        cleanup.callback(self._close)
        self._sizes, self._letterbox = sizes, description.letterbox
        self._by_canvas = {canvas: self._prepare(canvas) for canvas in canvases}
        self._only = self._by_canvas[canvases[0]] if len(description.sizes) == 1 else None

    def start(self, frames: Sequence[Pixels], settings: Sequence[Settings]) -> None:
        with self._context:
            self._enqueue(frames, settings, (self._only or self._launches_for(frames[0]))[len(frames)])

    def finish(self) -> list[Outcome]:
        outcomes: list[Outcome] = []
        with self._context:
            self._wait()
            for one, letterbox, outputs in zip(self._settings, self._letterboxes, self._launch.outputs, strict=False):
                try:
                    outcomes.append(self._postprocess(one.thresholds, letterbox, outputs))
                except Exception as error:
                    outcomes.append(as_ours(error))
        return outcomes

    def run(self, frame: Pixels, settings: Settings) -> Result:
        with self._context:
            self._enqueue((frame,), (settings,), launch := (self._only or self._launches_for(frame))[1])
            self._wait()
            return self._postprocess(settings.thresholds, self._letterboxes[0], launch.outputs[0])

    def outputs(self) -> Sequence[Mapping[str, Array]]:
        """In place of `finish`: each image's outputs as the graph gave them. Read them with the context current."""
        self._wait()
        return self._launch.outputs

    def time_stages(self, frames: Sequence[Array], settings: Settings, repeats: int) -> dict[str, float]:
        """With the context current."""
        each, launch, stream = [settings] * len(frames), self._launches_for(frames[0])[len(frames)], self._stream

        def staging() -> float:
            taken = seconds(partial(self._staging.upload, frames, each, launch.size, stream))
            stream.synchronize()
            return taken

        def upload() -> None:
            for placement in self._staging.placements:
                pycuda().memcpy_htod_async(placement.address, placement.pinned, stream)

        def host() -> float:
            taken = seconds(partial(self.start, frames, each))
            stream.synchronize()
            return taken + seconds(self.finish)

        times = {
            "staging": median(staging, repeats),
            "upload": median(partial(device_seconds, upload, stream), repeats),
        }
        python = max(median(host, repeats) - times["staging"], 0)
        # A captured context must be left to its graph, so the steps get another.
        self._warm_up(launch.size, self._letterboxes[0].input_hw, frames, each)
        for name, step in self._launch.steps.items():
            graph = self._capture(step)
            with closing(graph) if graph else nullcontext():
                times[name] = median(partial(device_seconds, graph.launch if graph else step, stream), repeats)
        return times | {"python": python}

    def _launches_for(self, frame: Pixels) -> list[_Launch]:
        if (canvas := self._letterbox(frame.shape[:2]).input_hw) not in self._by_canvas:
            with held_interruptions():
                self._by_canvas[canvas] = self._prepare(canvas)
        return self._by_canvas[canvas]

    def _prepare(self, canvas_hw: Size) -> list[_Launch]:
        """The launch for each number of frames, from none up."""
        launches = []
        for size in self._sizes:
            launches.append(launch := self._warm_up(size, canvas_hw, (), ()))
            launch.graph = self._capture(launch.enqueue)
        return [next(one for one in launches if one.size >= count) for count in range(self._sizes[-1] + 1)]

    def _warm_up(self, size: int, canvas_hw: Size, frames: Sequence[Array], settings: Sequence[Settings]) -> _Launch:
        """TensorRT's first run does work that cannot be captured, and TensorRT-RTX compiles its kernels in it."""
        self._launches.append(launch := self._bind(size, canvas_hw))
        self._enqueue(frames, settings, launch)
        self._wait()
        return launch

    def _bind(self, size: int, canvas_hw: Size) -> _Launch:
        results, activations = self._results, self._activations
        network, stream, layout = self._network, self._stream, BufferLayout(self._network.downloads, size)
        context = network.bind(
            size, canvas_hw, self._addresses | layout.addresses(results.address), activations, stream
        )
        sources, images, kernel = self._staging.sources_address, self._addresses["images"], self._device.kernel
        steps: dict[str, Callable[[], None]] = {
            "letterbox": partial(kernel.enqueue, sources, images, size, canvas_hw, stream),
            "engine": partial(network.enqueue, context, stream),
            "download": partial(pycuda().memcpy_dtoh_async, results.host[: layout.nbytes], results.address, stream),
        }
        tensors = layout.views(results.host).items()
        # The ellipsis keeps the row of a one-dimensional output a view, not a copy of its present value.
        rows = ({name: tensor[image, ...] for name, tensor in tensors} for image in range(size))
        specs = {name: network.spec(name, context) for name in network.outputs}
        outputs = [_Outputs(row, partial(self._fetch, specs, image)) for image, row in enumerate(rows)]
        return _Launch(size, context, steps, outputs)

    def _capture(self, enqueue: Callable[[], None]) -> CudaGraph | None:
        try:
            if not self._network.is_capturable(self._launch.context, self._stream):
                raise TrtyoloError("it allocates memory or needs the host as it runs.")
            return CudaGraph(enqueue, self._stream)
        except (TrtyoloError, pycuda().Error) as error:  # Once a capture is spoiled, every call on its stream fails.
            logging.getLogger("trtyolo").warning(
                "The engine will run more slowly, without a CUDA graph: %s", str(error)
            )
            return None

    def _enqueue(self, frames: Sequence[Pixels], settings: Sequence[Settings], launch: _Launch) -> None:
        if self._busy:  # A start that failed halfway left work on the stream, which reads the pinned buffers.
            self._wait()
        self._busy, self._launch, self._settings = True, launch, settings
        self._letterboxes = self._staging.upload(frames, settings, launch.size, self._stream)
        if self._staging.borrowed:
            self._device.input.precede(self._stream, self._staging.borrowed)
        if launch.graph:
            launch.graph.launch()
        else:
            launch.enqueue()

    def _wait(self) -> None:
        self._stream.synchronize()
        self._busy = False
        self._staging.borrowed.clear()

    def _fetch(self, specs: Mapping[str, TensorSpec], image: int, name: str) -> Array:
        spec = specs[name]
        pinned = self._fetched[: spec.nbytes]
        pycuda().memcpy_dtoh_async(pinned, self._addresses[name] + image * spec.nbytes, self._stream)
        self._stream.synchronize()
        return pinned.view(spec.dtype).reshape(spec.shape).copy()

    def _close(self) -> None:
        with suppress(pycuda().Error):  # A device that has failed runs nothing more.
            self._wait()
        for launch in self._launches:
            if launch.graph:
                launch.graph.close()
            vars(launch).clear()  # A traceback may still hold it, and its context must go before the plan does.
