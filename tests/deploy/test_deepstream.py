"""DeepStream cannot run here. These feed the model as nvinfer's source does, from the configuration alone."""

import configparser
import json

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest

import trtyolo
from tests import exports
from tests.support import corpus_model
from trtyolo import Detector, TrtyoloError
from trtyolo.cli import run
from trtyolo.demo import MODEL
from trtyolo.demo.scenes import scene
from trtyolo.deploy.deepstream import write_deepstream


def as_nvinfer(folder, frames):
    """For each frame, rows of corners in its own pixels, a score and a class."""
    (config := configparser.ConfigParser()).read(folder / "config_infer.txt")
    setting = config["property"]
    session = onnxruntime.InferenceSession(folder / setting["onnx-file"])
    (entry,), (height, width) = session.get_inputs(), frames[0].shape[:2]
    room = size = np.array(entry.shape[:1:-1])
    if setting.getboolean("maintain-aspect-ratio"):
        size = (min(room / [width, height]) * np.array([width, height])).astype(int)
    left, top = offset = (room - size) // 2 * setting.getboolean("symmetric-padding")
    batch = np.zeros((len(frames), *room[::-1], 3), np.float32)  # It pads with black.
    batch[:, top : top + size[1], left : left + size[0]] = [cv2.resize(frame, size) for frame in frames]
    batch = batch[..., :: 1 if setting.getint("model-color-format") else -1] - np.float32(setting["offsets"].split(";"))
    outputs = session.run(None, {entry.name: batch.transpose(0, 3, 1, 2) * np.float32(setting["net-scale-factor"])})
    assert [output.dtype for output in outputs] == [np.int32, np.float32, np.float32, np.float32]
    for (count,), xyxy, scores, classes in zip(*outputs, strict=True):
        assert (scores[:count] >= config["class-attrs-all"].getfloat("pre-cluster-threshold")).all()
        corners = (xyxy.reshape(-1, 2) - offset) * [width, height] / size
        yield np.column_stack([corners.clip(0, [width, height]).reshape(-1, 4), scores, classes])[:count]


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda _: MODEL, {}),
        (lambda _: MODEL, {"fit": "16:9", "conf": 0.1}),
        (lambda _: MODEL, {"resize": "stretch", "channels": "bgr"}),
        (exports.anchor_free, {"input_range": 255, "mean": (9, 20, 31), "std": (200, 200, 200)}),
        (exports.yolox, {}),
    ],
)
@pytest.mark.parametrize("shape", [(360, 640), (480, 240)])
def test_fed_by_its_configuration_the_model_gives_the_detectors_boxes(tmp_path, make, options, shape):
    stock, frames = make(tmp_path / "m.onnx"), [scene(seed, shape).image for seed in range(2)]
    write_deepstream(stock, tmp_path, precision="fp32", **options)
    detect = Detector(stock, "cpu", **{name: value for name, value in options.items() if name != "conf"})
    for rows, found in zip(
        as_nvinfer(tmp_path, frames), detect(frames, conf=options.get("conf"), max_det=200), strict=True
    ):
        assert len(found) and len(rows) == len(found)
        wanted = np.column_stack([found.xyxy, 100 * found.confidence, found.class_id])
        assert np.abs(wanted[:, None] - rows * [1, 1, 1, 1, 100, 1]).max(axis=2).min(axis=1).max() < 0.1


def test_verify_accepts_the_model_and_tensorrt_rtx_builds_it(rtx, tmp_path):
    from scripts.count_kernels import count_work

    written = write_deepstream(MODEL, tmp_path, fit="16:9", conf=0.4, iou=0.5)
    result = trtyolo.verify(MODEL, written.model, [scene(seed, (360, 640)).image for seed in range(40)])
    assert result and (result.verdicts[0].precision, result.verdicts[0].conf, result.verdicts[0].iou) == (
        "fp16",
        0.4,
        0.5,
    )
    model = onnx.load(written.model)
    for tensor in *model.graph.input, *model.graph.output:
        tensor.type.tensor_type.shape.dim[0].dim_value = 1
    assert count_work(model)["strided"] == 0


def test_another_model_gets_another_name_so_that_no_stale_engine_is_loaded(tmp_path):
    first, again, other = (write_deepstream(MODEL, tmp_path, batch=4, iou=iou) for iou in (0.7, 0.7, 0.5))
    assert first.model == again.model != other.model
    assert sorted(tmp_path.iterdir()) == [other.config, other.labels, other.model]
    assert f"model-engine-file={other.model.name}_b4_gpu0_fp32.engine\n" in other.config.read_text()


def test_each_class_keeps_its_line_whatever_its_name(tmp_path):
    model = onnx.load(MODEL)
    onnx.helper.set_model_props(model, {"names": json.dumps(["a;b", "", "two\nlines", "\u732b", "[x]", " "])})
    onnx.save(model, tmp_path / "a\nb=c.onnx")
    assert run(["deepstream", str(tmp_path / "a\nb=c.onnx"), "-o", str(tmp_path / "out")]) == 0
    assert (tmp_path / "out" / "labels.txt").read_text("utf-8").splitlines() == [
        "a,b",
        "1",
        "two lines",
        "\u732b",
        "[x]",
        "5",
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fit": "any"}, "runs at one size"),
        ({"max_det": 300}, "keeps 200 objects"),
        ({"input_range": 1, "std": (0.2, 0.3, 0.4)}, "one factor for all"),
        ({"batch": 0}, "batch is 0"),
    ],
)
def test_what_nvinfer_cannot_do_is_refused(tmp_path, options, message):
    with pytest.raises(TrtyoloError, match=message):
        write_deepstream(MODEL, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_task_that_the_parser_cannot_hold_is_refused(corpus, tmp_path):
    with pytest.raises(TrtyoloError, match="takes only boxes"):
        write_deepstream(corpus_model(corpus, "v8_seg"), tmp_path)
