"""What a command may write over: an empty file, or an earlier output of the same kind. Asked before any work starts."""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from trtyolo.core.files import read_file
from trtyolo.core.types import PathLike
from trtyolo.errors import TrtyoloError
from trtyolo.urls import is_mangled_url


class Kind(NamedTuple):
    title: str
    recognises: Callable[[Path], object]
    """Whether trtyolo wrote this file, as this kind."""


def marked(title: str, pattern: bytes, within: int = 4096) -> Kind:
    """A kind whose first bytes show what it is."""
    return Kind(title, lambda path: re.search(pattern, read_file(path, "earlier output", within), re.DOTALL))


def json_report(title: str, *first_keys: str) -> Kind:
    """A JSON object that starts with these keys, each with a value on its own line."""
    return marked(title, rb"\A\{\s*" + rb"[^\r\n]*\s*".join(b'"%s":' % key.encode() for key in first_keys))


CONVERTED_MODEL = marked("a converted model", rb"\A\x08.\x12\x07trtyolo")
BUILD_LOG = marked("a build's log", rb"\A\[(VERBOSE|INFO|WARNING|ERROR|INTERNAL_ERROR)\] ")


def claim_outputs(outputs: Iterable[tuple[PathLike | None, Kind]], inputs: Iterable[PathLike], force: bool) -> None:
    """Refuse two outputs with one name and one that is an input; and, without `force`, one that replaces another file.

    An output of None was not asked for.
    """
    claimed: dict[str, Kind] = {}
    existing: dict[tuple[int, int], tuple[PathLike, Kind]] = {}
    for path, kind in outputs:
        if path is None:
            continue
        refuse_url_output(path)
        if (name := os.path.normcase(os.path.realpath(path))) in claimed:
            raise TrtyoloError(f"{path} would be both {claimed[name].title} and {kind.title}. Give each its own name.")
        claimed[name] = kind
        if os.path.exists(path):
            existing[_identity(path)] = path, kind
    for path in filter(os.path.exists, inputs if existing else ()):
        if clash := existing.get(_identity(path)):
            raise TrtyoloError(f"Writing {clash[0]} would overwrite an input. Choose another output.")
    for path, kind in existing.values():
        if not os.path.isfile(path):
            raise TrtyoloError(f"Cannot write {path}: it is a folder or a device. Give a file name.")
        if not (force or os.path.getsize(path) == 0 or kind.recognises(Path(path))):
            raise TrtyoloError(
                f"{path} exists, and is not {kind.title} from trtyolo. Choose another output, or give --force."
            )


def refuse_url_output(path: PathLike) -> None:
    """It would become a folder with a password for its name."""
    if is_mangled_url(path):
        raise TrtyoloError(f"Cannot write to {path}, which is a URL. Give a path on this machine.")


def _identity(path: PathLike) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino
