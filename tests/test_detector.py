import asyncio
import pickle
from dataclasses import replace

import cv2
import numpy as np
import onnx
import pytest
from pycocotools import mask as coco_mask

import trtyolo
from tests import exports
from tests.support import assert_same, run_stock
from trtyolo import Detector, TrtyoloError
from trtyolo.core.letterbox import Letterbox
from trtyolo.core.masks import Masks
from trtyolo.demo import MODEL
from trtyolo.demo.scenes import scene
from trtyolo.detections import Detections
from trtyolo.families.export import read_export
from trtyolo.golden import decode_yolo_output
from trtyolo.media.records import as_record
from trtyolo.model.onnx_file import cpu_session
from trtyolo.model.options import Options
from trtyolo.model.preprocess import Preprocess

IMAGE = scene(0).image
CROWD = scene(1, count=150).image


@pytest.fixture(scope="module")
def detect():
    with Detector(MODEL, "cpu") as detector:
        yield detector


def golden(image, conf=0.25, iou=0.7, **options):
    return decode_yolo_output(run_stock(MODEL, image), image.shape, conf, iou, **options)


def test_the_demo_model_finds_what_was_drawn(detect):
    found, drawn = detect(IMAGE), scene(0)
    assert sorted(found.class_id) == sorted(drawn.class_id)
    assert np.abs(found.xyxy[:, None] - drawn.xyxy).max(axis=2).min(axis=0).max() < 8


@pytest.mark.parametrize("image", [IMAGE, CROWD], ids=["scene", "crowd"])
@pytest.mark.parametrize(
    "thresholds",
    [
        {},
        {"conf": 0.001},
        {"conf": 0.9},
        {"iou": 0.1},
        {"iou": 0.1, "agnostic": True},
        {"classes": [2, 4]},
        {"max_det": 3},
    ],
)
def test_thresholds_are_set_at_run_time(detect, image, thresholds):
    assert_same(detect(image, **thresholds), golden(image, **thresholds))


def test_more_detections_than_the_graph_has_rows_are_finished_on_the_host():
    found = Detector(MODEL, "cpu", max_det=20, top_k=1024)(CROWD, max_det=500)
    assert found.host_finished and len(found) > 100
    assert_same(found, golden(CROWD, max_det=500))


def test_classes_go_by_name_or_id(detect):
    assert_same(detect(CROWD, classes=["cube", "4"]), golden(CROWD, classes=[2, 4]))
    assert set(detect(CROWD, classes="red ball").class_name) == {"red ball"}
    assert len(detect(CROWD, classes=[])) == 0


@pytest.mark.parametrize("bad", [{"conf": 25}, {"conf": "high"}, {"iou": [1]}, {"max_det": 0}, {"classes": "cat"}])
def test_a_bad_threshold_is_refused(detect, bad):
    with pytest.raises(TrtyoloError, match=r"Give a"):
        detect(IMAGE, **bad)


@pytest.mark.parametrize("batch", [1, 4, "1:2:3", "2:2:8"])
def test_an_images_boxes_depend_on_neither_its_slot_nor_its_neighbours(batch):
    sizes = (480, 640), (200, 900), (700, 301), (64, 64), (320, 320)
    images = [CROWD, *(scene(seed, size).image for seed, size in enumerate(sizes))]
    images += [np.zeros((1, 1, 3), np.uint8), cv2.resize(IMAGE, (8000, 20)), IMAGE[::-1, ::-2, ::-1]]
    detector = Detector(MODEL, "cpu", batch=batch)
    for order in images, images[::-1], []:
        for found, image in zip(detector(order), order, strict=True):
            assert_same(found, golden(np.ascontiguousarray(image)), px=0.1)


def test_a_folder_or_glob_gives_a_list(detect, tmp_path):
    for name, image in {"a.png": IMAGE, "b.png": CROWD}.items():
        cv2.imwrite(str(tmp_path / name), image)
    for source in tmp_path, f"{tmp_path}/*.png":
        assert [len(found) for found in detect(source)] == [len(golden(IMAGE)), len(golden(CROWD))]


def test_a_submission_can_be_waited_for_or_awaited(detect):
    async def awaited():
        return await detect.submit(IMAGE)

    assert_same(detect.submit(IMAGE).result(), golden(IMAGE))
    assert_same(asyncio.run(awaited()), golden(IMAGE))


