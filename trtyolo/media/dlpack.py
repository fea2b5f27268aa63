"""Frames that are already on a GPU, borrowed from torch, CuPy or any other DLPack producer."""

import ctypes
import sys
from dataclasses import dataclass
from typing import Any, TypeAlias

from trtyolo.core.types import Array
from trtyolo.errors import TrtyoloError
from trtyolo.media.yuv import YuvFrame

_CUDA, _CUDA_MANAGED = 2, 13
_UINT8 = (1, 8, 1)


class _Tensor(ctypes.Structure):
    """`DLTensor`, which is the first member of the `DLManagedTensor` in a capsule."""

    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass(frozen=True, eq=False)
class DeviceFrame:
    """HxWx3 uint8 BGR pixels in a GPU's memory, which stays allocated for as long as this lives."""

    array: Any
    capsule: object
    """Never marked as used, so its own destructor hands the memory back to the producer."""
    address: int
    shape: tuple[int, int, int]
    strides: tuple[int, ...]


Pixels: TypeAlias = Array | DeviceFrame | YuvFrame


def gpu_of(picture: Any) -> int | None:
    """The index of the GPU that holds `picture`, if one does."""
    if not hasattr(picture, "__dlpack_device__"):
        return None
    kind, index = picture.__dlpack_device__()
    return int(index) if kind in (_CUDA, _CUDA_MANAGED) else None


def borrow(array: Any, stream: int) -> DeviceFrame:
    """The producer makes `stream` wait for what the calling thread has queued so far."""
    try:
        capsule = _export(array, stream)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise TrtyoloError(f"The GPU array cannot be shared ({error}). Give a plain uint8 array.") from None
    tensor = _Tensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    shape = tuple(tensor.shape[: tensor.ndim])
    if len(shape) != 3 or shape[2] != 3 or 0 in shape:
        raise TrtyoloError(
            f"The GPU array has shape {shape}. Give height x width x 3 (BGR); "
            "for a channels-first tensor, .permute(1, 2, 0) makes that without a copy."
        )
    if (tensor.type_code, tensor.bits, tensor.lanes) != _UINT8:
        found = getattr(array, "dtype", f"{tensor.bits}-bit")
        raise TrtyoloError(f"The GPU array holds {found} values. Give uint8 pixels from 0 to 255.")
    strides = tuple(tensor.strides[:3]) if tensor.strides else (3 * shape[1], 3, 1)
    return DeviceFrame(array, capsule, tensor.data + tensor.byte_offset, shape, strides)


def bits_of(capsule: object) -> int:
    return _Tensor.from_address(_capsule_pointer(capsule, b"dltensor")).bits


def _export(array: Any, stream: int) -> object:
    try:
        return array.__dlpack__(stream=stream)
    except BufferError:
        # torch exports only from its current device. While that has no context, as when a program uses cuda:1
        # alone, torch goes by its own note of it and not by the context that is current.
        torch = sys.modules.get("torch")
        if torch is None or not isinstance(array, torch.Tensor):
            raise
        with torch.cuda.device(array.device):
            return array.__dlpack__(stream=stream)
