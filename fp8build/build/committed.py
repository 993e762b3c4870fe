"""Writes recipes for version control: easyconfigs/ and locks/ beside a matrix, or for upstream."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from fp8build.host import data
from fp8build.host.prefix import Prefix
from fp8build.host.tools import HostTools
from fp8build.matrix.cells import Cell, Matrix
from fp8build.patches.catalog import load_catalog
from fp8build.patches.easyconfig import read_easyconfigs
from fp8build.recipes import layout
from fp8build.recipes.folder import RecipeFolder
from fp8build.recipes.generate import library_recipe, package_recipe, portable_recipes
from fp8build.recipes.stacks import stacks_of
from fp8build.recipes.stacks.base import Stack
from fp8build.recipes.stacks.easyconfig import OLDEST_GENERATION
from fp8build.sources.locks import LockFile, read_lock
from fp8build.util import progress
from fp8build.util.errors import BadInput
from fp8build.util.files import is_writable, write_atomically


def folder(matrix: Matrix) -> Path:
    return matrix.folder / "easyconfigs"


def _recipe_folder(matrix: Matrix, stacks: Sequence[Stack], prefix: Prefix) -> RecipeFolder:
    recipes = [recipe for stack in stacks for recipe in portable_recipes(stack)]
    return RecipeFolder(folder(matrix), recipes, prefix.state / "recipes")


def _changed_locks(matrix: Matrix, stacks: Sequence[Stack]) -> dict[Path, LockFile]:
    locks = {}
    for stack in stacks:
        for spec in stack.lock_specs():
            path, lock = matrix.folder / "locks" / spec.filename, stack.locks.get(spec)
            shipped = data.LOCKS.parent in path.parents and (data.LOCKS / spec.filename).exists()
            if read_lock(spec.model, path) != lock if path.exists() else not shipped:
                locks[path] = lock
    return locks


def check(matrix: Matrix, prefix: Prefix) -> dict[Path, str]:
    """Return what `update` would change. Nothing is written or downloaded."""
    stacks = stacks_of(matrix, prefix)
    missing = [spec for s in stacks for spec in s.lock_specs() if not s.locks.find(spec)]
    locked = [stack for stack in stacks if stack.is_locked]
    paths = [matrix.folder / "locks" / spec.filename for spec in missing]
    paths += _changed_locks(matrix, locked)
    locks = {path: "stale" if path.exists() else "missing" for path in paths}
    return {**locks, **_recipe_folder(matrix, locked, prefix).differences()}


def lacking_patches(matrix: Matrix, *, generated: bool = True) -> list[str]:
    """Return what is wrong with the patches of each PyTorch recipe, whoever wrote it."""
    catalog, paths = load_catalog(matrix.folder), sorted(folder(matrix).rglob("PyTorch-[0-9]*.eb"))
    recipes = read_easyconfigs([p for p in paths if generated or not layout.is_generated(p)])
    return [
        f"{os.path.relpath(recipe.path)} {problem}"
        for recipe in recipes
        for problem in recipe.patch_problems(catalog)
    ]


def update(matrix: Matrix, tools: HostTools) -> dict[Path, str]:
    """Write the files, and return what was done to each one that changed."""
    stacks = stacks_of(matrix, tools.prefix)
    for stack in stacks:
        if not stack.is_locked:
            with tools.prefix.locked():
                stack.lock(tools)
    changes = _recipe_folder(matrix, stacks, tools.prefix).update()
    for path, lock in _changed_locks(matrix, stacks).items():
        write_atomically(path, lock.text())
        changes[path] = "wrote"
    return changes


def export(matrix: Matrix, cells: Sequence[Cell], tools: HostTools, target: Path) -> list[Path]:
    """Write each recipe with its checksums in it, and its patches beside it."""
    if not is_writable(target):
        raise BadInput(f"{target}: cannot write there.\nChoose another folder for --export.")
    if target.resolve() == folder(matrix).resolve():
        raise BadInput(f"{target} holds the generated recipes.\nChoose another for --export.")
    recipes = []
    for stack in stacks_of(matrix, tools.prefix, cells):
        if stack.entry.module.of_site and not stack.is_locked:
            with tools.prefix.locked():
                stack.lock(tools)
        if why := stack.why_not_exported():
            progress.say(f"{stack.entry.id} is left out: {why}.", "yellow")
            continue
        recipes += [library_recipe(stack, module, export=True) for module in stack.libraries]
        recipes.append(package_recipe(stack, export=True))
    if not recipes:
        advice = f'Add one with from = "easyconfig", on a toolchain from {OLDEST_GENERATION} on.'
        raise BadInput(f"{matrix.path}: no entry is one for upstream.\n{advice}")
    return RecipeFolder(target, recipes).export()
