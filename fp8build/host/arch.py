"""The processor architectures that a node may have."""

from __future__ import annotations

import platform

GLIBC_MINOR = 28  # what is locked or fetched must also work on other hosts, down to RHEL 8
_NAMES = {"x86_64": ("x86-64", "amd64", "x64"), "aarch64": ("arm64",), "ppc64le": ()}


def host_arch() -> str:
    return platform.machine()


def parse_arch(text: str) -> str:
    """Return the name that `uname -m` prints."""
    for name, others in _NAMES.items():
        if text.strip().lower() in (name, *others):
            return name
    raise ValueError(f"{text!r} is not one of {', '.join(_NAMES)}.")
