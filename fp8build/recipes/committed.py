"""The files that go into version control beside a matrix: easyconfigs/ and locks/."""

from __future__ import annotations

import contextlib
from pathlib import Path

from fp8build.recipes import tree
from fp8build.sources.locks import lock_name
from fp8build.workspace import Workspace


def folder(workspace: Workspace) -> Path:
    return workspace.matrix.folder / "easyconfigs"


def _lock_path(workspace: Workspace, version: str, python: str) -> Path:
    return workspace.matrix.folder / "locks" / lock_name(version, python)


def _files(workspace: Workspace) -> dict[Path, str]:
    stacks = list(filter(None, map(workspace.known_stack, workspace.matrix.entries)))
    recipes = [recipe for stack in stacks for recipe in stack.portable_recipes()]
    files = tree.files_for(recipes, folder(workspace))
    for stack in stacks:
        path = _lock_path(workspace, stack.entry.version, stack.entry.python)
        if stack.lock and not path.exists():
            files[path] = stack.lock.text()
    return files


def check(workspace: Workspace) -> dict[Path, str]:
    """What `update` would change. Nothing is written or downloaded."""
    unlocked = {
        _lock_path(workspace, entry.version, entry.python): "missing"
        for entry in workspace.matrix.entries
        if workspace.known_stack(entry) is None
    }
    return {**unlocked, **tree.differences(_files(workspace), folder(workspace))}


def update(workspace: Workspace) -> dict[Path, str]:
    """Returns what was done to each file that changed."""
    for entry in workspace.matrix.entries:
        if workspace.known_stack(entry) is None:
            with workspace.prefix.locked():
                workspace.stack(entry)
    files = _files(workspace)
    changes = tree.differences(files, folder(workspace))
    tree.write(files)
    for path in tree.leftovers(files, folder(workspace)):
        path.unlink()
        with contextlib.suppress(OSError):  # unless it holds more
            path.parent.rmdir()
    return {path: "wrote" if path in files else "removed" for path in changes}
