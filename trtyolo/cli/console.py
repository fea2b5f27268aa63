"""Words for people go through here, so that a class name or a path is never taken for markup or a command."""

import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from trtyolo.core.reporting import Progress, silent
from trtyolo.errors import TrtyoloError
from trtyolo.urls import without_secrets

_UNPRINTABLE = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
"""Controls, and the characters that break a line or turn the rest of one around."""


def _printable(text: str, stream: TextIO) -> str:
    plain, encoding = _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text), stream.encoding or "utf-8"
    return plain.encode(encoding, "backslashreplace").decode(encoding)


def one_line(name: object) -> str:
    """A user's name for something, which must not pass for further lines of ours."""
    return str(name).replace("\n", "\\n")


def say(text: str = "") -> None:
    with _writing_to(sys.stdout):
        print(_printable(text, sys.stdout), flush=True)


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
    """Later lines are indented, so that a line break in a name cannot start a message of its own."""
    print(
        f"{level}: {_printable(without_secrets(text), sys.stderr)}".replace("\n", "\n  "), file=sys.stderr, flush=True
    )


def show_warnings() -> None:
    """Send the library's log through here too."""

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            complain(self.format(record), "note")

    logging.getLogger("trtyolo").addHandler(Handler())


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
