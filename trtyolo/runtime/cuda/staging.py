"""Puts a submission on the device: the frames' rows that the resize reads, and the control block.

The control block holds the threshold inputs and, for each image, the kernel's `Source`. Its address is in the
CUDA graph, and it is uploaded only when a frame size or a threshold changes. The pixels' address is only in
the control block, so their buffer can grow without a new graph, and a frame that is already on the device is read
where it lies: its whole upload is that address.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from trtyolo.core.letterbox import Letterbox
from trtyolo.core.types import Array, Size
from trtyolo.media.dlpack import DeviceFrame, Pixels
from trtyolo.media.yuv import CHROMA_SHIFTS, YuvFrame, YuvLayout
from trtyolo.runtime.cuda.driver import new_stream, pycuda
from trtyolo.runtime.cuda.kernel import WORD, colour_matrix, pair_taps, pairs_of, reads_pairs, sampling, source_dtype
from trtyolo.runtime.cuda.memory import BufferLayout, HostDeviceBuffer, TensorSpec, aligned
from trtyolo.runtime.executor import Settings


class Placement(NamedTuple):
    """How one frame gets to the device."""

    rgb: bool
    """The frame is a `[..., ::-1]` view. NumPy copies those bytewise, so the kernel swaps the channels."""
    rows: Array | slice
    """The rows to copy."""
    pinned: Array
    address: int
    planes: Sequence[tuple[Array | slice, Array]] = ()
    """For each plane of a YUV frame, the rows to copy, and their part of `pinned`."""


class Staging:
    """The caller makes the device's context current, and waits for one upload before starting the next."""

    def __init__(
        self, size_hw: Size, fit: Callable[[Size], Letterbox], inputs: dict[str, TensorSpec], max_batch: int
    ) -> None:
        """`fit` places a frame of any size on a canvas of up to `size_hw`."""
        self._fit = fit
        self._upload = pycuda().memcpy_htod_async
        layout = BufferLayout(inputs, max_batch)
        source = source_dtype(size_hw)
        self._control = HostDeviceBuffer(layout.nbytes + max_batch * source.itemsize)
        self._pixels = HostDeviceBuffer(max_batch * aligned(3 * size_hw[0] * size_hw[1]))
        self._control.host.fill(0)
        self._inputs = layout.views(self._control.host)
        self._sources = self._control.host[layout.nbytes :].view(source)
        self._sources_offset = layout.nbytes
        self._placed_for: object = None
        self._letterboxes: list[Letterbox] = []
        self.placements: list[Placement] = []
        self.borrowed: list[DeviceFrame | YuvFrame] = []
        """The device frames that the stream will read. The caller empties this once it has."""

        self.input_addresses = layout.addresses(self._control.address)
        self.sources_address = self._control.address + layout.nbytes

    def upload(
        self, frames: Sequence[Pixels], settings: Sequence[Settings], batch: int, stream: Any
    ) -> list[Letterbox]:
        """Queues `frames`, and blank images up to `batch`. Has finished reading host frames when it returns."""
        signature: list[object] = [batch, *settings]
        for frame in frames:
            signature += type(frame), frame.shape, frame.strides
        if signature != self._placed_for:
            self._placed_for = None
            self._place(frames)
            for index, one in enumerate(settings):
                for name, tensor in self._inputs.items():
                    tensor[index] = one.inputs[name]
            self._sources[len(frames) : batch] = 0
            end = self._sources_offset + batch * self._sources.itemsize
            self._upload(self._control.address, self._control.host[:end], stream)
            self._placed_for = signature

        # An upload a frame, so that each crosses the bus while the next is being copied.
        for index, frame in enumerate(frames):
            rgb, rows, pinned, address, planes = self.placements[index]
            if isinstance(frame, np.ndarray):
                _copy_rows(frame[..., ::-1] if rgb else frame, rows, pinned)
            elif isinstance(frame, DeviceFrame) or frame.address:
                self.borrowed.append(frame)
                pinned[0] = frame.address
            else:
                for plane, (rows, out) in zip(frame.planes, planes, strict=True):
                    _copy_rows(np.frombuffer(plane, np.uint8).reshape(-1, out.shape[1]), rows, out)
            self._upload(address, pinned, stream)
        return self._letterboxes

    def free(self) -> None:
        del self._inputs, self._sources, self.placements, self.borrowed
        self._pixels.free()
        self._control.free()

    def _place(self, frames: Sequence[Pixels]) -> None:
        self._letterboxes = [self._fit(frame.shape[:2]) for frame in frames]
        self.placements = []
        pairs = list(zip(frames, self._letterboxes, strict=True))
        sizes = [_staged_bytes(frame, letterbox) for frame, letterbox in pairs]
        self._reserve(sum(sizes))
        for index, (frame, letterbox) in enumerate(pairs):
            if isinstance(frame, DeviceFrame):
                self._set_source(index, frame.address, frame.strides, sampling(letterbox, every_row=True).taps)
                self._place_borrowed(index)
            elif isinstance(frame, YuvFrame):
                self._place_yuv(index, frame, letterbox, offset=sum(sizes[:index]))
            else:
                self._place_staged(index, frame, letterbox, offset=sum(sizes[:index]))

    def _place_staged(self, index: int, frame: Array, letterbox: Letterbox, offset: int) -> None:
        rows, taps = sampling(letterbox)
        address, rgb = self._pixels.address + offset, frame.strides[2] < 0
        if reads_pairs(letterbox) and (frame[..., ::-1] if rgb else frame).flags.c_contiguous:
            height, width = letterbox.resized_hw
            pinned: Array = np.ndarray((height, 2, width), WORD, self._pixels.host, offset)
            pitch, column_step, taps = pinned.strides[1], 1, pair_taps(letterbox)
        else:
            pinned = np.ndarray((len(rows), *frame.shape[1:]), np.uint8, self._pixels.host, offset)
            pitch, column_step = pinned.strides[0], 3
        self._set_source(index, address + 2 * rgb, (pitch, column_step, -1 if rgb else 1), taps)
        self.placements.append(Placement(rgb, _as_slice(rows), pinned, address))

    def _place_yuv(self, index: int, frame: YuvFrame, letterbox: Letterbox, offset: int) -> None:
        yuv, (row_shift, column_shift) = frame.layout, CHROMA_SHIFTS[frame.layout.format]
        if frame.address:
            first, starts = frame.address, [0, yuv.chroma_offset]
            self._place_borrowed(index)
        else:
            first, (row_shift, planes) = self._pixels.address + offset, _staged_planes(letterbox, yuv)
            pinned = self._pixels.host[offset : offset + planes[-1].end]
            parts = [(plane.rows, pinned[plane.start : plane.end].reshape(-1, plane.pitch)) for plane in planes]
            starts = [plane.start for plane in planes]
            self.placements.append(Placement(False, slice(0), pinned, first, parts))
        # With two planes, U and V take turns in the second.
        u, v, chroma_step = (starts[1], starts[1] + 1, 2) if len(starts) == 2 else (*starts[1:], 1)
        steps = [(yuv.pitches[0], yuv.pitches[1], row_shift), (1, chroma_step, column_shift)]
        luma_steps, chroma_steps, shifts = zip(*(steps[::-1] if yuv.display.transposed else steps), strict=True)
        source = self._set_source(index, first, (*luma_steps, 0), sampling(letterbox, bool(frame.address), yuv).taps)
        source["chroma"], source["colours"] = (u, v, *chroma_steps), (*shifts, *colour_matrix(yuv))

    def _place_borrowed(self, index: int) -> None:
        offset = index * self._sources.itemsize
        pointer = np.ndarray(1, np.uint64, self._control.host, self._sources_offset + offset)
        self.placements.append(Placement(False, slice(0), pointer, self.sources_address + offset))

    def _set_source(self, index: int, first: int, steps: tuple[int, ...], taps: Array) -> Any:
        source = self._sources[index]
        source["first"], source["steps"], source["colours"], source["taps"][: len(taps)] = first, steps, 0, taps
        return source

    def _reserve(self, nbytes: int) -> None:
        if nbytes > (capacity := len(self._pixels.host)):
            # Freeing stalls the whole device, so frames that creep up in size must not each cause it.
            smaller, self._pixels = self._pixels, HostDeviceBuffer(max(nbytes, 2 * capacity))
            smaller.free()


