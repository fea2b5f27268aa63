"""Any picture that people bring, as the HxWx3 BGR uint8 array that executors take."""

import math
import os
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Protocol, TypeAlias

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin

from trtyolo.core.types import PATH_TYPES, Array, PathLike, Size
from trtyolo.errors import TrtyoloError
from trtyolo.media.dlpack import gpu_of
from trtyolo.media.sources import refuse_url

MAX_PIXELS = 500_000_000
_UINT8 = np.dtype(np.uint8)
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "PPM", "JPEG2000")
_PAGED_SUFFIXES = {".tif", ".tiff", ".gif", ".webp", ".png", ".apng", ".avif"}
_REDUCED_OR_MASK = 0b101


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
    image = read_header(file, label)
    if (count := len(_pages(image, label))) > 1:
        raise TrtyoloError(f"{label} has {count} pages. Give it to `predict` or `stream`, or save each as a file.")
    return _from_pillow(image, label)


def page_count(path: PathLike) -> int:
    """1 for a file that cannot be read, which says why when it is loaded."""
    if os.path.splitext(path)[1].lower() in _PAGED_SUFFIXES:
        with suppress(TrtyoloError), _opened(path) as file:
            return len(_pages(read_header(file, str(path)), str(path)))
    return 1


def load_pages(path: PathLike, wanted: Container[int] | None = None) -> Iterator[Array]:
    """The pages of a TIFF or the frames of an animation, or just those with these numbers."""
    with _opened(path) as file:
        image = read_header(file, str(path))
        for number, place in enumerate(_pages(image, str(path))):
            if wanted is None or number in wanted:
                with _decoding(label := f"{path}, page {number},"):
                    image.seek(place)
                yield _from_pillow(image, label)


def _pages(image: Image.Image, label: str) -> list[int]:
    """A JPEG's further pictures, and a TIFF's reduced copies and masks, only accompany the first."""
    if image.format in ("JPEG", "MPO") or not getattr(image, "is_animated", False):
        return [0]
    with _decoding(label):
        places = list(range(image.n_frames))  # type: ignore[attr-defined]
        if isinstance(image, TiffImagePlugin.TiffImageFile):
            places = [0, *(place for place in places[1:] if _is_page(image, place))]
            image.seek(0)
    return places


def _is_page(image: TiffImagePlugin.TiffImageFile, place: int) -> bool:
    image.seek(place)
    return not image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & _REDUCED_OR_MASK


def header_with(path: PathLike, tag: int) -> tuple[Image.Image, object]:
    """A file's header, and the value of one EXIF tag in it."""
    with _opened(path) as file:
        image = read_header(file, str(path))
        with _decoding(str(path)):  # A PNG's own method would decode it, to look for tags after its pixels.
            return image, Image.Image.getexif(image).get(tag)


def image_size(path: PathLike) -> Size:
    """Of the picture that `load_image` would give, from the file's header alone."""
    image, orientation = header_with(path, ExifTags.Base.Orientation)
    _check_size(image.height, image.width, str(path))
    # Pillow gives a TIFF's size as it is once turned.
    turned = orientation in (5, 6, 7, 8) and image.format != "TIFF"
    return image.size if turned else (image.height, image.width)


@contextmanager
def _opened(path: PathLike) -> Iterator[IO[bytes]]:
    refuse_url(path)
    try:
        with Path(path).open("rb") as file:
            yield file
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise TrtyoloError(f"Cannot read the image {path}: {reason}. Check the path.") from None


