"""The releases of PyTorch that fp8build knows of. Any other works too, if it is named in full."""

from __future__ import annotations

import re

from packaging.specifiers import InvalidSpecifier, SpecifierSet

# For each minor release, the number of its last patch release.
_LAST = {1: {9: 1, 10: 2, 11: 0, 12: 1, 13: 1}, 2: dict(enumerate([1, 2, 2, 1, 1, 1, 0, 1, 0, 1]))}
_LAST[2].update({10: 0, 11: 0, 12: 1, 13: 0, 14: 1})
KNOWN = [f"{a}.{b}.{c}" for a in _LAST for b, last in _LAST[a].items() for c in range(last + 1)]


def last_of(minor: str) -> str | None:
    return next((release for release in reversed(KNOWN) if release.startswith(f"{minor}.")), None)


def parse_range(text: str) -> SpecifierSet:
    """Parse a range such as ">=1.13,<2", or a version: "2.1" means every 2.1.x."""
    text = text.strip()
    bare = re.fullmatch(r"\d+(\.\d+)*", text)
    try:
        if text:
            return SpecifierSet(f"=={text}.*" if bare else text, prereleases=True)
    except InvalidSpecifier:
        pass
    raise ValueError(f"{text!r} is not a version or a range of versions.")
