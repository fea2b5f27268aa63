"""The CUDA packages, their errors as ours, each device's primary context, and CUDA graphs."""

import atexit
import functools
import gc
import importlib
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from traceback import clear_frames
from types import TracebackType
from typing import Any

from trtyolo.core.extras import install_command, runtime_extra
from trtyolo.core.gpu import forked, never_free, refuse_if_forked, require_device
from trtyolo.errors import TrtyoloError

_NON_BLOCKING = 1
OUT_OF_MEMORY_CURE = "Free some (nvidia-smi lists its users), or use a smaller batch, size or number of slots."


def install_hint() -> str:
    extra = runtime_extra()
    return f"Install the {extra} extra: {install_command(extra)}"


@functools.cache
def _require(module: str, package: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise TrtyoloError(f"The GPU runtime needs {package} ({error}).\n{install_hint()}") from error


def pycuda() -> Any:
    return _require("pycuda.driver", "pycuda")


def bindings(module: str) -> Any:
    """`driver` or `nvrtc` of cuda-bindings, which has what pycuda lacks: graphs, and compiling with no nvcc."""
    return _require(f"cuda.bindings.{module}", "cuda-bindings")


def new_stream() -> Any:
    """One that does not wait for the default stream, which torch uses."""
    return pycuda().Stream(_NON_BLOCKING)


def checked(returned: tuple[Any, ...]) -> Any:
    """The value that a cuda-bindings call returned after its status, which must be success."""
    status = returned[0]
    if status:
        raise _failure(status.name, out_of_memory=status.name.endswith("OUT_OF_MEMORY"))
    return returned[-1]


def _failure(what: str, out_of_memory: bool) -> TrtyoloError:
    if out_of_memory:
        return TrtyoloError(f"Out of GPU or pinned memory ({what}).\n{OUT_OF_MEMORY_CURE}")
    return TrtyoloError(f"CUDA failed: {what}.\nIf later frames fail too, restart the process.")


def as_ours(error: Exception) -> Exception:
    """A pycuda error as a `TrtyoloError`, and any other as it is."""
    cuda = pycuda()
    return _failure(str(error), isinstance(error, cuda.MemoryError)) if isinstance(error, cuda.Error) else error


class PrimaryContext:
    """Makes a device's primary context current, on any thread and at any depth; torch shares that context.

    A pycuda error raised inside comes out as a `TrtyoloError`.
    """

    def __init__(self, device: int) -> None:
        cuda = pycuda()
        try:
            self._context = cuda.Device(device).retain_primary_context()
        except cuda.Error as error:
            raise TrtyoloError(
                f"cuda:{device} cannot be used ({error}).\nnvidia-smi shows whether it is full or reserved."
            ) from error
        # pycuda's destructor would call the driver at exit, and in forked children.
        never_free(self._context)
        self._push, self._pop = self._context.push, self._context.pop
        atexit.register(self._unwind)

    def __enter__(self) -> None:
        try:
            self._push()
        except KeyboardInterrupt:  # It is raised as the call returns.
            self._pop()
            raise

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is None:
            return self._pop()
        try:
            ours = as_ours(error) if isinstance(error, Exception) else error
            if isinstance(ours, TrtyoloError):
                # A traceback keeps what was half made. On most threads pycuda could not free that after the pop.
                clear_frames(traceback)
        finally:
            self._pop()
        if ours is not error:
            raise ours from error

    def _unwind(self) -> None:
        """Ctrl-C can land on the way into `__exit__`, and pycuda aborts an exit that finds a context pushed."""
        while not forked() and pycuda().Context.get_current() is self._context:
            self._pop()


# One wrapper a device: pycuda frees a resource only under the very wrapper that made it.
_contexts: dict[int, PrimaryContext] = {}
_contexts_lock = threading.Lock()


def on_device(device: int) -> PrimaryContext:
    """A reusable context manager that makes `cuda:device` current."""
    refuse_if_forked()
    with _contexts_lock:
        if device not in _contexts:
            require_device(device)
            _contexts[device] = PrimaryContext(device)
        return _contexts[device]


# The collector has one switch for all threads, and the first capture to end would turn it back on.
_one_capture = threading.Lock()


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """A collection could free a forgotten buffer, ours or torch's, and a free spoils a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class CudaGraph:
    """What `enqueue` puts on `stream`, recorded instead of run, to be replayed there by one call."""

    def __init__(self, enqueue: Callable[[], None], stream: Any) -> None:
        self._cuda = cuda = bindings("driver")
        self._launch, self._stream = cuda.cuGraphLaunch, cuda.CUstream(stream.handle)
        # In the default mode, an allocation on any other thread would fail and spoil the capture.
        mode = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        with _one_capture, _no_garbage_collection():
            checked(cuda.cuStreamBeginCapture(self._stream, mode))
            try:
                enqueue()
            except BaseException:
                status, partial = cuda.cuStreamEndCapture(self._stream)
                if not status:
                    cuda.cuGraphDestroy(partial)
                raise
            recording = checked(cuda.cuStreamEndCapture(self._stream))
        try:
            self._executable = checked(cuda.cuGraphInstantiate(recording, 0))
        finally:
            cuda.cuGraphDestroy(recording)

    def launch(self) -> None:
        if (returned := self._launch(self._executable, self._stream))[0]:
            checked(returned)

    def close(self) -> None:
        self._cuda.cuGraphExecDestroy(self._executable)


def device_seconds(enqueue: Callable[[], None], stream: Any) -> float:
    """By the device's clock. One run goes ahead, so that the host has queued the timed one before it is due."""
    start, end = pycuda().Event(), pycuda().Event()
    enqueue()
    start.record(stream)
    enqueue()
    end.record(stream)
    stream.synchronize()
    return end.time_since(start) / 1000
