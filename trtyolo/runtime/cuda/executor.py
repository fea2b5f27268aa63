"""An engine loaded on one GPU, with a few slots: while one slot's frames run, the next are staged and uploaded."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from trtyolo.core.gpu import describe_device
from trtyolo.core.types import Array
from trtyolo.engine.backend import held_interruptions
from trtyolo.engine.files import Engine, StockEngine
from trtyolo.engine.profiles import is_ranged, tuned_sizes
from trtyolo.errors import TrtyoloError
from trtyolo.media.dlpack import DeviceFrame, borrow
from trtyolo.runtime.cuda.driver import on_device
from trtyolo.runtime.cuda.kernel import LetterboxKernel, compile_kernel
from trtyolo.runtime.cuda.network import Network
from trtyolo.runtime.cuda.slot import CudaSlot, Device, captured_sizes
from trtyolo.runtime.cuda.staging import DeviceInput
from trtyolo.runtime.executor import Settings, front_door


class CudaExecutor:
    def __init__(self, engine: Engine | StockEngine, gpu: int = 0, slots: int = 2) -> None:
        self.description = description = engine.description
        self.context, self._gpu, self._cleanup = on_device(gpu), gpu, ExitStack()
        try:
            with held_interruptions(), self.context:
                network = Network(engine)
                self._cleanup.callback(network.close)
                dtype = network.inputs["images"].dtype
                kernel = LetterboxKernel(description.size_hw, dtype, description.preprocess, self._cleanup)
                self._device = Device(description, self.context, network, kernel, DeviceInput(self._cleanup))
                sizes, canvases = captured_sizes(description.batch), tuned_sizes(description)
                self.slots = [CudaSlot(self._device, sizes, canvases, self._cleanup) for _ in range(slots)]
                network.save_kernels()
                if is_ranged(description):  # Its other canvases are compiled as they come.
                    self._cleanup.callback(network.save_kernels)
        except BaseException:
            self.close()
            raise
        self.name, self.version = network.name, network.version

    def borrow(self, array: Any, gpu: int) -> DeviceFrame:
        if gpu != self._gpu:
            raise TrtyoloError(
                f"The image is on cuda:{gpu}, but this {front_door(self.description)} runs on cuda:{self._gpu}. "
                f'Move the image there, or make a {front_door(self.description)} with device="cuda:{gpu}".'
            )
        with self.context:  # torch exports only from the current device.
            return borrow(array, self._device.input.stream.handle)

    def time_stages(self, frames: Sequence[Array], settings: Settings, repeats: int) -> dict[str, float]:
        """On a slot of its own, since the others are the scheduler's."""
        size = next(size for size in captured_sizes(self.description.batch) if size >= len(frames))
        with self.context, ExitStack() as cleanup:
            canvas = self.description.letterbox(frames[0].shape[:2]).input_hw
            return CudaSlot(self._device, [size], (canvas,), cleanup).time_stages(frames, settings, repeats)

    def close(self) -> None:
        with self.context:
            self._cleanup.close()


def require_runtime(gpu: int) -> None:
    """Raises if a package that running an engine needs is missing."""
    on_device(gpu)
    compile_kernel(describe_device(gpu)[1])
