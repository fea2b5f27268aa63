"""Device and pinned buffers, and where tensors lie in them. The device's context must be current."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from trtyolo.core.types import Array
from trtyolo.runtime.cuda.driver import pycuda

ALIGNMENT = 256
"""What TensorRT asks of a tensor's address."""


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class TensorSpec(NamedTuple):
    """One image's share of a tensor."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class BufferLayout:
    """Batched tensors packed one after another, so that one allocation holds them and one copy moves them."""

    def __init__(self, rows: Mapping[str, TensorSpec], batch: int) -> None:
        self.rows, self.batch = rows, batch
        self.offsets: dict[str, int] = {}
        self.nbytes = 0
        for name, row in rows.items():
            self.offsets[name] = self.nbytes
            self.nbytes += aligned(batch * row.nbytes)

    def addresses(self, base: int) -> dict[str, int]:
        return {name: base + offset for name, offset in self.offsets.items()}

    def views(self, memory: Array) -> dict[str, Array]:
        return {
            name: np.ndarray((self.batch, *row.shape), row.dtype, memory, self.offsets[name])
            for name, row in self.rows.items()
        }


class HostDeviceBuffer:
    """Pinned host bytes, and as many on the device."""

    def __init__(self, nbytes: int) -> None:
        self.host: Array = pycuda().pagelocked_empty(nbytes, np.uint8)
        self._device = pycuda().mem_alloc(nbytes)
        self.address = int(self._device)

    def free(self) -> None:
        self._device.free()
        # The pinned half goes with its last view. Freed now, it could still be read through a traceback.
        del self.host
