"""Any picture that people bring, as the HxWx3 BGR uint8 array that executors take."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Protocol, TypeAlias

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps

from trtyolo.core.types import PATH_TYPES, Array, PathLike, Size
from trtyolo.errors import TrtyoloError
from trtyolo.media.dlpack import gpu_of
from trtyolo.media.sources import refuse_url

MAX_PIXELS = 500_000_000
_UINT8 = np.dtype(np.uint8)
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "PPM", "JPEG2000")


class Tensor(Protocol):
    """An array of torch, CuPy or any other library that speaks DLPack."""

    def __dlpack_device__(self) -> tuple[int, int]: ...


Picture: TypeAlias = PathLike | Array | Image.Image | Tensor


def is_one_picture(source: object) -> bool:
    """False for a list, a batched array or any other iterable. A path is one, even that of a folder."""
    if hasattr(source, "__dlpack_device__"):
        return len(getattr(source, "shape", ())) != 4
    return isinstance(source, (*PATH_TYPES, bytes, Mapping)) or not isinstance(source, Iterable)


def load_image(picture: object) -> Array:
    """Arrays are BGR, as in OpenCV. One that is already 8-bit with three channels is not copied."""
    if isinstance(picture, np.ndarray):
        usual = picture.dtype is _UINT8 and picture.shape[2:] == (3,) and 0 < picture.size <= 3 * MAX_PIXELS
        return picture if usual else _from_array(picture)
    if isinstance(picture, Image.Image):
        return _from_pillow(picture, "The PIL image")
    if isinstance(picture, PATH_TYPES):
        with _opened(picture) as file:
            return decode_image(file, str(picture))
    if hasattr(picture, "__dlpack_device__"):
        return _from_tensor(picture)
    if picture is None:
        raise TrtyoloError("The image is None. If it came from cv2.imread, that file could not be read.")
    raise TrtyoloError(
        f"The image is a {type(picture).__name__}. Give a path, a NumPy array, a PIL image or a DLPack tensor."
    )


def decode_image(file: IO[bytes], label: str) -> Array:
    return _from_pillow(_read_header(file, label), label)


def image_size(path: PathLike) -> Size:
    """Of the picture that `load_image` would give, from the file's header alone."""
    with _opened(path) as file:
        image = _read_header(file, str(path))
        try:
            turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8) and image.format != "TIFF"
        except Exception as error:
            raise _damaged(str(path), error) from None
    _check_size(image.height, image.width, str(path))
    return image.size if turned else (image.height, image.width)  # Pillow gives a TIFF's size as it is once turned.


@contextmanager
def _opened(path: PathLike) -> Iterator[IO[bytes]]:
    refuse_url(path)
    try:
        with Path(path).open("rb") as file:
            yield file
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise TrtyoloError(f"Cannot read the image {path}: {reason}. Check the path.") from None


def _read_header(file: IO[bytes], label: str) -> Image.Image:
    start = file.read(16)
    file.seek(0)
    Image.init()
    # Not Image.open, whose process-wide pixel limit is below a phone's 200 megapixels.
    for opener, accepts in (Image.OPEN[name] for name in FORMATS if name in Image.OPEN):
        if accepts and accepts(start) is True:
            try:
                return opener(file, "")
            except Exception as error:  # Pillow's decoders raise many types.
                raise _damaged(label, error) from None
    found = "empty" if not start else "a Git LFS pointer" if start.startswith(b"version http") else "not an image"
    raise TrtyoloError(f"{label} is {found}. Give a JPEG, PNG, WebP, TIFF, BMP, GIF or AVIF file.")


def _from_pillow(image: Image.Image, label: str) -> Array:
    _check_size(image.height, image.width, label)
    try:
        image.load()
        if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
            image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I;16"):
            return _from_array(np.asarray(image).astype(np.uint16))
        if image.mode not in ("I", "F"):
            if image.mode == "P":  # By way of RGBA, or Pillow warns of transparent palettes.
                image = image.convert("RGBA")
            pixels = (image if image.mode == "RGB" else image.convert("RGB")).tobytes("raw", "BGR")
            return np.frombuffer(pixels, np.uint8).reshape(image.height, image.width, 3)
    except Exception as error:
        raise _damaged(label, error) from None
    raise TrtyoloError(f"{label} has 32-bit samples, whose range is unknown. Save it with 8 or 16 bits.")


def _from_tensor(tensor: Any) -> Array:
    if (gpu := gpu_of(tensor)) is not None:
        raise TrtyoloError(f"The image is on cuda:{gpu}, and is needed on the host here. Copy it there first.")
    try:
        array = np.from_dlpack(tensor)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise TrtyoloError(f"The image tensor cannot be read ({error}). Give uint8 pixels on the CPU.") from None
    return _from_array(array)


def _from_array(array: Array) -> Array:
    channels = array.shape[2] if array.ndim == 3 else 1
    if array.ndim not in (2, 3) or channels not in (1, 3, 4):
        raise TrtyoloError(
            f"The image array has shape {array.shape}. Give height x width, then 3 (BGR), 4 (BGRA) or 1 channels."
        )
    _check_size(array.shape[0], array.shape[1], "The image array")
    if array.dtype != np.uint8:
        if array.dtype != np.uint16:
            found = "NaN" if array.dtype.kind == "f" and np.isnan(array).any() else f"{array.dtype} values"
            raise TrtyoloError(f"The image array holds {found}. Give uint8 pixels from 0 to 255, or uint16.")
        array = (array >> 8).astype(np.uint8)
    if channels == 3:
        return array
    return cv2.cvtColor(array, cv2.COLOR_BGRA2BGR if channels == 4 else cv2.COLOR_GRAY2BGR)


def _check_size(height: int, width: int, label: str) -> None:
    if not height or not width:
        raise TrtyoloError(f"{label} is empty ({width}x{height}). Check the crop or the read that made it.")
    if height * width > MAX_PIXELS:
        raise TrtyoloError(
            f"{label} is {width}x{height}, past the limit of {MAX_PIXELS // 10**6} megapixels. Cut it into tiles."
        )


def _damaged(label: str, error: Exception) -> TrtyoloError:
    return TrtyoloError(f"{label} cannot be decoded ({error}). Copy or save it again.")
