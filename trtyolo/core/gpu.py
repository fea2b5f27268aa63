"""Asks the NVIDIA driver what there is, with no CUDA package installed."""

import ctypes
import functools
import os
import re
import sys
from contextlib import suppress
from pathlib import Path

from trtyolo.errors import TrtyoloError

DRIVER_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"


_JETSON_RELEASE = Path("/etc/nv_tegra_release")
_STUB_LIBRARY, _NO_DEVICE = 34, 100
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76

_started_in: int | None = None


@functools.cache
def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(DRIVER_LIBRARY)
    except OSError:
        return None


def _check(driver: ctypes.CDLL, status: int) -> None:
    if status:
        reason = ctypes.c_char_p()
        driver.cuGetErrorString(status, ctypes.byref(reason))
        raise TrtyoloError(
            f"The NVIDIA driver did not start: {(reason.value or b'unknown').decode()} (error {status}).\n"
            'Check that nvidia-smi works (a driver update needs a reboot), or use the device "cpu".'
        )


def forked() -> bool:
    """Whether CUDA was started by a process that this one was forked from."""
    return _started_in is not None and _started_in != os.getpid()


def refuse_if_forked() -> None:
    if forked():
        raise TrtyoloError(
            "This process was forked after CUDA had started, and CUDA does not survive a fork.\n"
            'Start workers with multiprocessing\'s "spawn" method, and make each Detector in its worker.'
        )


def gpu_count() -> int:
    """How many NVIDIA GPUs the driver shows: 0 with no driver or no device. Needs no package.

    A driver that is there but will not start is an error, so that it is never taken for "no GPU".
    """
    global _started_in
    refuse_if_forked()
    driver = _driver()
    if driver is None:
        return 0
    count = ctypes.c_int()
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if status in (_STUB_LIBRARY, _NO_DEVICE):
        return 0
    _check(driver, status)
    _started_in = os.getpid()
    return count.value


def require_device(device: int) -> None:
    count = gpu_count()
    if not 0 <= device < count:
        raise TrtyoloError(
            f"There is no cuda:{device}: found {count} NVIDIA GPU{'' if count == 1 else 's'}.\n"
            'Check nvidia-smi and CUDA_VISIBLE_DEVICES, or run an .onnx model on the device "cpu".'
        )


def describe_device(device: int) -> tuple[str, tuple[int, int]]:
    """The GPU's name and compute capability. Needs no package, and makes no context."""
    require_device(device)
    driver = _driver()
    assert driver is not None
    handle, major, minor, name = ctypes.c_int(), ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(256)
    _check(driver, driver.cuDeviceGet(ctypes.byref(handle), device))
    _check(driver, driver.cuDeviceGetName(name, len(name), handle))
    for value, attribute in (major, _CAPABILITY_MAJOR), (minor, _CAPABILITY_MINOR):
        _check(driver, driver.cuDeviceGetAttribute(ctypes.byref(value), attribute, handle))
    return name.value.decode(errors="replace"), (major.value, minor.value)


def jetson_release() -> str | None:
    return _JETSON_RELEASE.read_text().partition("\n")[0].strip("# ") if _JETSON_RELEASE.exists() else None


def driver_major() -> int:
    """The newest CUDA major version that the driver supports; 0 with no driver. Does not start CUDA."""
    version = ctypes.c_int()
    with suppress(OSError):
        ctypes.CDLL(DRIVER_LIBRARY).cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000


def choose_device(device: str) -> int | None:
    """The GPU's index, or None for the CPU."""
    if not isinstance(device, str) or not (match := re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", device)):
        raise TrtyoloError(f"device is {device!r}. Give auto, cpu or cuda:N.")
    if device == "cpu" or (device == "auto" and not gpu_count()):
        return None
    return int(match[1] or 0)


def default_capability() -> tuple[int, int] | None:
    """Of the GPU that is used by default, if there is one and its driver starts."""
    try:
        return describe_device(0)[1]
    except TrtyoloError:
        return None


def never_free(resource: object) -> None:
    """Keep a destructor from running, even when the interpreter exits."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(resource))
