"""Labels in YOLO text files: a file an image and a line an object, in fractions of the image."""

import math
import os
from collections.abc import Collection, Iterable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from trtyolo.core.files import read_text
from trtyolo.errors import TrtyoloError
from trtyolo.media.datasets import Dataset, is_dataset
from trtyolo.parity.labels.categories import map_categories
from trtyolo.parity.labels.truth import Truth, refuse_shared

_SPILL = 0.5
"""Labelling tools let a shape run off the picture. One that runs further than this is in pixels."""
_LEGENDS = "data.yaml", "classes.txt", "obj.names"
"""Where Roboflow, Label Studio and LabelImg, and CVAT name the classes, which need not be in the model's order."""
_FORM = "Write 'class x y width height' with spaces between and decimal points, such as '0 0.5 0.5 0.2 0.1'."


class _Row(NamedTuple):
    xyxy: tuple[float, ...]
    category: int


def read_yolo(
    path: Path, images: Sequence[Path], class_names: Sequence[str], keypoint_shape: tuple[int, int] | None
) -> list[Truth]:
    """`path` is a folder or a dataset YAML."""
    folder = Path(os.path.abspath(path)) if path.is_dir() else None
    places = cache(partial(_label_folders, folder=folder))
    files = [_label_file(image.stem, places(image.parent)) for image in images]
    claims = [(image, file) for image, file in zip(images, files, strict=True) if os.path.lexists(file)]
    refuse_shared((image, str(file)) for image, file in claims)

    legend_of = cache(lambda place: _find_legend(place, folder) if folder else path)
    groups: dict[Path | None, list[Path]] = {} if folder else {path: []}
    for _, file in claims:
        groups.setdefault(legend_of(file.parent), []).append(file)
    rows = {}
    for legend, group in groups.items():
        rows.update(_read_files(group, legend, class_names, keypoint_shape))
    return [Truth.from_rows(file, rows.get(file, []), fractions=True) for file in files]


def _label_folders(images: Path, folder: Path | None) -> list[Path]:
    """With `labels` for `images` in the path. Under a folder, each ending of that path, the longest first."""
    parts = list(images.parts)
    if "images" in parts:
        parts[len(parts) - 1 - parts[::-1].index("images")] = "labels"
    if folder is None:
        return [Path(*parts)]
    return list(filter(os.path.isdir, (folder.joinpath(*parts[start:]) for start in range(1, len(parts) + 1))))


def _label_file(stem: str, places: list[Path]) -> Path:
    """A broken link counts as found, so that it is reported and not taken for an image with nothing in it."""
    files = (place / (stem + suffix) for place in places for suffix in (".txt", ".TXT"))
    return next(filter(os.path.lexists, files), None) or places[0] / f"{stem}.txt"


def _find_legend(place: Path, folder: Path) -> Path | None:
    """The nearest one from the label files up to the folder that holds `folder`, or holds its `labels`."""
    top = (folder.parent if folder.parent.name == "labels" else folder).parent
    files = (above / name for above in (place, *place.parents) if above.is_relative_to(top) for name in _LEGENDS)
    return next(filter(os.path.isfile, files), None)


def _read_legend(legend: Path | None) -> tuple[dict[int, str], tuple[int, int] | None]:
    """The names by number and the shape of the keypoints, as far as it gives them."""
    if legend is None:
        return {}, None
    if is_dataset(legend):
        dataset = Dataset(legend)
        return dataset.names(), dataset.keypoint_shape()
    names = [line.strip() for line in read_text(legend, "class list").rstrip().splitlines()]
    if "" in names:
        raise TrtyoloError(f"{legend}, line {names.index('') + 1}, is blank. Write a name a line, from class 0 on.")
    return dict(enumerate(names)), None


def _read_files(
    files: Iterable[Path], legend: Path | None, class_names: Sequence[str], keypoint_shape: tuple[int, int] | None
) -> dict[Path, list[list[float]]]:
    """Rows for `Truth`. Where the legend has no names, the numbers are the model's own."""
    names, stated_shape = _read_legend(legend)
    allowed = names.keys() or range(len(class_names) or 2**31)
    cure = f"Give one that {legend} names." if names else _model_s_range(len(class_names))
    tables = {file: _read_file(file, allowed, cure, stated_shape or keypoint_shape) for file in files}
    used = {row.category for table in tables.values() for row in table}
    ids = map_categories(names, used, class_names, str(legend)) if names else {key: key for key in used}
    return {
        file: [[*row.xyxy, ids[row.category], False] for row in table if row.category in ids]
        for file, table in tables.items()
    }


def _model_s_range(classes: int) -> str:
    span = f"from 0 to {classes - 1}" if classes else "from 0"
    coco = " If these are COCO's 91 ids, give the JSON file, or renumber them to 80." if classes == 80 else ""
    return f"Give a whole number {span}.{coco}"


def _read_file(file: Path, allowed: Collection[int], cure: str, keypoint_shape: tuple[int, int] | None) -> list[_Row]:
    rows = []
    for number, line in enumerate(read_text(file, "label file").splitlines(), 1):
        if words := line.partition("#")[0].split():
            try:
                category, *values = _numbers(words)
                if category % 1 or int(category) not in allowed:
                    raise ValueError(f"the class is {words[0]}. {cure}")
                rows.append(_Row(_upright_box(values, keypoint_shape), int(category)))
            except ValueError as error:
                raise TrtyoloError(f"{file}, line {number}: {error}") from None
    return list(dict.fromkeys(rows))  # A repeated line is one object, as it is in training.


def _numbers(words: list[str]) -> list[float]:
    try:
        numbers = [float(word) for word in words]
    except ValueError:
        raise ValueError(f"{' '.join(words)[:60]!r} is not a row of numbers. {_FORM}") from None
    if not all(map(math.isfinite, numbers)):
        raise ValueError(f"a value is not finite. {_FORM}")
    return numbers


def _upright_box(values: list[float], keypoint_shape: tuple[int, int] | None) -> tuple[float, ...]:
    # After a box may come a score, or keypoints with or without visibility.
    after_box = (0, 1, 2 * keypoint_shape[0], 3 * keypoint_shape[0]) if keypoint_shape else (0, 1)
    if len(values) - 4 in after_box:
        x, y, width, height = values[:4]
        xyxy = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    elif len(values) >= 6 and len(values) % 2 == 0:  # A mask's outline, or a rotated box's corners.
        xyxy = min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
    else:
        raise ValueError(f"{len(values) + 1} numbers are not a box, an outline or this model's keypoints. {_FORM}")
    if not all(-_SPILL <= low <= high <= 1 + _SPILL for low, high in (xyxy[::2], xyxy[1::2])):
        raise ValueError("the box is outside the image or inside out. Give fractions of the image, from 0 to 1.")
    return xyxy
