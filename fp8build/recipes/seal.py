"""A last comment in a written easyconfig, which shows whether anybody has edited it since."""

from __future__ import annotations

from pathlib import Path

from fp8build.util.records import fingerprint

_START = "# fp8build replaces this file only while it is unedited. Its checksum: "


def sealed(path: Path, text: str) -> str:
    """Return the text with its seal, which a copy under another name does not match."""
    return f"{text}{_START}{fingerprint([path.name, text])[:16]}\n"


def body_of(text: str) -> str:
    """Return the text without its seal."""
    lines = text.splitlines(keepends=True)
    return "".join(line for line in lines if not line.startswith(_START))


def is_intact(path: Path, text: str) -> bool:
    return text == sealed(path, body_of(text))
