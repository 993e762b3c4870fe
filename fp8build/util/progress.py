"""Progress messages, on standard error."""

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
    """Standard error, ignoring a closed pipe or a full disk so that the run continues."""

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
    """Yield a function that shows a status line, replacing the previous one."""
    status, last_text, last_time = _console.status(""), "", time.monotonic()

    def update(text: str) -> None:
        nonlocal last_text, last_time
        if _console.is_terminal:
            status.update(Text(text))
        elif text != last_text and time.monotonic() - last_time > _QUIET_SECONDS:
            last_text, last_time = text, time.monotonic()
            say(f"  {text}")

    with status if _console.is_terminal else contextlib.nullcontext():
        yield update


@contextlib.contextmanager
def step(title: str) -> Iterator[Callable[[str], None]]:
    """Show `title` while the block runs, and yield a function that adds a detail to it."""
    start = last_time = time.monotonic()
    status = _console.status(Text(title))

    def update(detail: str) -> None:
        nonlocal last_time
        if _console.is_terminal:
            status.update(Text(f"{title}: {detail}"))
        elif time.monotonic() - last_time > _QUIET_SECONDS:
            last_time = time.monotonic()
            say(f"  {detail}")

    if _console.is_terminal:
        with status:
            yield update
        say(f"{title} ({time.monotonic() - start:.0f} s)")
    else:
        say(title)
        yield update
