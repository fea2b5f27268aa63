"""Compiles `letterbox.cu` with NVRTC, and launches it."""

import ctypes
import functools
from contextlib import ExitStack
from importlib import import_module, resources
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from trtyolo.core.extras import install_command
from trtyolo.core.gpu import driver_major
from trtyolo.core.types import Size
from trtyolo.errors import TrtyoloError
from trtyolo.model.preprocess import Preprocess
from trtyolo.runtime.cuda.driver import bindings, checked, install_hint, new_stream, pycuda
from trtyolo.runtime.cuda.memory import HostDeviceBuffer
from trtyolo.runtime.cuda.taps import source_dtype

_BLOCK_X, _BLOCK_Y = 32, 8


def _load_nvrtc() -> Any:
    nvrtc = bindings("nvrtc")
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except (OSError, RuntimeError) as error:  # cuda-bindings looks for the library at its first call
        raise TrtyoloError(f"The GPU runtime needs NVRTC, which was not found.\n{install_hint()}") from error
    if 0 < driver_major() < major:
        raise TrtyoloError(f"NVRTC is for CUDA {major}, but the driver is for {driver_major()}.\n{install_hint()}")
    # NVRTC 13.0 does not look beside itself for these, and cuda-bindings loads them only if it came first to NVRTC.
    library = Path(import_module("cuda.pathfinder").load_nvidia_dynamic_lib("nvrtc").abs_path)
    for builtins in library.parent.glob(f"libnvrtc-builtins.so.{major}.{minor}"):
        ctypes.CDLL(str(builtins))
    return nvrtc


@functools.cache
def compile_kernel(capability: tuple[int, int]) -> bytes:
    """Machine code for this compute capability or, for a GPU that NVRTC does not know, PTX for the driver."""
    nvrtc = _load_nvrtc()
    wanted = 10 * capability[0] + capability[1]
    known = max((arch for arch in checked(nvrtc.nvrtcGetSupportedArchs()) if arch <= wanted), default=None)
    if known is None:
        raise TrtyoloError(
            f"This NVRTC does not support compute capability {capability[0]}.{capability[1]}.\n"
            f"CUDA 13 needs 7.5 or later. For an older GPU, install the cu12 extra: {install_command('cu12')}"
        )
    target, get_size, get_code = (
        ("sm", nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
        if known == wanted
        else ("compute", nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
    )
    source = resources.files("trtyolo.runtime.cuda").joinpath("letterbox.cu").read_bytes()
    program = checked(nvrtc.nvrtcCreateProgram(source, b"letterbox.cu", 0, [], []))
    try:
        checked(nvrtc.nvrtcCompileProgram(program, 1, [f"--gpu-architecture={target}_{known}".encode()]))
        code = bytearray(checked(get_size(program)))
        checked(get_code(program, code))
        return bytes(code)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class LetterboxKernel:
    """The kernel for one network input (uint8 NHWC, or float NCHW), loaded into the current context."""

    def __init__(self, size_hw: Size, dtype: DTypeLike, preprocess: Preprocess, cleanup: ExitStack) -> None:
        cuda, (height, width), item_bytes = pycuda(), size_hw, np.dtype(dtype).itemsize
        cleanup.callback(vars(self).clear)  # pycuda unloads a module when it is no longer referred to.
        self._module = cuda.module_from_buffer(compile_kernel(cuda.Context.get_device().compute_capability()))
        self._function = self._module.get_function("letterbox").prepare("PPPiiiiii")
        self._grid = (-(-width // _BLOCK_X), -(-height // _BLOCK_Y))
        levels = 0 if item_bytes == 1 else _upload_levels(preprocess, dtype, cleanup)
        rgb = preprocess.channels == "rgb"
        self._constants = (levels, source_dtype(size_hw).itemsize, height, width, preprocess.pad, item_bytes, rgb)

    def enqueue(self, sources: int, out: int, batch: int, stream: Any) -> None:
        grid, block = (*self._grid, batch), (_BLOCK_X, _BLOCK_Y, 1)
        self._function.prepared_async_call(grid, block, stream, sources, out, *self._constants)


def _upload_levels(preprocess: Preprocess, dtype: DTypeLike, cleanup: ExitStack) -> int:
    """The address of what each of the 256 levels of each channel becomes."""
    greys = np.arange(256, dtype=np.uint8).repeat(3).reshape(1, 1, 256, 3)
    levels = preprocess.normalize(greys, dtype)
    buffer, stream = HostDeviceBuffer(levels.nbytes), new_stream()
    cleanup.callback(buffer.free)
    buffer.host[:] = levels.view(np.uint8).ravel()
    pycuda().memcpy_htod_async(buffer.address, buffer.host, stream)
    stream.synchronize()
    return buffer.address