class _Plane(NamedTuple):
    """The rows that are staged of a YUV frame's plane, and their place among the frame's staged bytes."""

    rows: Array | slice
    pitch: int
    start: int
    end: int


@lru_cache(maxsize=256)
def _staged_planes(letterbox: Letterbox, yuv: YuvLayout) -> tuple[int, list[_Plane]]:
    """And the shift from a staged row of luma to its chroma. Pairs of rows share theirs only if every pair can."""
    luma = sampling(letterbox, False, yuv).rows
    chroma = luma >> CHROMA_SHIFTS[yuv.format][0]
    shift = int(np.array_equal(chroma[::2].repeat(2)[: len(chroma)], chroma))
    planes, end = [], 0
    for rows, pitch in zip((luma, chroma[:: 1 + shift], chroma[:: 1 + shift]), yuv.pitches, strict=False):
        planes.append(_Plane(_as_slice(rows), pitch, end, end := end + len(rows) * pitch))
    return shift, planes


def _staged_bytes(frame: Pixels, letterbox: Letterbox) -> int:
    if isinstance(frame, np.ndarray):
        return aligned(len(sampling(letterbox).rows) * letterbox.image_hw[1] * 3)
    if isinstance(frame, DeviceFrame) or frame.address:
        return 0
    return aligned(_staged_planes(letterbox, frame.layout)[1][-1].end)


