import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image

from trtyolo import TrtyoloError
from trtyolo.media.images import load_image
from trtyolo.media.sources import find_files

BGR = np.random.default_rng(0).integers(0, 256, (30, 50, 3), np.uint8)
GREY = BGR[..., 0]
RGB = Image.fromarray(BGR[..., ::-1])
WIDE = BGR.astype(np.uint16) * 257


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("a b [1] 猫.PNG", BGR),
        ("alpha.png", np.dstack([BGR, GREY])),
        ("deep.png", WIDE),
        ("plain.TIF", BGR),
        ("deep.tiff", WIDE),
        ("lossless.webp", BGR),
        ("old.bmp", BGR),
        ("grey.png", GREY),
        ("deep grey.png", WIDE[..., 0]),
        ("deep grey.tif", WIDE[..., 0]),
    ],
)
def test_each_format_gives_the_same_pixels(tmp_path, name, pixels):
    path = tmp_path / name
    path.write_bytes(cv2.imencode(path.suffix, pixels)[1])
    assert np.array_equal(load_image(path), BGR if pixels.ndim == 3 else np.dstack([GREY] * 3))


@pytest.mark.filterwarnings("error")
def test_a_palette_with_transparency_gives_its_colours(tmp_path):
    RGB.quantize(200).save(tmp_path / "p.png", transparency=bytes(range(200)))
    assert np.array_equal(load_image(tmp_path / "p.png"), cv2.imread(str(tmp_path / "p.png")))


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_applied_as_opencv_does(tmp_path, orientation, suffix):
    path, exif = tmp_path / f"photo{suffix}", Image.Exif()
    exif[274] = orientation
    RGB.save(path, exif=exif.tobytes())
    wanted = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR)
    assert wanted.shape[:2] == ((50, 30) if orientation > 4 else (30, 50))
    assert np.array_equal(load_image(str(path)), wanted)
    with path.open("rb") as file:
        assert np.array_equal(load_image(Image.open(file)), wanted)


@pytest.mark.parametrize("picture", [RGB, RGB.convert("RGBA"), RGB.convert("CMYK"), np.dstack([BGR, GREY]), WIDE])
def test_pictures_in_memory(picture):
    assert np.array_equal(load_image(picture), BGR)


@pytest.mark.parametrize(
    ("picture", "message"),
    [
        (None, "None"),
        (np.zeros((0, 5, 3), np.uint8), "empty"),
        (np.array([]), "shape"),
        (np.full((5, 5, 3), np.nan), "NaN"),
        (BGR / 255, "float64.*uint8"),
        (BGR.transpose(2, 0, 1), r"shape \(3, 30, 50\)"),
        (np.broadcast_to(np.uint8(0), (30000, 30000, 3)), "500 megapixels"),
        (RGB.convert("F"), "32-bit"),
        (b"bytes", "a bytes"),
        ("missing.jpg", "missing.jpg: No such file"),
        ("a\0b", "Cannot read"),
    ],
)
def test_what_is_no_picture_is_refused(picture, message):
    with pytest.raises(TrtyoloError, match=message):
        load_image(picture)


def test_a_huge_file_is_refused_from_its_header(tmp_path):
    png = bytearray(cv2.imencode(".png", BGR)[1])
    png[16:24] = struct.pack(">II", 100_000, 100_000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    (tmp_path / "bomb.png").write_bytes(png)
    with pytest.raises(TrtyoloError, match="100000x100000, past the limit"):
        load_image(tmp_path / "bomb.png")


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp", ".bmp"])
def test_a_file_cut_short_is_never_half_a_picture(tmp_path, suffix):
    whole, path = cv2.imencode(suffix, BGR)[1], tmp_path / f"cut{suffix}"
    for length in 0, *np.random.default_rng(0).integers(1, len(whole) * 0.9, 20):
        path.write_bytes(whole[:length])
        with pytest.raises(TrtyoloError, match=r"cut\."):
            load_image(path)


def test_folders_and_globs_take_brackets_and_letter_case_as_they_are(tmp_path):
    folder = tmp_path / "shoot [1]"
    (folder / "sub.jpg").mkdir(parents=True)
    for name in "b.JPG", "a[0].png", "notes.txt", "._b.JPG", "sub.jpg/c.webp":
        (folder / name).touch()

    def names(source):
        return [file.relative_to(folder).as_posix() for file in find_files(source)]

    assert names(folder) == ["a[0].png", "b.JPG"]
    assert names(folder / "a[0].png") == names(f"{folder}/*.png") == ["a[0].png"]
    assert names(folder / "**") == ["a[0].png", "b.JPG", "sub.jpg/c.webp"]
    with pytest.raises(TrtyoloError, match=r"Found no images.*subfolders"):
        find_files(tmp_path)


LEVELS = np.random.default_rng(0).integers(0, 256, (40, 60)).astype(np.uint16)


@pytest.mark.parametrize("top", [1023, 4095, 65535])
def test_a_pgm_is_read_by_the_range_that_it_declares(tmp_path, top):
    (tmp_path / "m.pgm").write_bytes(b"P5 60 40 %d\n" % top + (LEVELS * (top / 255)).round().astype(">u2").tobytes())
    assert np.abs(load_image(tmp_path / "m.pgm")[..., 0].astype(int) - LEVELS).max() <= 1


@pytest.mark.parametrize("suffix", ["png", "tif", None])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    "samples", [LEVELS, LEVELS << 2, LEVELS << 5, 29000 + 6 * LEVELS], ids=["8", "10", "13", "thermal"]
)
def test_16_bits_that_would_be_blank_in_8_are_refused_with_the_cure(tmp_path, samples, channels, suffix):
    picture = np.dstack([samples] * channels)
    picture[0, 0] = 65535  # A hot pixel.
    if suffix:
        cv2.imwrite(str(path := tmp_path / f"m.{suffix}"), picture)
    with pytest.raises(TrtyoloError, match=r"16-bit samples that use only .* Scale it"):
        load_image(path if suffix else picture)


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_filled_up_with_zeros_is_refused_but_one_padded_after_its_end_is_read(tmp_path, progressive):
    Image.fromarray(LEVELS.astype(np.uint8)).save(
        path := tmp_path / "m.jpg", progressive=progressive, comment=b"\xff\xd9"
    )
    whole, pixels = path.read_bytes(), load_image(path)
    path.write_bytes(whole + bytes(500))
    np.testing.assert_array_equal(load_image(path), pixels)
    path.write_bytes(whole[: len(whole) // 2].ljust(len(whole), b"\0"))
    with pytest.raises(TrtyoloError, match="filled up with zeros"):
        load_image(path)


def test_thumbnails_and_a_phones_further_pictures_are_not_pages(tmp_path):
    photo = Image.fromarray(LEVELS.astype(np.uint8))
    photo.save(tmp_path / "m.jpg", "MPO", save_all=True, append_images=[photo.reduce(2)])
    small = photo.reduce(2)
    small.encoderinfo = {"tiffinfo": {254: 1}}
    photo.save(tmp_path / "m.tif", save_all=True, append_images=[small])
    assert [load_image(tmp_path / name).shape for name in ("m.jpg", "m.tif")] == [(40, 60, 3)] * 2
