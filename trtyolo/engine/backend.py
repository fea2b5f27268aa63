"""Importing TensorRT or TensorRT-RTX, which share one API."""

import io
import logging
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Literal, TypeAlias

from trtyolo.core.extras import install_command
from trtyolo.core.files import write_together
from trtyolo.core.gpu import never_free
from trtyolo.core.types import PathLike
from trtyolo.errors import TrtyoloError

Backend: TypeAlias = Literal["tensorrt", "rtx"]

MODULES: dict[Backend, str] = {"tensorrt": "tensorrt", "rtx": "tensorrt_rtx"}
TITLES: dict[Backend, str] = {"tensorrt": "TensorRT", "rtx": "TensorRT-RTX"}
OLDEST_TENSORRT = (10, 3)


def installed_backends() -> list[Backend]:
    return [name for name, module in MODULES.items() if find_spec(module)]


def load_backend(name: Backend) -> Any:
    try:
        trt = import_module(MODULES[name])
    except (ImportError, OSError) as error:
        raise TrtyoloError(
            f"{TITLES[name]} cannot be imported ({error}). Install the '{name}' extra: {install_command(name)}"
        ) from None
    if name == "tensorrt" and tuple(map(int, trt.__version__.split(".")[:2])) < OLDEST_TENSORRT:
        raise TrtyoloError(f"TensorRT {trt.__version__} is too old. Install 10.3 or later (JetPack 6.1).")
    return trt


@cache
def logger_of(trt: Any) -> Any:
    """The process's one logger. TensorRT reports a failure as None or False, and tells only its logger why."""

    class Logger(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: deque[str] = deque(maxlen=4)
            self.transcripts: list[io.StringIO] = []
            self._shown: set[str] = set()

        def log(self, severity: Any, message: str) -> None:
            for transcript in self.transcripts:
                transcript.write(f"[{severity.name}] {message}\n")
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                self.errors.append(message.strip().rstrip("."))
            elif int(severity) == int(trt.ILogger.Severity.WARNING) and message not in self._shown:
                self._shown.add(message)
                logging.getLogger("trtyolo").warning("TensorRT: %s", message.strip())

        def explain(self) -> str:
            reasons = "; ".join(self.errors.copy()) or "it gave no reason"
            self.errors.clear()
            return reasons

    logger = Logger()
    never_free(logger)  # TensorRT keeps its address for the life of the process.
    return logger


@contextmanager
def full_log(trt: Any, path: PathLike | None) -> Iterator[None]:
    """Write all that TensorRT says during the block to `path`, above all if the block fails."""
    if path is None:
        yield
        return
    logger_of(trt).transcripts.append(transcript := io.StringIO())
    try:
        yield
    finally:
        logger_of(trt).transcripts.remove(transcript)
        write_together({path: transcript.getvalue().encode(errors="backslashreplace")})


def library_name(name: Backend, trt: Any) -> str:
    """For reports. What only stands in for the library is never called by its name."""
    return TITLES[name] if trt.__name__ == MODULES[name] else f"a simulated engine ({trt.__name__})"


def start(name: Backend, trt: Any, entry: Callable[[Any], Any]) -> Any:
    """`entry` is `trt.Builder` or `trt.Runtime`, the first calls that need CUDA."""
    log = logger_of(trt)
    log.errors.clear()
    try:
        return entry(log)
    except TypeError:  # What pybind11 makes of a null pointer.
        raise TrtyoloError(
            f"{TITLES[name]} {trt.__version__} did not start ({log.explain()}).\n"
            "Check that nvidia-smi works and shows free memory. CUDA's error 35 means that the package is for a newer "
            f"CUDA than the driver: uninstall it, then run: {install_command(name)}"
        ) from None


@contextmanager
def held_interruptions() -> Iterator[list[BaseException]]:
    """Collects what Ctrl-C or a handler of SIGTERM raises, and raises the first of them on leaving.

    Python runs a handler in the next Python code. During a TensorRT call that is the logger, whose exceptions
    TensorRT prints and ignores.
    """
    held: list[BaseException] = []
    on_main_thread = threading.current_thread() is threading.main_thread()

    def hold(handler: Callable[..., object], *arguments: object) -> None:
        try:
            handler(*arguments)
        except BaseException as error:
            held.append(error)

    try:
        with ExitStack() as restore:
            for number in signal.SIGINT, signal.SIGTERM:
                if on_main_thread and callable(handler := signal.getsignal(number)):
                    restore.callback(signal.signal, number, handler)
                    signal.signal(number, partial(hold, handler))
            yield held
    finally:
        if held:
            raise held[0] from None
