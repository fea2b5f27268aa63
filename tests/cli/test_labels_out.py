"""`predict --coco` and `--yolo`, read back by pycocotools and by `--labels`."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import yaml
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tests.support import corpus_model, oracle
from tests.videos import encode
from trtyolo import Detector
from trtyolo.cli import run
from trtyolo.demo import MODEL
from trtyolo.demo.scenes import scene
from trtyolo.detections import corners
from trtyolo.parity.labels import read_labels
from trtyolo.writers.yolo import mask_outline


def predict(model, *sources):
    assert (
        run(["predict", *map(str, (model, *sources)), "--coco", "c.json", "--yolo", "labels", "--device", "cpu"]) == 0
    )
    return COCO("c.json")


@pytest.mark.parametrize("name", ["yolov8n", "yolo26n-seg", "yolov8n-pose", "v8_obb"])
def test_each_task_is_read_back(corpus, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    photos = [image for image, found in oracle(corpus, name, 12) if found["class_id"]][:2]
    photos.append(np.zeros((99, 99, 3), np.uint8))
    files = [tmp_path / "images" / path for path in ("a/1.png", "b/1.png", "a/blank.png")]
    for file, photo in zip(files, photos, strict=True):
        file.parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(file), photo)
    coco, detect = predict(corpus_model(corpus, name), "images/**"), Detector(corpus_model(corpus, name), "cpu")
    read = [read_labels(labels, files, detect.class_names) for labels in ("c.json", "labels", "labels/data.yaml")]
    ids = {entry["file_name"]: entry["id"] for entry in coco.imgs.values()}
    for file, found, *truths in zip(files, detect(files), *read, strict=True):
        rows = coco.imgToAnns[ids[f"{file.parent.name}/{file.name}"]]
        text = Path("labels", file.parent.name, f"{file.stem}.txt").read_text()
        lines = [np.array(line.split(), float) for line in text.splitlines()]
        size = np.array(found.image_hw[::-1])
        assert [coco.cats[row["category_id"]]["name"] for row in rows] == found.class_name
        np.testing.assert_allclose([row["score"] for row in rows], found.confidence, atol=1e-5)
        for truth in truths if found.masks is None else truths[:1]:
            assert truth.class_id.tolist() == found.class_id.tolist()
            np.testing.assert_allclose(truth.in_pixels(found.image_hw, "").xyxy, found.xyxy, atol=0.01)
        for index, (row, line) in enumerate(zip(rows, lines, strict=True)):
            if found.masks is not None:
                np.testing.assert_array_equal(coco.annToMask(row), found.mask[index])
                outline = (line[1:].reshape(-1, 2) * size).astype(np.int32)
                filled = cv2.fillPoly(np.zeros(found.image_hw, np.uint8), [outline], 1) > 0
                assert (filled & found.mask[index]).sum() > 0.95 * (filled | found.mask[index]).sum()
            if found.keypoints is not None:
                for points in np.reshape(row["keypoints"], (-1, 3)), line[5:].reshape(-1, 3) * [*size, 1]:
                    np.testing.assert_allclose(points[:, :2], found.keypoints[index, :, :2], atol=0.01)
                    assert (points[:, 2] > 0).tolist() == (found.keypoints[index, :, 2] >= 0.5).tolist()
            if found.xywhr is not None:
                outline = corners(found.xywhr)[index]
                np.testing.assert_allclose(np.reshape(row["segmentation"], (4, 2)), outline, atol=0.01)
                np.testing.assert_allclose(line[1:].reshape(4, 2) * size, outline.clip(0, size), atol=0.01)


def test_cocos_own_labels_can_score_the_file(corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ours = predict(corpus_model(corpus, "yolov8n"), *sorted((corpus / "coco" / "val").iterdir())[:6])
    truth = COCO(corpus / "coco" / "val.json")
    scoring = COCOeval(truth, truth.loadRes(ours.dataset["annotations"]), "bbox")
    scoring.params.imgIds = ours.getImgIds()
    scoring.evaluate(), scoring.accumulate(), scoring.summarize()
    assert scoring.stats[1] > 0.4


def test_frames_of_video_and_odd_names_are_kept_apart_and_as_text(tmp_path, monkeypatch):
    import onnx

    monkeypatch.chdir(tmp_path)
    names, model = ["no", "a: b", "#c", "'", "\u732b", "1.0"], onnx.load(MODEL)
    onnx.helper.set_model_props(model, {"names": json.dumps(names)})
    onnx.save(model, "m.onnx")
    encode(Path("v.mp4"), [scene(0).image] * 2)
    cv2.imwrite("v.jpg", scene(1).image)
    for _ in range(2):
        coco = predict("m.onnx", "v.jpg", "v.mp4", "v.jpg")
    assert [(one["file_name"], one.get("frame")) for one in coco.imgs.values()] == [
        ("v.jpg", None),
        ("v.mp4", 0),
        ("v.mp4", 1),
    ]
    assert sorted(map(str, Path("labels").rglob("*.txt"))) == [
        *(f"labels/v.mp4.frames/00000{i}.txt" for i in "01"),
        "labels/v.txt",
    ]
    assert list(yaml.safe_load(Path("labels/data.yaml").read_text())["names"].values()) == names
    shutil.copyfile("v.jpg", "v.png")
    assert run(["predict", "m.onnx", "v.jpg", "v.png", "--yolo", "labels"]) == 2  # The format cannot tell them apart.


@pytest.mark.parametrize("seed", range(10))
def test_an_outline_fills_to_its_mask_with_every_piece_and_hole(seed):
    mask = cv2.resize(np.random.default_rng(seed).random((7, 7)), (200, 200), interpolation=cv2.INTER_CUBIC) > 0.5
    filled = cv2.fillPoly(np.zeros(mask.shape, np.uint8), [mask_outline(mask)], 1) > 0
    assert filled[mask].all() and (filled & ~mask).sum() < 0.02 * mask.sum()
