"""What spares a build: finished engines, and TensorRT's timings of its kernels."""

import hashlib
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import onnx
from filelock import FileLock

from trtyolo.core.files import cache_dir, read_entry, write_entry
from trtyolo.engine.backend import Toolchain
from trtyolo.engine.files import Engine
from trtyolo.model.options import BuilderOptions

FORMATS = {"engines": 3, "timings": 1}
"""That of engines rises with any change to an entry, or to how one is built or checked."""


def _entry(kind: str, toolchain: Toolchain, content: bytes = b"") -> Path:
    return cache_dir() / kind / f"{hashlib.sha256(toolchain.key.encode() + content).hexdigest()}.v{FORMATS[kind]}"


def cached_engine(
    model: onnx.ModelProto, toolchain: Toolchain, options: BuilderOptions, label: str, build: Callable[[], Engine]
) -> Engine:
    """The engine for a converted model, whose bytes reflect the export, its weights and the conversion.

    Processes that want the same engine wait for one of them to build it. A lock dies with its holder.
    """
    # An engine that was not probed must never be served to a caller who wants one that was.
    how = repr((options.workspace, options.optimization_level, options.probe is False))
    entry = _entry("engines", toolchain, how.encode() + model.SerializeToString(deterministic=True))
    with ExitStack() as stack:
        with suppress(OSError):  # In a read-only cache, each process builds for itself.
            stack.enter_context(FileLock(entry.with_suffix(".lock")))
        if stored := read_entry(entry):
            return replace(msgspec.msgpack.decode(stored, type=Engine), label=label)
        logging.getLogger("trtyolo").warning("Building an engine for %s. Later runs will reuse it.", label)
        engine = build()
        write_entry(entry, msgspec.msgpack.encode(engine))
        return replace(engine, label=label)


@contextmanager
def timing_cache(config: Any, toolchain: Toolchain) -> Iterator[None]:
    """Let a build reuse the timings of earlier ones. TensorRT-RTX times nothing, and would ask for a GPU."""
    if toolchain.backend == "rtx":
        yield
        return
    entry = _entry("timings", toolchain)
    # Timings from before a driver update may be refused.
    for stored in read_entry(entry) or b"", b"":
        timings = config.create_timing_cache(stored)
        if timings is not None and config.set_timing_cache(timings, False):
            break
    yield
    write_entry(entry, bytes(timings.serialize()))
