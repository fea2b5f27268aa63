"""TensorRT or TensorRT-RTX, which share one API: which of them builds and for which GPUs, and calling into it."""

import io
import logging
import re
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Literal, TypeAlias

from trtyolo.core.extras import install_command
from trtyolo.core.files import write_together
from trtyolo.core.gpu import describe_device, gpu_count, never_free
from trtyolo.core.types import PathLike
from trtyolo.errors import TrtyoloError
from trtyolo.model.options import BackendChoice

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
                if "Empty initializer" not in message:  # That is how opset 11 leaves out an input of Resize.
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


GPUS = {
    "sm75": "RTX 20, T4",
    "sm80": "A100",
    "sm86": "RTX 30",
    "sm87": "Jetson Orin",
    "sm89": "RTX 40, L4",
    "sm90": "H100",
    "sm120": "RTX 50",
    "sm121": "DGX Spark",
}
_NOT_IN_RTX = {"sm87", "sm90"}


def spelled_out(targets: Sequence[str]) -> str:
    return ", ".join(f"{target} ({GPUS[target]})" if target in GPUS else target for target in targets)


@dataclass(frozen=True)
class Toolchain:
    backend: Backend
    trt: Any
    targets: tuple[str, ...]
    gpu_name: str | None
    """Set where the plan is tuned on this machine's GPU, and so is for it alone."""
    device: int | None = None
    """This machine's GPU, if it can run the plan."""

    @property
    def key(self) -> str:
        """All that a plan depends on, besides its model."""
        return f"{self.backend} {self.trt.__version__} {self.targets} {self.gpu_name}"


def choose_toolchain(
    backend: BackendChoice = "auto", target: str | Sequence[str] | None = None, device: int = 0
) -> Toolchain:
    wanted, gpu_name, gpu_target = _parse(target), None, ""
    if gpu_count():
        gpu_name, (major, minor) = describe_device(device)
        gpu_target = f"sm{major}{minor}"
    for_this_gpu = gpu_name is not None and wanted in ((), (gpu_target,))
    if backend == "auto":
        installed = installed_backends()
        if not installed:
            raise TrtyoloError(
                "Building an engine needs TensorRT, which is not installed. Install one of two extras.\n"
                f"'tensorrt' builds for this machine's GPU: {install_command('tensorrt')}\n"
                f"'rtx' builds for RTX GPUs, and needs no GPU: {install_command('rtx')}"
            )
        preferred: Backend = "tensorrt" if for_this_gpu else "rtx"
        backend = preferred if preferred in installed else installed[0]
    if for_this_gpu:
        return Toolchain(backend, load_backend(backend), (gpu_target,), gpu_name, device)
    here = f"this one is {gpu_name} ({gpu_target})" if gpu_name else "this machine has none"
    if backend == "tensorrt":
        rtx = "--backend rtx" if "rtx" in installed_backends() else install_command("rtx")
        instead = f" For an RTX GPU, TensorRT-RTX builds anywhere: {rtx}" if _NOT_IN_RTX.isdisjoint(wanted) else ""
        raise TrtyoloError(
            f"TensorRT builds only for the GPU that it runs on, and {here}. Convert here, and build on "
            f"{spelled_out(wanted) or 'the target'}, where `trtyolo doctor` says what to install.{instead}"
        )
    trt = load_backend(backend)
    known = rtx_targets(trt)
    if unknown := [one for one in wanted if one not in known]:
        raise TrtyoloError(
            f"TensorRT-RTX cannot build for {spelled_out(unknown)}; it knows {spelled_out(known)}. "
            "Convert here, and build on that GPU with TensorRT."
        )
    # Turing only when asked: it lacks FP32 matrix products, which attention in FP32 needs.
    wanted = wanted or tuple(one for one in known if _number(one) >= 80)
    return Toolchain(backend, trt, wanted, None, device if gpu_target in wanted else None)


def rtx_targets(trt: Any) -> list[str]:
    return sorted((name.lower() for name in dir(trt.ComputeCapability) if name.startswith("SM")), key=_number)


def _parse(target: str | Sequence[str] | None) -> tuple[str, ...]:
    parts = [part for one in ([target] if isinstance(target, str) else target or []) for part in str(one).split(",")]
    found = [re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)", part.strip().lower()) for part in parts]
    if None in found:
        raise TrtyoloError(f"target is {target!r}. Give a compute capability: {spelled_out(list(GPUS))}.")
    return tuple(sorted({f"sm{match[1]}{match[2]}" for match in found if match}, key=_number))


def _number(target: str) -> int:
    return int(target.removeprefix("sm"))
