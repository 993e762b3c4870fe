"""Patterns for test ids."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable


def as_regex(pattern: str) -> str:
    """Brackets are a glob's set of characters, or else plain, as in test_cast[cuda]."""
    either = (pattern, pattern.replace("[", "[[]"))
    return "|".join(f"(?:{fnmatch.translate(one)})" for one in dict.fromkeys(either[::-1]))


def matcher(pattern: str) -> Callable[[str], object]:
    return re.compile(as_regex(pattern)).match
