"""Video's YUV frames in the kernel, from the host and from NVDEC. `tests/gpu` runs these too."""

from unittest import mock

import av
import cv2
import numpy as np
import pytest

from tests.runtime.cuda.models import Model, assert_same, with_models
from tests.runtime.cuda.test_letterbox import by_kernel, by_opencv, noise
from tests.support import corpus_model
from tests.videos import write_video
from trtyolo import TrtyoloError
from trtyolo.demo.scenes import scene
from trtyolo.media.yuv import Display, YuvFrame, pixels_of
from trtyolo.model.thresholds import Thresholds
from trtyolo.parity.match import compare
from trtyolo.parity.rules import LIMITS, checks

STANDARDS = {1: (0.2126, 0.0722), 2: (0.299, 0.114), 6: (0.299, 0.114), 9: (0.2627, 0.0593)}
SHIFTS = {"yuv420p": (1, 1), "nv12": (1, 1), "yuv422p": (0, 1), "yuv444p": (0, 0)}


def random_frame(random, size_hw, name, matrix, full):
    """A frame of noise, and its picture by inverting the standard's own matrix."""
    (height, width), (down, across) = size_hw, SHIFTS[name]
    frame = av.VideoFrame(width, height, name)
    frame.colorspace, frame.color_range = matrix, 1 + full
    planes = [np.frombuffer(plane, np.uint8).reshape(plane.height, -1) for plane in frame.planes]
    for plane in planes:
        plane[...] = random.integers(0, 256, plane.shape, np.uint8)
    chroma = planes[1:] if len(planes) == 3 else [planes[1][:, 0::2], planes[1][:, 1::2]]
    yuv = np.dstack(
        [planes[0][:, :width], *(one[np.arange(height) >> down][:, np.arange(width) >> across] for one in chroma)]
    )
    red, blue = STANDARDS[matrix]
    luma = np.array([blue, 1 - red - blue, red])
    forward = np.array([luma, (np.eye(3)[0] - luma) / (2 - 2 * blue), (np.eye(3)[2] - luma) / (2 - 2 * red)])
    scaled = (yuv - [16 * (not full), 128, 128]) * 255 / ([255] * 3 if full else [219, 224, 224])
    return frame, (scaled @ np.linalg.inv(forward).T).round().clip(0, 255).astype(np.uint8)


def test_the_kernel_converts_turns_and_resizes_every_layout(rig):
    random, frames, pictures = np.random.default_rng(0), [], []
    for size_hw in [*random.integers(2, 300, (120, 2)).tolist(), (192, 288), (128, 192), (384, 576), (64, 96)]:
        name, matrix = str(random.choice(list(SHIFTS))), int(random.choice(list(STANDARDS)))
        full, *turns = (random.random(4) < (0.5, 0.3, 0.3, 0.3)).tolist()
        frame, picture = random_frame(random, size_hw, name, matrix, full)
        picture = (picture.transpose(1, 0, 2) if turns[0] else picture)[:: 1 - 2 * turns[1], :: 1 - 2 * turns[2]]
        frames += YuvFrame(frame, Display(picture.shape[:2], *turns)), noise(20, 30)
        pictures += picture, noise(20, 30)
    for frame, picture, image in zip(frames, pictures, by_kernel(frames, (64, 96)), strict=True):
        error = np.abs(image.astype(int) - by_opencv(picture, (64, 96)))
        assert error.max() <= 1 and error.mean() < 0.02, frame.strides


def test_the_kernel_stretches_pixels_that_are_not_square(rig):
    frame, picture = random_frame(np.random.default_rng(0), (128, 100), "yuv420p", 1, False)
    (image,) = by_kernel([YuvFrame(frame, Display((128, 192)))], (64, 96))
    assert np.abs(image.astype(int) - cv2.resize(picture, (96, 64))).max() <= 1


