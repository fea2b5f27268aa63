"""Compiles `letterbox.cu` with NVRTC, and makes the tables of taps that it reads.

The taps say which source pixels OpenCV's INTER_LINEAR blends, and by how much.
Output position i samples the source at p = (i + 0.5) * source / resized - 0.5, from floor(p) and its
neighbour. So a shrink by more than 2 skips rows, and one by an odd whole number reads a single row of each
group. Rows that are never read are never uploaded.

A shrink by an even whole number reads only the middle 2x2 pixels of each block. From 6 up, as from 4K to 640, it
pays to skip columns too: each pair of pixels is copied as one 8-byte word, which NumPy does faster than 6 bytes.
"""

import ctypes
import functools
from contextlib import ExitStack
from importlib import import_module, resources
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from trtyolo.core.extras import install_command
from trtyolo.core.gpu import driver_major
from trtyolo.core.letterbox import Letterbox
from trtyolo.core.types import Array, Size
from trtyolo.errors import TrtyoloError
from trtyolo.media.yuv import LUMA_WEIGHTS, YuvLayout
from trtyolo.model.preprocess import Preprocess
from trtyolo.runtime.cuda.driver import bindings, checked, install_hint, new_stream, pycuda
from trtyolo.runtime.cuda.memory import HostDeviceBuffer

_TAP = np.dtype([("index", np.int32, 2), ("weight", np.int16, 2)])
_ONE = 2048
_FILTERED = -1
WORD = np.dtype(np.uint64)


def source_dtype(size_hw: Size) -> np.dtype[Any]:
    """The kernel's `Source` and the taps that follow it. All zeros stands for an image of padding alone."""
    header = [("first", np.uint64), ("steps", np.int64, 3), ("chroma", np.int64, 4), ("colours", np.int32, 8)]
    return np.dtype([*header, ("taps", _TAP, (sum(size_hw),))], align=True)


class Sampling(NamedTuple):
    rows: Array
    """The frame's rows that the resize reads, ascending."""
    taps: Array
    """A tap for each output row, counting in `rows`, then one for each output column.

    For a frame that is shown transposed, it is the columns' taps that count in `rows`.
    """


def _axis_taps(source: int, resized: int, snap_edges: bool) -> Array:
    # The order of operations and the step down to float32 are OpenCV's: either changes some weights.
    position = ((np.arange(resized) + 0.5) * (1 / (resized / source)) - 0.5).astype(np.float32)
    if snap_edges:
        position = position.clip(0, source - 1)
    first = np.floor(position)
    fraction = position - first
    weight = np.rint(np.stack([1 - fraction, fraction], axis=1) * _ONE)
    index = (first.astype(np.intp)[:, None] + (0, 1)).clip(0, source - 1)
    taps = np.empty(resized, _TAP)
    taps["weight"] = weight
    taps["index"] = np.where(weight == 0, index[:, ::-1], index)
    return taps


@functools.lru_cache(maxsize=256)
def sampling(letterbox: Letterbox, every_row: bool = False, yuv: YuvLayout | None = None) -> Sampling:
    """`every_row` is for a frame that is on the device whole. The taps also turn and stretch a video's frame."""
    stored_hw, transposed = (yuv.stored_hw, yuv.display.transposed) if yuv else (letterbox.image_hw, False)
    (height, width), (resized_height, resized_width) = stored_hw[:: -1 if transposed else 1], letterbox.resized_hw
    if letterbox.antialias:
        return Sampling(np.arange(stored_hw[0]), _filter_taps(letterbox, (height, width), yuv))
    # Past the edge OpenCV gives a column all the weight, but blends a row with itself, which rounds lower.
    down = _axis_taps(height, resized_height, snap_edges=False)
    across = _axis_taps(width, resized_width, snap_edges=True)
    if yuv and yuv.display.flip_rows:
        down["index"] = height - 1 - down["index"]
    if yuv and yuv.display.flip_columns:
        across["index"] = width - 1 - across["index"]
    by_row = across if transposed else down
    rows = np.arange(stored_hw[0]) if every_row else np.unique(by_row["index"]).astype(np.intp)
    by_row["index"] = np.searchsorted(rows, by_row["index"])

    taps = np.zeros(sum(letterbox.input_hw), _TAP)
    taps[letterbox.top :][:resized_height] = down
    taps[letterbox.input_hw[0] + letterbox.left :][:resized_width] = across
    return Sampling(rows, taps)


