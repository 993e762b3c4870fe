"""The files that go into version control beside a matrix: easyconfigs/ and locks/."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from fp8build.patches.catalog import load_catalog
from fp8build.patches.easyconfig import read_easyconfigs
from fp8build.recipes import layout
from fp8build.util import data
from fp8build.workspace import Workspace


def folder(workspace: Workspace) -> Path:
    return workspace.matrix.folder / "easyconfigs"


def _lock_path(workspace: Workspace, name: str) -> Path:
    return workspace.matrix.folder / "locks" / name


def _files(workspace: Workspace) -> dict[Path, str]:
    stacks = list(filter(None, map(workspace.known_stack, workspace.matrix.entries)))
    recipes = [recipe for stack in stacks for recipe in stack.portable_recipes()]
    files = layout.files_for(recipes, folder(workspace))
    for stack in stacks:
        for wanted in workspace.locks_of(stack.entry):
            path = _lock_path(workspace, wanted.name)
            shipped = data.LOCKS.parent in path.parents and (data.LOCKS / wanted.name).exists()
            if (
                not (path.exists() or shipped) or wanted.field == "package"
            ):  # that one follows the matrix
                files[path] = getattr(stack, wanted.field).text()
    return files


def check(workspace: Workspace) -> dict[Path, str]:
    """What `update` would change. Nothing is written or downloaded."""
    unlocked = {
        _lock_path(workspace, name): "missing"
        for entry in workspace.matrix.entries
        for name in workspace.unlocked(entry)
    }
    return {**unlocked, **layout.differences(_files(workspace), folder(workspace))}


def lacking_patches(workspace: Workspace, *, generated: bool = True) -> list[str]:
    """What is wrong with the patches of each PyTorch recipe in easyconfigs/, whoever wrote it."""
    fixes = load_catalog(workspace.matrix.folder)
    paths = sorted(folder(workspace).rglob("PyTorch-[0-9]*.eb"))
    recipes = read_easyconfigs([p for p in paths if generated or not layout.is_generated(p)])
    return [
        f"{os.path.relpath(recipe.path)} {problem}"
        for recipe in recipes
        for problem in recipe.shortcomings(fixes)
    ]


def update(workspace: Workspace) -> dict[Path, str]:
    """Returns what was done to each file that changed."""
    for entry in workspace.matrix.entries:
        if workspace.known_stack(entry) is None:
            with workspace.prefix.locked():
                workspace.stack(entry)
    files = _files(workspace)
    changes = layout.differences(files, folder(workspace))
    layout.write(files)
    for path in layout.leftovers(files, folder(workspace)):
        path.unlink()
        with contextlib.suppress(OSError):  # unless it holds more
            path.parent.rmdir()
    return {path: "wrote" if path in files else "removed" for path in changes}
