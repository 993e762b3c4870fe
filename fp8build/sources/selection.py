"""Decides which files of a folder are its source. Every user of the prefix can read those."""

from __future__ import annotations

import fnmatch
import os
import re
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from fp8build.sources import git
from fp8build.util import progress
from fp8build.util.errors import BadInput


def _any_of(patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, patterns.split())))


# Settings of git, editors, linters and CI, whose changes must not cause a rebuild.
_TOOL_SETTINGS = _any_of(
    """.gitignore .gitattributes .gitmodules .github .gitlab* .circleci .travis.yml .editorconfig
    .clang-* .flake8 .importlinter .pylintrc .pre-commit-* .readthedocs.* .ruff.toml .vscode"""
)
# The rules below are for files that git does not track.
_LEFTOVERS = _any_of(
    """*~ .#* .*.sw? .nfs* ._* .DS_Store .idea .vscode .ipynb_checkpoints .hg .svn __pycache__ *.pyc
    *.egg-info .eggs .*cache .tox .nox .hypothesis .coverage .coverage.* .ninja_* *.o _*.so
    *.cpython-*.so *.abi3.so"""
)
_LEFTOVERS_AT_TOP = ("build", "dist")
_CREDENTIALS = _any_of(
    """.env .env.* .envrc .netrc .pypirc .npmrc .ssh .aws .azure .kube .docker .gnupg .config
    .huggingface .*credential* .*secret* .*token .*_history credentials.json id_rsa id_ecdsa
    id_ed25519 secrets.env secrets.json secrets.toml secrets.yaml secrets.yml"""
)
_HIDDEN_AT_TOP = _any_of(".pytest.* .coveragerc .git_archival.txt")
_BUILD_FILES = ("setup.py", "setup.cfg", "pyproject.toml", "MANIFEST.in", "PKG-INFO")
_CODE = _any_of("*.py *.pyx *.c *.cc *.cpp *.cu *.cuh *.h *.hpp CMakeLists.txt")
# A folder with one of these is an environment, an install prefix or a run folder.
_NOT_SOURCE = ("pyvenv.cfg", "conda-meta", ".fp8build")
_MAX_DEPTH = 100


def select_files(root: Path, without: Iterable[Path] = ()) -> Iterator[str]:
    """Yield the relative path of each source file. Links are followed."""
    try:
        yield from _Selection(root, without).visit(root, git.read_checkout(root), ())
    except OSError as error:
        advice = "Make it readable, or move it out of the source."
        raise BadInput(f"{error.filename}: {error.strerror}.\n{advice}") from None


class _Selection:
    def __init__(self, root: Path, without: Iterable[Path]) -> None:
        self._root, self._without = root, {os.path.realpath(path) for path in without}
        found = [root / name for name in _BUILD_FILES if (root / name).is_file()]
        self._declarations = "".join(map(_start_of, found))
        # Under a umask of 077 everything is private, and so a file's mode says nothing.
        self._modes_tell = not all(map(_is_private, found or [root])) or (
            not _is_private(root) and not all(map(_is_private, root.iterdir()))
        )

    def visit(
        self,
        folder: Path,
        checkout: git.Checkout | None,
        above: tuple[str, ...],
        only_tracked: bool = False,
    ) -> Iterator[str]:
        real = os.path.realpath(folder)
        if real in above:
            raise BadInput(f"{folder} is a link to a folder that contains it.\nRemove the link.")
        if len(above) > _MAX_DEPTH:
            raise BadInput(f"{folder} is deeper than the limit of {_MAX_DEPTH} folders.\nMove it.")
        for name in sorted(os.listdir(folder)):
            path, own = folder / name, os.path.join(real, name)
            is_link, is_tracked = path.is_symlink(), bool(checkout and own in checkout.tracked)
            if name == ".git" or (os.path.realpath(own) if is_link else own) in self._without:
                continue
            if not above and _TOOL_SETTINGS.match(name):
                continue
            is_ignored = only_tracked or (checkout and own not in checkout.new)
            if not is_tracked and (is_ignored or self._is_left_out(path, at_top=not above)):
                continue
            if not os.path.exists(path):
                cause = f"{path} is a link to {os.readlink(path)}, which leads to no file."
                raise BadInput(f"{cause}\nCorrect the link, or remove it.")
            if (is_link or not is_tracked) and self._stays_private(path):
                continue
            if path.is_dir():
                inner = git.read_checkout(path) if is_link or git.is_top(path) else checkout
                # Such a folder is visited only for the tracked files in it.
                is_closed = self._is_left_out(path, at_top=not above) or (
                    self._modes_tell and _is_private(path) and not any(path.glob("*.py"))
                )
                narrow = inner is checkout and (only_tracked or is_closed)
                yield from self.visit(path, inner, (*above, real), narrow)
            elif path.is_file():
                if is_link:
                    _check_target(path, checkout)
                yield path.relative_to(self._root).as_posix()

    def _is_left_out(self, path: Path, *, at_top: bool) -> bool:
        name = path.name
        if _CREDENTIALS.match(name) or (at_top and name in _LEFTOVERS_AT_TOP):
            return True
        if _LEFTOVERS.match(name):
            return not (name.endswith((".so", ".o")) and self._is_declared(name))
        if at_top and self._declarations and name.startswith("."):
            return not (_HIDDEN_AT_TOP.match(name) or self._is_declared(name))
        return any(os.path.exists(path / mark) for mark in _NOT_SOURCE)

    def _is_declared(self, name: str) -> bool:
        return bool(re.search(rf"(?<![\w.]){re.escape(name)}(?![\w.])", self._declarations))

    def _stays_private(self, path: Path) -> bool:
        """Return whether only its owner may read it. Raise if the build may need it."""
        relative = path.relative_to(self._root)
        if not (self._modes_tell and _is_private(path)) or str(relative) in _BUILD_FILES:
            return False
        cause = f"only its owner may read {path}"
        around = [self._root / folder for folder in relative.parents if folder.parts]
        near_code = any(any(folder.glob("*.py")) for folder in [*around, path])
        if near_code or _CODE.match(path.name) or self._is_declared(path.name):
            advice = "Move it away or have git ignore it. If it is no secret, run chmod a+rX on it."
            raise BadInput(f"{cause}, and every user can read the source of a module.\n{advice}")
        progress.say(f"Left out of the source: {cause}.", "yellow")
        return True


def _check_target(link: Path, checkout: git.Checkout | None) -> None:
    """Raise BadInput if a link would bring in a file that is kept out of the source."""
    target = link.resolve()
    # The target may be in a submodule, or outside the folder that `checkout` knows.
    if not (checkout and str(target) in checkout.tracked):
        top = next(filter(git.is_top, target.parents), None)
        checkout = git.read_checkout(top) if top and checkout else None
    if checkout and str(target) in checkout.tracked:
        return
    if (checkout and str(target) not in checkout.new) or _CREDENTIALS.match(target.name):
        cause = f"{link} is a link to {target}, which is kept out of the source."
        raise BadInput(f"{cause}\nRemove the link, or if that is no secret, have git track it.")


def _is_private(path: Path) -> bool:
    return os.path.exists(path) and not path.stat().st_mode & (stat.S_IRGRP | stat.S_IROTH)


def _start_of(path: Path) -> str:
    with path.open(encoding="utf-8", errors="replace") as file:
        return file.read(2**20) + "\n"
