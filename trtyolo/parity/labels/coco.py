"""Labels in one COCO JSON file, with boxes in pixels."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec

from trtyolo.core.files import read_text
from trtyolo.core.types import Size
from trtyolo.errors import TrtyoloError
from trtyolo.parity.labels.categories import map_categories
from trtyolo.parity.labels.truth import Truth, refuse_shared

_FARTHEST = 1e9
"""No picture has this many pixels to a side, and areas stay finite below it."""


class _Image(msgspec.Struct):
    id: int | str
    file_name: str
    height: int | None = None
    width: int | None = None

    @property
    def size_hw(self) -> Size | None:
        return (self.height, self.width) if self.height and self.width else None


class _Annotation(msgspec.Struct):
    image_id: int | str
    category_id: int
    bbox: tuple[float, float, float, float]
    iscrowd: bool | Annotated[float, msgspec.Meta(ge=0)] | None = None
    attributes: Any = None

    @property
    def xyxy(self) -> tuple[float, float, float, float]:
        """CVAT writes a rotated box as it was before its turn about the centre, with the degrees as an attribute."""
        x, y, width, height = self.bbox
        degrees = self.attributes.get("rotation") if isinstance(self.attributes, dict) else None
        if degrees and isinstance(degrees, int | float):
            cos, sin = (abs(ratio(math.radians(degrees % 360))) for ratio in (math.cos, math.sin))
            across, down = width * cos + height * sin, width * sin + height * cos
            x, y, width, height = x + (width - across) / 2, y + (height - down) / 2, across, down
        return x, y, x + width, y + height


class _Category(msgspec.Struct):
    id: int
    name: str


class _Coco(msgspec.Struct):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


def read_coco(path: Path, images: Sequence[Path], class_names: Sequence[str]) -> list[Truth]:
    coco = _parse(path)
    _check_ids(coco, path)
    _check_boxes(coco, path)
    used = {one.category_id for one in coco.annotations}
    ids = map_categories({one.id: one.name for one in coco.categories}, used, class_names, str(path)) if used else {}
    rows = defaultdict(list)
    for one in coco.annotations:
        if one.category_id in ids:
            rows[str(one.image_id)].append([*one.xyxy, ids[one.category_id], bool(one.iscrowd)])
    return [Truth.from_rows(path, rows[str(entry.id)], entry.size_hw) for entry in _entries(images, coco, path)]


def _parse(path: Path) -> _Coco:
    text = read_text(path, "label file")
    try:
        return msgspec.json.decode(text, type=_Coco, strict=False)
    except (msgspec.ValidationError, RecursionError) as error:
        raise TrtyoloError(
            f"{path} is not a COCO file: {error}. It needs images, annotations with boxes, and categories."
        ) from None
    except msgspec.DecodeError as error:
        place = re.search(r"\(byte (\d+)\)", str(error))  # A truncated file has none, and is wrong at its end.
        line = text.encode().count(b"\n", 0, int(place[1]) if place else None) + 1
        raise TrtyoloError(f"{path}, line {line}, is not valid JSON: {error}. Export the labels again.") from None


def _check_ids(coco: _Coco, path: Path) -> None:
    """An image's id is compared as text, since some tools write 7 in one place and "7" in the other."""
    images = _names_by_id([(str(one.id), one.file_name) for one in coco.images], "images", path)
    categories = _names_by_id([(str(one.id), one.name) for one in coco.categories], "categories", path)
    for index, one in enumerate(coco.annotations):
        if str(one.category_id) not in categories:
            raise _bad_annotation(path, index, f"category_id {one.category_id}, which is not in categories")
        if str(one.image_id) not in images:
            raise _bad_annotation(path, index, f"image_id {one.image_id}, which is not in images")


def _names_by_id(pairs: list[tuple[str, str]], what: str, path: Path) -> dict[str, str]:
    names: dict[str, str] = {}
    for key, name in pairs:
        if names.setdefault(key, name) != name:
            raise TrtyoloError(f"{path}: the {what} {names[key]!r} and {name!r} share the id {key}. Renumber one.")
    return names


def _check_boxes(coco: _Coco, path: Path) -> None:
    """Boxes in another convention would score zero for every model, and so hide any difference between them."""
    boxes = [one.bbox for one in coco.annotations]
    for index, box in enumerate(boxes):
        if not all(abs(value) < _FARTHEST for value in box) or min(box[2:]) < 0:
            raise _bad_annotation(path, index, f"the impossible bbox {list(box)}")
    cure = "Write each as [left, top, width, height] in pixels."
    if boxes and max(map(max, boxes)) < 2:
        raise TrtyoloError(f"{path} has boxes in fractions of the image, such as {list(boxes[0])}. {cure}")
    if all(x <= width and y <= height for x, y, width, height in boxes):
        sizes = {str(image.id): image.size_hw for image in coco.images}
        for one in coco.annotations:
            if (size_hw := sizes[str(one.image_id)]) and _fits_only_as_corners(one.bbox, size_hw):
                raise TrtyoloError(f"{path} has boxes given by two corners, such as {list(one.bbox)}. {cure}")


def _fits_only_as_corners(bbox: tuple[float, float, float, float], size_hw: Size) -> bool:
    """Read as a size it is over a tenth too large for the image, which is more than a labeller's slip."""
    (left, top, right, bottom), (height, width) = bbox, size_hw
    return right <= width and bottom <= height and ((left + right) / 1.1 > width or (top + bottom) / 1.1 > height)


def _bad_annotation(path: Path, index: int, what: str) -> TrtyoloError:
    return TrtyoloError(f"{path}: annotations[{index}] has {what}. Correct or remove it.")


def _entries(images: Sequence[Path], coco: _Coco, path: Path) -> list[_Image]:
    """For each image, the entry that is the longest ending of its path, or else the only one of its name."""
    by_path, by_name = defaultdict(list), defaultdict(list)
    for entry in coco.images:
        parts = tuple(part for part in re.split(r"[/\\]", entry.file_name) if part not in ("", ".", ".."))
        by_path[parts].append(entry)
        by_name[parts[-1:]].append(entry)
    entries = []
    for image in images:
        endings = (image.parts[start:] for start in range(len(image.parts)))
        found = next(filter(None, map(by_path.get, endings)), by_name[image.parts[-1:]])
        if len(found) != 1:
            raise TrtyoloError(
                f"{path} lists {image.name} {len(found)} times, and should once, even if nothing is in it. "
                f"Give the labels of these images, or leave {image} out."
            )
        entries.append(found[0])
    refuse_shared((image, f"{path} for {entry.file_name}") for image, entry in zip(images, entries, strict=True))
    return entries
