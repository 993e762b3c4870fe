"""The releases of PyTorch that fp8build knows of. Any other works too, if it is named in full."""

from __future__ import annotations

# The last patch release of each minor release.
_LAST = """
    1.9.1 1.10.2 1.11.0 1.12.1 1.13.1 2.0.1 2.1.2 2.2.2 2.3.1 2.4.1 2.5.1 2.6.0 2.7.1 2.8.0 2.9.1
    2.10.0 2.11.0 2.12.1 2.13.0 2.14.1
"""
_MINORS = dict(release.rsplit(".", 1) for release in _LAST.split())
KNOWN = [f"{minor}.{patch}" for minor, last in _MINORS.items() for patch in range(int(last) + 1)]


def last_of(minor: str) -> str | None:
    return f"{minor}.{_MINORS[minor]}" if minor in _MINORS else None
