"""How the TensorRT double runs on the simulated driver: ONNX Runtime, queued as a host function."""

import ctypes
import functools
import os
import traceback
import weakref

import numpy as np
import onnx

from trtyolo.model.onnx_file import cpu_session


@functools.lru_cache(maxsize=8)
def _session(plan):
    return cpu_session(onnx.load_from_string(plan), threads=1)


def _array(tensor):
    memory = (ctypes.c_char * tensor.nbytes).from_address(tensor.address)
    return np.frombuffer(memory, tensor.dtype).reshape(tensor.shape)


_launches = weakref.WeakValueDictionary()


@ctypes.CFUNCTYPE(None, ctypes.c_void_p)
def _run(key):
    try:
        assert key in _launches, "the execution context was destroyed or reused before its launch ran"
        _launches[key].run()
    except BaseException:  # ctypes would only print it
        traceback.print_exc()
        os._exit(1)


class Launch:
    def __init__(self, plan, inputs, outputs):
        self.plan, self.inputs, self.outputs = plan, inputs, outputs
        self.has_run = False

    def run(self):
        feed = {name: _array(tensor) for name, tensor in self.inputs.items()}
        values = _session(self.plan).run(list(self.outputs), feed)
        for tensor, value in zip(self.outputs.values(), values, strict=True):
            assert (value.shape, value.dtype) == (tensor.shape, tensor.dtype)
            _array(tensor)[...] = value
        self.has_run = True


class HostWork:
    """The launches of one execution context."""

    def __init__(self, driver, plan):
        self._driver, self._plan = driver, plan
        self._last = None

    def enqueue(self, inputs, outputs, activations, stream):
        assert self._last is None or self._last.has_run, "an execution context serves one launch at a time"
        for tensor in (*inputs.values(), *outputs.values(), activations):
            inside = self._driver.sim_is_device_memory(ctypes.c_void_p(tensor.address), ctypes.c_size_t(tensor.nbytes))
            assert inside, f"{tensor} is not memory of the current device"
        self._last = Launch(self._plan, inputs, outputs)
        _launches[id(self._last)] = self._last
        status = self._driver.cuLaunchHostFunc(ctypes.c_void_p(stream), _run, ctypes.c_void_p(id(self._last)))
        if status:
            self._last = None
        return status == 0
