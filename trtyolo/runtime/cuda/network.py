"""A loaded plan and its execution contexts, on TensorRT 10.3 and later or on TensorRT-RTX."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trtyolo.core.files import cache_dir, read_entry, write_entry
from trtyolo.core.types import Size
from trtyolo.engine.backend import TITLES, library_name, load_backend, logger_of, start
from trtyolo.engine.files import Engine, StockEngine
from trtyolo.errors import TrtyoloError
from trtyolo.runtime.cuda.driver import OUT_OF_MEMORY_CURE
from trtyolo.runtime.cuda.memory import TensorSpec
from trtyolo.runtime.executor import postprocessor


class Network:
    """The device's context must be current for every call."""

    def __init__(self, engine: Engine | StockEngine) -> None:
        self._engine = engine
        self._trt = trt = load_backend(engine.backend)
        self.name, self.version = library_name(engine.backend, trt), trt.__version__
        self._log = logger_of(trt)
        self._runtime = start(engine.backend, trt, trt.Runtime)
        if engine.description.nms == "plugin":
            trt.init_libnvinfer_plugins(self._log, "")
        self._plan = self._runtime.deserialize_cuda_engine(engine.plan)
        self._require(self._plan is not None, "load it")
        if isinstance(engine, Engine) and self._plan.name != engine.network_name:
            raise engine.refusal("the description beside it belongs to another engine")

        self._kernels: Any = None
        self._saved_kernels: bytes | None = None
        user_managed = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        self._context_options = self._rtx_options(user_managed) if engine.backend == "rtx" else user_managed
        self.activation_bytes: int = self._plan.device_memory_size_v2

        names = [self._plan.get_tensor_name(index) for index in range(self._plan.num_io_tensors)]
        inputs = [name for name in names if self._plan.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        self.inputs = {name: self.spec(name, self._plan) for name in inputs}
        if isinstance(engine, StockEngine) and (inputs != ["images"] or "output0" not in names):
            raise engine.refusal(f"its tensors are {', '.join(names)}, not images and output0")
        description, largest = engine.description, engine.description.sizes[-1]
        self.inputs["images"] = self.inputs["images"]._replace(shape=description.image_shape(largest))
        self.thresholds = {name: row for name, row in self.inputs.items() if name != "images"}
        # With a dynamic batch the plan may call any output dimension unknown; a context resolves them all.
        context = self._new_context(description.batch.largest, largest, stream=None)  # The first profile has these.
        self.outputs = {name: self.spec(name, context) for name in names if name not in inputs}
        """On the largest canvas, as is `images`."""
        self.postprocess = postprocessor(description)
        prefixes = "output0" if isinstance(engine, StockEngine) else ("num_dets", "det_", "top_")
        self.downloads = {name: row for name, row in self.outputs.items() if name.startswith(prefixes)}
        """The outputs that every frame needs. The rest stay on the device until they are fetched."""

    def _new_context(self, batch: int, canvas_hw: Size, stream: Any) -> Any:
        """An execution context with no memory of its own. Since TensorRT 10.0, any number share a profile."""
        context = self._plan.create_execution_context(self._context_options)
        self._require(context is not None, "create an execution context")
        shapes = {name: (batch, *row.shape) for name, row in self.thresholds.items()}
        shapes["images"] = batch, *self._engine.description.image_shape(canvas_hw)
        if profile := self._profile_for(shapes["images"]):
            self._require(context.set_optimization_profile_async(profile, stream.handle), f"take profile {profile}")
        for name, shape in shapes.items():
            self._require(
                context.set_input_shape(name, shape), f"set a batch of {batch} at {canvas_hw[0]}x{canvas_hw[1]}"
            )
        return context

    def bind(self, batch: int, canvas_hw: Size, addresses: Mapping[str, int], activations: int, stream: Any) -> Any:
        """A new execution context for one batch size and canvas, which is never changed again: that is slow."""
        context = self._new_context(batch, canvas_hw, stream)
        context.set_device_memory(activations, self.activation_bytes)
        for name, address in addresses.items():
            self._require(context.set_tensor_address(name, address), f"bind {name}")
        return context

    def spec(self, name: str, shapes: Any) -> TensorSpec:
        """`shapes` is an execution context, or the plan."""
        dtype = np.dtype(self._trt.nptype(self._plan.get_tensor_dtype(name)))
        return TensorSpec(tuple(shapes.get_tensor_shape(name))[1:], dtype)

    def enqueue(self, context: Any, stream: Any) -> None:
        if not context.execute_async_v3(stream.handle):
            raise TrtyoloError(f"{self._engine.label}: {self._explain('run it')}.")

    def is_capturable(self, context: Any, stream: Any) -> bool:
        """False only where it is known beforehand: standard TensorRT cannot be asked."""
        if isinstance(self._engine, StockEngine):
            return not self._engine.nms_inside
        return self._engine.backend != "rtx" or bool(context.is_stream_capturable(stream.handle))

    def save_kernels(self) -> None:
        """Keep what TensorRT-RTX has compiled for the next process."""
        serialized = None if self._kernels is None else self._kernels.serialize()
        if serialized is not None and (compiled := bytes(serialized)) != self._saved_kernels:
            write_entry(self._kernel_file(), compiled)

    def close(self) -> None:
        """Call after dropping every context. TensorRT wants its objects destroyed youngest first."""
        self._context_options = None
        self._kernels = None
        self._plan = None
        self._runtime = None

    def _profile_for(self, shape: tuple[int, ...]) -> int:
        """The last that takes this shape of `images`, since the narrower profiles come later."""
        for index in range(self._plan.num_optimization_profiles - 1, 0, -1):
            least, _, most = map(tuple, self._plan.get_tensor_profile_shape("images", index))
            if all(low <= length <= high for low, length, high in zip(least, shape, most, strict=True)):
                return index
        return 0

    def _rtx_options(self, allocation: Any) -> Any:
        options = self._plan.create_runtime_config()
        options.set_execution_context_allocation_strategy(allocation)
        # By default a dynamic shape starts on slow generic kernels, and a capture would keep them for good.
        eager = self._trt.DynamicShapesKernelSpecializationStrategy.EAGER
        options.dynamic_shapes_kernel_specialization_strategy = eager
        self._kernels = options.create_runtime_cache()
        self._saved_kernels = read_entry(self._kernel_file())
        if self._saved_kernels:  # Those of another GPU or release are refused, which leaves the cache empty.
            self._kernels.deserialize(self._saved_kernels)
        self._log.errors.clear()
        options.set_runtime_cache(self._kernels)
        return options

    def _kernel_file(self) -> Path:
        return cache_dir() / "rtx-kernels" / str(self._plan.name).replace(":", "-")

    def _require(self, succeeded: bool, action: str) -> None:
        if succeeded:
            return
        cause = self._explain(action)
        if "outofmemory" in cause.lower().replace(" ", ""):
            raise TrtyoloError(f"Out of GPU memory for {self._engine.label}: {cause}.\n{OUT_OF_MEMORY_CURE}")
        raise self._engine.refusal(cause)

    def _explain(self, action: str) -> str:
        backend = f"{TITLES[self._engine.backend]} {self._trt.__version__}"
        return f"{backend} could not {action} ({self._log.explain()})"
