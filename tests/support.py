"""What many tests share: running a stock model as its users would, comparing results, and capping a fuzzer."""

import json
import subprocess
import sys
from functools import cache

import cv2
import numpy as np
import onnxruntime
import pytest
from pycocotools import mask as coco_mask

from tests.conftest import ROOT
from trtyolo.core.letterbox import Letterbox


@cache
def _session(path):
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])


def run_stock(path, image, size_hw=None):
    """The untouched model's outputs for one BGR image."""
    session = _session(str(path))
    (entry,) = session.get_inputs()
    boxed = Letterbox.fit(image.shape[:2], size_hw or tuple(entry.shape[2:])).apply(image)
    blob = np.ascontiguousarray(boxed[None, ..., ::-1].transpose(0, 3, 1, 2)) / np.float32(255)
    batch = entry.shape[0] if isinstance(entry.shape[0], int) else 1
    return [output[:1] for output in session.run(None, {entry.name: blob.repeat(batch, axis=0)})]


def assert_same(found, wanted, px=0.01, score=1e-4):
    """The same detections, in any order among near ties. `wanted` is `Detections` or an oracle's record."""
    get = wanted.get if isinstance(wanted, dict) else lambda name: getattr(wanted, name)
    assert len(found) == len(get("class_id"))
    assert (np.diff(found.confidence) <= 0).all()
    if not len(found):
        return
    geometry = "xyxy" if get("xywhr") is None else "xywhr"
    distance = np.abs(getattr(found, geometry)[:, None] - np.array(get(geometry))).max(axis=2)
    unlike = np.abs(found.confidence[:, None] - get("confidence")) > score
    distance[unlike | (found.class_id[:, None] != get("class_id"))] = np.inf
    assert max(distance.min(axis=0).max(), distance.min(axis=1).max()) <= px
    partner = distance.argmin(axis=1)
    if get("keypoints") is not None:
        error = np.abs(found.keypoints - np.array(get("keypoints"))[partner])
        assert error[..., :2].max() <= px and error[..., 2].max() <= max(score, 1e-3)
    if found.mask is not None:
        masks = [coco_mask.decode(rle) > 0 for rle in get("mask_rle")] if isinstance(wanted, dict) else wanted.mask
        for mine, index in zip(found.mask, partner, strict=True):
            assert (mine & masks[index]).sum() >= 0.95 * (mine | masks[index]).sum() > 0


def oracle(corpus, name, limit=None):
    """Pairs of a COCO photo and what Ultralytics found in it."""
    expected = json.loads((corpus / "expected" / f"{name}.json").read_text())
    for file, record in list(expected.items())[:limit]:
        yield cv2.imread(str(corpus / "coco" / "val" / file)), record


def corpus_model(corpus, name):
    return next(corpus.glob(f"*trained/{name}.onnx"))


def run_capped(function, folder, seconds):
    """What `function(folder)` prints, in a process with 3 GB. It should print each seed before it tries it."""
    if sys.platform != "linux":
        pytest.skip("needs Linux's cap on memory")
    script = (
        f"import pathlib, resource, sys, {function.__module__} as module\n"
        "resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))\n"
        f"module.{function.__name__}(pathlib.Path(sys.argv[1]))"
    )
    command = [sys.executable, "-u", "-c", script, folder]
    try:
        run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=seconds)
    except subprocess.TimeoutExpired as late:
        pytest.fail(f"Still running after {seconds} s: {(late.stdout or b'')[-40:]}")
    assert run.returncode == 0, run.stdout[-40:] + run.stderr[-3000:]
    return run.stdout
