"""Annotated pictures on disk. Each carries a mark, by which a later run knows that it may replace it."""

from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image

from trtyolo.classification import Result
from trtyolo.core.files import atomic_write, read_file
from trtyolo.core.outputs import Kind, marked
from trtyolo.core.types import Array, PathLike
from trtyolo.errors import TrtyoloError
from trtyolo.media.images import header_with

MARK = "Annotated by trtyolo"
_BMP_MARK = b"trty"
"""BMP has no metadata, but leaves the four bytes from the sixth to the application."""
FORMATS: dict[str, dict[str, Any]] = {
    ".png": {"format": "PNG", "compress_level": 1},
    ".webp": {"format": "WEBP", "quality": 95, "method": 1},
    ".bmp": {"format": "BMP"},
    **{suffix: {"format": "JPEG", "quality": 95} for suffix in (".jpg", ".jpeg")},
    **{suffix: {"format": "TIFF", "compression": "tiff_lzw"} for suffix in (".tif", ".tiff")},
}


def save_annotated(image: Array, found: Result, path: PathLike) -> None:
    drawn, options, exif = found.draw(image), FORMATS[Path(path).suffix.lower()], Image.Exif()
    picture = Image.frombuffer("RGB", drawn.shape[1::-1], drawn, "raw", "BGR", 0, 1)
    exif[ExifTags.Base.Software] = MARK
    try:
        picture.save(encoded := BytesIO(), exif=exif, **options)
    except (OSError, ValueError):
        raise TrtyoloError(
            f"Cannot write {path}: the picture is too large for its format. Give a PNG source."
        ) from None
    if options["format"] == "BMP":
        encoded.getbuffer()[6:10] = _BMP_MARK
    with atomic_write(path) as file:
        file.write(encoded.getbuffer())


def _is_annotated(path: Path) -> bool:
    start = read_file(path, "earlier output", limit=10)
    if start.startswith(b"BM"):
        return start[6:] == _BMP_MARK
    with suppress(TrtyoloError):
        return header_with(path, ExifTags.Base.Software)[1] == MARK
    return False


PICTURE = Kind("an annotated picture", _is_annotated)
VIDEO = marked("an annotated video", rb"\A....ftyp.*" + MARK.encode())
