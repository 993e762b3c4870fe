"""Patterns for test ids."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable


def as_regex(pattern: str) -> str:
    """Translate a glob. Brackets are literal, as in test_cast[cuda], and [[] is one too."""
    either = (pattern, pattern.replace("[[]", "[").replace("[]]", "]"))
    literal = dict.fromkeys(glob.replace("[", "[[]") for glob in either)
    return "|".join(f"(?:{fnmatch.translate(glob)})" for glob in literal)


def matcher(pattern: str) -> Callable[[str], object]:
    return re.compile(as_regex(pattern)).match
