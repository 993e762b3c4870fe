"""The git commit that a run tests."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from fp8build.matrix.cells import Matrix
from fp8build.matrix.packages import Package
from fp8build.matrix.pytest_paths import gather_tests
from fp8build.patches.catalog import load_catalog
from fp8build.sources import git


def commit_of(matrix: Matrix) -> tuple[str | None, bool]:
    """Return the commit, and whether what is tested differs from it.

    That is the source's commit if there is one package, and else the matrix's.
    """
    sources = {
        p: p.path if p.source.is_remote else p.folder / os.path.expanduser(p.table.source)
        for p in matrix.packages
    }
    heads = {p: _head(source) for p, source in sources.items() if source.is_dir()}
    first = matrix.packages[0]
    folder = sources[first] if len(sources) == 1 and heads.get(first) else matrix.folder
    if (commit := _head(folder)) is None:
        return None, False
    changed = git.ask(folder, "status", "--porcelain", "--untracked-files=no") != ""
    # A file that git does not know may still be built or tested.
    changed |= any(_adds_files(p, sources[p]) for p, head in heads.items() if head == commit)
    beside = (path for p, source in sources.items() for path in _inputs_beside(p, source))
    listed = (listed.patch.path for listed in load_catalog(matrix.folder))
    return commit, changed or _has_untracked(folder, [*beside, *listed])


def _head(folder: Path) -> str | None:
    return (git.ask(folder, "rev-parse", "HEAD") or "").strip() or None


def _adds_files(package: Package, source: Path) -> bool:
    known = set((git.ask(source, "ls-files", "-z", "--recurse-submodules") or "").split("\0"))
    own = [name for name in package.source.files if (source / name).exists()]
    return any(name not in known and not _is_linked(source, name) for name in own)


def _inputs_beside(package: Package, source: Path) -> Iterator[Path]:
    """Return the files outside the source's folder that decide what is built and tested."""
    yield source  # if it is an archive
    tests = gather_tests(package).files
    yield from (package.folder / name for name in tests if name not in package.source.files)
    yield from (patch.path for patch, _ in package.source.patches)


def _has_untracked(folder: Path, files: Iterable[Path]) -> bool:
    top = Path((git.ask(folder, "rev-parse", "--show-toplevel") or "").rstrip("\n")).resolve()
    known = set((git.ask(top, "ls-files", "-z", "--recurse-submodules") or "").split("\0"))
    own = (file.resolve() for file in files if file.is_file())
    inside = (file for file in own if file.is_relative_to(top) and not _is_shipped(file))
    return any(str(file.relative_to(top)) not in known for file in inside)


def _is_shipped(file: Path) -> bool:
    """Return whether the file is part of an fp8build whose venv is inside the checkout."""
    return file.is_relative_to(Path(sys.prefix).resolve())


def _is_linked(root: Path, name: str) -> bool:
    return (root / name).resolve() != root.resolve() / name
