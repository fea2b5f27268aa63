"""A COCO dataset whose annotations are the detections, each with its score."""

import re
from collections.abc import Mapping
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any

from trtyolo.core.drawing import VISIBLE
from trtyolo.core.files import GrowingFile
from trtyolo.core.outputs import Kind, marked
from trtyolo.detections import Detections, corners
from trtyolo.media.frames import Frame
from trtyolo.media.records import as_json, coco_rle
from trtyolo.parity.labels.categories import COCO_IDS
from trtyolo.writers.names import Place

_START = b'{"info":{"description":"Model-labelled by trtyolo"},"licenses":[],\n"annotations":['
COCO = marked("a COCO file", rb"\A" + re.escape(_START.partition(b"}")[0]))


class CocoFile:
    """Annotations go to a draft as they come. It takes the file's place once the pictures have been listed."""

    def __init__(self, path: Path, places: Mapping[str, Place]) -> None:
        self._path, self._places = path, places
        stems = {source: place.path.stem for source, place in places.items() if place.frames == 1}
        # COCO's own files are named by their ids, so that its labels can score these.
        numbers = {source: int(stem) for source, stem in stems.items() if re.fullmatch("[0-9]{1,15}", stem)}
        self._numbers = numbers if len(set(numbers.values())) == len(places) else {}
        self._file: GrowingFile | None = None
        self._images: dict[tuple[str, int], dict[str, Any]] = {}
        self._categories: list[dict[str, Any]] = []
        self._count = 0

    def outputs(self) -> list[tuple[Path, Kind]]:
        return [(self._path, COCO)]

    def write(self, frame: Frame, found: Detections) -> None:
        source, (height, width) = str(frame.source), found.image_hw
        place = self._places[source]
        if (key := (source, 0 if place.frames == 1 else frame.index)) in self._images:  # It was given twice.
            return
        if self._file is None:
            self._file, self._categories = GrowingFile(self._path), _categories(found)
            self._file.write(_START)
        image = {"id": self._numbers.get(source, len(self._images) + 1), "file_name": place.path.as_posix()}
        self._images[key] = (
            image | {"width": width, "height": height} | ({} if place.frames == 1 else {"frame": frame.index})
        )
        for index, class_id in enumerate(found.class_id.tolist()):
            ids = {"id": self._count + 1, "image_id": image["id"], "category_id": self._categories[class_id]["id"]}
            self._file.write(b"," * bool(self._count) + b"\n" + as_json(ids | _annotation(found, index)))
            self._count += 1

    def close(self) -> None:
        if self._file:
            with closing(self._file):
                images, categories = as_json(list(self._images.values())), as_json(self._categories)
                self._file.write(b'\n],"images":%s,\n"categories":%s}\n' % (images, categories))
                self._file.keep()


def _categories(found: Detections) -> list[dict[str, Any]]:
    """Numbered from 1, or for COCO's own 80 classes as COCO numbers them."""
    names = list(found.class_names)
    is_coco = len(names) == len(COCO_IDS) and (names[0], names[-1]) == ("person", "toothbrush")
    points = (
        {}
        if found.keypoints is None
        else {"keypoints": list(map(str, range(found.keypoints.shape[1]))), "skeleton": []}
    )
    ids = COCO_IDS if is_coco else range(1, len(names) + 1)
    return [{"id": key, "name": name, **points} for key, name in zip(ids, names, strict=True)]


def _annotation(found: Detections, index: int) -> dict[str, Any]:
    x1, y1, x2, y2 = found.xyxy[index].tolist()
    box = [round(value, 3) for value in (x1, y1, x2 - x1, y2 - y1)]
    area, score = (x2 - x1) * (y2 - y1), round(float(found.confidence[index]), 6)
    more: dict[str, Any] = {}
    if found.masks is not None:
        area, more = int(found.masks.window(index).sum()), {"segmentation": coco_rle(found.masks, index)}
    if found.xywhr is not None:  # COCO has no rotated box, but has polygons.
        outline = corners(found.xywhr[index : index + 1]).astype(float).round(3)
        area, more = float(found.xywhr[index, 2:4].prod()), {"segmentation": outline.reshape(1, -1).tolist()}
    if found.keypoints is not None:
        points = [(round(x, 3), round(y, 3), 2 * (v >= VISIBLE)) for x, y, v in found.keypoints[index].tolist()]
        more = {"keypoints": list(chain.from_iterable(points)), "num_keypoints": sum(bool(v) for *_, v in points)}
    if found.track_id is not None:
        more["track_id"] = int(found.track_id[index])
    return {"bbox": box, "area": round(area, 3), "iscrowd": 0, "score": score, **more}
