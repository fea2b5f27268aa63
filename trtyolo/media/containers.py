"""Whether a video file was cut short or has a hole, told from the lengths that its container declares.

A decoder reports such a file as an ordinary end, and the frame count cannot tell: it is often an estimate, and too
high for a sound file with trimmed edges, a variable rate or longer audio.
"""

import math
import os
import re
from collections.abc import Callable
from functools import partial
from typing import BinaryIO

from trtyolo.core.types import PathLike

_HEADER = 27 + 255
"""The longest that a part has: an Ogg page's."""
_TS_SYNC = b"\x47"
_TS_SYNC_AT = {188: 0, 192: 4}
"""By packet size. Camcorders and Blu-ray put a time before each packet."""
_PS_PACK = b"\0\0\1\xba"
_ASF_HEADER, _ASF_DATA = (first + bytes.fromhex("26b2758e66cf11a6d900aa0062ce6c") for first in (b"\x30", b"\x36"))
_Y4M = re.compile(rb"YUV4MPEG2 W(\d+) H(\d+)(?:.* C(mono|4\d\d)(alpha)?p?(\d*))?.*\n(?=FRAME\n)")
_Y4M_CHROMA = {b"411": (4, 1), b"420": (2, 2), b"422": (2, 1), b"444": (1, 1)}
_MP4_BOXES = {b"ftyp", b"moov", b"mdat", b"moof", b"free", b"skip", b"wide", b"uuid", b"styp", b"sidx", b"mfra"}
_MATROSKA_HEADER, _MATROSKA_SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"
_MATROSKA_CLUSTER = b"\x1f\x43\xb6\x75"
_HOLE = bytes(1 << 16)
"""Longer than any packet, and so than any padding."""
_FOUR_LETTERS = re.compile(rb"[\w ]{4}")
_JPEG_START, _JPEG_END, _MOST_PADDING = b"\xff\xd8", b"\xff\xd9", 1 << 16


def is_cut_short(path: PathLike) -> bool:
    """A file that declares no length passes, as raw H.264 does. So does a stream that ends between two packets."""
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        size, start = os.fstat(file.fileno()).st_size, file.read(1024)
        if layout := _ts_layout(start):
            return size % layout[0] != 0
        if y4m := _Y4M.match(start):
            return (size - y4m.end()) % _y4m_frame(y4m) != 0
        if start.startswith(_JPEG_START):
            file.seek(max(size - _MOST_PADDING, 0))
            tail = file.read()
            return tail.rfind(_JPEG_END) <= tail.rfind(_JPEG_START)
        return _declared_end(file, size, _outer(start)) > size


def is_broken(path: PathLike, last_packet: int, fragmented: bool) -> bool:
    """Whether the chain of a file's parts has a hole, which a demuxer skips in silence or takes for the end.

    `last_packet` is where the demuxer found that. Anything but zeros after it may be a vendor's trailer.
    """
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        size, start = os.fstat(file.fileno()).st_size, file.read(1024)
        if layout := _ts_layout(start):
            packet, sync = layout
            file.seek(0)
            return any(block[sync::packet].strip(_TS_SYNC) for block in iter(partial(file.read, packet << 12), b""))
        if start.startswith((_PS_PACK, _ASF_HEADER, b"OggS")) and _HOLE in iter(partial(file.read, len(_HOLE)), b""):
            return True
        inner = next((length for magic, length in _INNER_BY_MAGIC.items() if start.startswith(magic)), None)
        if (inner := _any_mp4_box if fragmented else inner) is None:
            return False
        declared, end = _declared_end(file, size, _outer(start)), _declared_end(file, size, inner)
        if start.startswith((_MATROSKA_HEADER, b"RIFF")) and last_packet < declared <= end <= size:
            return False
        file.seek(min(end, size))
        at_zeros = file.read(12)[4:] == bytes(8)
        # Some writers of AVI forget to pad a chunk, which demuxers forgive.
        return at_zeros or (inner is not _avi_part and (end > size or end < max(last_packet, declared)))


def _ts_layout(start: bytes) -> tuple[int, int] | None:
    return next((one for one in _TS_SYNC_AT.items() if start[one[1] :: one[0]].startswith(_TS_SYNC * 3)), None)


def _outer(start: bytes) -> Callable[[bytes], int]:
    return next((length for magic, length in _BY_MAGIC.items() if start.startswith(magic)), _mp4_box)