def read_header(file: IO[bytes], label: str) -> Image.Image:
    """Nothing is decoded yet."""
    start = file.read(16)
    file.seek(0)
    Image.init()
    # Not Image.open, whose process-wide pixel limit is below a phone's 200 megapixels.
    for opener, accepts in (Image.OPEN[name] for name in FORMATS if name in Image.OPEN):
        if accepts and accepts(start) is True:
            with _decoding(label):
                image = opener(file, "")
            if image.format in ("JPEG", "MPO") and _ends_in_zeros(file):
                raise TrtyoloError(
                    f"{label} stops short and is filled up with zeros, as a failed copy is. Copy it again."
                )
            return image
    found = "empty" if not start else "a Git LFS pointer" if start.startswith(b"version http") else "not an image"
    if start[4:10] in (b"ftyphe", b"ftypmi"):
        found = "a HEIF picture, which cannot be read"
    raise TrtyoloError(f"{label} is {found}. Give a JPEG, PNG, WebP, TIFF, BMP, GIF or AVIF file.")


def _ends_in_zeros(jpeg: IO[bytes]) -> bool:
    """With no end marker after its header. Zeros decode without complaint, to a picture that is not there."""
    pixels = jpeg.tell()
    jpeg.seek(-16, os.SEEK_END)
    if any(jpeg.read()):
        return False
    jpeg.seek(pixels)
    return b"\xff\xd9" not in jpeg.read()


def _from_pillow(image: Image.Image, label: str) -> Array:
    _check_size(image.height, image.width, label)
    # Pillow keeps only the high bytes of 16-bit colour, and brings a PGM from its declared range to 16 bits.
    was_wide = ";16" in str(getattr(image, "tile", "")) and image.format in ("PNG", "TIFF")
    declares_range = image.format == "PPM" and image.mode == "I"
    with _decoding(label):
        image.load()
        if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
            image = ImageOps.exif_transpose(image)
        if image.mode == "P":  # By way of RGBA, or Pillow warns of transparent palettes.
            image = image.convert("RGBA")
        if declares_range:
            return _from_array((np.asarray(image) >> 8).astype(np.uint8))
        if image.mode.startswith("I;16"):
            return _from_array(np.asarray(image).astype(np.uint16), label)
        if image.mode in ("I", "F"):
            raise TrtyoloError(f"{label} has 32-bit samples, whose range is unknown. Save it with 8 or 16 bits.")
        # RGBX is how Pillow holds it. Pillow would reorder it with the GIL held, and OpenCV lets other threads decode.
        pixels = (image if image.mode == "RGB" else image.convert("RGB")).tobytes("raw", "RGBX")
    array = cv2.cvtColor(np.frombuffer(pixels, np.uint8).reshape(image.height, image.width, 4), cv2.COLOR_RGBA2BGR)
    if was_wide:
        _check_range(array, 256, label)
    return array


def _check_range(samples: Array, levels: int, label: str) -> None:
    """A sensor's 10 to 14 bits, or a thermal camera's narrow band, would be nearly blank in 8 bits."""
    step = max(math.isqrt(samples.size) // 256, 1)
    low, high = np.percentile(samples[::step, ::step], [0.1, 99.9])  # Not the extremes, which may be dead pixels.
    is_flat = low == high and (levels > 256 or high > 0)
    if high - low < levels / 4 and not is_flat:
        raise TrtyoloError(
            f"{label} has 16-bit samples that use only {(high - low) / levels:.1%} of their range, and does not say "
            "what white is. Scale it to 8 bits as the model's training pictures were, as with cv2.normalize."
        )


@contextmanager
def _decoding(label: str) -> Iterator[None]:
    try:
        yield
    except TrtyoloError:
        raise
    except Exception as error:  # Pillow's decoders raise many types.
        raise TrtyoloError(f"{label} cannot be decoded ({error}). Copy or save it again.") from None


def _from_tensor(tensor: Any) -> Array:
    if (gpu := gpu_of(tensor)) is not None:
        raise TrtyoloError(f"The image is on cuda:{gpu}, and is needed on the host here. Copy it there first.")
    try:
        array = np.from_dlpack(tensor)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise TrtyoloError(f"The image tensor cannot be read ({error}). Give uint8 pixels on the CPU.") from None
    return _from_array(array)


def _from_array(array: Array, label: str = "The image array") -> Array:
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
        _check_range(array[..., :3] if array.ndim == 3 else array, 2**16, label)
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