def _filter_taps(letterbox: Letterbox, source_hw: Size, yuv: YuvLayout | None) -> Array:
    """The kernel works out an antialiased resize for itself, from three taps that hold the sizes and the offsets."""
    flips = (yuv.display.flip_rows, yuv.display.flip_columns) if yuv else (0, 0)
    offsets = -letterbox.top, -letterbox.left
    return np.array(
        [(source_hw, (_FILTERED, letterbox.down_first)), (letterbox.resized_hw, (0, 0)), (offsets, flips)], _TAP
    )


def colour_matrix(yuv: YuvLayout) -> tuple[int, ...]:
    """The end of the kernel's `Chroma`, from Y = Kr R + Kg G + Kb B, U = (B - Y) / (2 - 2 Kb), and V likewise."""
    red, blue = LUMA_WEIGHTS[yuv.matrix]
    black, luma_gain, chroma_gain = (0, 1.0, 1.0) if yuv.full_range else (16, 255 / 219, 255 / 224)
    u_blue, v_red, green = 2 * (1 - blue) * chroma_gain, 2 * (1 - red) * chroma_gain, 1 - red - blue
    gains = luma_gain, u_blue, -u_blue * blue / green, -v_red * red / green, v_red
    return black, *(round(gain * 65536) for gain in gains)


def reads_pairs(letterbox: Letterbox) -> bool:
    (height, width), block = letterbox.resized_hw, letterbox.image_hw[0] // letterbox.resized_hw[0]
    return (
        not letterbox.antialias
        and block >= 6
        and block % 2 == 0
        and letterbox.image_hw == (block * height, block * width)
    )


def pair_taps(letterbox: Letterbox) -> Array:
    """The taps for rows of words. Columns count in bytes."""
    taps, width = sampling(letterbox).taps.copy(), letterbox.resized_hw[1]
    taps["index"][letterbox.input_hw[0] + letterbox.left :][:width] = WORD.itemsize * np.arange(width)[:, None] + (0, 3)
    return taps


def pairs_of(frame: Array, shape: tuple[int, ...]) -> Array:
    """A contiguous frame's [resized height, 2, resized width] words, as a view."""
    block, pitch = len(frame) // shape[0], frame.strides[0]
    return np.ndarray(shape, WORD, frame, (block // 2 - 1) * (pitch + 3), (block * pitch, pitch, block * 3))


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
    """The kernel for a network input (uint8 NHWC, or float NCHW) of up to `size_hw`, in the current context."""

    def __init__(self, size_hw: Size, dtype: DTypeLike, preprocess: Preprocess, cleanup: ExitStack) -> None:
        cuda, item_bytes = pycuda(), np.dtype(dtype).itemsize
        cleanup.callback(vars(self).clear)  # pycuda unloads a module when it is no longer referred to.
        self._module = cuda.module_from_buffer(compile_kernel(cuda.Context.get_device().compute_capability()))
        self._function = self._module.get_function("letterbox").prepare("PPPiiiiii")
        levels = 0 if item_bytes == 1 else _upload_levels(preprocess, dtype, cleanup)
        rgb = preprocess.channels == "rgb"
        self._tables, self._format = (levels, source_dtype(size_hw).itemsize), (preprocess.pad, item_bytes, rgb)

    def enqueue(self, sources: int, out: int, batch: int, canvas_hw: Size, stream: Any) -> None:
        grid, block = (-(-canvas_hw[1] // _BLOCK_X), -(-canvas_hw[0] // _BLOCK_Y), batch), (_BLOCK_X, _BLOCK_Y, 1)
        self._function.prepared_async_call(grid, block, stream, sources, out, *self._tables, *canvas_hw, *self._format)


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
