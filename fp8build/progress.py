"""What is going on, on standard error."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.text import Text

_console = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)
_QUIET_SECONDS = 30  # between two updates in a log file


def say(message: str, style: str | None = None) -> None:
    _console.print(message, style=style)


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
