"""YOLO text labels: a file a picture and a line an object, in fractions of the picture, with a dataset YAML."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import yaml

from trtyolo.core.drawing import VISIBLE
from trtyolo.core.files import atomic_write, read_file, write_together
from trtyolo.core.outputs import Kind, marked
from trtyolo.core.types import Array
from trtyolo.detections import Detections, corners
from trtyolo.media.frames import Frame
from trtyolo.writers.names import Place

_HEADING = "# Model-labelled by trtyolo\n"
_DATASET = marked("a dataset YAML", rb"\A" + _HEADING.strip().encode())
_DIGITS = 7
"""One more than labelling tools write, so a file that has been corrected in one is no longer taken for ours."""
_OUR_LINES = re.compile(rb"(\d+( [01]\.\d{%d}| [02])+\r?\n)+" % _DIGITS)


class YoloFolder:
    def __init__(self, folder: Path, places: Mapping[str, Place], images: Path | None) -> None:
        """`images` is the folder that the pictures' places start from."""
        self._folder, self._places, self._images = folder, places, images
        self._dataset, self._started = folder / "data.yaml", False

    def outputs(self) -> Iterator[tuple[Path, Kind]]:
        is_ours = self._dataset.is_file() and _DATASET.recognises(self._dataset)
        labels = Kind("a file of labels", lambda path: is_ours and _OUR_LINES.fullmatch(read_file(path, "labels")))
        yield self._dataset, _DATASET
        for place in dict.fromkeys(self._places.values()):
            frames = (self._folder / place.path).with_name(f"{place.path.name}.frames")
            yield from (
                (path, labels) for path in ([self._path(place, 0)] if place.frames == 1 else frames.glob("*.txt"))
            )

    def write(self, frame: Frame, found: Detections) -> None:
        if not self._started:
            self._write_dataset(found)
            self._started = True
        with atomic_write(self._path(self._places[str(frame.source)], frame.index)) as file:
            file.write("".join(_line(found, index) for index in range(len(found))).encode())

    def close(self) -> None:
        """Each file was whole when it was written."""

    def _path(self, place: Place, frame: int) -> Path:
        path = self._folder / place.path
        return path.with_suffix(".txt") if place.frames == 1 else Path(f"{path}.frames", f"{frame:06}.txt")

    def _write_dataset(self, found: Detections) -> None:
        dataset: dict[str, Any] = dict.fromkeys(["train", "val"], str(self._images)) if self._images else {}
        dataset["names"] = dict(enumerate(found.class_names))
        if found.keypoints is not None:
            dataset["kpt_shape"] = [found.keypoints.shape[1], 3]
        write_together({self._dataset: (_HEADING + yaml.safe_dump(dataset, sort_keys=False)).encode()})


def _line(found: Detections, index: int) -> str:
    def fractions(points_xy: Array) -> str:
        values = np.clip(np.reshape(points_xy, (-1, 2)) / np.array(found.image_hw[::-1], float), 0, 1) + 0.0
        return "".join(f" {value:.{_DIGITS}f}" for value in values.ravel().tolist())

    if found.masks is not None:
        shape = fractions(mask_outline(found.masks.window(index)) + found.masks.windows[index, :2] + 0.5)
    elif found.xywhr is not None:
        shape = fractions(corners(found.xywhr[index : index + 1]))
    else:
        first, second = found.xyxy[index].astype(float).reshape(2, 2)
        shape = fractions(np.array([(first + second) / 2, second - first]))
    if found.keypoints is not None:
        shape += "".join(f"{fractions(point[:2])} {2 * (point[2] >= VISIBLE)}" for point in found.keypoints[index])
    return f"{found.class_id[index]}{shape}\n"


def mask_outline(mask: Array) -> Array:
    """[n, 2] pixels. An object has one polygon, so further pieces and holes join it by a line there and back."""
    contours, _ = cv2.findContours(mask.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    outline, *others = sorted((contour[:, 0] for contour in contours), key=len, reverse=True)
    for other in others:
        here = int(np.abs(outline - other[0]).sum(axis=1).argmin())
        there = int(np.abs(other - outline[here]).sum(axis=1).argmin())
        outline = np.vstack([outline[: here + 1], other[there:], other[: there + 1], outline[here:]])
    return np.resize(outline, (max(len(outline), 3), 2))
