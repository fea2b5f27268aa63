"""Words for people go through here, so that a class name or a path is never taken for markup or a command."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from trtyolo.core.reporting import Progress, silent
from trtyolo.errors import TrtyoloError

_UNPRINTABLE = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def _printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def say(text: str = "") -> None:
    with _writing_to(sys.stdout):
        print(_printable(text), flush=True)


def emit(data: bytes, stream: TextIO) -> None:
    """Output for programs, as it is."""
    with _writing_to(stream):
        stream.buffer.write(data)
        stream.buffer.flush()


@contextmanager
def _writing_to(stream: TextIO) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # Or the flush at exit fails too.
        if isinstance(error, BrokenPipeError):  # Whoever was reading, such as `head`, has had enough.
            raise SystemExit(141) from None
        raise TrtyoloError(f"Cannot write the output: {error.strerror}. Send it to another place.") from None


def complain(text: str, level: str = "error") -> None:
    print(f"{level}: {_printable(text)}", file=sys.stderr, flush=True)


@contextmanager
def progress_bars() -> Iterator[Progress]:
    """A bar for each phase under way, on a terminal only."""
    if not sys.stderr.isatty():
        yield silent
        return
    from rich import progress as rich
    from rich.console import Console

    columns = (
        rich.TextColumn("{task.description}", markup=False),
        rich.BarColumn(),
        rich.MofNCompleteColumn(),
        rich.TimeElapsedColumn(),
    )
    console = Console(stderr=True, soft_wrap=True)
    with rich.Progress(*columns, console=console, transient=True, redirect_stdout=sys.stdout.isatty()) as bars:
        tasks: dict[str, rich.TaskID] = {}

        def show(phase: str, done: int, total: int) -> None:
            if phase not in tasks:
                tasks[phase] = bars.add_task(phase)
            bars.update(tasks[phase], completed=done, total=total or None, visible=done != total)

        yield show
