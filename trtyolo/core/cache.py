"""Where results that are slow to make are kept between runs."""

import hashlib
import logging
import os
from pathlib import Path

from platformdirs import user_cache_path

from trtyolo.core.files import atomic_write
from trtyolo.errors import TrtyoloError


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
