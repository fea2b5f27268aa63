"""`trtyolo doctor`."""

import platform
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.metadata import version

from trtyolo.cli.console import say
from trtyolo.core.extras import install_command, runtime_extra
from trtyolo.core.gpu import default_capability, describe_device, driver_major, gpu_count, jetson_release
from trtyolo.engine.backend import TITLES, Backend, load_backend
from trtyolo.errors import TrtyoloError


def doctor() -> None:
    """Show what this machine has for building and running engines, and the command that mends each gap."""
    jetson, cuda, capability = jetson_release(), driver_major(), default_capability()
    system = f"Jetson, {jetson}" if jetson else platform.system()
    say(f"trtyolo {version('trtyolo')} on Python {platform.python_version()}, {system}, {platform.machine()}")
    get_driver = "sudo apt install nvidia-jetpack" if jetson else "sudo ubuntu-drivers install  # then reboot"
    see_gpu = "sudo usermod -aG video $USER  # then log in again" if jetson else "nvidia-smi  # in Docker: --gpus all"
    runtime = install_command(runtime_extra())
    parts: dict[str, tuple[Callable[[], str], str]] = {
        "driver": (_driver, get_driver),
        "GPU": (_gpus, see_gpu),
        TITLES["tensorrt"]: (lambda: _backend("tensorrt"), install_command("tensorrt", cuda)),
        TITLES["rtx"]: (lambda: _backend("rtx"), "" if jetson else install_command("rtx", cuda)),
        "pycuda": (lambda: _pycuda(cuda), runtime),
        "cuda-bindings": (lambda: _for_this_driver(version("cuda-bindings"), cuda), runtime),
        "NVRTC": (lambda: _nvrtc(cuda, capability), runtime),
    }
    have = {name for name, (probe, cure) in parts.items() if _show(name, probe, cure)}
    builds = TITLES["rtx"] in have or {"GPU", TITLES["tensorrt"]} <= have
    runs = builds and {"GPU", "pycuda", "cuda-bindings", "NVRTC"} <= have
    say(f"\nThis machine can convert and run on its CPU. It {_can(builds)} build engines, and {_can(runs)} run them.")
    say("One of TensorRT and TensorRT-RTX is enough.")


def _can(able: bool) -> str:
    return "can" if able else "cannot"


def _show(name: str, probe: Callable[[], str], cure: str) -> bool:
    try:
        say(f"  {name:14} {probe()}")
    except (TrtyoloError, ImportError, OSError, RuntimeError) as error:
        absent = any(isinstance(one, ModuleNotFoundError) for one in (error, error.__context__))
        say(f"  {name:14} {'not installed' if absent else str(error).splitlines()[0]}")
        if cure and sys.platform != "darwin":  # NVIDIA makes nothing for macOS.
            say(f"  {'':14} $ {cure}")
        return False
    return True


def _driver() -> str:
    gpu_count()  # Raises if the driver is there but will not start.
    if not (major := driver_major()):
        raise TrtyoloError("not installed")
    if major < 12:
        raise TrtyoloError(f"for CUDA {major}, but 12 or later is needed")
    return f"for CUDA {major}"


def _gpus() -> str:
    found = []
    for index in range(gpu_count()):
        name, (major, minor) = describe_device(index)
        found.append(f"cuda:{index} {name} (sm{major}{minor})")
    if not found:
        raise TrtyoloError("none found")
    return ", ".join(found)


def _backend(name: Backend) -> str:
    return load_backend(name).__version__


def _pycuda(cuda: int) -> str:
    installed = version("pycuda")
    if cuda:  # Without a driver it cannot load, through no fault of its own.
        import_module("pycuda.driver")
    return installed


def _nvrtc(cuda: int, capability: tuple[int, int] | None) -> str:
    from trtyolo.runtime.cuda.kernel import compile_kernel

    _, major, minor = import_module("cuda.bindings.nvrtc").nvrtcVersion()
    release = _for_this_driver(f"{major}.{minor}", cuda)
    if capability:
        compile_kernel(capability)
    return release


def _for_this_driver(release: str, cuda: int) -> str:
    if 0 < cuda < int(release.split(".")[0]):
        raise TrtyoloError(f"{release}, which is too new for this driver")
    return release
