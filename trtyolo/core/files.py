"""Reading and writing files and cache entries, with errors that users can act on."""

import hashlib
import json
import logging
import os
import secrets
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import msgspec
from platformdirs import user_cache_path

from trtyolo.core.types import PathLike
from trtyolo.errors import TrtyoloError


def read_file(path: PathLike, what: str, limit: int = -1) -> bytes:
    try:
        with Path(path).open("rb") as file:
            return file.read(limit)
    except OSError as error:
        raise TrtyoloError(f"Cannot read the {what} {path}: {error.strerror}. Check the path.") from None


def draft_in(folder: Path) -> Path:
    return folder / f".{secrets.token_hex(8)}.tmp"


@contextmanager
def atomic_write(path: PathLike) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only if the block ends without an error."""
    with _writing(path):
        target = _make_way(path)
        draft = draft_in(target.parent)
        try:
            with _create(draft, like=target) as file:
                yield file
                _commit(file)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


class GrowingFile:
    """A file that can be read as it is written. It takes the place of `path` once its first part is safely kept."""

    def __init__(self, path: PathLike) -> None:
        self._path, self._kept = path, 0
        with _writing(path):
            self._target = _make_way(path)
            self._draft = draft_in(self._target.parent)
            self._file = _create(self._draft, like=self._target, buffering=0)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def tell(self) -> int:
        return self._file.tell()

    def write(self, data: bytes) -> None:
        with _writing(self._path):
            rest = memoryview(data)
            while rest:
                rest = rest[self._file.write(rest) :]

    def keep(self) -> None:
        """What has been written is whole. Closing takes back whatever follows it."""
        with _writing(self._path):
            size = os.fstat(self._file.fileno()).st_size
            if size and not self._kept:
                _commit(self._file)
                if os.name == "nt":  # It cannot rename an open file.
                    self._file.close()
                self._draft.replace(self._target)
                if self._file.closed:
                    self._file = self._target.open("r+b", buffering=0)
                    self._file.seek(size)
            self._kept = size

    def close(self) -> None:
        with _writing(self._path):
            try:
                with self._file:
                    if self._kept:
                        self._file.truncate(self._kept)
                        _commit(self._file)
            finally:
                self._draft.unlink(missing_ok=True)


def _create(draft: Path, like: Path, buffering: int = -1) -> BinaryIO:
    """With the mode of the file that it will replace, from before its first byte."""
    if not like.exists():
        return draft.open("xb", buffering)
    mode = stat.S_IMODE(like.stat().st_mode)
    file = open(draft, "xb", buffering, opener=partial(os.open, mode=mode))  # noqa: SIM115
    with suppress(OSError):  # The umask may have narrowed it. Some file systems have no modes.
        draft.chmod(mode)
    return file


def _make_way(path: PathLike) -> Path:
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise TrtyoloError(f"Cannot write {path}: it is a folder or a device. Give a file name.")
    target.parent.mkdir(parents=True, exist_ok=True)
    return target


@contextmanager
def _writing(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TrtyoloError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None


def write_together(contents: Mapping[PathLike, bytes]) -> None:
    """No file is replaced until all are safely on disk."""
    with ExitStack() as stack:
        for path, content in contents.items():
            file = stack.enter_context(atomic_write(path))
            file.write(content)
            _commit(file)


def indented_json(value: object) -> bytes:
    # The standard library's encoder, since a file name need not be valid Unicode. Such a character is escaped.
    text = json.dumps(msgspec.to_builtins(value), indent=2, ensure_ascii=False)
    return text.encode(errors="backslashreplace") + b"\n"


def _commit(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def output_path(given: PathLike | None, name: str) -> Path:
    """`given`, unless it is a folder or is written as one: then `name` inside it."""
    is_folder = not given or os.path.isdir(given) or os.fspath(given).endswith(("/", os.sep))
    return Path(given or ".", name if is_folder else "")


def read_text(path: PathLike, what: str) -> str:
    """UTF-8, with or without a byte order mark."""
    try:
        return read_file(path, what).decode("utf-8-sig")
    except UnicodeError as error:
        raise TrtyoloError(f"The {what} {path} is not UTF-8 text ({error}). Save it as UTF-8.") from None


@dataclass
class _Versioned:
    format: int


Stored = TypeVar("Stored")


def refuse_newer(source: str, found: int, newest: int) -> None:
    if found > newest:
        raise TrtyoloError(f"{source} is in format {found}, and this release reads up to {newest}. Upgrade trtyolo.")


def read_stored(
    text: str | bytes, kind: type[Stored], newest: int, migrate: Callable[[Any], Any], source: str, cure: str
) -> Stored:
    """Parse a versioned JSON record, bring it to the newest format, and validate it."""
    try:
        refuse_newer(source, msgspec.json.decode(text, type=_Versioned).format, newest)
        return msgspec.convert(migrate(msgspec.json.decode(text)), kind)
    except (msgspec.MsgspecError, UnicodeError) as error:
        raise TrtyoloError(f"{source} is damaged ({error}). {cure}") from None


def cache_dir() -> Path:
    """`TRTYOLO_CACHE`, or else the user's own cache folder. It need not exist yet, and is safe to delete."""
    return Path(os.environ.get("TRTYOLO_CACHE") or user_cache_path("trtyolo")).expanduser()


def read_entry(entry: Path) -> bytes | None:
    """None if the entry is missing or damaged. On disk it is a SHA-256 of its name and contents, then the contents."""
    try:
        stored = entry.read_bytes()
    except OSError:
        return None
    return stored[32:] if stored[:32] == _checksum(entry, stored[32:]) else None


def write_entry(entry: Path, contents: bytes) -> None:
    """A full or read-only disk costs time in the next run, and nothing else."""
    try:
        with atomic_write(entry) as file:
            file.writelines([_checksum(entry, contents), contents])
    except TrtyoloError:
        logging.getLogger("trtyolo").warning(
            "Nothing was cached, since %s cannot be written. Set TRTYOLO_CACHE to a folder that can.", entry
        )


def _checksum(entry: Path, contents: bytes) -> bytes:
    return hashlib.sha256(entry.name.encode() + contents).digest()
