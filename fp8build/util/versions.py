"""Version ranges, as people type them."""

from __future__ import annotations

import re

from packaging.specifiers import InvalidSpecifier, SpecifierSet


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
