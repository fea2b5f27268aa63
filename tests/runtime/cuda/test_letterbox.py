"""Staging and the kernel against OpenCV. On the simulated driver the kernel's source runs as host C."""

from contextlib import ExitStack
from functools import partial

import cv2
import numpy as np
import pytest

from trtyolo.core.letterbox import Letterbox
from trtyolo.model.preprocess import Preprocess
from trtyolo.runtime.cuda.driver import on_device, pycuda
from trtyolo.runtime.cuda.kernel import LetterboxKernel
from trtyolo.runtime.cuda.staging import Staging

USUAL = Preprocess()


def noise(height, width):
    return np.random.default_rng([height, width]).integers(0, 256, (height, width, 3), np.uint8)


def by_opencv(frame, size_hw):
    fit = Letterbox.fit(frame.shape[:2], size_hw)
    resized = cv2.resize(np.ascontiguousarray(frame), fit.resized_hw[::-1], interpolation=cv2.INTER_LINEAR)
    bottom, right = np.subtract(size_hw, fit.resized_hw) - (fit.top, fit.left)
    return cv2.copyMakeBorder(resized, fit.top, bottom, fit.left, right, cv2.BORDER_CONSTANT, value=(114,) * 3)


def by_kernel(frames, size_hw, dtype=np.uint8, blanks=0, preprocess=USUAL):
    batch = len(frames) + blanks
    out = np.empty((batch, *size_hw, 3) if dtype == np.uint8 else (batch, 3, *size_hw), dtype)
    with on_device(0), ExitStack() as cleanup:
        cuda = pycuda()
        stream, images = cuda.Stream(1), cuda.mem_alloc(out.nbytes)
        kernel, staging = (
            LetterboxKernel(size_hw, dtype, preprocess, cleanup),
            Staging(size_hw, partial(preprocess.fit, input_hw=size_hw), {}, batch),
        )
        staging.upload(frames, [], batch, stream)
        kernel.enqueue(staging.sources_address, int(images), batch, size_hw, stream)
        cuda.memcpy_dtoh_async(out, images, stream)
        stream.synchronize()
    return out


def assert_equals_opencv(frames, size_hw):
    for frame, image in zip(frames, by_kernel(frames, size_hw), strict=True):
        np.testing.assert_array_equal(image, by_opencv(frame, size_hw), f"{frame.shape} into {size_hw}")


SIZES = {
    "unscaled": [(480, 640), (640, 640), (640, 427)],
    "halved": [(720, 1280), (1280, 1280), (721, 1280)],
    "cameras": [(1080, 1920), (2160, 3840), (1520, 2688)],
    "pairs": [(12, 3840), (3840, 600), (80, 5120), (13, 3840), (16, 2560), (14, 4480)],
    "enlarged": [(320, 320), (100, 37), (639, 638), (2, 3)],
    "extreme": [(1, 1), (8000, 20), (20, 8000), (1, 5000), (5000, 1), (1, 2), (3, 70000)],
}


@pytest.mark.parametrize("kind", SIZES)
def test_the_kernel_is_byte_equal_to_opencv(rig, kind):
    assert_equals_opencv([noise(*size) for size in SIZES[kind]], (640, 640))


@pytest.mark.parametrize("size_hw", [(64, 64), (96, 160), (101, 45)])
def test_the_kernel_is_byte_equal_to_opencv_at_random_sizes(rig, size_hw):
    sizes = np.random.default_rng(size_hw).integers(1, 400, (150, 2))
    assert_equals_opencv([noise(*size) for size in sizes.tolist()], size_hw)


@pytest.mark.parametrize("side", [50, 400, 546], ids=["every row", "some rows", "pairs"])
def test_strides_make_no_difference(rig, side):
    frame = noise(side, side + 30)
    views = [frame[..., ::-1], frame[::-1], frame[:, ::-1], frame[::-1, ::-1, ::-1], frame[5:-5, 7:-9]]
    views += [frame[::2, ::3], frame.transpose(1, 0, 2), np.asfortranarray(frame)]
    views += [np.broadcast_to(frame[..., :1], frame.shape), np.dstack([frame, frame])[..., 2::-1]]
    assert_equals_opencv(views, (64, 96))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_float_input_is_planar_rgb_over_255(rig, dtype):
    frames = [noise(300, 200), noise(17, 90), noise(64, 96)]
    expected = np.stack([by_opencv(frame, (64, 96)) for frame in frames])[..., ::-1].transpose(0, 3, 1, 2)
    np.testing.assert_array_equal(by_kernel(frames, (64, 96), dtype), (expected / np.float32(255)).astype(dtype))


def test_a_4k_frame_uploads_one_word_for_each_pair_of_pixels_that_is_read(rig):
    with on_device(0):
        stream, staging = pycuda().Stream(1), Staging((640, 640), partial(USUAL.fit, input_hw=(640, 640)), {}, 1)
        staging.upload([np.zeros((2160, 3840, 3), np.uint8)], [], 1, stream)
        stream.synchronize()
    assert staging.placements[0].pinned.nbytes == 720 * 640 * 8


def test_the_unused_images_of_a_batch_are_blank(rig):
    assert (by_kernel([noise(30, 40)], (64, 64), blanks=2)[1:] == 114).all()


def test_the_kernel_and_the_cpu_follow_the_models_own_preprocessing(rig):
    other, frame = Preprocess(pad=7, channels="bgr", mean=(100, 110, 120), scale=(64, 32, 16)), noise(32, 96)
    padded = np.pad(frame, ((16, 16), (0, 0), (0, 0)), constant_values=7)
    expected = ((padded - np.float32([100, 110, 120])) / np.float32([64, 32, 16])).transpose(2, 0, 1)[None]
    np.testing.assert_array_equal(by_kernel([frame], (64, 96), np.float32, preprocess=other), expected)
    np.testing.assert_array_equal(other.normalize(other.resize_all([frame], (64, 96))), expected)


@pytest.mark.parametrize(
    ("preprocess", "resized_hw", "top", "left"),
    [
        (Preprocess("corner"), (37, 96), 0, 0),
        (Preprocess("centre", margin=4), (36, 92), 14, 2),
        (Preprocess("stretch"), (64, 96), 0, 0),
    ],
    ids=["corner", "centre", "stretch"],
)
def test_the_kernel_and_the_cpu_follow_each_resize_rule(rig, preprocess, resized_hw, top, left):
    frame, expected = noise(197, 500), np.full((1, 64, 96, 3), 114, np.uint8)
    expected[0, top : top + resized_hw[0], left : left + resized_hw[1]] = cv2.resize(frame, resized_hw[::-1])
    np.testing.assert_array_equal(by_kernel([frame], (64, 96), preprocess=preprocess), expected)
    np.testing.assert_array_equal(preprocess.resize_all([frame], (64, 96)), expected)
