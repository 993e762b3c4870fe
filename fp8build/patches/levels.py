"""Finds a patch's level: how many folders `patch -p` must strip from its file names."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Container

from fp8build.patches.snapshot import Snapshot
from fp8build.sources.diff import Patch, Section, strip

_PYTORCH_FOLDERS = {
    *("aten", "benchmarks", "c10", "caffe2", "cmake", "functorch", "test", "third_party"),
    *("tools", "torch", "torchgen"),
}


def _levels(name: str) -> range:
    return range(name.count("/") + 1)


def candidates(patch: Patch, folder: str = "") -> set[str]:
    """Return every path that the patch may change at any level, if it is applied in `folder`."""
    paths = {strip(name, level) for name in patch.names for level in _levels(name)}
    return {posixpath.normpath(posixpath.join(folder, path)) for path in paths if path}


def _first_in(names: list[str], paths: Container[str | None]) -> int | None:
    found = (level for name in names for level in _levels(name) if strip(name, level) in paths)
    return next(found, None)


def as_easybuild(patch: Patch, snapshot: Snapshot) -> int | None:
    """Return EasyBuild's guess: the lowest level at which the first known "+++" name exists."""
    named = [s.new for s in patch.sections if s.new and s.head[-1].startswith("+++ ")]
    return _first_in([name.split()[0] for name in named if name.split()], snapshot.files)


def guess(patch: Patch, snapshot: Snapshot) -> int:
    """Guess the level, even where EasyBuild gives up: if files are only added, moved or deleted."""
    changed = [name for section in patch.sections if not section.creates for name in section.names]
    plain = plain_level(patch)
    if any(strip(name, plain) in snapshot.files for name in changed):
        return plain
    if (level := _first_in(changed, snapshot.files)) is not None:
        return level
    for name in patch.names:
        for level in _levels(name):
            if posixpath.dirname(strip(name, level) or "") in snapshot.folders:
                return level
    return plain


def plain_level(patch: Patch) -> int:
    """Return the level at which the old and new names are equal, without a source."""
    for section in patch.sections:
        if section.old and section.new and not section.moves:
            old, new = section.old, section.new
            equal = (n for n in _levels(new) if strip(old, n) and strip(old, n) == strip(new, n))
            return next(equal, 0)
    return int(all(name.startswith(("a/", "b/")) for name in patch.names))


def in_pytorch(patch: Patch) -> int:
    """Guess the level of a patch for PyTorch from its top folders, without a source."""
    parts = re.split("/+", patch.names[0]) if patch.names else []
    found = (level for level, part in enumerate(parts[:-1]) if part in _PYTORCH_FOLDERS)
    return max(next(found, 0), plain_level(patch))


def target(section: Section, level: int, files: Container[str]) -> str:
    """Return the file that the section changes."""
    names = section.names[::-1] if section.moves else section.names
    paths = [strip(name, level) or name for name in names] or ["/dev/null"]
    return next((path for path in paths if path in files), paths[0])
