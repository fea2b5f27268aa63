"""Stands for the `tensorrt` and `tensorrt_rtx` modules, with a converted ONNX model for a plan.

It holds the runtime to the rules in NVIDIA's documentation; what computes the outputs is passed to `install`.
Its public names are checked against the real `tensorrt_rtx`. Nothing measured on it says anything of TensorRT.
"""

import ctypes
import enum
import itertools
import json
import math
import sys
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from tests.simulated import builder_double
from trtyolo.engine.files import Engine, Manifest, network_name
from trtyolo.engine.profiles import profiles_of
from trtyolo.model.onnx_file import description_of
from trtyolo.surgery.network import cut_network

__version__ = "10.3.0"
_ACTIVATION_BYTES = 4000
_RTX_ONLY = "standard TensorRT 10.3 has no such method"

_work = None
_plugins_registered = False
_stream_of_activations = {}


def __getattr__(name):
    return getattr(builder_double, name)


def install(work):
    """`work(plan)` makes the object whose `enqueue` runs one execution context's launches."""
    global _work
    _work = work
    sys.modules["tensorrt"] = sys.modules["tensorrt_rtx"] = sys.modules[__name__]


def engine(converted, backend="tensorrt", profiles=None):
    """What the builder would make of a converted model, or a plan with other `profiles` of batch sizes."""
    model = onnx.load(converted)
    manifest = Manifest(description_of(model, converted), converted.name, "", backend, __version__, ("sm89",))
    size_hw = manifest.model.size_hw
    profiles = profiles_of(manifest.model) if profiles is None else [(one, [size_hw] * 3) for one in profiles]
    profiles = [
        [(batch, *manifest.model.image_shape(size)) for batch, size in zip(*one, strict=True)] for one in profiles
    ]
    plan = builder_double.as_plan(model, network_name(manifest.to_json()), backend == "rtx", profiles)
    return Engine(plan, manifest, model.graph.name, f"{converted.stem}.engine")


def _is_capturing(stream):
    status = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuStreamIsCapturing(ctypes.c_void_p(stream), ctypes.byref(status))
    return status.value != 0


def _log(logger, severity, message):
    """TensorRT ignores whatever its logger raises, Ctrl-C included."""
    with suppress(BaseException):
        logger.log(ILogger.Severity[severity], message)


class _Tensor(NamedTuple):
    address: int
    shape: tuple
    dtype: np.dtype

    @property
    def nbytes(self):
        return math.prod(self.shape) * self.dtype.itemsize


TensorIOMode = enum.Enum("TensorIOMode", "NONE INPUT OUTPUT", start=0)
ExecutionContextAllocationStrategy = enum.Enum(
    "ExecutionContextAllocationStrategy", "STATIC ON_PROFILE_CHANGE USER_MANAGED", start=0
)
DynamicShapesKernelSpecializationStrategy = enum.Enum(
    "DynamicShapesKernelSpecializationStrategy", "LAZY EAGER NONE", start=0
)


def nptype(trt_type):
    return onnx.helper.tensor_dtype_to_np_dtype(trt_type).type


def init_libnvinfer_plugins(logger, namespace):
    global _plugins_registered
    _plugins_registered = True
    return True


class ILogger:
    Severity = enum.IntEnum("Severity", "INTERNAL_ERROR ERROR WARNING INFO VERBOSE", start=0)


class Runtime:
    def __init__(self, logger):
        if status := ctypes.CDLL("libcuda.so.1").cuInit(0):
            _log(logger, "ERROR", f"CUDA initialization failure with error: {status}.")
            raise TypeError("pybind11::init(): factory function returned nullptr")
        self._logger = logger

    def deserialize_cuda_engine(self, serialized_engine):
        _log(self._logger, "VERBOSE", "Deserializing")
        try:
            model = onnx.load_from_string(serialized_engine)
        except DecodeError:
            model = None
        if model is None or not model.graph.node:
            return _log(self._logger, "ERROR", "Serialization assertion failed.")
        if description_of(model, "the plan").nms == "plugin" and not _plugins_registered:
            return _log(self._logger, "ERROR", "Cannot find plugin: EfficientNMS_TRT")
        return ICudaEngine(serialized_engine, model, self._logger)


class IRuntimeCache:
    _content = b""

    def serialize(self):
        return self._content

    def deserialize(self, blob):
        if valid := blob.startswith(b"kernels"):
            self._content = blob
        return valid

    def _compile(self, kernels):
        if kernels not in self._content:
            ICudaEngine._compilations += 1
            self._content += kernels


class IRuntimeConfig:
    dynamic_shapes_kernel_specialization_strategy = DynamicShapesKernelSpecializationStrategy.LAZY
    _strategy = ExecutionContextAllocationStrategy.STATIC
    _cache = None

    def set_execution_context_allocation_strategy(self, strategy):
        self._strategy = strategy

    def create_runtime_cache(self):
        return IRuntimeCache()

    def set_runtime_cache(self, cache):
        self._cache = cache
        return True