def _declared_end(file: BinaryIO, size: int, length_of: Callable[[bytes], int]) -> int:
    """Walks the outermost parts. `length_of` gives one's whole length from its first bytes, or 0 to stop."""
    end = file.seek(0)
    while length := length_of(file.read(_HEADER)):
        end += length
        if end >= size:
            break
        file.seek(end)
    return end


def _mp4_box(header: bytes) -> int:
    return _any_mp4_box(header) if header[4:8] in _MP4_BOXES else 0


def _any_mp4_box(header: bytes) -> int:
    if not _FOUR_LETTERS.match(header, 4):
        return 0
    length = int.from_bytes(header[:4], "big")
    return int.from_bytes(header[8:16], "big") if length == 1 else length


def _avi_chunk(header: bytes) -> int:
    length = int.from_bytes(header[4:8], "little")
    return 8 + length if header[:4] == b"RIFF" and length != 0xFFFFFFFF else 0


def _avi_part(header: bytes) -> int:
    """Steps into lists, and over chunks."""
    if header[:4] in (b"RIFF", b"LIST"):
        return 12
    length = int.from_bytes(header[4:8], "little")
    return 8 + length + length % 2 if _FOUR_LETTERS.match(header) else 0


def _matroska_element(header: bytes) -> int:
    start, length = _ebml(header)
    return start + length if header[:4] in (_MATROSKA_HEADER, _MATROSKA_SEGMENT) and length is not None else 0


def _matroska_block(header: bytes) -> int:
    """Steps into the segment and its clusters, and over anything else."""
    start, length = _ebml(header)
    return start if header[:4] in (_MATROSKA_SEGMENT, _MATROSKA_CLUSTER) else start + (length or 0)


def _ebml(header: bytes) -> tuple[int, int | None]:
    """Where an element's content starts, or 0 if this is no element; and the content's length, if it was known."""
    # The first set bit of the name, and of the length, says how many bytes it takes.
    name = 9 - int.from_bytes(header[:1], "big").bit_length()
    width = 9 - int.from_bytes(header[name : name + 1], "big").bit_length()
    if name > 4 or width > 8:
        return 0, None
    unknown = (1 << 7 * width) - 1
    length = int.from_bytes(header[name : name + width], "big") & unknown
    return name + width, None if length == unknown else length


def _program_stream_packet(header: bytes) -> int:
    if header.startswith(_PS_PACK):  # MPEG-2's can end in stuffing, and MPEG-1's cannot.
        return 14 + (header[13] & 7) if len(header) > 13 and header[4] >> 6 else 12
    if header.startswith(bytes(3)):  # A Video CD pads with zeros, of which the last two start the next packet.
        return len(header) - len(header.lstrip(b"\0")) - 2
    return 6 + int.from_bytes(header[4:6], "big") if header[:3] == _PS_PACK[:3] and header[:4] > _PS_PACK else 0


def _flv_tag(header: bytes) -> int:
    """With the four bytes after it, which repeat its length."""
    if header.startswith(b"FLV"):
        return int.from_bytes(header[5:9], "big") + 4
    return 11 + int.from_bytes(header[1:4], "big") + 4 if header[:1] in (b"\x08", b"\x09", b"\x12") else 0


def _asf_object(header: bytes) -> int:
    return int.from_bytes(header[16:24], "little") if header[:16] in (_ASF_HEADER, _ASF_DATA) else 0


def _ogg_page(header: bytes) -> int:
    segments = int.from_bytes(header[26:27], "big")
    return 27 + segments + sum(header[27 : 27 + segments]) if header.startswith(b"OggS") else 0


def _y4m_frame(header: re.Match[bytes]) -> int:
    width, height, colour, alpha, bits = int(header[1]), int(header[2]), header[3] or b"420", header[4], header[5]
    samples = width * height * (2 if alpha else 1)
    if colour in _Y4M_CHROMA:
        across, down = _Y4M_CHROMA[colour]
        samples += 2 * math.ceil(width / across) * math.ceil(height / down)
    return len(b"FRAME\n") + samples * math.ceil(int(bits or 8) / 8)


_BY_MAGIC = {
    b"RIFF": _avi_chunk,
    _MATROSKA_HEADER: _matroska_element,
    _PS_PACK: _program_stream_packet,
    b"FLV": _flv_tag,
    _ASF_HEADER: _asf_object,
    b"OggS": _ogg_page,
}
_INNER_BY_MAGIC = {b"RIFF": _avi_part, _MATROSKA_HEADER: _matroska_block, b"FLV": _flv_tag, b"OggS": _ogg_page}
