"""Patterns for test ids."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable


def as_regex(pattern: str) -> str:
    """Translate a glob. Brackets match as a character set, or literally as in test_cast[cuda]."""
    either = (pattern, pattern.replace("[", "[[]"))
    return "|".join(f"(?:{fnmatch.translate(glob)})" for glob in dict.fromkeys(either[::-1]))


def matcher(pattern: str) -> Callable[[str], object]:
    return re.compile(as_regex(pattern)).match