class ICudaEngine:
    _compilations = 0
    """How often a runtime cache lacked the kernels of a plan, or of one of its batch sizes."""

    def __init__(self, plan, model, logger):
        self._plan, self._logger, self._name = plan, logger, model.graph.name
        noted = json.loads(model.doc_string if model.doc_string.startswith("{") else "{}")
        self._model, self._description = model, description_of(model, "the plan")
        shapes = [
            (batch, *self._description.image_shape(self._description.size_hw)) for batch in self._description.batch
        ]
        self._rtx, self._profiles = noted.get("rtx"), noted.get("profiles") or [shapes]
        self._static = len({tuple(shape) for profile in self._profiles for shape in profile}) == 1
        self._open_shapes = {}
        self._inputs = [value.name for value in model.graph.input]
        self._types = {value.name: value.type.tensor_type for value in (*model.graph.input, *model.graph.output)}

    name = property(lambda self: self._name)
    num_io_tensors = property(lambda self: len(self._types))
    num_optimization_profiles = property(lambda self: len(self._profiles))
    device_memory_size_v2 = _ACTIVATION_BYTES

    def get_tensor_profile_shape(self, name, profile_index):
        return [self._shape(name, tuple(images)) for images in self._profiles[profile_index]]

    def get_tensor_name(self, index):
        return list(self._types)[index]

    def get_tensor_mode(self, name):
        return TensorIOMode.INPUT if name in self._inputs else TensorIOMode.OUTPUT

    def get_tensor_dtype(self, name):
        return self._types[name].elem_type

    def get_tensor_shape(self, name):
        if self._static:
            return self._shape(name, tuple(self._profiles[0][0]))
        shape = tuple(dim.dim_value or -1 for dim in self._types[name].shape.dim)
        return shape if name in self._inputs else (-1,) * len(shape)

    def create_runtime_config(self):
        assert self._rtx, _RTX_ONLY
        return IRuntimeConfig()

    def create_execution_context(self, strategy):
        cache = None
        if self._rtx:
            config, cache, strategy = strategy, strategy._cache, strategy._strategy
            specialization = config.dynamic_shapes_kernel_specialization_strategy
            assert specialization.name == "EAGER", "a graph would keep the fallback kernels"
            cache._compile(b"kernels")
        assert strategy.name == "USER_MANAGED", "each context would allocate activations of its own"
        return IExecutionContext(self, cache)

    def _shape(self, name, images):
        """Given that of `images`. The launch checks it against what ONNX Runtime gives."""
        if all(row := [dim.dim_value for dim in self._types[name].shape.dim[1:]]):
            return (images[0], *row)
        if images[1:] not in self._open_shapes:
            network = cut_network(self._model, images[2:] if self._description.classic else images[1:3])
            self._open_shapes[images[1:]] = {one.name: one.shape[1:] for one in (*network.inputs, *network.outputs)}
        return (images[0], *self._open_shapes[images[1:]][name])


class IExecutionContext:
    def __init__(self, engine, cache):
        self._engine, self._cache, self._work = engine, cache, _work(engine._plan)
        self._shapes = {name: engine.get_tensor_shape(name) for name in engine._inputs if engine._static}
        self._addresses, self._profile = {}, 0
        self._activations = None
        self._warm = self._captured = False

    def __del__(self):
        _stream_of_activations.pop(self._activations, None)

    def set_optimization_profile_async(self, profile_index, stream_handle):
        self._change()
        assert not self._shapes, "the profile must be chosen before any shape"
        self._profile = profile_index
        return profile_index < len(self._engine._profiles)

    def set_input_shape(self, name, shape):
        self._change()
        engine = self._engine
        smallest, _, largest = engine.get_tensor_profile_shape(name, self._profile)
        if not all(low <= length <= high for low, length, high in zip(smallest, shape, largest, strict=True)):
            return self._fail(f"Set dimension {shape} for tensor {name} does not satisfy any profile")
        self._shapes[name] = tuple(shape)
        return True

    def get_tensor_shape(self, name):
        if len(self._shapes) < len(self._engine._inputs):
            return self._engine.get_tensor_shape(name)
        assert len({shape[0] for shape in self._shapes.values()}) == 1, "the inputs' batches differ"
        return self._engine._shape(name, self._shapes["images"])

    def set_tensor_address(self, name, memory):
        self._change()
        assert name in self._engine._types and memory % 256 == 0, "a tensor's address must be 256-byte aligned"
        self._addresses[name] = memory
        return True

    def set_device_memory(self, memory, size):
        self._change()
        assert memory % 512 == 0, "activations need the device's own alignment"
        assert size >= _ACTIVATION_BYTES
        self._activations = _Tensor(memory, (size,), np.dtype(np.uint8))

    def is_stream_capturable(self, stream):
        assert self._engine._rtx, _RTX_ONLY
        return True

    def execute_async_v3(self, stream_handle):
        engine = self._engine
        assert not self._captured, "a context that a graph has captured must be left to that graph"
        owner = _stream_of_activations.setdefault(self._activations, stream_handle)
        assert owner == stream_handle, "two streams share activation memory"
        if _is_capturing(stream_handle):
            assert self._warm, "the first launch after a change updates the context, which cannot be captured"
            self._captured = True
        if not self._warm:
            _log(engine._logger, "VERBOSE", "Updating the context")
            if self._cache:
                self._cache._compile(b" for %r;" % (self._shapes["images"],))
        self._warm = True
        outputs = {
            name: _Tensor(self._addresses[name], self.get_tensor_shape(name), np.dtype(nptype(kind.elem_type)))
            for name, kind in engine._types.items()
        }
        spans = sorted((one.address, one.address + one.nbytes) for one in (*outputs.values(), self._activations))
        assert all(left[1] <= right[0] for left, right in itertools.pairwise(spans)), "tensors overlap"
        inputs = {name: outputs.pop(name) for name in engine._inputs}
        return self._work.enqueue(inputs, outputs, self._activations, stream_handle) or self._fail("Cuda Runtime")

    def _change(self):
        assert not self._captured, "changing a captured context is undefined behaviour"
        self._warm = False

    def _fail(self, message):
        _log(self._engine._logger, "ERROR", message)
        return False