def _as_slice(rows: Array) -> Array | slice:
    """Evenly spaced rows, as all are or those of 1080p, are copied faster through a view."""
    steps = [1] if rows[-1] - rows[0] == len(rows) - 1 else np.unique(np.diff(rows)).tolist()
    return slice(int(rows[0]), int(rows[-1]) + 1, steps[0]) if len(steps) == 1 else rows


def _copy_rows(frame: Array, rows: Array | slice, out: Array) -> None:
    if out.itemsize == WORD.itemsize:
        out[...] = pairs_of(frame, out.shape)
    elif not isinstance(rows, slice) and frame.flags.c_contiguous:
        frame.take(rows, axis=0, out=out, mode="clip")  # The default mode goes through a second buffer.
    else:
        out[...] = frame[rows]  # `take` would first copy a frame that is not contiguous.


class DeviceInput:
    """Orders frames that are already on the GPU after the work that makes them.

    A producer orders its work against a stream that it is given, and must be asked on the caller's own thread, since
    that is where its current stream is set. The frame's slot is not known by then, so every producer is given this
    one stream, which does nothing but wait, and a slot waits for it in turn.

    PyAV takes no such stream. FFmpeg copies each frame out of NVDEC on the default stream, and does not wait for that.
    """

    def __init__(self, cleanup: ExitStack) -> None:
        cleanup.callback(vars(self).clear)
        self.stream = new_stream()
        self._event, self._decoded = (pycuda().Event(pycuda().event_flags.DISABLE_TIMING) for _ in range(2))

    def precede(self, stream: Any, frames: Sequence[Pixels]) -> None:
        """Make `stream` wait for every frame borrowed so far. Another slot's later record only waits for more."""
        if any(isinstance(frame, YuvFrame) for frame in frames):
            self._decoded.record()
            stream.wait_for_event(self._decoded)
        self._event.record(self.stream)
        stream.wait_for_event(self._event)
