"""Tells when eb hangs. It has no timeout, and shows a command's output only once that has ended."""

from __future__ import annotations

import contextlib
import time

import psutil

_TEST_STEPS = ("testing", "sanity checking", "running test cases")
_COMPILER_SECONDS = 2 * 3600  # one file may take this long
_TOTAL_DAYS = 4


class Hang(Exception):
    """eb is to be ended. The message says why."""


class HangDetector:
    """Watches what this process's descendants write, to any file or pipe."""

    def __init__(self, test_seconds: float) -> None:
        self._test_seconds = test_seconds
        self._start = self._checked = self._active = time.monotonic()
        self._written = 0

    def check(self, step: str) -> None:
        """Raise Hang if eb's current step has been silent for too long, or eb never ends."""
        now, limit = time.monotonic(), self._test_seconds
        if now - self._checked < min(limit / 4, 30):
            return
        self._checked, written = now, _bytes_written()
        if written is None or written != self._written:
            self._active, self._written = now, written or 0
        if step not in _TEST_STEPS:
            limit = max(limit, _COMPILER_SECONDS)
        if now - self._active > limit:
            raise Hang(f"Nothing was written for {limit:g} s while {step}, by:{_commands()}")
        if now - self._start > _TOTAL_DAYS * 86400:
            raise Hang(f"After {_TOTAL_DAYS} days, eb was still {step}:{_commands()}")


def _bytes_written() -> int | None:
    """Return None if the kernel does not count them."""
    if not hasattr(psutil.Process, "io_counters"):
        return None
    total = 0
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += process.io_counters().write_chars
    return total


def _commands() -> str:
    """Return the last commands that eb has started, each after a line break."""
    lines = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            lines += [f"\n{' '.join(p.cmdline())[:300]}" for p in child.children(recursive=True)]
    return "".join(lines[-5:])
