"""An export's own answer: fed as the test says, run whole, and read by the plainest NumPy."""

import cv2
import numpy as np
import onnxruntime

from tests.exports import SIZE
from trtyolo import Detector
from trtyolo.demo.scenes import scene

PICTURES = [scene(seed, SIZE, count=4).image for seed in range(2)]
RGB = {"channels": "rgb", "white": 1, "dtype": np.float32, "channels_last": False}


def run(path, image, channels="rgb", white=1, dtype=np.float32, channels_last=False):
    pixels = (image[..., ::-1] if channels == "rgb" else image) * (white / 255)
    blob = (pixels if channels_last else pixels.transpose(2, 0, 1))[None]
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    blob = np.ascontiguousarray(blob.round() if dtype == np.uint8 else blob, dtype)
    return [output[0] for output in session.run(None, {session.get_inputs()[0].name: blob})]


def corners(xywh):
    return np.hstack([xywh[:, :2] - xywh[:, 2:4] / 2, xywh[:, :2] + xywh[:, 2:4] / 2])


def answer(xyxy, scores, keypoints=None, conf=0.25):
    """As a record for `assert_same`, by OpenCV's NMS."""
    best, ids = scores.max(axis=1), scores.argmax(axis=1)
    boxes = np.hstack([xyxy[:, :2], xyxy[:, 2:] - xyxy[:, :2]]).astype(float)
    kept = np.array(cv2.dnn.NMSBoxesBatched(boxes.tolist(), best.tolist(), ids.tolist(), conf, 0.7), int)[:300]
    record = {"xyxy": xyxy[kept].clip(0, SIZE[::-1] * 2), "confidence": best[kept], "class_id": ids[kept]}
    if keypoints is not None:
        points = keypoints[kept].reshape(len(kept), -1, 2).clip(0, SIZE[::-1])
        record["keypoints"] = np.dstack([points, np.ones(points.shape[:2])])
    return record


def detect(path, images=PICTURES, **options):
    with Detector(path, "cpu", **options) as detector:
        return detector(list(images))
