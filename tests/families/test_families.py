"""Other projects' heads, as tiny exports and as trained models."""

import re
from functools import partial

import cv2
import numpy as np
import onnx
import pytest

import trtyolo
from tests import exports
from tests.exports import ANCHORS, SIZE, Sketch
from tests.families.own import PICTURES, answer, corners, detect, run
from tests.support import assert_same, oracle
from trtyolo import Detector, TrtyoloError
from trtyolo.demo.scenes import scene
from trtyolo.golden import decode_yolo_output
from trtyolo.model.preprocess import Preprocess


def _with_objectness(table):
    return answer(corners(table), table[:, 4:5] * table[:, 5:])


def _landmarks(table):
    return answer(corners(table), table[:, 4:5] * table[:, 15:], table[:, 5:15])


BYTES = {"channels": "bgr", "white": 255}
FACE = {"family": "yolov5-face", "anchors": ANCHORS}
# The export and its options; then its twin that decodes, how that is fed, and how it is read.
FAMILIES = {
    **{
        f"yolox {ending}": (
            partial(exports.yolox, ending=ending),
            {},
            partial(exports.yolox, ending="decoded"),
            BYTES,
            _with_objectness,
        )
        for ending in ("raw", "decoded", "logits")
    },
    "yolov6": (partial(exports.seventeen_bins, ending="v6"), {}, None, {}, _with_objectness),
    "yolo-nas": (exports.seventeen_bins, {}, None, {}, answer),
    "yolo-world": (partial(exports.seventeen_bins, embeddings=True), {}, None, {}, answer),
    "darknet": (partial(exports.anchored, formula="darknet"), {}, None, {}, _with_objectness),
    "face": (partial(exports.anchored, formula="face"), {}, None, {}, _landmarks),
    "raw face": (
        partial(exports.anchored, formula="face", decoded=False),
        FACE,
        partial(exports.anchored, formula="face"),
        {},
        _landmarks,
    ),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_gives_its_own_answer_at_every_precision(tmp_path, name):
    make, options, twin, feed, read = FAMILIES[name]
    path, decoded = make(tmp_path / "stock.onnx"), (twin or make)(tmp_path / "twin.onnx")
    for picture, found in zip(PICTURES, detect(path, batch=2, **options), strict=True):
        assert len(found) > 2
        assert_same(found, read(*run(decoded, picture, **feed)))
    pictures = [scene(seed, (70, 200), count=4).image for seed in range(8)]
    for precision, calibrate in ("fp32", None), ("fp16", None), ("int8", pictures):
        trtyolo.convert(path, tmp_path / f"{precision}.onnx", precision=precision, calibrate=calibrate, **options)
    candidates = [tmp_path / f"{precision}.onnx" for precision in ("fp32", "fp16", "int8")]
    verdicts = trtyolo.verify(path, candidates, pictures, min_images=1, min_boxes=1, **options).verdicts
    assert verdicts[0].passed and verdicts[0].stock_boxes, verdicts[0].failures
    # Random weights give ties and no margin, so for the others it is the typical box that is judged.
    assert all(verdict.checks[name].passed for verdict in verdicts for name in ("box drift", "score drift"))


def test_yolox_is_padded_at_the_right_and_bottom_with_its_sides_truncated(tmp_path):
    path, picture = exports.yolox(tmp_path / "stock.onnx", "decoded"), scene(3, (101, 300), count=4).image
    boxed, ratio = np.full((*SIZE, 3), 114, np.uint8), 128 / 300
    boxed[:43] = cv2.resize(picture, (128, 43))
    table = run(path, boxed, **BYTES)[0]
    wanted = _with_objectness(table)
    wanted["xyxy"] = (wanted["xyxy"] / ratio).clip(0, [300, 101] * 2)
    assert_same(detect(path, [picture])[0], wanted)
    for ending in "raw", "logits":
        raw = run(exports.yolox(tmp_path / "raw.onnx", ending), boxed, **BYTES)[0]
        assert_same(decode_yolo_output(raw, picture.shape, layout="yolox", input_shape=SIZE), wanted)


def test_the_golden_decoder_reads_corners_and_landmarks(tmp_path):
    outputs = run(exports.seventeen_bins(tmp_path / "nas.onnx"), PICTURES[0])
    assert_same(
        decode_yolo_output([one[None] for one in outputs], SIZE, layout="corners", input_shape=SIZE), answer(*outputs)
    )
    (table,) = run(exports.anchored(tmp_path / "face.onnx", "face"), PICTURES[0])
    assert_same(
        decode_yolo_output(table, SIZE, layout="landmarks", keypoint_shape=(5, 2), input_shape=SIZE), _landmarks(table)
    )


def test_raw_grids_that_could_be_darknets_need_their_family(tmp_path):
    path = exports.anchored(tmp_path / "stock.onnx", "darknet", decoded=False)
    with pytest.raises(TrtyoloError, match=r"Darknet.*--family yolov5"):
        detect(path, anchors=ANCHORS)


def test_raw_grids_with_landmarks_are_not_taken_for_classes(tmp_path):
    g = Sketch(exports.anchored(tmp_path / "stock.onnx", "face", decoded=False))
    for node in g.graph.nodes:
        node.op = node.op.replace("Leaky", "")
    with pytest.raises(TrtyoloError, match="--family yolov5-face"):
        detect(g.save(tmp_path / "relu.onnx", g.graph.outputs), anchors=ANCHORS)


def test_a_kept_decoding_refuses_another_size(tmp_path):
    with pytest.raises(TrtyoloError, match="its own decoding is kept"):
        detect(exports.anchored(tmp_path / "stock.onnx", "darknet"), size="64x64")


@pytest.mark.parametrize("name", ["yolox_nano", "v5lite-e-320"])
def test_trained_strangers_give_their_projects_answers(corpus, name):
    with Detector(corpus / "strangers" / f"{name}.onnx", "cpu") as detector:
        for image, record in oracle(corpus, name, 8):
            assert_same(detector(image), record)


def test_anchors_a_fifth_larger_than_the_usual_are_not_taken_for_them(corpus, monkeypatch):
    """To this model, anchors that are a sixth too small are what YOLOv5's are to YOLOv7."""
    monkeypatch.setattr("trtyolo.families.yolov5._USUAL_ANCHORS", tuple(np.ravel(ANCHORS) / 1.2))
    with pytest.raises(TrtyoloError, match="--anchors"):
        detect(corpus / "strangers" / "v5lite-e-320.onnx")


def test_a_detector_of_another_kind_is_refused_for_what_it_does(corpus):
    with pytest.raises(TrtyoloError, match=r"no decoded box.*Softmax"):
        detect(corpus / "strangers" / "yolo-fastestv2.onnx")


def test_verify_fails_a_model_that_is_fed_in_the_wrong_order(corpus, tmp_path):
    g = Sketch(corpus / "trained" / "yolov8n.onnx")
    first = next(node for node in g.graph.nodes if node.op == "Conv").inputs[1]
    first.values = first.values[:, ::-1].copy()  # Nothing in the file shows this.
    path, photos = g.save(tmp_path / "bgr.onnx", g.graph.outputs), sorted((corpus / "coco" / "val").iterdir())[:64]
    trtyolo.convert(path, tmp_path / "wrong.onnx")
    assert "--channels bgr" in trtyolo.verify(path, tmp_path / "wrong.onnx", photos).failures()
    trtyolo.convert(path, tmp_path / "right.onnx", channels="bgr")
    assert trtyolo.verify(path, tmp_path / "right.onnx", photos[:8], channels="bgr", min_images=1, min_boxes=1)
    assert not trtyolo.verify(path, tmp_path / "wrong.onnx", photos[:8], channels="bgr", min_images=1, min_boxes=1)


@pytest.mark.parametrize("name", ["yolov8n-pose", "yolo26n-seg"])
def test_keypoints_and_masks_are_read_from_undecoded_branches_and_flat_prototypes(corpus, tmp_path, name):
    model = onnx.shape_inference.infer_shapes(onnx.load(corpus / "trained" / f"{name}.onnx"))
    onnx.save(model, tmp_path / "shaped.onnx")
    g = Sketch(tmp_path / "shaped.onnx")
    last = [
        node.outputs[0] for node in g.graph.nodes if re.search(r"model\.2[23]/cv[234]\.\d/cv.\.\d\.2/Conv", node.name)
    ]
    assert len(last) == 9
    path = g.save(tmp_path / "raw.onnx", last + [g("Reshape", protos, [1, 32, -1]) for protos in g.graph.outputs[1:]])
    image, record = next((image, record) for image, record in oracle(corpus, name) if record["class_id"])
    assert_same(detect(path, [image])[0], record)
    trtyolo.convert(path, tmp_path / "converted.onnx")
    assert trtyolo.verify(path, tmp_path / "converted.onnx", [image], min_images=1, min_boxes=1)


@pytest.mark.parametrize("name", ["yolox raw", "face"])
def test_it_builds_and_its_rebuild_command_keeps_its_input(rtx, tmp_path, name):
    path = FAMILIES[name][0](tmp_path / "stock.onnx")
    given = {"channels": "rgb", "input_range": 1, "mean": (0.5, 0.4, 0.3), "resize": "stretch"}
    (engine,) = trtyolo.build(path, tmp_path / "m.engine", backend="rtx", target="sm89", **given)
    again = trtyolo.convert(path, tmp_path / "again.onnx", **engine.manifest.model.options().given())
    assert again.preprocess == engine.manifest.model.preprocess == Preprocess("stretch", mean=(127.5, 102, 76.5))


@pytest.mark.parametrize(("silu", "resize"), [(False, "centre"), (True, "letterbox")], ids=["yolo-nas", "yolov6"])
def test_heads_of_17_bins_that_give_corners_are_told_apart_by_their_activation(tmp_path, silu, resize):
    g = Sketch(exports.seventeen_bins(tmp_path / "plain.onnx"))
    feature = next(node for node in g.graph.nodes if node.op == "Tanh").outputs[0]

    def neck(x):
        x = g("ConvTranspose", x, np.eye(8).reshape(8, 8, 1, 1))
        return g("Mul", x, g("Sigmoid", x)) if silu else g("Relu", x)

    g.after(feature, neck)
    path = g.save(tmp_path / "stock.onnx", g.graph.outputs)
    assert trtyolo.convert(path, tmp_path / "converted.onnx").preprocess.resize == resize