def write_h264(path, count, pixels="yuv420p", codec="libx264"):
    """Its height is no whole number of macroblocks, as 1080 is not."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 25, {"bf": "0", "crf": "10", "preset": "veryfast"})
        encoder = stream.codec_context
        encoder.height, encoder.width, encoder.pix_fmt, encoder.colorspace = 360, 640, pixels, 1
        for seed in range(count):
            frame = av.VideoFrame.from_ndarray(scene(seed, (360, 640)).image, "bgr24")
            container.mux(stream.encode(frame.reformat(format=pixels, dst_colorspace=1)))
        container.mux(stream.encode(None))
    return path


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_h264(tmp_path_factory.mktemp("clip") / "clip.mp4", 10)


def assert_within_fp16_limits(found, expected):
    """By `verify`'s rule, though with no excuse for a box that NMS or the threshold nearly kept."""
    limits = LIMITS["fp16"]
    compared = [compare(*pair, Thresholds(), limits.margins, None) for pair in zip(expected, found, strict=True)]
    measured = list(checks(compared, limits))
    assert len(measured) == 5 and all(check.passed for check in measured), measured
    return measured


@pytest.mark.parametrize("sizes", [(720, 960, 960), (720, 720, 960), (288, 352, 384)], ids=str)
def test_on_photos_a_real_model_stays_within_fp16_limits_of_the_bgr_path(rig, corpus, tmp_path, sizes):
    height, width, shown_width = sizes
    photos = [cv2.imread(str(file)) for file in sorted(corpus.glob("coco/val/*.jpg"))[:12]]
    frames = []
    for photo in photos:
        frame = av.VideoFrame.from_ndarray(cv2.resize(photo, (width, height)), "bgr24")
        frames.append(pixels_of(frame.reformat(format="yuv420p", dst_colorspace=1), Display((height, shown_width))))
    model = Model(corpus_model(corpus, "yolov8n"), tmp_path / "model.onnx", size=(480, 640))
    batches, settings = model.on_gpu(rig), model.settings()
    found = [batches.submit([frame], settings).result()[0] for frame in frames]
    assert_within_fp16_limits(found, [batches.run(np.asarray(frame), settings) for frame in frames])


@with_models("dynamic")
def test_a_video_gives_its_pictures_boxes_and_no_frame_is_converted_unasked(rig, model, clip):
    with model.detector(rig) as detect:
        with mock.patch("trtyolo.media.yuv.to_bgr", side_effect=AssertionError):
            pairs = list(detect.stream(clip).with_frames())
        expected = detect([frame.image for frame, _ in pairs])
        assert_within_fp16_limits([found for _, found in pairs], expected)
        assert_same(detect(clip), [found for _, found in pairs])


@with_models("single", "dynamic")
def test_nvdec_gives_the_cpu_decoders_boxes_and_pictures(rig, model, clip):
    rig.supply_pictures(clip)
    with model.detector(rig) as detect:
        expected = list(detect.stream(clip).with_frames())
        assert_same(list(detect.stream(clip, decoder="nvdec")), [found for _, found in expected])
        pairs = list(detect.stream(clip, decoder="nvdec").with_frames())
        for _ in detect.stream(clip, decoder="nvdec"):
            break
    for (frame, _), (on_cpu, _) in zip(pairs, expected, strict=True):  # They outlive their decoder and Detector.
        assert frame.pixels.address and frame.time == on_cpu.time
        assert np.abs(frame.image.astype(int) - on_cpu.image).max() <= 4


@pytest.mark.parametrize("kind", [("yuv420p10le", "libx265"), ("yuv444p", "libx264")], ids=str)
def test_nvdec_is_an_error_where_it_cannot_work(rig, model, clip, tmp_path, kind):
    rig.supply_pictures(clip)
    with model.detector(rig) as detect:
        for source in write_h264(tmp_path / "v.mp4", 1, *kind), write_video(tmp_path / "v.avi", 1), 0:
            with pytest.raises(TrtyoloError, match=r"^NVDEC .* Use the cpu decoder"):
                next(detect.stream(source, decoder="nvdec"))
