"""A DLPack producer with a stream of its own. The capsules are NumPy's, over device memory that it never reads."""

import ctypes

import numpy as np

from trtyolo.runtime.cuda.driver import bindings, checked, new_stream, on_device, pycuda
from trtyolo.runtime.cuda.memory import HostDeviceBuffer

CUDA = 2


class GpuArray:
    def __init__(self, producer, view):
        self._producer, self.view, self.shape, self.dtype = producer, view, view.shape, view.dtype

    def viewed(self, change):
        return GpuArray(self._producer, change(self.view))

    def __iter__(self):
        return (GpuArray(self._producer, view) for view in self.view)

    def __dlpack_device__(self):
        return CUDA, self._producer.device

    def __dlpack__(self, *, stream):
        self._producer.precede(stream)
        return self.view.__dlpack__()


class Producer:
    def __init__(self, device=0):
        self.device, self._memory = device, {}
        with on_device(device):
            self._stream = new_stream()

    def array(self, values):
        """Its bytes are still on their way when this returns."""
        with on_device(self.device):
            memory = HostDeviceBuffer(values.nbytes)
        self._memory[memory.address] = memory
        span = (ctypes.c_char * values.nbytes).from_address(memory.address)
        return self.overwrite(GpuArray(self, np.ndarray(values.shape, values.dtype, span)), values)

    def overwrite(self, array, values):
        memory = self._memory[array.view.ctypes.data]
        memory.host[:] = np.frombuffer(values.tobytes(), np.uint8)
        with on_device(self.device):
            pycuda().memcpy_htod_async(memory.address, memory.host, self._stream)
        return array

    def precede(self, stream):
        """Like torch, it relies on the consumer to have its device current."""
        cuda = bindings("driver")
        event = checked(cuda.cuEventCreate(cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        checked(cuda.cuEventRecord(event, cuda.CUstream(self._stream.handle)))
        checked(cuda.cuStreamWaitEvent(cuda.CUstream(stream), event, 0))
        checked(cuda.cuEventDestroy(event))

    def __enter__(self):
        return self

    def __exit__(self, *error):
        with on_device(self.device):
            self._stream.synchronize()
            for memory in self._memory.values():
                memory.free()
            del self._stream