def test_results_are_the_callers_own_and_can_be_sliced(detect):
    first = detect(IMAGE)
    first.xyxy[:] = 0
    found = pickle.loads(pickle.dumps(detect(IMAGE)))
    assert_same(found, golden(IMAGE))
    assert_same(found[found.confidence > 0.95], golden(IMAGE, 0.95))
    assert (len(found[0]), len(found[:3]), len(list(found))) == (1, 3, len(found))


def test_use_after_close_is_an_error():
    with Detector(MODEL, "cpu") as detector:
        pass
    with pytest.raises(TrtyoloError, match="closed"):
        detector(IMAGE)


@pytest.mark.parametrize("size_hw", [(97, 131), (970, 1310)])
def test_masks_are_made_only_when_read_and_are_written_as_coco_rle(tmp_path, monkeypatch, size_hw):
    detector = Detector(exports.anchor_based(tmp_path / "m.onnx", masks=8), "cpu")
    with monkeypatch.context() as patch:
        patch.delattr(Masks, "full")
        found = detector(cv2.resize(IMAGE[:97, :131], size_hw[::-1]), max_det=20)
        written = as_record(found)["mask_rle"]
    assert found.mask.shape == (len(found), *size_hw) and len(found) > 10
    for mask, rle in zip(found.mask, written, strict=True):
        assert coco_mask.encode(np.asfortranarray(mask, np.uint8))["counts"].decode() == rle["counts"]


@pytest.mark.parametrize(
    "wrong",
    [
        {"xyxy": np.zeros((2, 4))},
        {"xyxy": np.zeros((3, 5))},
        {"confidence": np.zeros(1)},
        {"class_id": np.zeros(7, int)},
        {"keypoints": np.zeros((2, 17, 3))},
        {"xywhr": np.zeros((3, 4))},
        {"masks": Masks(np.zeros((1, 2, 2)), np.zeros((1, 1)), np.zeros((1, 4), int), Letterbox.fit((9, 9), (32, 32)))},
    ],
)
def test_columns_that_do_not_fit_each_other_are_refused(wrong):
    columns = {"xyxy": np.zeros((3, 4)), "confidence": np.zeros(3), "class_id": np.zeros(3, int), "image_hw": (9, 9)}
    assert len(Detections(**columns, keypoints=np.zeros((3, 17, 3)), xywhr=np.zeros((3, 5)))) == 3
    with pytest.raises(TrtyoloError, match=r"has shape .* detections need"):
        Detections(**columns | wrong)


def test_a_failure_of_onnx_runtime_blames_whoever_made_the_graph(tmp_path):
    trtyolo.convert(MODEL, tmp_path / "converted.onnx")
    for path, label, cure in [
        (MODEL, "m.onnx", "Export it again"),
        (tmp_path / "converted.onnx", "m.onnx", "Convert it again"),
        (MODEL, None, "report this"),
    ]:
        model = onnx.load(path)
        with pytest.raises(TrtyoloError, match=f"(?s)cannot run.*{cure}"):
            cpu_session(model, label).run(None, {})
        model.graph.node[3].op_type = "Wobble"
        with pytest.raises(TrtyoloError, match=f"(?s)cannot load.*{cure}"):
            cpu_session(model, label)


def test_the_graph_and_the_host_follow_the_preprocessing_in_the_description(tmp_path):
    other = Preprocess(pad=0, channels="bgr", mean=(10, 20, 30), scale=(200, 200, 200))
    export = read_export(onnx.load(MODEL), "m.onnx", Options())
    image = np.pad(IMAGE[:200, :320], ((60, 60), (0, 0), (0, 0)))
    blob = ((image - np.float32([10, 20, 30])) / 200).transpose(2, 0, 1)[None]
    wanted = decode_yolo_output(cpu_session(export.model).run(None, {"images": blob}), (200, 320))
    assert len(wanted)
    for classic in False, True:
        onnx.save(export.convert(replace(export.plan(Options(classic=classic)), preprocess=other)), tmp_path / "m.onnx")
        assert_same(Detector(tmp_path / "m.onnx", "cpu")(IMAGE[:200, :320]), wanted)
