"""The folders that ship with fp8build: inside the package in a wheel, beside it in a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
_ROOT = _PACKAGE / "_data" if (_PACKAGE / "_data").is_dir() else _PACKAGE.parent

LOCKS = _ROOT / "locks"
PATCHES = _ROOT / "patches"
BUILTIN_SOURCES = {"builtin:fp8ext": _ROOT / "extension"}
