"""What exporters write into a model's metadata. The values are Python literals, and are never executed."""

import ast
import json
from collections.abc import Mapping

from trtyolo.core.types import Size
from trtyolo.model.options import MAX_SIDE


def _literal(text: str) -> object:
    for parse in json.loads, ast.literal_eval:
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            continue
    return None


def class_names(metadata: Mapping[str, str], count: int | None = None) -> tuple[str, ...] | None:
    """None unless there is a name for each class."""
    names = _literal(metadata.get("names", ""))
    if isinstance(names, dict):
        by_id = {str(key): name for key, name in names.items()}
        names = [by_id.get(str(index)) for index in range(len(by_id))]
    if not isinstance(names, list | tuple) or count not in (None, len(names)) or None in names:
        return None
    return tuple(str(name).encode(errors="replace").decode() for name in names)


def keypoint_shape(metadata: Mapping[str, str]) -> tuple[int, int] | None:
    match _literal(metadata.get("kpt_shape", "")):
        case [int(points), 2 | 3 as values] if points > 0:
            return points, values
    return None


def exported_size(metadata: Mapping[str, str]) -> Size | None:
    match _literal(metadata.get("imgsz", "")):
        case [int(height), int(width)] if 0 < min(height, width) <= max(height, width) <= MAX_SIDE:
            return height, width
    return None
