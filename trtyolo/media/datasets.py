"""Sets of images to calibrate or verify on: folders, globs, lists, list files, dataset YAML and video."""

import os
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any, Literal, TypeAlias

import msgspec
import numpy as np
import yaml

from trtyolo.core.files import read_text
from trtyolo.core.types import PATH_TYPES, PathLike
from trtyolo.errors import TrtyoloError
from trtyolo.media.images import Picture, is_one_picture, page_count
from trtyolo.media.sources import MEDIA_SUFFIXES, find_files, is_video, refuse_url

Images: TypeAlias = Picture | Iterable[Picture]
Split: TypeAlias = Literal["train", "val"]

_Count = Annotated[int, msgspec.Meta(ge=0)]


def gather_images(images: Images, split: Split) -> list[Picture]:
    """Paths and in-memory pictures. Only videos are decoded. `split` is the part of a dataset YAML to take."""
    found: list[Picture] = []
    for item in [images] if is_one_picture(images) else images:  # type: ignore[union-attr]
        if isinstance(item, np.ndarray) and isinstance(images, Iterator):  # It may fill the same array again.
            found.append(item.copy())
        elif isinstance(item, PATH_TYPES):
            found += _named_by(item, split)
        else:
            found.append(item)  # type: ignore[arg-type]
    if not found:
        raise TrtyoloError("The set of images is empty. Give a folder, a list of images or a dataset YAML.")
    if clips := dict.fromkeys(one for one in found if isinstance(one, Path) and (is_video(one) or page_count(one) > 1)):
        from trtyolo.media.sampling import sample_videos

        return [*(one for one in found if not (isinstance(one, Path) and one in clips)), *sample_videos(list(clips))]
    return found


def is_dataset(path: Path) -> bool:
    return path.suffix.lower() in {".yaml", ".yml"}


class _Loader(yaml.BaseLoader):
    """Every scalar stays text, so that a class called `no` or a folder called `2024` is left as it is."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        """PyYAML would keep the last of two values for a key, and so lose a class."""
        mapping, seen = super().construct_mapping(node, deep), dict[str, object]()
        for key, value in node.value:
            if seen.setdefault(key.value, value.value) != value.value:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value!r} is repeated", problem_mark=key.start_mark)
        return mapping


class Dataset:
    """A dataset YAML. Each setting is checked when it is asked for, so wrong names do not stop a calibration."""

    def __init__(self, path: Path) -> None:
        self._path, text = path, read_text(path, "dataset")
        try:
            self._content = yaml.load(text, _Loader)
        # An escape past the end of Unicode raises one of the last two.
        except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:
            mark = getattr(error, "problem_mark", None)
            place = f"{path}, line {mark.line + 1}," if mark else path
            raise TrtyoloError(f"{place} is not valid YAML: {getattr(error, 'problem', error)}.") from None
        if not isinstance(self._content, dict):
            raise TrtyoloError(f"{path} is not a dataset. It needs a line such as 'val: images/val'.")

    def names(self) -> dict[int, str]:
        """The class names by id. Empty if it lists none."""
        names = self.get("names", list[str] | dict[_Count, str], "[cat, dog]") or {}
        return dict(enumerate(names)) if isinstance(names, list) else names

    def keypoint_shape(self) -> tuple[int, int] | None:
        """How many keypoints follow each box in its labels, and how many numbers each has."""
        return self.get("kpt_shape", tuple[_Count, _Count], "[17, 3]")

    def get(self, key: str, kind: Any, example: str) -> Any:
        """None if it is not set. A wrong value is never printed, since aliases can make it endless."""
        if (value := self._content.get(key, "")) in ("", "~", "null"):
            return None
        try:
            return msgspec.convert(value, kind, strict=False)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise TrtyoloError(
                f"{self._path} has a wrong '{key}:' line: {error}. Write it as in '{key}: {example}'."
            ) from None


def _named_by(source: PathLike, split: Split) -> list[Path]:
    refuse_url(source)
    path = Path(os.path.expanduser(source))
    if is_dataset(path):
        return _dataset_images(path, split)
    if _is_list(path):
        return _listed(path)
    # Beside images, a video is more often a stray than a part of the set.
    files = find_files(source, MEDIA_SUFFIXES)
    return [file for file in files if not is_video(file)] or files


def _dataset_images(path: Path, split: Split) -> list[Path]:
    dataset = Dataset(path)
    entries = dataset.get(split, str | list[str], "images") or dataset.get("val", str | list[str], "images")
    if not entries or not all(entries):
        raise TrtyoloError(f"{path} names no images. It needs a line such as '{split}: images/{split}'.")
    root = dataset.get("path", str, "datasets/pets")
    roots = [path.parent / _portable(root), _portable(root)] if root else []
    files = []
    for entry in [entries] if isinstance(entries, str) else entries:
        places = [*(folder / _portable(entry) for folder in roots), *_places(entry, path)]
        if (place := next(filter(os.path.exists, places), None)) is None:
            raise TrtyoloError(f"{path} names {entry!r}, but {places[0]} does not exist. Correct that or its 'path:'.")
        files += _listed(place) if _is_list(place) else find_files(place / "**" if place.is_dir() else place)
    return files


def _is_list(path: Path) -> bool:
    return path.suffix.lower() == ".txt" and os.path.isfile(path)


def _listed(path: Path) -> list[Path]:
    """A path a line."""
    files = []
    for number, line in enumerate(read_text(path, "image list").splitlines(), 1):
        if name := line.strip().strip('"'):
            if (file := next(filter(os.path.isfile, _places(name, path)), None)) is None:
                raise TrtyoloError(f"{path}, line {number}: there is no file {name}. Correct or remove the line.")
            files.append(file)
    if not files:
        raise TrtyoloError(f"{path} is empty. Write the path of an image on each line.")
    return files


def _places(written: str, file: Path) -> Iterator[Path]:
    """What a path in `file` may mean: something beside it, or else in the current folder."""
    path = _portable(written)
    yield file.parent / path
    first, rest = path.parts[:1], path.parts[1:]
    if rest and first == ("..",):  # Roboflow writes ../train/images for what lies beside the file.
        yield file.parent.joinpath(*rest)
    yield path
    if rest and first == ("data",):  # And CVAT data/images/a.jpg.
        yield file.parent.joinpath(*rest)


def _portable(text: str) -> Path:
    path = Path(PureWindowsPath(text).as_posix())
    with suppress(RuntimeError, ValueError):  # What follows the ~ is no user's name.
        path = path.expanduser()
    return path
