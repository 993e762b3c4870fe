"""What is going on, on standard error."""

from __future__ import annotations

import contextlib
import io
import sys
import time
from collections.abc import Callable, Iterator
from typing import IO, cast

from rich.console import Console
from rich.text import Text

from fp8build.util.scrub import Scrubber


class _Stderr(io.TextIOBase):
    """Work goes on when nobody reads any more, or the disk is full."""

    def write(self, text: str) -> int:
        with contextlib.suppress(OSError):
            sys.stderr.write(text)
            sys.stderr.flush()
        return len(text)

    def isatty(self) -> bool:
        return sys.stderr.isatty()


_console = Console(
    file=cast("IO[str]", _Stderr()), highlight=False, markup=False, emoji=False, soft_wrap=True
)
_QUIET_SECONDS = 30  # between two updates in a log file


def say(message: str, style: str | None = None) -> None:
    _console.print(Scrubber().text(message), style=style)


@contextlib.contextmanager
def waiting() -> Iterator[Callable[[str], None]]:
    """Shows only the latest of what the block reports."""
    status, said, shown = _console.status(""), "", time.monotonic()

    def update(text: str) -> None:
        nonlocal said, shown
        if _console.is_terminal:
            status.update(Text(text))
        elif text != said and time.monotonic() - shown > _QUIET_SECONDS:
            said, shown = text, time.monotonic()
            say(f"  {text}")

    with status if _console.is_terminal else contextlib.nullcontext():
        yield update


@contextlib.contextmanager
def step(title: str) -> Iterator[Callable[[str], None]]:
    """Shows `title` while the block runs. The block may report details to what it is given."""
    start = shown = time.monotonic()
    status = _console.status(Text(title))

    def update(detail: str) -> None:
        nonlocal shown
        if _console.is_terminal:
            status.update(Text(f"{title}: {detail}"))
        elif time.monotonic() - shown > _QUIET_SECONDS:
            shown = time.monotonic()
            say(f"  {detail}")

    if _console.is_terminal:
        with status:
            yield update
        say(f"{title} ({time.monotonic() - start:.0f} s)")
    else:
        say(title)
        yield update
